"""GEMV, and GEMM for a few rows: the weights stream from memory and are dequantized in registers.

Lanes run along the inputs and are summed at the end of each output.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch

from bitlinear.backends.cpu.codegen import floats, integers
from bitlinear.backends.cpu.codegen.emitter import (
    F32,
    I32,
    I64,
    Emitter,
    Record,
    Value,
    Variable,
    Vector,
)
from bitlinear.backends.cpu.codegen.vectors import sum_each
from bitlinear.backends.cpu.kernels.matrices import (
    MATRIX_ARGUMENTS,
    OUTPUT_ARGUMENTS,
    Layout,
    code_bytes,
    write_results,
)
from bitlinear.backends.cpu.kernels.quantize import DigitQuantizer
from bitlinear.backends.cpu.memory import CACHE_LINE
from bitlinear.int8 import Int8Tensor
from bitlinear.packing import TRITS_PER_BYTE, ceil_div

# Features that share the loads of the activations.
REGISTER_TILE = 4
PREFETCH_BYTES = 2048

# A task is `task_features` outputs for all `rows`. With `choices`, it is for just one row of the
# output, `r`: that of input row `r // top_k` with expert `choices[r]`.
_ARGUMENTS = (
    *MATRIX_ARGUMENTS,
    *OUTPUT_ARGUMENTS,
    "x",
    "rows",
    "task_features",
    "choices",
    "top_k",
)


class _Tile(NamedTuple):
    first: Value  # output feature
    weight_rows: list[Value]  # past the edge, the last one again
    x_row: Value  # of the first row, as is the next
    out_row: Value


def _tiles(e: Emitter, job: Record, task: Value) -> Iterator[_Tile]:
    tasks = (job.out_features + job.task_features - 1) // job.task_features
    slot, start = task // tasks, task % tasks * job.task_features
    expert = Variable(e.constant(I64, 0))
    with e.when(job.choices > 0):
        expert.value = e.load(job.choices + slot * 8, I64)
    top, x_row = expert.value * job.out_features, slot // job.top_k
    stop = (start + job.task_features).min(job.out_features)
    with e.when((top >= 0) & (top < job.height)):
        for first in e.range(start, stop, REGISTER_TILE):
            rows = [top + (first + index).min(stop - 1) for index in range(REGISTER_TILE)]
            yield _Tile(first, rows, x_row, slot)


def _prefetch(e: Emitter, layout: Layout, codes: Value, offset: Value, size: int) -> None:
    """A tile's rows are adjacent, so this walks through the tiles to come at the reading's pace."""
    ahead = codes + REGISTER_TILE * (offset + layout.row_bytes) + PREFETCH_BYTES
    for line in range(0, REGISTER_TILE * size, CACHE_LINE):
        e.prefetch(ahead + line)


@dataclass(frozen=True)
class TernaryGemv:
    arguments: ClassVar = _ARGUMENTS

    layout: Layout
    quantizer: DigitQuantizer
    bias_dtype: torch.dtype | None

    @property
    def scratch_bytes(self) -> int:
        return REGISTER_TILE * self.quantizer.spans * 4

    def emit(self, e: Emitter, job: Record, scratch: Value, task: Value) -> None:
        layout, quantizer = self.layout, self.quantizer
        for tile in _tiles(e, job, task):
            for row in e.range(0, job.rows):
                zero = e.constant(Vector(F32, e.isa.lanes), 0.0)
                totals = [Variable(zero) for _ in tile.weight_rows]
                for index in e.range(0, layout.bases * quantizer.terms):
                    base, term = index // quantizer.terms, index % quantizer.terms
                    x = (
                        job.x
                        + (tile.x_row + row) * quantizer.row_bytes
                        + term * quantizer.term_bytes
                    )
                    scales = [layout.scales_at(job, base, each) for each in tile.weight_rows]
                    self._combine_scales(e, scales, x + quantizer.values_bytes, scratch)
                    codes = [layout.codes_at(job, base, each) for each in tile.weight_rows]
                    for column, count in e.runs(layout.in_features, quantizer.chunk):
                        self._add_chunk(e, totals, codes, x, scratch, column, count)
                sums = sum_each([total.value for total in totals])
                write_results(e, job, self.bias_dtype, tile.out_row + row, tile.first, sums)

    def _combine_scales(
        self, e: Emitter, scales: list[Value], x_scales: Value, scratch: Value
    ) -> None:
        """For each feature and span, its weight scale times its activation scale, negated because
        the planes hold `1 - t`."""
        layout, spans = self.layout, self.quantizer.spans
        one_to_one = layout.group_size == self.quantizer.span
        tile_bytes = REGISTER_TILE * layout.groups * layout.scale_dtype.itemsize
        for line in range(0, tile_bytes, CACHE_LINE):
            e.prefetch(scales[0] + 4 * tile_bytes + line)
        used = ceil_div(layout.in_features, self.quantizer.span)
        for span, lanes in e.runs(used, 8 if one_to_one or layout.groups == 1 else 1):
            factors = floats.load(e, x_scales, span, lanes) * -1.0
            for feature, address in enumerate(scales):
                if one_to_one:
                    scale = floats.load(e, address, span, lanes, layout.scale_dtype)
                else:
                    scale = layout.scale(e, address, span * self.quantizer.span)
                floats.store(e, scratch, span + feature * spans, factors * scale)

    def _add_chunk(
        self,
        e: Emitter,
        totals: list[Variable],
        codes: list[Value],
        x: Value,
        scratch: Value,
        column: Value,
        count: int,
    ) -> None:
        quantizer, words = self.quantizer, Vector(I32, e.isa.lanes)
        chunk, step, span = quantizer.chunk, quantizer.step, quantizer.span
        _prefetch(e, self.layout, codes[0], column // TRITS_PER_BYTE, chunk // TRITS_PER_BYTE)
        x += column // chunk * quantizer.chunk_bytes
        for feature, (total, address) in enumerate(zip(totals, codes, strict=True)):
            offset = e.load(x + quantizer.digits * chunk, integers.sums_type(e.isa))
            sums = [offset.like(0)] * (quantizer.digits - 1) + [offset]
            for start in range(0, count, step):
                packed = code_bytes(e, address, column + start, min(step, count - start), step)
                for plane, weights in enumerate(integers.planes(e, packed)):
                    for digit in range(quantizer.digits):
                        inputs = e.load(x + (digit * chunk + start + plane * step // 4), words)
                        sums[digit] = integers.dot(e, sums[digit], weights, inputs)
            # Sixteen-bit sums wrap on the way, but the quantizer saw to it that the end fits.
            whole = sums[0] if quantizer.digits == 1 else (sums[0] << 8) + sums[1]
            index, used = column // span + feature * quantizer.spans, ceil_div(count, span)
            scales = floats.load(e, scratch, index, used)
            spread = scales.shuffle(min(lane * 16 // span, used - 1) for lane in range(e.isa.lanes))
            total.value = e.multiply_add(integers.to_floats(e, whole), spread, total.value)


@dataclass(frozen=True)
class FloatGemv:
    """For an int8 or a dense matrix, with float32 activations."""

    arguments: ClassVar = _ARGUMENTS

    layout: Layout
    bias_dtype: torch.dtype | None
    height: int  # rows that share each dequantization; `rows` need not be a multiple

    @property
    def scratch_bytes(self) -> int:
        return REGISTER_TILE * self.layout.groups * 4

    def emit(self, e: Emitter, job: Record, scratch: Value, task: Value) -> None:
        layout, zero = self.layout, e.constant(Vector(F32, e.isa.lanes), 0.0)
        for tile in _tiles(e, job, task):
            codes = [layout.codes_at(job, 0, each) for each in tile.weight_rows]
            if layout.dtype == torch.int8:
                self._read_scales(e, job, tile, scratch)
            for top in e.range(0, job.rows, self.height):
                rows = [(top + index).min(job.rows - 1) for index in range(self.height)]
                x = [job.x + (tile.x_row + row) * layout.in_features * 4 for row in rows]
                totals = [[Variable(zero) for _ in codes] for _ in rows]
                for column, count in e.runs(layout.in_features, Int8Tensor.group_size):
                    size = layout.dtype.itemsize
                    _prefetch(e, layout, codes[0], column * size, count * size)
                    for feature, address in enumerate(codes):
                        scale = (
                            scratch
                            + (column // Int8Tensor.group_size + feature * layout.groups) * 4
                        )
                        sums = [each[feature] for each in totals]
                        self._add_group(e, sums, address, scale, x, column, count)
                for index, row_totals in enumerate(totals):
                    with e.when(top + index < job.rows):
                        sums_row = sum_each([total.value for total in row_totals])
                        row = tile.out_row + top + index
                        write_results(e, job, self.bias_dtype, row, tile.first, sums_row)

    def _read_scales(self, e: Emitter, job: Record, tile: _Tile, scratch: Value) -> None:
        layout = self.layout
        for feature, row in enumerate(tile.weight_rows):
            scales = layout.scales_at(job, 0, row)
            for group, lanes in e.runs(layout.groups):
                e.prefetch(scales + (group + 3 * REGISTER_TILE * layout.groups) * 2)
                values = floats.load(e, scales, group, lanes, layout.scale_dtype)
                floats.store(e, scratch, group + feature * layout.groups, values)

    def _add_group(
        self,
        e: Emitter,
        totals: list[Variable],
        codes: Value,
        scale: Value,
        x: list[Value],
        column: Value,
        count: int,
    ) -> None:
        lanes, scaled = e.isa.lanes, self.layout.dtype == torch.int8

        def load(array: Value, dtype: torch.dtype = torch.float32) -> list[Value]:
            return [
                floats.load(e, array, column + start, min(lanes, count - start), dtype).padded(
                    lanes
                )
                for start in range(0, count, lanes)
            ]

        weights = load(codes, self.layout.dtype)
        for total, row in zip(totals, x, strict=True):
            first, *others = zip(weights, load(row), strict=True)
            part = first[0] * first[1] if scaled else e.multiply_add(*first, total.value)
            for weight, inputs in others:
                part = e.multiply_add(weight, inputs, part)
            total.value = e.multiply_add(part, e.load(scale, F32), total.value) if scaled else part
