"""Activations as integers, for the ternary GEMV and GEMM.

A span of up to 256 float activations becomes int16 with one scale. The scale comes from a sum of
magnitudes, not from the largest: then no sum of those values times trits can leave 16 bits. For n
values to a sum the step is at most n / 32500 of their root mean square, so with n <= 128 the error
stays below that of rounding to bfloat16, outliers or not. A second *term* quantizes what the first
left over, which gives float32's accuracy.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from bitlinear.backends.base import INT8_FLOOR, INT8_LIMIT
from bitlinear.backends.cpu.codegen import floats, integers
from bitlinear.backends.cpu.codegen.emitter import (
    F32,
    I8,
    I16,
    I32,
    Emitter,
    Value,
    Variable,
    Vector,
)
from bitlinear.backends.cpu.codegen.vectors import LANES, joined, reduced
from bitlinear.backends.cpu.memory import whole_lines
from bitlinear.packing import TRITS_PER_BYTE, ceil_div

# Leaves room for rounding 128 values up, and for a signed low byte.
_SUM_LIMIT = 32500.0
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

    def emit(self, e: Emitter, row: Value, target: Value) -> None:
        """`row` is float32 with zeros up to a whole chunk, and is overwritten."""
        row_factor = self._int8_factor(e, row) if self.int8 else None
        for term in e.range(0, self.terms):
            values = target + term * self.term_bytes
            for chunk in e.range(0, self.chunks):
                spans = self._spans(e, row, values + self.values_bytes, chunk, row_factor)
                self._store(e, values + chunk * self.chunk_bytes, joined(list(spans)))

    def _spans(
        self, e: Emitter, row: Value, scales: Value, chunk: Value, row_factor: Value | None
    ) -> Iterator[Value]:
        count = self.chunk // self.span
        for span in (chunk * count + index for index in range(count)):
            x = floats.load(e, row, span * self.span, self.span)
            if row_factor is None:
                total = self._largest_sum(e.intrinsic("fabs", x)) + _SUM_FLOOR
                factor, scale = total.like(_SUM_LIMIT) / total, total * (1 / _SUM_LIMIT)
            else:
                factor, scale = row_factor, row_factor.like(1.0) / row_factor
            shifted = x * factor + floats.ROUNDER
            e.store(scales + span * 4, scale)
            if self.terms > 1:
                rest = e.multiply_add(shifted - floats.ROUNDER, scale * -1.0, x)
                floats.store(e, row, span * self.span, rest)
            yield shifted.bitcast(I32).convert("trunc", I16)

    def _largest_sum(self, magnitudes: Value) -> Value:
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


@dataclass(frozen=True)
class DigitQuantizer(Quantizer):
    """For the GEMV: integers as signed bytes, the digits, in the order of `integers.planes`.

    A chunk holds `[digit, step, plane]` vectors, high digit first, and last the lanes' sums of all
    the integers, negated. A step is the inputs of one vector of codes.
    """

    step: int

    @property
    def digits(self) -> int:
        return 1 if self.int8 else 2

    @property
    def chunk(self) -> int:
        return max(self.span, self.step)

    @property
    def chunk_bytes(self) -> int:
        return self.digits * self.chunk + self.step // TRITS_PER_BYTE

    def _largest_sum(self, magnitudes: Value) -> Value:
        """A 16-bit lane sums only eight adjacent inputs of each step, so the scale can be finer."""
        while magnitudes.lanes > self.step:
            magnitudes = magnitudes[: magnitudes.lanes // 2] + magnitudes[magnitudes.lanes // 2 :]
        for _ in range(3):
            magnitudes = magnitudes[::2] + magnitudes[1::2]
        return reduced(magnitudes.bitcast(I32), Value.max).bitcast(F32)

    def _store(self, e: Emitter, target: Value, levels: Value) -> None:
        sums, index = e.constant(integers.sums_type(e.isa), 0), 0
        for digit in (levels,) if self.int8 else (levels + 128 >> 8, levels):
            sums, narrow = sums << 8, digit.convert("trunc", I8)
            for start in range(0, self.chunk, self.step):
                for plane in range(TRITS_PER_BYTE):
                    vector = narrow[start + plane : start + self.step : TRITS_PER_BYTE]
                    e.store(target + index, vector)
                    sums = integers.dot(e, sums, vector.like(1), vector)
                    index += vector.lanes
        e.store(target + index, sums * -1)
