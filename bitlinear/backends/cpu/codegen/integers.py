"""Integer dot products, on each instruction set."""

from typing import Any

from bitlinear.backends.cpu.codegen.emitter import F32, I8, I16, I32, Emitter, Value, Vector
from bitlinear.backends.cpu.instruction_sets import InstructionSet

LOW_BITS = 0x55555555


def one_minus_trits(codes: Value) -> Value:
    """Words of codes, with each trit `t` rewritten as the unsigned `1 - t`."""
    return codes ^ (codes >> 1 & LOW_BITS ^ LOW_BITS)


def sums_type(isa: InstructionSet) -> Any:
    """VNNI and `sdot` add four products to a 32-bit lane; the others add two to a 16-bit one."""
    wide = any(feature.endswith(("vnni", "dotprod")) for feature in isa.features)
    return Vector(I32, isa.lanes) if wide else Vector(I16, 2 * isa.lanes)


def dot(e: Emitter, sums: Value, weights: Value, inputs: Value) -> Value:
    """Add each lane's products of unsigned `weights` and signed `inputs` to that lane of `sums`.

    On ARM no weight may be above 127.
    """
    isa, operands = e.isa, (weights.bitcast(I8), inputs.bitcast(I8))
    if "dotprod" in isa.features:
        return e.call("llvm.aarch64.neon.sdot.v4i32.v16i8", sums.type, sums, *operands)
    if sums.element == I32:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * isa.lanes}"
        return e.call(name, sums.type, sums, weights.bitcast(I32), inputs.bitcast(I32))
    if isa.features:
        name = "avx512.pmaddubs.w.512" if isa.lanes == 16 else "avx2.pmadd.ub.sw"
        return sums + e.call(f"llvm.x86.{name}", sums.type, *operands)
    weights, inputs = weights.bitcast(I16), inputs.bitcast(I16)
    sums += (weights & 0xFF) * (inputs << 8).shift_right_signed(8)
    return sums + (weights >> 8) * inputs.shift_right_signed(8)


def to_floats(e: Emitter, sums: Value) -> Value:
    """One float32 for each 32-bit lane."""
    if sums.element == I16 and e.isa.features:
        sums = add_pairs(e, sums, sums.like(1))
    elif sums.element == I16:
        pairs = sums.bitcast(I32)
        sums = (pairs << 16).shift_right_signed(16) + pairs.shift_right_signed(16)
    return sums.convert("sitofp", F32)


def add_pairs(e: Emitter, left: Value, right: Value) -> Value:
    """The products of two vectors of int16, two to a 32-bit lane. On x86 those are adjacent."""
    if "avx2" in e.isa.features:
        name = "avx512.pmaddw.d.512" if e.isa.lanes == 16 else "avx2.pmadd.wd"
        return e.call(f"llvm.x86.{name}", Vector(I32, e.isa.lanes), left, right)
    products = left.convert("sext", I32) * right.convert("sext", I32)
    return products[: e.isa.lanes] + products[e.isa.lanes :]


def by_nibble(e: Emitter, table: list[int], nibbles: Value) -> Value:
    """The entry of each byte in a table of 16. For x86."""
    name = "avx512.pshuf.b.512" if e.isa.lanes == 16 else "avx2.pshuf.b"
    entries = nibbles.like(table * (nibbles.lanes // 16))
    return e.call(f"llvm.x86.{name}", nibbles.type, entries, nibbles)
