"""GEMV, and GEMM for a few rows. Bound by memory, so weights are dequantized in registers and used
once. Lanes run along the inputs, and are summed at the end of each output."""

from bitlinear.backends.cpu.codegen.emitter import F32, I64, Emitter, Value, Variable
from bitlinear.backends.cpu.codegen.vectors import sum_each
from bitlinear.backends.cpu.linear.arithmetic import BLOCK, BLOCK_BYTES, Arithmetic
from bitlinear.backends.cpu.linear.compiler import Worker, vector_code
from bitlinear.backends.cpu.linear.job import TILE_N, Job
from bitlinear.backends.cpu.linear.steps import (
    base_bytes,
    claim_scratch,
    claim_task,
    locate_codes,
    read_row,
    read_tile,
    write_row,
)

MAX_ROWS = 12
# Features that are multiplied together: enough independent sums to hide an instruction's latency.
_REGISTER_TILE = 4
_PREFETCH_BYTES = 2048

# The scratch starts with float32 totals [MAX_ROWS, TILE_N], then divisors [MAX_ROWS].
_DIVISORS_AT = MAX_ROWS * TILE_N * 4
SCRATCH_BYTES = _DIVISORS_AT + MAX_ROWS * 4


def max_rows(math: Arithmetic, bases: int) -> int:
    """Past this, the blocked kernel is faster even though some of its lanes are idle."""
    return math.lanes // 4 * (3 if bases == 1 else 1)


def make_worker(variant: int) -> Worker:
    def stream(job: Job) -> None:
        scratch = claim_scratch(variant, job)
        inputs, input_bytes = scratch + job.rows_at, job.blocks * BLOCK * 4
        divisors = scratch + _DIVISORS_AT
        # Every thread prepares the input for itself: that is quicker than waiting for another.
        for row in range(job.rows):
            read_row(variant, job, row, inputs + row * input_bytes, divisors + row * 4)
        n_tiles = (job.out_features + TILE_N - 1) // TILE_N
        while True:
            task = claim_task(variant, job)
            if task >= job.tasks:
                return
            for n_tile in range(task * n_tiles // job.tasks, (task + 1) * n_tiles // job.tasks):
                first = n_tile * TILE_N
                count = min(TILE_N, job.out_features - first)
                read_tile(variant, job, scratch, first, count)
                codes = locate_codes(variant, job, scratch, first, count)
                for feature in range(0, count, _REGISTER_TILE):
                    _multiply_rows(variant, job, scratch, codes, feature)
                for row in range(job.rows):
                    totals = scratch + row * TILE_N * 4
                    write_row(variant, job, scratch, row, first, count, totals, divisors + row * 4)

    return stream


@vector_code
def _multiply_rows(
    e: Emitter, math: Arithmetic, job: Job, scratch: Value, codes: Value, feature: Value
) -> None:
    """Cover the rows with register tiles, tallest first: a tile dequantizes once for its rows."""
    done = e.constant(I64, 0)
    for height in (4, 2, 1) if math.registers == 32 else (2, 1):
        stop = job.rows & -height
        for top in e.range(done, stop, height):
            _multiply_tile(
                e, math, job, scratch, codes, feature, [top + row for row in range(height)]
            )
        done = stop


def _multiply_tile(
    e: Emitter,
    math: Arithmetic,
    job: Job,
    scratch: Value,
    tile_codes: Value,
    first: Value,
    rows: list[Value],
) -> None:
    """Store in scratch the totals of `rows` with the register tile of features from `first`."""
    features = range(_REGISTER_TILE)
    zero = e.constant(math.partial_type, 0)
    offsets = [Variable(zero) for _ in rows]
    partials = [[Variable(zero) for _ in features] for _ in rows]
    totals = [[Variable(e.constant(math.floats, 0.0)) for _ in features] for _ in rows]

    def add_block(codes: Value, block: Value) -> None:
        # The tile's rows are adjacent, so this walks through the tiles to come at the same pace.
        e.prefetch(codes + _REGISTER_TILE * (job.row_bytes + block * BLOCK_BYTES) + _PREFETCH_BYTES)
        block_codes = codes + block * BLOCK_BYTES
        weights = [
            math.dequantize(e, block_codes + feature * job.row_bytes) for feature in features
        ]
        for index, column in enumerate(zip(*weights, strict=True)):
            word = block * math.block_words + index * math.lanes
            for row, offset, sums in zip(rows, offsets, partials, strict=True):
                address = scratch + job.rows_at + (row * job.blocks * BLOCK + word) * 4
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
        codes = tile_codes + base * base_bytes(e, job, scratch, tile_codes) + first * job.row_bytes
        scales = (
            scratch + job.scales_at + base * job.scale_base_bytes + first * job.scale_stride * 4
        )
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
        e.store(scratch + (row * TILE_N + first) * 4, sum_each([each.value for each in row_totals]))
