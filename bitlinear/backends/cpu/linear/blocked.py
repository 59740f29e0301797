"""Blocked GEMM, for many rows. Bound by arithmetic, so weights are dequantized into cache a K tile
at a time and used for many rows.

Lanes run along the rows. A first pass transposes the input into panels: `[words, lanes]` for
`lanes` rows, followed by those rows' divisors. The weights then need no transposing, since each
word of them is broadcast.
"""

from collections.abc import Iterable

from bitlinear.backends.cpu.codegen.emitter import F32, I32, Emitter, Value, Variable, Vector
from bitlinear.backends.cpu.codegen.vectors import transposed
from bitlinear.backends.cpu.linear.arithmetic import BLOCK, BLOCK_BYTES, Arithmetic, Float32
from bitlinear.backends.cpu.linear.compiler import VARIANTS, Worker, vector_code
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
from bitlinear.packing import MAX_BASES

# Rows that share one dequantization of the weights.
TILE_M = 512
_MAX_LANES = 16

# The scratch starts with a span's weights, [TILE_N, max_steps] words; then, in float32, their
# scales [TILE_N], the totals [panels, TILE_N, lanes], and one panel's totals as [lanes, TILE_N].
_WEIGHT_ROW_BYTES = Float32.max_steps * 4
_FACTORS_AT = TILE_N * _WEIGHT_ROW_BYTES
_TOTALS_AT = _FACTORS_AT + TILE_N * 4
_RESULTS_AT = _TOTALS_AT + TILE_M * TILE_N * 4
SCRATCH_BYTES = _RESULTS_AT + _MAX_LANES * TILE_N * 4


def panel_bytes(math: Arithmetic, blocks: int) -> int:
    return (blocks * math.block_words + 1) * math.lanes * 4


def make_panel_worker(variant: int) -> Worker:
    lanes, block_words = VARIANTS[variant].lanes, VARIANTS[variant].block_words

    def fill_panels(job: Job) -> None:
        inputs, input_bytes = claim_scratch(variant, job) + job.rows_at, job.blocks * BLOCK * 4
        words = job.blocks * block_words
        while True:
            index = claim_task(variant, job)
            if index * lanes >= job.rows:
                return
            panel = job.panels + index * (words + 1) * lanes * 4
            for lane in range(lanes):
                row = min(index * lanes + lane, job.rows - 1)
                divisor = panel + (words * lanes + lane) * 4
                read_row(variant, job, row, inputs + lane * input_bytes, divisor)
            for word in range(0, words, lanes):
                target = panel + word * lanes * 4
                _transpose(variant, job, target, lanes * 4, inputs + word * 4, input_bytes)

    return fill_panels


