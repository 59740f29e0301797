"""Rearranging and reducing vectors, and elementary functions of them."""

import math
import operator
from collections.abc import Callable, Iterable, Sequence

from bitlinear.backends.cpu.codegen.emitter import F32, I32, Emitter, Value, Variable, Vector
from bitlinear.backends.cpu.codegen.floats import ROUNDER

# The lanes of a running sum, and the default length of `Emitter.runs`.
LANES = 16
_LN2_HIGH = 0.693359375  # so short that its product with an exponent is exact


def joined(parts: Sequence[Value]) -> Value:
    """A power of two of equal vectors, end to end."""
    while len(parts) > 1:
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [left.shuffle(range(2 * left.lanes), right) for left, right in pairs]
    return parts[0]


def transposed(rows: Sequence[Value]) -> Sequence[Value]:
    """Transpose a square, by interleaving its upper and lower rows log2(lanes) times."""
    lanes, half = len(rows), len(rows) // 2
    for _ in range(half.bit_length()):
        rows = [
            upper.shuffle((start + lane // 2 + lane % 2 * lanes for lane in range(lanes)), lower)
            for upper, lower in zip(rows[:half], rows[half:], strict=True)
            for start in (0, half)
        ]
    return rows


def sum_each(vectors: Sequence[Value]) -> Value:
    """One vector that holds the sum of each of a power of two of `vectors`."""
    count = len(vectors)
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [
            left.shuffle(range(0, 2 * left.lanes, 2), right)
            + left.shuffle(range(1, 2 * left.lanes, 2), right)
            for left, right in pairs
        ]
    sums = vectors[0]
    while sums.lanes > count:
        sums = sums[::2] + sums[1::2]
    return sums


def reduced(vector: Value, combine: Callable[[Value, Value], Value] = operator.add) -> Value:
    """Combine a power of two of lanes into a scalar."""
    while vector.lanes > 1:
        vector = combine(vector[: vector.lanes // 2], vector[vector.lanes // 2 :])
    return vector[0]


def sum_of(e: Emitter, vectors: Iterable[Value]) -> Value:
    """The sum of all lanes. `vectors` is a generator, which may emit a loop."""
    total = Variable(e.constant(Vector(F32, LANES), 0.0))
    for vector in vectors:
        total.value += vector.padded(LANES)
    return reduced(total.value)


def exp(e: Emitter, x: Value) -> Value:
    """Good to about two units in the last place. It is 0 below -87 and stops growing at 88."""
    clamped = (x > 88.0).select(x.like(88.0), x)
    shifted = e.multiply_add(clamped, 1 / math.log(2), ROUNDER)
    exponent = shifted - ROUNDER
    rest = e.multiply_add(exponent, -_LN2_HIGH, clamped)
    rest = e.multiply_add(exponent, _LN2_HIGH - math.log(2), rest)
    series = _polynomial(e, rest, [1 / math.factorial(power) for power in range(7)])
    return (x < -87.0).select(x.like(0.0), series * (shifted.bitcast(I32) + 127 << 23).bitcast(F32))


def sigmoid(e: Emitter, x: Value) -> Value:
    return x.like(1.0) / (exp(e, x * -1.0) + 1.0)


def silu(e: Emitter, x: Value) -> Value:
    return x / (exp(e, x * -1.0) + 1.0)


def softplus(e: Emitter, x: Value) -> Value:
    """`max(x, 0) + log(1 + y)` for `y = exp(-|x|)`, by the series of `2 * atanh(y / (2 + y))`."""
    small = exp(e, e.intrinsic("fabs", x) * -1.0)
    ratio = small / (small + 2.0)
    series = _polynomial(e, ratio * ratio, [2 / power for power in range(1, 16, 2)])
    return e.multiply_add(series, ratio, x.max(0.0))


def _polynomial(e: Emitter, x: Value, coefficients: Sequence[float]) -> Value:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = e.multiply_add(total, x, coefficient)
    return total
