"""The kernel for a few rows. It is bound by memory, so weights are decoded in registers and used
once. Lanes run along the inputs, and are summed at the end of each output."""

from bitlinear.backends.cpu.arithmetic import BLOCK, BLOCK_BYTES, Arithmetic
from bitlinear.backends.cpu.compiler import Worker, vector_code
from bitlinear.backends.cpu.emitter import F32, Emitter, Value, Variable
from bitlinear.backends.cpu.job import STRIP, Job
from bitlinear.backends.cpu.steps import (
    base_bytes,
    claim_desk,
    claim_share,
    locate_codes,
    read_row,
    read_strip,
    write_row,
)

MAX_ROWS = 8
# Features that are multiplied together: enough independent sums to hide an instruction's latency.
_TILE = 4
_PREFETCH_BYTES = 2048

# The desk starts with float32 totals [MAX_ROWS, STRIP], then divisors [MAX_ROWS].
_DIVISORS_AT = MAX_ROWS * STRIP * 4
DESK_BYTES = _DIVISORS_AT + MAX_ROWS * 4


def make_worker(variant: int) -> Worker:
    def stream(job: Job) -> None:
        desk = claim_desk(variant, job)
        inputs, input_bytes = desk + job.rows_at, job.blocks * BLOCK * 4
        divisors = desk + _DIVISORS_AT
        # Every thread prepares the input for itself: that is quicker than waiting for another.
        for row in range(job.rows):
            read_row(variant, job, row, inputs + row * input_bytes, divisors + row * 4)
        strips = (job.out_features + STRIP - 1) // STRIP
        while True:
            share = claim_share(variant, job)
            if share >= job.shares:
                return
            for strip in range(share * strips // job.shares, (share + 1) * strips // job.shares):
                first = strip * STRIP
                count = min(STRIP, job.out_features - first)
                read_strip(variant, job, desk, first, count)
                codes = locate_codes(variant, job, desk, first, count)
                for feature in range(0, count, _TILE):
                    for row in range(job.rows):
                        target = desk + (row * STRIP + feature) * 4
                        words = inputs + row * input_bytes
                        _multiply_tile(variant, job, desk, codes, feature, words, target)
                for row in range(job.rows):
                    totals = desk + row * STRIP * 4
                    write_row(variant, job, desk, row, first, count, totals, divisors + row * 4)

    return stream


@vector_code
def _multiply_tile(
    e: Emitter,
    math: Arithmetic,
    job: Job,
    desk: Value,
    strip_codes: Value,
    feature: Value,
    words: Value,
    target: Value,
) -> None:
    """Store at `target` the totals of one row of input with a tile of features."""
    totals = [Variable(e.constant(math.floats, 0.0)) for _ in range(_TILE)]
    span_blocks = math.max_steps * math.lanes // math.block_words
    base_stride = base_bytes(e, job, desk, strip_codes)
    for base in e.range(0, job.bases):
        codes = strip_codes + base * base_stride + feature * job.row_bytes
        scales = desk + job.scales_at + base * job.scale_base_bytes
        scale = Variable(scales + feature * job.scale_stride * 4)
        for group in e.range(0, job.blocks, job.group_blocks):
            group_end = (group + job.group_blocks).min(job.blocks)
            for start in e.range(group, group_end, span_blocks):
                stop = (start + span_blocks).min(group_end)
                sums = _multiply_span(e, math, job, codes, words, start, stop)
                for index, (total, part) in enumerate(zip(totals, sums, strict=True)):
                    factor = e.load(scale.value + index * job.scale_stride * 4, F32)
                    total.value = e.multiply_add(part, factor, total.value)
            scale.value += 4
    e.store(target, _sum_lanes([total.value for total in totals]))


def _multiply_span(
    e: Emitter, math: Arithmetic, job: Job, codes: Value, words: Value, start: Value, stop: Value
) -> list[Value]:
    """Each feature's unscaled sums over the blocks from `start` to `stop`."""
    offset, *partials = (Variable(e.constant(math.partial_type, 0)) for _ in range(_TILE + 1))
    for block in e.range(start, stop):
        # The tile's rows are adjacent, so this walks through the tiles to come at the same pace.
        e.prefetch(codes + _TILE * (job.row_bytes + block * BLOCK_BYTES) + _PREFETCH_BYTES)
        inputs = [
            e.load(words + (block * math.block_words + word) * 4, math.words)
            for word in range(0, math.block_words, math.lanes)
        ]
        for index, partial in enumerate(partials):
            weights = math.decode(e, codes + index * job.row_bytes + block * BLOCK_BYTES)
            for pair in zip(weights, inputs, strict=True):
                partial.value = math.dot(e, partial.value, *pair)
        if math.zero_point:
            for vector in inputs:
                offset.value = math.dot(e, offset.value, vector.like(math.zero_point), vector)
    return [math.to_floats(e, partial.value - offset.value) for partial in partials]


def _sum_lanes(vectors: list[Value]) -> Value:
    """One vector that holds the sum of each of `vectors`."""
    count = len(vectors)
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [
            left.shuffle(range(0, 2 * left.lanes, 2), right)
            + left.shuffle(range(1, 2 * left.lanes, 2), right)
            for left, right in pairs
        ]
    sums = vectors[0]
    while sums.lanes > count:
        sums = sums.shuffle(range(0, sums.lanes, 2)) + sums.shuffle(range(1, sums.lanes, 2))
    return sums
