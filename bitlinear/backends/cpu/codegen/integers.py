"""Dot products of unsigned weight bytes with signed activation bytes, on each instruction set."""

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
    """Add each lane's products to that lane of `sums`. No weight is above 127."""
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
        name = "avx512.pmaddw.d.512" if e.isa.lanes == 16 else "avx2.pmadd.wd"
        sums = e.call(f"llvm.x86.{name}", Vector(I32, e.isa.lanes), sums, sums.like(1))
    elif sums.element == I16:
        pairs = sums.bitcast(I32)
        sums = (pairs << 16).shift_right_signed(16) + pairs.shift_right_signed(16)
    return sums.convert("sitofp", F32)


def planes(e: Emitter, codes: Value) -> list[Value]:
    """For a vector of code bytes: `1 - t` of every byte's first trit, of its second, and so on."""
    if "avx2" not in e.isa.features:
        words = one_minus_trits(codes.bitcast(I32))
        return [words >> shift & 0x03030303 for shift in (0, 2, 4, 6)]
    name = "avx512.pshuf.b.512" if e.isa.lanes == 16 else "avx2.pshuf.b"
    nibbles = [(codes.bitcast(I16) >> shift).bitcast(I8) & 0x0F for shift in (0, 4)]
    tables = [[(1, 0, 2, 1)[lane >> shift & 3] for lane in range(codes.lanes)] for shift in (0, 2)]
    return [
        e.call(f"llvm.x86.{name}", codes.type, codes.like(table), nibble)
        for nibble in nibbles
        for table in tables
    ]
