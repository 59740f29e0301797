"""The three ways to multiply: in float32, in bfloat16 pairs, or in int8 quadruples.

All work on blocks of 64 inputs, the smallest group. A block's codes are four 32-bit words of 16
codes each. They are repeated across a vector; shifting each lane by its own amount and masking then
leaves one, two or four ready weights in every lane. With `n` weights to a word, word `w` of a block
holds the inputs

    16 * (w % 4) + w // 4 + slot * 16 // n,    slot = 0 .. n - 1,

and the activations are arranged in that order once a call.
"""

from collections.abc import Iterator

from bitlinear.backends.base import INT8_FLOOR, INT8_LIMIT
from bitlinear.backends.cpu.codegen import floats, integers
from bitlinear.backends.cpu.codegen.emitter import (
    F32,
    I16,
    I32,
    Emitter,
    Value,
    Variable,
    Vector,
)
from bitlinear.backends.cpu.instruction_sets import InstructionSet
from bitlinear.packing import GROUP_MULTIPLE, TRITS_PER_BYTE

BLOCK = GROUP_MULTIPLE
BLOCK_BYTES = BLOCK // TRITS_PER_BYTE


class Float32:
    """Code 10 is rewritten as 11. At the top of a float, 01 and 11 then read as +2.0 and -2.0."""

    per_word = 1
    # The longest run of dot products into one partial sum. Short runs keep rounding error small.
    max_steps = 128
    # What a zero trit dequantizes to. Its share of a partial sum has to be taken off again.
    zero_point = 0

    def __init__(self, isa: InstructionSet) -> None:
        self.isa, self.lanes, self.registers = isa, isa.lanes, isa.registers
        self.words, self.floats = Vector(I32, isa.lanes), Vector(F32, isa.lanes)
        self.partial_type = self.floats
        self.block_words = BLOCK // self.per_word

    def dequantize(self, e: Emitter, address: Value) -> Iterator[Value]:
        """The weights of the block whose codes are at `address`, as vectors of words."""
        codes = e.load(address, Vector(I32, 4)).shuffle(lane % 4 for lane in range(self.lanes))
        codes = self._recode(codes)
        for first in range(0, self.block_words, self.lanes):
            yield self._isolate(codes, [2 * ((first + lane) // 4) for lane in range(self.lanes)])

    def dot(self, e: Emitter, partial: Value, weights: Value, inputs: Value) -> Value:
        """Add each lane's products to that lane of `partial`."""
        return e.multiply_add(weights.bitcast(F32), inputs.bitcast(F32), partial)

    def to_floats(self, e: Emitter, partial: Value) -> Value:
        return partial

    def from_floats(self, e: Emitter, weights: list[Value]) -> list[Value]:
        """A block of float32 weights, in Float32's order, as this arithmetic's words."""
        return weights

    def arrange(self, e: Emitter, row: Value, blocks: Value) -> Value:
        """Turn a row of float32 into words, in place. Returns what to divide its results by."""
        for block in e.range(0, blocks):
            bits = e.load(row + block * BLOCK * 4, Vector(I32, BLOCK))
            self._store_block(e, row, block, bits >> 32 - 32 // self.per_word)
        return e.constant(F32, 2.0)

    def _store_block(self, e: Emitter, row: Value, block: Value, values: Value) -> None:
        inputs = [16 * (word % 4) + word // 4 for word in range(self.block_words)]
        words = values.shuffle(inputs)
        for slot in range(1, self.per_word):
            later = values.shuffle(first + slot * 16 // self.per_word for first in inputs)
            words |= later << slot * 32 // self.per_word
        e.store(row + block * self.block_words * 4, words)

    def _recode(self, codes: Value) -> Value:
        return codes | codes >> 1 & integers.LOW_BITS

    def _isolate(self, codes: Value, positions: list[int]) -> Value:
        return codes << [30 - position for position in positions] & 0xC0000000


class Bfloat16(Float32):
    """Exact products of bfloat16 pairs, summed in float32. Needs AVX-512 BF16."""

    per_word = 2

    def dot(self, e: Emitter, partial: Value, weights: Value, inputs: Value) -> Value:
        return e.call("llvm.x86.avx512bf16.dpbf16ps.512", self.floats, partial, inputs, weights)

    def from_floats(self, e: Emitter, weights: list[Value]) -> list[Value]:
        name, halves = "llvm.x86.avx512bf16.cvtne2ps2bf16.512", Vector(I16, 32)
        interleaved = [lane // 2 + lane % 2 * 16 for lane in range(32)]
        pairs = zip(weights[:2], weights[2:], strict=True)
        return [e.call(name, halves, high, low).shuffle(interleaved) for low, high in pairs]

    def _isolate(self, codes: Value, positions: list[int]) -> Value:
        return codes << [14 - position for position in positions] & 0xC000C000


class Int8(Float32):
    """x86 multiplies unsigned by signed bytes, so a trit `t` dequantizes to `1 - t`."""

    per_word = 4
    zero_point = 0x01010101

    def __init__(self, isa: InstructionSet) -> None:
        super().__init__(isa)
        # 16-bit sums may wrap, but less the zero point's share they fit: max_steps * 2 * 127.
        self.partial_type = integers.sums_type(isa)
        if not isa.features:
            self.registers //= 2  # the portable `dot` needs the rest to split bytes

    def dot(self, e: Emitter, partial: Value, weights: Value, inputs: Value) -> Value:
        return integers.dot(e, partial, weights, inputs)

    def to_floats(self, e: Emitter, partial: Value) -> Value:
        return integers.to_floats(e, partial)

    def arrange(self, e: Emitter, row: Value, blocks: Value) -> Value:
        # Compared as integers, magnitudes keep their order and NaN comes out on top.
        largest = Variable(e.constant(self.floats, INT8_FLOOR).bitcast(I32))
        for index in e.range(0, blocks * BLOCK, self.lanes):
            magnitudes = e.load(row + index * 4, self.words) & floats.MAGNITUDE
            largest.value = largest.value.max(magnitudes)
        peak = e.call(f"llvm.vector.reduce.smax.v{self.lanes}i32", I32, largest.value)
        factor = e.constant(F32, 1.0) / peak.bitcast(F32) * INT8_LIMIT
        for block in e.range(0, blocks):
            rounded = e.load(row + block * BLOCK * 4, Vector(F32, BLOCK)) * factor + floats.ROUNDER
            self._store_block(e, row, block, rounded.bitcast(I32) & 0xFF)
        return (peak < floats.INFINITY).select(factor * -1.0, float("nan"))

    def _recode(self, codes: Value) -> Value:
        return integers.one_minus_trits(codes)

    def _isolate(self, codes: Value, positions: list[int]) -> Value:
        return codes >> positions & 0x03030303


Arithmetic = Float32 | Bfloat16 | Int8
