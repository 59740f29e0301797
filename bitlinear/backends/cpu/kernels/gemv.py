"""GEMV, and GEMM for a few rows: the weights stream from memory and are dequantized in registers.

Lanes run along the inputs and are summed at the end of each output.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch

from bitlinear.backends.cpu.codegen import floats, integers
from bitlinear.backends.cpu.codegen.emitter import (
    F32,
    I64,
    Emitter,
    Record,
    Value,
    Variable,
    Vector,
)
from bitlinear.backends.cpu.codegen.vectors import sum_each
from bitlinear.backends.cpu.kernels.dots import DotQuantizer
from bitlinear.backends.cpu.kernels.matrices import (
    MATRIX_ARGUMENTS,
    OUTPUT_ARGUMENTS,
    Layout,
    write_results,
)
from bitlinear.backends.cpu.memory import CACHE_LINE
from bitlinear.packing import ceil_div

# Features whose lanes are summed, and whose results are written, together.
REGISTER_TILE = 4
_PREFETCH_BYTES = 4096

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


def _prefetch(e: Emitter, layout: Layout, codes: Sequence[Value], offset: Value, size: int) -> None:
    """The rows are adjacent, so this walks through those to come at the pace of the reading."""
    ahead = codes[0] + len(codes) * (offset + layout.row_bytes) + _PREFETCH_BYTES
    for line in range(0, len(codes) * size, CACHE_LINE):
        e.prefetch(ahead + line)


@dataclass(frozen=True)
class IntegerGemv:
    """For a ternary or an int8 matrix."""

    arguments: ClassVar = _ARGUMENTS

    layout: Layout
    quantizer: DotQuantizer
    bias_dtype: torch.dtype | None

    @property
    def scratch_bytes(self) -> int:
        return REGISTER_TILE * self.quantizer.spans * 4

    def emit(self, e: Emitter, job: Record, scratch: Value, task: Value) -> None:
        layout, quantizer = self.layout, self.quantizer
        together = REGISTER_TILE if e.isa.registers == 32 else 2
        factors = [scratch + index * quantizer.spans * 4 for index in range(REGISTER_TILE)]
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
                    self._combine_scales(e, scales, x + quantizer.values_bytes, factors)
                    codes = [layout.codes_at(job, base, each) for each in tile.weight_rows]
                    for first in range(0, REGISTER_TILE, together):
                        some = slice(first, first + together)
                        self._add_rows(e, totals[some], codes[some], factors[some], x)
                sums = sum_each([total.value for total in totals])
                write_results(e, job, self.bias_dtype, tile.out_row + row, tile.first, sums)

    def _combine_scales(
        self, e: Emitter, scales: list[Value], x_scales: Value, factors: list[Value]
    ) -> None:
        """For each feature and span, its weight scale times its activation scale."""
        layout, size = self.layout, self.quantizer.span
        repeats = int(layout.group_size) // size if layout.groups > 1 else 0
        tile_bytes = REGISTER_TILE * layout.groups * layout.scale_dtype.itemsize
        for line in range(0, tile_bytes, CACHE_LINE):
            e.prefetch(scales[0] + 4 * tile_bytes + line)
        vectorized = not repeats or 8 % repeats == 0
        for span, lanes in e.runs(ceil_div(layout.in_features, size), 8 if vectorized else 1):
            x_scale = floats.load(e, x_scales, span, lanes) * self.quantizer.sign
            for address, target in zip(scales, factors, strict=True):
                if repeats:
                    scale = floats.load(
                        e, address, span // repeats, ceil_div(lanes, repeats), layout.scale_dtype
                    )
                    scale = scale.shuffle(lane // repeats for lane in range(lanes))
                else:
                    scale = layout.scale(e, address, span)
                floats.store(e, target, span, x_scale * scale)

    def _add_rows(
        self, e: Emitter, totals: list[Variable], codes: list[Value], factors: list[Value], x: Value
    ) -> None:
        quantizer, size = self.quantizer, self.layout.bytes_of(self.quantizer.chunk)
        for chunk, count in e.numbered_runs(self.layout.in_features, quantizer.chunk):
            _prefetch(e, self.layout, codes, chunk * size, size)
            addresses, first = (
                [each + chunk * size for each in codes],
                chunk * (quantizer.chunk // quantizer.span),
            )
            for spans, all_sums in quantizer.dot(
                e, x + chunk * quantizer.chunk_bytes, addresses, count
            ):
                for total, sums, array in zip(totals, all_sums, factors, strict=True):
                    scales = floats.load(e, array, first + spans[0], spans[-1] - spans[0] + 1)
                    spread = scales.shuffle(span - spans[0] for span in spans)
                    total.value = e.multiply_add(integers.to_floats(e, sums), spread, total.value)


@dataclass(frozen=True)
class FloatGemv:
    """For a dense matrix, with float32 activations."""

    arguments: ClassVar = _ARGUMENTS
    scratch_bytes: ClassVar = 0

    layout: Layout
    bias_dtype: torch.dtype | None
    height: int  # rows that share each load of the weights; `rows` need not be a multiple

    def emit(self, e: Emitter, job: Record, scratch: Value, task: Value) -> None:
        layout, lanes = self.layout, e.isa.lanes
        zero = e.constant(Vector(F32, lanes), 0.0)
        for tile in _tiles(e, job, task):
            codes = [layout.codes_at(job, 0, each) for each in tile.weight_rows]
            for top in e.range(0, job.rows, self.height):
                rows = [
                    tile.x_row + (top + index).min(job.rows - 1) for index in range(self.height)
                ]
                x = [job.x + row * layout.in_features * 4 for row in rows]
                totals = [[Variable(zero) for _ in codes] for _ in rows]
                for column, count in e.runs(layout.in_features, lanes):
                    _prefetch(
                        e, layout, codes, column * layout.dtype.itemsize, layout.bytes_of(count)
                    )
                    inputs = [floats.load(e, row, column, count).padded(lanes) for row in x]
                    for feature, address in enumerate(codes):
                        weights = floats.load(e, address, column, count, layout.dtype).padded(lanes)
                        for vector, sums in zip(inputs, totals, strict=True):
                            sums[feature].value = e.multiply_add(
                                weights, vector, sums[feature].value
                            )
                for index, sums in enumerate(totals):
                    with e.when(top + index < job.rows):
                        results = sum_each([total.value for total in sums])
                        write_results(
                            e, job, self.bias_dtype, tile.out_row + top + index, tile.first, results
                        )
