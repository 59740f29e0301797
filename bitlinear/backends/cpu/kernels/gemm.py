"""Ternary GEMM for many rows, by table lookup instead of multiplication.

Lanes run along the rows: a panel is 32 rows of int16 activations, `[inputs, 32]`. Four inputs have
81 signed sums, which are tabulated once for several hundred outputs. A byte of codes then picks its
sum, so that one load and add does the work of four vectors of multiplications.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch

from bitlinear.backends.cpu.codegen import floats
from bitlinear.backends.cpu.codegen.emitter import (
    F32,
    I8,
    I16,
    I32,
    I64,
    Emitter,
    Record,
    Value,
    Variable,
    Vector,
)
from bitlinear.backends.cpu.codegen.vectors import transposed
from bitlinear.backends.cpu.kernels.matrices import (
    MATRIX_ARGUMENTS,
    OUTPUT_ARGUMENTS,
    Layout,
    code_bytes,
    write_results,
)
from bitlinear.backends.cpu.kernels.quantize import Quantizer
from bitlinear.backends.cpu.memory import CACHE_LINE
from bitlinear.packing import TRITS_PER_BYTE

PANEL_ROWS = 32
LONGEST_SPAN = 128
FEATURE_MULTIPLE = 16

_LEVELS = Vector(I16, PANEL_ROWS)  # one cache line
_SLICE = 16  # inputs whose four tables are in the L1 cache together: a 32-bit word of codes
# A table is indexed by the byte itself, so it has holes. At this distance the entries of the four
# fall evenly on the cache's sets.
_TABLE_LINES = 179
_TABLES_BYTES = (3 * _TABLE_LINES + 256) * CACHE_LINE


def span_bytes(quantizer: Quantizer) -> int:
    """A panel is `[span, term]` of these: the integers, then the rows' scales."""
    return (2 * quantizer.span + 4) * PANEL_ROWS


def _slot(e: Emitter, job: Record, lane: Value) -> Value:
    """The output row of a lane of the panels, or -1 for padding.

    For experts `slots` lists these, sorted so that each panel has one expert. The input row is
    then `slot // top_k`, and the expert `choices[slot]`.
    """
    slot = Variable((lane < job.rows).select(lane, -1))
    with e.when(job.slots > 0):
        slot.value = e.load(job.slots + lane * 8, I64)
    return slot.value


