"""The GEMV's inner products: each way to lay out quantized activations, with its multiplication.

A *step* is the inputs of one vector of ternary codes. Its four *planes* are every byte's first
trit, its second, and so on. A lane of sums therefore covers 16 adjacent inputs, or 8 if of 16 bits.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from bitlinear.backends.cpu.codegen import floats, integers
from bitlinear.backends.cpu.codegen.emitter import F32, I8, I16, I32, Emitter, Value, Vector
from bitlinear.backends.cpu.codegen.vectors import reduced
from bitlinear.backends.cpu.kernels.matrices import code_bytes
from bitlinear.backends.cpu.kernels.quantize import Quantizer
from bitlinear.packing import TRITS_PER_BYTE

# The span within the chunk that each 32-bit lane belongs to, and each weight row's sums.
Sums = tuple[list[int], list[Value]]


@dataclass(frozen=True)
class DotQuantizer(Quantizer):
    sign: ClassVar[float] = 1.0  # of the sums

    def dot(self, e: Emitter, x: Value, codes: Sequence[Value], count: int) -> Iterator[Sums]:
        """Multiply the chunk at `x` by the `count` weights at each of `codes`."""
        raise NotImplementedError

    def _bound(self, magnitudes: Value) -> Value:
        # Compared as integers, magnitudes keep their order and NaN comes out on top.
        return reduced(magnitudes.bitcast(I32), Value.max).bitcast(F32)


@dataclass(frozen=True)
class WordDots(DotQuantizer):
    """For an int8 matrix: its codes are widened to int16."""

    @property
    def chunk(self) -> int:
        return 2 * self.span

    def dot(self, e: Emitter, x: Value, codes: Sequence[Value], count: int) -> Iterator[Sums]:
        lanes = 2 * e.isa.lanes
        for first in range(0, count, self.span):
            sums = [e.constant(Vector(I32, e.isa.lanes), 0)] * len(codes)
            for start in range(first, min(first + self.span, count), lanes):
                inputs = e.load(x + 2 * start, Vector(I16, lanes))
                for index, address in enumerate(codes):
                    weights = e.load(address + start, Vector(I8, min(lanes, count - start)))
                    sums[index] += integers.add_pairs(
                        e, weights.padded(lanes).convert("sext", I16), inputs
                    )
            yield [first // self.span] * e.isa.lanes, sums


@dataclass(frozen=True)
class _TernaryDots(DotQuantizer):
    """A chunk starts with `parts` bytes for each input, as vectors `[part, step, plane]`."""

    step: int

    @property
    def chunk(self) -> int:
        return max(self.span, self.step)

    def _bound(self, magnitudes: Value) -> Value:
        """Only the sums within a 16-bit lane have to fit, so the scale can be finer."""
        while magnitudes.lanes > self.step:
            magnitudes = magnitudes[: magnitudes.lanes // 2] + magnitudes[magnitudes.lanes // 2 :]
        for _ in range(3):
            magnitudes = magnitudes[::2] + magnitudes[1::2]
        return super()._bound(magnitudes)

    def _store_part(self, e: Emitter, target: Value, part: int, values: Value) -> list[Value]:
        narrow = values.convert("trunc", I8)
        vectors = [
            narrow[start + plane : start + self.step : TRITS_PER_BYTE]
            for start in range(0, self.chunk, self.step)
            for plane in range(TRITS_PER_BYTE)
        ]
        for index, vector in enumerate(vectors):
            e.store(target + (part * self.chunk + index * vector.lanes), vector)
        return vectors

    def _planes(
        self, e: Emitter, x: Value, codes: Sequence[Value], count: int, parts: int
    ) -> Iterator[tuple[list[Value], list[Value]]]:
        """Each plane's parts of the activations, and its weights in each row."""
        kind = Vector(I8, self.step // TRITS_PER_BYTE)
        for start in range(0, count, self.step):
            used = min(self.step, count - start)
            rows = [
                code_bytes(e, each + start // TRITS_PER_BYTE, used, self.step) for each in codes
            ]
            for plane, weights in enumerate(
                zip(*(self._unpack(e, row) for row in rows), strict=True)
            ):
                first = x + (start + plane * kind.count)
                yield (
                    [e.load(first + part * self.chunk, kind) for part in range(parts)],
                    list(weights),
                )

    def _unpack(self, e: Emitter, codes: Value) -> Iterator[Value]:
        raise NotImplementedError

    def _lane_spans(self, e: Emitter, count: int) -> list[int]:
        return [min(16 * lane, count - 1) // self.span for lane in range(e.isa.lanes)]


@dataclass(frozen=True)
class DigitDots(_TernaryDots):
    """An activation is one or two signed bytes, the high one first. A trit `t` is the unsigned
    `1 - t`, so the chunk ends with what takes the lanes' sums of the activations off again."""

    sign: ClassVar[float] = -1.0

    @property
    def digits(self) -> int:
        return 1 if self.int8 else 2

    @property
    def chunk_bytes(self) -> int:
        return self.digits * self.chunk + self.step // TRITS_PER_BYTE

    def dot(self, e: Emitter, x: Value, codes: Sequence[Value], count: int) -> Iterator[Sums]:
        offset = e.load(x + self.digits * self.chunk, integers.sums_type(e.isa))
        sums = [[offset.like(0)] * (self.digits - 1) + [offset] for _ in codes]
        for digits, planes in self._planes(e, x, codes, count, self.digits):
            for row, plane in zip(sums, planes, strict=True):
                row[:] = (
                    e.pinned(integers.dot(e, part, plane, digit))
                    for part, digit in zip(row, digits, strict=True)
                )
        # Sixteen-bit sums wrap on the way, but the scale sees to it that the result fits.
        yield (
            self._lane_spans(e, count),
            [row[0] if self.int8 else (row[0] << 8) + row[1] for row in sums],
        )

    def _store(self, e: Emitter, target: Value, levels: Value) -> None:
        sums = e.constant(integers.sums_type(e.isa), 0)
        for part, digit in enumerate((levels,) if self.int8 else (levels + 128 >> 8, levels)):
            sums <<= 8
            for vector in self._store_part(e, target, part, digit):
                sums = integers.dot(e, sums, vector.like(1), vector)
        e.store(target + self.digits * self.chunk, sums * -1)

    def _unpack(self, e: Emitter, codes: Value) -> Iterator[Value]:
        if "gfni" in e.isa.features:
            # `1 - t` is affine in the code's bits: its high bit, and 1 plus the sum of both.
            name, one = "llvm.x86.vgf2p8affineqb.512", e.constant(I8, 1)
            for shift in (0, 2, 4, 6):
                matrix = codes.like([0, 0, 0, 0, 0, 0, 2 << shift, 3 << shift] * 8)
                yield e.call(name, codes.type, codes, matrix, one)
        elif "avx2" in e.isa.features:
            for shift in (0, 4):
                nibbles = (codes.bitcast(I16) >> shift).bitcast(I8) & 0x0F
                yield from _trits_of(e, nibbles, (1, 0, 2, 1))
        else:
            words = integers.one_minus_trits(codes.bitcast(I32))
            yield from (words >> shift & 0x03030303 for shift in (0, 2, 4, 6))


@dataclass(frozen=True)
class FactorDots(_TernaryDots):
    """For AVX2 without VNNI, whose multiplier is the bottleneck. An activation is an unsigned byte
    times a signed one, to which the trit gives its sign: one multiplication instead of two. The
    unsigned factor is above 127 unless the other is 1, so it keeps the 8 bits of a bfloat16."""

    def dot(self, e: Emitter, x: Value, codes: Sequence[Value], count: int) -> Iterator[Sums]:
        sums = [e.constant(integers.sums_type(e.isa), 0)] * len(codes)
        for (unsigned, signed), planes in self._planes(e, x, codes, count, 2):
            for index, plane in enumerate(planes):
                product = e.call("llvm.x86.avx2.psign.b", signed.type, signed, plane)
                sums[index] = e.pinned(integers.dot(e, sums[index], unsigned, product))
        yield self._lane_spans(e, count), sums

    def _store(self, e: Emitter, target: Value, levels: Value) -> None:
        magnitudes = e.intrinsic("fabs", levels.convert("sitofp", F32))
        divisors = e.multiply_add(magnitudes, 1 / 255, 0.501) + floats.ROUNDER
        unsigned = magnitudes / (divisors - floats.ROUNDER) + floats.ROUNDER
        signed = divisors.bitcast(I32).convert("trunc", I16)
        self._store_part(e, target, 0, unsigned.bitcast(I32))
        self._store_part(e, target, 1, (levels < 0).select(signed * -1, signed))

    def _unpack(self, e: Emitter, codes: Value) -> Iterator[Value]:
        """Bytes with the trit's sign, which a code has if it is alone at the top."""
        yield from _trits_of(e, codes & 0x0F, (0, 1, -1, 0))
        yield (codes.bitcast(I16) << 2).bitcast(I8) & 0xC0
        yield codes & 0xC0


def _trits_of(e: Emitter, nibbles: Value, by_code: tuple[int, ...]) -> Iterator[Value]:
    for shift in (0, 2):
        yield integers.by_nibble(e, [by_code[nibble >> shift & 3] for nibble in range(16)], nibbles)
