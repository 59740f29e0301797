"""Activations as integers, for the GEMV and the GEMM.

A span of up to 256 float activations becomes int16 with one scale. The scale comes from a sum of
magnitudes, not from the largest: then no sum of those values times trits can leave 16 bits. For n
values to a sum the step is at most n / 32000 of their root mean square, so with n <= 128 the error
stays below that of rounding to bfloat16, outliers or not. A second *term* quantizes what the first
left over, which gives float32's accuracy.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from bitlinear.backends.base import INT8_FLOOR, INT8_LIMIT
from bitlinear.backends.cpu.codegen import floats
from bitlinear.backends.cpu.codegen.emitter import (
    F32,
    I16,
    I32,
    Emitter,
    Value,
    Variable,
    Vector,
)
from bitlinear.backends.cpu.codegen.vectors import LANES, joined, reduced
from bitlinear.backends.cpu.memory import whole_lines
from bitlinear.packing import ceil_div

# Leaves room for rounding every value up, and for splitting one into two bytes.
_SUM_LIMIT = 32000.0
_SUM_FLOOR = 1e-30


@dataclass(frozen=True)
class Quantizer:
    """A quantized row is, for each term, `values_bytes` of integers and then the spans' scales."""

    width: int
    span: int
    terms: int
    int8: bool  # BitNet's rule instead: int8 with one scale for the row

    @property
    def chunk(self) -> int:
        """The inputs that are handled together: a whole number of spans."""
        return self.span

    @property
    def chunk_bytes(self) -> int:
        return 2 * self.chunk

    @property
    def chunks(self) -> int:
        return ceil_div(self.width, self.chunk)

    @property
    def spans(self) -> int:
        return self.chunks * self.chunk // self.span

    @property
    def values_bytes(self) -> int:
        return self.chunks * self.chunk_bytes

    @property
    def term_bytes(self) -> int:
        return whole_lines(self.values_bytes + 4 * self.spans)

    @property
    def row_bytes(self) -> int:
        return self.terms * self.term_bytes

    def emit(self, e: Emitter, row: Value, target: Value, start: Value, count: int) -> None:
        """Quantize `count` values from `start`, which is the whole row for int8.

        `row` is float32 with zeros up to a whole chunk, and is overwritten.
        """
        first = start // self.chunk
        row_factor = self._int8_factor(e, row) if self.int8 else None
        for term in e.range(0, self.terms):
            values = target + term * self.term_bytes
            for chunk in e.range(first, first + ceil_div(count, self.chunk)):
                spans = self._spans(e, row, values + self.values_bytes, chunk, row_factor)
                self._store(e, values + chunk * self.chunk_bytes, joined(list(spans)))

    def _spans(
        self, e: Emitter, row: Value, scales: Value, chunk: Value, row_factor: Value | None
    ) -> Iterator[Value]:
        count = self.chunk // self.span
        for span in (chunk * count + index for index in range(count)):
            x = floats.load(e, row, span * self.span, self.span)
            if row_factor is None:
                total = self._bound(e.intrinsic("fabs", x)) + _SUM_FLOOR
                factor, scale = total.like(_SUM_LIMIT) / total, total * (1 / _SUM_LIMIT)
            else:
                factor, scale = row_factor, row_factor.like(1.0) / row_factor
            shifted = x * factor + floats.ROUNDER
            e.store(scales + span * 4, scale)
            if self.terms > 1:
                rest = e.multiply_add(shifted - floats.ROUNDER, scale * -1.0, x)
                floats.store(e, row, span * self.span, rest)
            yield shifted.bitcast(I32).convert("trunc", I16)

    def _bound(self, magnitudes: Value) -> Value:
        """The largest value that has to fit 16 bits."""
        return reduced(magnitudes)

    def _store(self, e: Emitter, target: Value, levels: Value) -> None:
        e.store(target, levels)

    def _int8_factor(self, e: Emitter, row: Value) -> Value:
        # Compared as integers, magnitudes keep their order and NaN comes out on top.
        largest = Variable(e.constant(Vector(F32, LANES), INT8_FLOOR).bitcast(I32))
        for index in e.range(0, self.width, LANES):
            bits = floats.load(e, row, index, LANES).bitcast(I32)
            largest.value = largest.value.max(bits & floats.MAGNITUDE)
        peak = reduced(largest.value, Value.max).bitcast(F32)
        return peak.like(1.0) / peak * INT8_LIMIT