def make_worker(variant: int) -> Worker:
    math = VARIANTS[variant]
    lanes, block_words, is_float = math.lanes, math.block_words, not math.zero_point
    span_blocks = math.max_steps // block_words

    def multiply(job: Job) -> None:
        scratch = claim_scratch(variant, job)
        n_tiles = (job.out_features + TILE_N - 1) // TILE_N
        tiles = n_tiles * ((job.rows + TILE_M - 1) // TILE_M)
        divisors_at = job.blocks * block_words * lanes * 4
        stride = divisors_at + lanes * 4
        # Float bases are summed as they are dequantized. Other scales apply to a span's sums.
        summed = is_float and job.bases > 1
        passes = 1 if summed else job.bases
        group_blocks = job.blocks if summed else job.group_blocks
        while True:
            task = claim_task(variant, job)
            if task >= job.tasks:
                return
            for tile in range(task * tiles // job.tasks, (task + 1) * tiles // job.tasks):
                top, first = tile // n_tiles * TILE_M, tile % n_tiles * TILE_N
                rows, count = min(TILE_M, job.rows - top), min(TILE_N, job.out_features - first)
                m_tile = job.panels + top // lanes * stride
                panels = (rows + lanes - 1) // lanes
                read_tile(variant, job, scratch, first, count)
                codes = locate_codes(variant, job, scratch, first, count)
                _clear_totals(variant, job, scratch, panels)
                for base in range(passes):
                    start = 0
                    while start < job.blocks:
                        group_end = (start // group_blocks + 1) * group_blocks
                        stop = min(start + span_blocks, group_end, job.blocks)
                        if summed:
                            _dequantize_summed(variant, job, scratch, codes, start, stop)
                        else:
                            _dequantize_base(variant, job, scratch, codes, base, start, stop)
                        _multiply_span(variant, job, scratch, m_tile, stride, panels, start, stop)
                        start = stop
                for panel in range(panels):
                    for feature in range(0, count, lanes):
                        source = scratch + _TOTALS_AT + (panel * TILE_N + feature) * lanes * 4
                        target = scratch + _RESULTS_AT + feature * 4
                        _transpose(variant, job, target, TILE_N * 4, source, lanes * 4)
                    for lane in range(min(lanes, rows - panel * lanes)):
                        row = top + panel * lanes + lane
                        totals = scratch + _RESULTS_AT + lane * TILE_N * 4
                        divisor = m_tile + panel * stride + divisors_at + lane * 4
                        write_row(variant, job, scratch, row, first, count, totals, divisor)

    return multiply


@vector_code
def _clear_totals(e: Emitter, math: Arithmetic, job: Job, scratch: Value, panels: Value) -> None:
    for index in e.range(0, panels * TILE_N):
        e.store(scratch + _TOTALS_AT + index * math.lanes * 4, e.constant(math.floats, 0.0))


@vector_code
def _dequantize_base(
    e: Emitter,
    math: Arithmetic,
    job: Job,
    scratch: Value,
    tile_codes: Value,
    base: Value,
    start: Value,
    stop: Value,
) -> None:
    """Dequantize the trits of one base, for blocks that lie in one group."""
    codes = tile_codes + base * base_bytes(e, job, scratch, tile_codes)
    scales = scratch + job.scales_at + base * job.scale_base_bytes + start // job.group_blocks * 4
    for feature in e.range(0, TILE_N):
        scale = e.load(scales + feature * job.scale_stride * 4, F32)
        e.store(scratch + _FACTORS_AT + feature * 4, scale)
        for block in e.range(start, stop):
            visited = start * TILE_N + feature * (stop - start) + block - start
            _prefetch_next_tile(e, job, codes, visited)
            weights = math.dequantize(e, codes + feature * job.row_bytes + block * BLOCK_BYTES)
            _store_weights(e, math, scratch, feature, block - start, weights)


@vector_code
def _dequantize_summed(
    e: Emitter,
    math: Arithmetic,
    job: Job,
    scratch: Value,
    tile_codes: Value,
    start: Value,
    stop: Value,
) -> None:
    """Dequantize the scaled sum of all bases."""
    wide, base_stride = Float32(math.isa), base_bytes(e, job, scratch, tile_codes)

    def sum_bases(bases: int, feature: Value, block: Value) -> list[Value]:
        sums = [e.constant(math.floats, 0.0)] * (BLOCK // math.lanes)
        scale_index = feature * job.scale_stride + block // job.group_blocks
        for base in range(bases):
            codes = tile_codes + base * base_stride
            _prefetch_next_tile(e, job, codes, block * TILE_N + feature)
            trits = wide.dequantize(e, codes + feature * job.row_bytes + block * BLOCK_BYTES)
            scales = scratch + job.scales_at + base * job.scale_base_bytes
            scale = e.load(scales + scale_index * 4, F32)
            pairs = zip(trits, sums, strict=True)
            sums = [e.multiply_add(vector.bitcast(F32), scale, total) for vector, total in pairs]
        return sums

    e.store(scratch + _FACTORS_AT, e.constant(Vector(F32, TILE_N), 1.0))
    for bases in range(2, MAX_BASES + 1):
        with e.when(job.bases.equals(bases)):
            for block in e.range(start, stop):
                for feature in e.range(0, TILE_N):
                    weights = math.from_floats(e, sum_bases(bases, feature, block))
                    _store_weights(e, math, scratch, feature, block - start, weights)


def _prefetch_next_tile(e: Emitter, job: Job, codes: Value, visited: Value) -> None:
    """A span is a sliver of each row, an order that the hardware cannot foresee. So each block
    dequantized, with `visited` before it, asks for the next block in memory of the next N tile."""
    e.prefetch(codes + TILE_N * job.row_bytes + visited * BLOCK_BYTES)


def _store_weights(
    e: Emitter,
    math: Arithmetic,
    scratch: Value,
    feature: Value,
    block: Value,
    weights: Iterable[Value],
) -> None:
    target = scratch + feature * _WEIGHT_ROW_BYTES + block * math.block_words * 4
    for index, vector in enumerate(weights):
        e.store(target + index * math.lanes * 4, vector)


@vector_code
def _multiply_span(
    e: Emitter,
    math: Arithmetic,
    job: Job,
    scratch: Value,
    m_tile: Value,
    stride: Value,
    panels: Value,
    start: Value,
    stop: Value,
) -> None:
    """Add the dequantized span's products to the totals, two panels at a time."""
    steps = (stop - start) * math.block_words
    inputs = m_tile + start * math.block_words * math.lanes * 4
    for panel in e.range(0, panels - 1, 2):
        _multiply_panels(e, math, scratch, inputs, stride, [panel, panel + 1], steps)
    with e.when(panels & 1 > 0):
        _multiply_panels(e, math, scratch, inputs, stride, [panels - 1], steps)


def _multiply_panels(
    e: Emitter,
    math: Arithmetic,
    scratch: Value,
    inputs: Value,
    stride: Value,
    panels: list[Value],
    steps: Value,
) -> None:
    vector_bytes = math.lanes * 4
    tile = math.registers * 3 // 8  # with two panels, sums fill three quarters of the registers

    def load_inputs(step: Value) -> list[Value]:
        return [e.load(inputs + each * stride + step * vector_bytes, math.words) for each in panels]

    offsets = [Variable(e.constant(math.partial_type, 0)) for _ in panels]
    if math.zero_point:
        # Four steps to a fresh sum, so that the dot products need not wait for each other.
        for step in e.range(0, steps, 4):
            inputs_by_step = [load_inputs(step + later) for later in range(4)]
            for offset, *vectors in zip(offsets, *inputs_by_step, strict=True):
                part = offset.value.like(0)
                for vector in vectors:
                    part = math.dot(e, part, vector.like(math.zero_point), vector)
                offset.value += part
    for first in e.range(0, TILE_N, tile):
        partials = [[Variable(offset.value * -1) for offset in offsets] for _ in range(tile)]
        # The M tile outgrows L2, so each tile fetches a part of one of the next two panels.
        upcoming = inputs + (panels[-1] + 1 + (first // tile & 1)) * stride
        for step in e.range(0, steps):
            if len(panels) == 2:
                part = first // (2 * tile) * steps + step
                e.prefetch(upcoming + part * (vector_bytes * 2 * tile // TILE_N))
            vectors = load_inputs(step)
            for index, sums in enumerate(partials):
                word = e.load(scratch + (first + index) * _WEIGHT_ROW_BYTES + step * 4, I32)
                for partial, vector in zip(sums, vectors, strict=True):
                    partial.value = math.dot(e, partial.value, vector.like(word), vector)
        for index, sums in enumerate(partials):
            factor = e.load(scratch + _FACTORS_AT + (first + index) * 4, F32)
            for partial, panel in zip(sums, panels, strict=True):
                total = scratch + _TOTALS_AT + (panel * TILE_N + first + index) * vector_bytes
                part = math.to_floats(e, partial.value)
                e.store(total, e.multiply_add(part, factor, e.load(total, math.floats)))


@vector_code
def _transpose(
    e: Emitter,
    math: Arithmetic,
    job: Job,
    target: Value,
    target_stride: Value,
    source: Value,
    source_stride: Value,
) -> None:
    rows = [e.load(source + row * source_stride, math.words) for row in range(math.lanes)]
    for index, row in enumerate(transposed(rows)):
        e.store(target + index * target_stride, row)