@dataclass(frozen=True)
class FillPanels:
    """Transpose quantized rows. A task is one term of one span of a panel."""

    arguments: ClassVar = ("x", "panels", "rows", "slots", "top_k")

    quantizer: Quantizer

    def emit(self, e: Emitter, job: Record, scratch: Value, task: Value) -> None:
        quantizer, side = self.quantizer, 8
        term, span = task % quantizer.terms, task // quantizer.terms % quantizer.spans
        top = task // (quantizer.terms * quantizer.spans) * PANEL_ROWS
        target = job.panels + task * span_bytes(quantizer)
        for lane in e.range(0, PANEL_ROWS, side):
            rows = [_slot(e, job, top + lane + index).max(0) // job.top_k for index in range(side)]
            rows = [job.x + row * quantizer.row_bytes + term * quantizer.term_bytes for row in rows]
            for index, row in enumerate(rows):
                scale = e.load(row + quantizer.values_bytes + span * 4, F32)
                e.store(target + quantizer.span * CACHE_LINE + (lane + index) * 4, scale)
            for column in e.range(0, quantizer.span, side):
                offset = (span * quantizer.span + column) * 2
                square = transposed([e.load(row + offset, Vector(I16, side)) for row in rows])
                for index, vector in enumerate(square):
                    e.store(target + (column + index) * CACHE_LINE + lane * 2, vector)


@dataclass(frozen=True)
class TernaryGemm:
    """A task is one panel by `task_features` outputs."""

    arguments: ClassVar = (
        *MATRIX_ARGUMENTS,
        *OUTPUT_ARGUMENTS,
        "x",
        "rows",
        "task_features",
        "slots",
        "choices",
    )

    layout: Layout
    quantizer: Quantizer
    bias_dtype: torch.dtype | None

    def scratch_bytes(self, task_features: int) -> int:
        per_base = CACHE_LINE + self.quantizer.span // 2 + 4
        return _TABLES_BYTES + task_features * (4 * PANEL_ROWS + self.layout.bases * per_base)

    def emit(self, e: Emitter, job: Record, scratch: Value, task: Value) -> None:
        quantizer, size = self.quantizer, span_bytes(self.quantizer)
        panels = (job.rows + PANEL_ROWS - 1) // PANEL_ROWS
        panel, first = task % panels, task // panels * job.task_features
        count = job.task_features.min(
            job.out_features - first + FEATURE_MULTIPLE - 1 & -FEATURE_MULTIPLE
        )
        expert = Variable(e.constant(I64, 0))
        with e.when(job.slots > 0):
            expert.value = e.load(job.choices + _slot(e, job, panel * PANEL_ROWS) * 8, I64)
        top = expert.value * job.out_features
        rows = (top + first, top + job.out_features - 1)
        tile = _Tile(e, job, self.layout, quantizer.span, scratch, rows, count)
        for feature in e.range(0, count):
            floats.store(
                e, tile.totals, feature * PANEL_ROWS, e.constant(Vector(F32, PANEL_ROWS), 0.0)
            )
        for span in e.range(0, quantizer.spans):
            tile.read_codes(span * quantizer.span)
            for term in e.range(0, quantizer.terms):
                tile.add_span(
                    job.x + ((panel * quantizer.spans + span) * quantizer.terms + term) * size
                )
        self._write(e, job, scratch, tile, panel, first)

    def _write(
        self, e: Emitter, job: Record, scratch: Value, tile: "_Tile", panel: Value, first: Value
    ) -> None:
        """Transpose the totals back, a square at a time, through the tables' memory."""
        side, count = min(e.isa.lanes, 8), tile.count
        for lane in e.range(0, (job.rows - panel * PANEL_ROWS).min(PANEL_ROWS), side):
            for feature in e.range(0, count, side):
                starts = [(feature + index) * PANEL_ROWS + lane for index in range(side)]
                square = transposed([floats.load(e, tile.totals, start, side) for start in starts])
                for place, sums in enumerate(square):
                    floats.store(e, scratch, place * side, sums)
                for index in e.range(0, side):
                    row = _slot(e, job, panel * PANEL_ROWS + lane + index)
                    with e.when(row >= 0):
                        sums = floats.load(e, scratch, index * side, side)
                        write_results(e, job, self.bias_dtype, row, first + feature, sums)


class _Tile:
    """A task's scratch. Each base of each output is a `line` of its own, but for the totals."""

    def __init__(
        self,
        e: Emitter,
        job: Record,
        layout: Layout,
        span: int,
        scratch: Value,
        rows: tuple[Value, Value],
        count: Value,
    ) -> None:
        self.e, self.job, self.layout, self.span = e, job, layout, span
        self.first, self.last = rows  # of the matrix: where the tile starts, and may not pass
        self.count, self.lines = count, count * layout.bases
        self.tables = scratch
        self.totals = scratch + _TABLES_BYTES  # float32 [count, 32]
        self.sums = self.totals + count * PANEL_ROWS * 4  # int16 [lines, 32]
        self.offsets = self.sums + self.lines * CACHE_LINE  # into tables: int16 [slices, lines, 4]
        self.scales = self.offsets + self.lines * (span // 2)  # float32 [lines]

    def read_codes(self, column: Value) -> None:
        """Turn a span's codes into offsets, in the order in which they will be needed."""
        e, whole = self.e, self.layout.in_features // self.span * self.span
        with e.when(column < whole):
            self._read_codes(column, self.span)
        if whole < self.layout.in_features:
            with e.when(column >= whole):
                self._read_codes(column, self.layout.in_features - whole)

    def _read_codes(self, column: Value, inputs: int) -> None:
        e, job, layout, slices = self.e, self.job, self.layout, self.span // _SLICE
        for base in e.range(0, layout.bases):
            for feature in e.range(0, self.count, slices):
                line, words = base * self.count + feature, []
                for index in range(slices):
                    row = (self.first + feature + index).min(self.last)
                    codes = layout.codes_at(job, base, row) + column // TRITS_PER_BYTE
                    e.prefetch(codes + CACHE_LINE)
                    words.append(code_bytes(e, codes, inputs, self.span).bitcast(I32))
                    scale = layout.scale(e, layout.scales_at(job, base, row), column)
                    e.store(self.scales + (line + index) * 4, scale)
                for index, word in enumerate(transposed(words)):
                    offsets = word.bitcast(I8).convert("zext", I16) * CACHE_LINE
                    e.store(self.offsets + (self.lines * index + line) * 8, offsets)

    def add_span(self, x: Value) -> None:
        e, last = self.e, self.span // _SLICE - 1
        self._add_slice(x, e.constant(I64, 0), opens=True)
        for index in e.range(1, last):
            self._add_slice(x, index)
        self._fill_tables(x, e.constant(I64, last))
        x_scales = floats.load(e, x + self.span * CACHE_LINE, 0, PANEL_ROWS)
        for base in e.range(0, self.layout.bases):
            first = base * self.count
            offsets, earlier = (
                self.offsets + (self.lines * last + first) * 8,
                self.sums + first * CACHE_LINE,
            )
            for feature in e.range(0, self.count):
                sums = self._look_up(offsets + feature * 8) + e.load(
                    earlier + feature * CACHE_LINE, _LEVELS
                )
                total = floats.load(e, self.totals, feature * PANEL_ROWS, PANEL_ROWS)
                scale = e.load(self.scales + (first + feature) * 4, F32)
                total = e.multiply_add(sums.convert("sitofp", F32) * x_scales, scale, total)
                floats.store(e, self.totals, feature * PANEL_ROWS, total)

    def _add_slice(self, x: Value, index: Value, opens: bool = False) -> None:
        e, offsets = self.e, Variable(self.offsets + self.lines * index * 8)
        self._fill_tables(x, index)
        for first in e.range(self.sums, self.sums + self.lines * CACHE_LINE, 4 * CACHE_LINE):
            for line in range(4):
                sums, target = self._look_up(offsets.value + line * 8), first + line * CACHE_LINE
                e.store(target, sums if opens else sums + e.load(target, _LEVELS))
            offsets.value += 4 * 8

    def _look_up(self, offsets: Value) -> Value:
        e, entries = self.e, []
        for pair in range(2):
            word = e.load(offsets + pair * 4, I32)
            for table, offset in enumerate((word & 0xFFFF, word >> 16), 2 * pair):
                start = table * _TABLE_LINES * CACHE_LINE
                entries.append(e.load(self.tables + offset.convert("zext", I64) + start, _LEVELS))
        return (entries[0] + entries[1]) + (entries[2] + entries[3])

    def _fill_tables(self, x: Value, index: Value) -> None:
        e = self.e
        for table in e.range(0, 4):
            inputs = x + (index * _SLICE + table * 4) * CACHE_LINE
            a, b, c, d = (e.load(inputs + each * CACHE_LINE, _LEVELS) for each in range(4))
            for fourth in e.range(0, 3):
                trit = ((fourth & 1) - (fourth >> 1)).convert("trunc", I16)
                entries = {0: d * trit}
                for place, vector in ((16, c), (4, b), (1, a)):
                    entries = {
                        byte + code * place: value
                        for byte, total in entries.items()
                        for code, value in enumerate((total, total + vector, total - vector))
                    }
                target = self.tables + (table * _TABLE_LINES + 64 * fourth) * CACHE_LINE
                for byte, value in entries.items():
                    e.store(target + byte * CACHE_LINE, value)
