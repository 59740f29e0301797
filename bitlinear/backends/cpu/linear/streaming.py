"""The kernel for a few rows. It is bound by memory, so weights are decoded in registers and used
once. Lanes run along the inputs, and are summed at the end of each output."""

from bitlinear.backends.cpu.codegen.emitter import F32, I64, Emitter, Value, Variable
from bitlinear.backends.cpu.linear.arithmetic import BLOCK, BLOCK_BYTES, Arithmetic
from bitlinear.backends.cpu.linear.compiler import Worker, vector_code
from bitlinear.backends.cpu.linear.job import STRIP, Job
from bitlinear.backends.cpu.linear.steps import (
    base_bytes,
    claim_desk,
    claim_share,
    locate_codes,
    read_row,
    read_strip,
    write_row,
)

MAX_ROWS = 12
# Features that are multiplied together: enough independent sums to hide an instruction's latency.
_TILE = 4
_PREFETCH_BYTES = 2048

# The desk starts with float32 totals [MAX_ROWS, STRIP], then divisors [MAX_ROWS].
_DIVISORS_AT = MAX_ROWS * STRIP * 4
DESK_BYTES = _DIVISORS_AT + MAX_ROWS * 4


def max_rows(math: Arithmetic, bases: int) -> int:
    """Past this, the blocked kernel is faster even though some of its lanes are idle."""
    return math.lanes // 4 * (3 if bases == 1 else 1)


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
                    _multiply_rows(variant, job, desk, codes, feature)
                for row in range(job.rows):
                    totals = desk + row * STRIP * 4
                    write_row(variant, job, desk, row, first, count, totals, divisors + row * 4)

    return stream


@vector_code
def _multiply_rows(
    e: Emitter, math: Arithmetic, job: Job, desk: Value, codes: Value, feature: Value
) -> None:
    """Cover the rows with tiles, tallest first, since a tile's rows share its decoding."""
    done = e.constant(I64, 0)
    for height in (4, 2, 1) if math.registers == 32 else (2, 1):
        stop = job.rows & -height
        for top in e.range(done, stop, height):
            _multiply_tile(e, math, job, desk, codes, feature, [top + row for row in range(height)])
        done = stop


def _multiply_tile(
    e: Emitter,
    math: Arithmetic,
    job: Job,
    desk: Value,
    strip_codes: Value,
    first: Value,
    rows: list[Value],
) -> None:
    """Put on the desk the totals of `rows` with the tile of features from `first`."""
    features = range(_TILE)
    zero = e.constant(math.partial_type, 0)
    offsets = [Variable(zero) for _ in rows]
    partials = [[Variable(zero) for _ in features] for _ in rows]
    totals = [[Variable(e.constant(math.floats, 0.0)) for _ in features] for _ in rows]

    def add_block(codes: Value, block: Value) -> None:
        # The tile's rows are adjacent, so this walks through the tiles to come at the same pace.
        e.prefetch(codes + _TILE * (job.row_bytes + block * BLOCK_BYTES) + _PREFETCH_BYTES)
        block_codes = codes + block * BLOCK_BYTES
        weights = [math.decode(e, block_codes + feature * job.row_bytes) for feature in features]
        for index, column in enumerate(zip(*weights, strict=True)):
            word = block * math.block_words + index * math.lanes
            for row, offset, sums in zip(rows, offsets, partials, strict=True):
                address = desk + job.rows_at + (row * job.blocks * BLOCK + word) * 4
                inputs = e.load(address, math.words)
                for partial, vector in zip(sums, column, strict=True):
                    partial.value = math.dot(e, partial.value, vector, inputs)
                if math.zero_point:
                    offset.value = math.dot(e, offset.value, inputs.like(math.zero_point), inputs)

    def apply_scales(scales: Value) -> None:
        for offset, sums, row_totals in zip(offsets, partials, totals, strict=True):
            for feature, partial, total in zip(features, sums, row_totals, strict=True):
                scale = e.load(scales + feature * job.scale_stride * 4, F32)
                part = math.to_floats(e, partial.value - offset.value)
                total.value, partial.value = e.multiply_add(part, scale, total.value), zero
            offset.value = zero

    span_blocks = math.max_steps * math.lanes // math.block_words
    for base in e.range(0, job.bases):
        codes = strip_codes + base * base_bytes(e, job, desk, strip_codes) + first * job.row_bytes
        scales = desk + job.scales_at + base * job.scale_base_bytes + first * job.scale_stride * 4
        # One flat loop: with groups of one or two blocks, entering nested loops halves the speed.
        scale, group_end = Variable(scales), Variable(job.group_blocks)
        span_end = Variable(job.group_blocks.min(span_blocks))
        for block in e.range(0, job.blocks):
            add_block(codes, block)
            with e.when(span_end.value.equals(block + 1)):
                apply_scales(scale.value)
                with e.when(group_end.value.equals(block + 1)):
                    scale.value += 4
                    group_end.value = (group_end.value + job.group_blocks).min(job.blocks)
                span_end.value = (span_end.value + span_blocks).min(group_end.value)
    for row, row_totals in zip(rows, totals, strict=True):
        e.store(desk + (row * STRIP + first) * 4, _sum_lanes([each.value for each in row_totals]))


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
