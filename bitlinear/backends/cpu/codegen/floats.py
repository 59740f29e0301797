"""Move runs of float16, bfloat16 or float32 values to and from float32 vectors.

The conversions need only integer instructions, which every CPU has. All round to nearest even.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from bitlinear.backends.cpu.codegen.emitter import F16, F32, I8, I16, I32, Emitter, Value, Vector

MAGNITUDE = 0x7FFFFFFF
INFINITY = 0x7F800000
# Adding this to a small float32 rounds it to nearest even, and leaves the integer in the low bits.
ROUNDER = 1.5 * 2**23

_LANES = 16
_HALF_REBIAS = (127 - 15) << 23
_HALF_MIN_NORMAL = _HALF_REBIAS + (1 << 23)


def _to_bfloat16(values: Value) -> Value:
    bits = values.bitcast(I32)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return (bits & MAGNITUDE < INFINITY + 1).select(rounded, 0x7FC0)


def _to_float16(values: Value) -> Value:
    bits = values.bitcast(I32)
    size = bits & MAGNITUDE
    normal = ((size - _HALF_REBIAS + 0xFFF + (size >> 13 & 1)) >> 13).min(0x7C00)
    # Next to 0.5, float32 values are one float16 subnormal apart, so the addition rounds for us.
    subnormal = (size.bitcast(F32) + 0.5).bitcast(I32) & 0x7FF
    half = (size < _HALF_MIN_NORMAL).select(subnormal, normal)
    return (size < INFINITY + 1).select(half | bits >> 16 & 0x8000, 0x7E00)


def _from_float16(half: Value) -> Value:
    size = half & 0x7FFF
    normal = (size << 13) + _HALF_REBIAS
    subnormal = (size.convert("sitofp", F32) * 2.0**-24).bitcast(I32)
    bits = (size < 0x400).select(subnormal, (size < 0x7C00).select(normal, normal | INFINITY))
    return (bits | (half & 0x8000) << 16).bitcast(F32)


class _Format(NamedTuple):
    stored: Any
    to_float32: Callable[[Value], Value]
    from_float32: Callable[[Value], Value]


_FORMATS = {
    torch.float16: _Format(I16, _from_float16, _to_float16),
    torch.bfloat16: _Format(I16, lambda bits: (bits << 16).bitcast(F32), _to_bfloat16),
    torch.float32: _Format(I32, lambda bits: bits.bitcast(F32), lambda values: values.bitcast(I32)),
}
# Kernels learn their dtypes at run time, as these numbers, so that one build serves them all.
DTYPE_CODES = {dtype: code for code, dtype in enumerate(_FORMATS)}


def load(
    e: Emitter, array: Value, index: Value | int, lanes: int, dtype: torch.dtype = torch.float32
) -> Value:
    """`array[index:index + lanes]` as float32, for a dtype known at compile time, or int8."""
    address = array + index * dtype.itemsize
    if dtype == torch.int8:
        return e.load(address, Vector(I8, lanes)).convert("sitofp", F32)
    if dtype == torch.float16 and e.isa.features:
        return e.load(address, Vector(F16, lanes)).convert("fpext", F32)
    form = _FORMATS[dtype]
    return form.to_float32(e.load(address, Vector(form.stored, lanes)).convert("zext", I32))


def store(
    e: Emitter, array: Value, index: Value | int, values: Value, dtype: torch.dtype = torch.float32
) -> None:
    e.store(array + index * dtype.itemsize, narrowed(values, dtype))


def narrowed(values: Value, dtype: torch.dtype) -> Value:
    """The bits of a float32 vector in `dtype`, as integers."""
    form = _FORMATS[dtype]
    return form.from_float32(values).convert("trunc", form.stored)


def read(
    e: Emitter, target: Value, tensor: Value, dtype: Value, start: Value, count: Value
) -> None:
    """Widen `tensor[start:start + count]` into `target`, with zeros up to a multiple of 16."""
    for form, size in _each_format(e, dtype):
        source, kind = tensor + start * size, Vector(form.stored, _LANES)
        whole = count & -_LANES
        for index in e.range(0, whole, _LANES):
            e.prefetch(source + (index + count) * size)  # the next run is usually wanted next
            bits = e.load(source + index * size, kind).convert("zext", I32)
            e.store(target + index * 4, form.to_float32(bits))
        with e.when(whole < count):
            tail = e.address_of(e.constant(kind, 0))
            e.copy(tail, source + whole * size, (count - whole) * size)
            e.store(target + whole * 4, form.to_float32(e.load(tail, kind).convert("zext", I32)))


def write(
    e: Emitter,
    tensor: Value,
    dtype: Value,
    start: Value,
    count: Value,
    values_at: Callable[[Value, Any], Value],
) -> None:
    """Fill `tensor[start:start + count]`. `values_at(index, type)` gives a vector of float32."""
    for form, size in _each_format(e, dtype):
        for index in e.range(0, count, _LANES):
            bits = form.from_float32(values_at(index, Vector(F32, _LANES)))
            bits, target = bits.convert("trunc", form.stored), tensor + (start + index) * size
            with e.when(count - index > _LANES - 1):
                e.store(target, bits)
            with e.when(count - index < _LANES):
                e.copy(target, e.address_of(bits), (count - index) * size)


def _each_format(e: Emitter, dtype: Value) -> Iterator[tuple[_Format, int]]:
    """Emit the caller's loop body once for each format, under a test of `dtype`."""
    for candidate, form in _FORMATS.items():
        with e.when(dtype.equals(DTYPE_CODES[candidate])):
            yield form, candidate.itemsize
