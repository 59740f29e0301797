"""Kernels on rows of activations: the work before a GEMM, rotation and lookup."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import torch

from bitlinear.backends.cpu.codegen import floats
from bitlinear.backends.cpu.codegen.emitter import (
    F32,
    I64,
    Emitter,
    Record,
    Value,
    Variable,
    Vector,
)
from bitlinear.backends.cpu.codegen.vectors import LANES, exp, reduced, silu, sum_of
from bitlinear.backends.cpu.kernels.matrices import MATRIX_ARGUMENTS, Layout
from bitlinear.backends.cpu.kernels.quantize import Quantizer
from bitlinear.backends.decoder import Gate, Norm

_LONGEST_CHUNK = 256  # of any quantizer


def row_scratch_bytes(width: int) -> int:
    return (width + _LONGEST_CHUNK) * 4


@dataclass(frozen=True)
class RmsNorm:
    """What a kernel needs to know of a Norm, apart from its weight's address."""

    dtype: torch.dtype
    eps: float
    offset: float

    @classmethod
    def of(cls, norm: Norm) -> "RmsNorm":
        return cls(norm.weight.dtype, norm.eps, norm.offset)

    def apply(self, e: Emitter, source: Value, target: Value, width: int, weight: Value) -> None:
        root = e.intrinsic("sqrt", sum_of_squares(e, source, width) * (1 / width) + self.eps)
        factor = root.like(1.0) / root
        for index, lanes in e.runs(width):
            gain = floats.load(e, weight, index, lanes, self.dtype)
            gain = gain + self.offset if self.offset else gain
            floats.store(e, target, index, floats.load(e, source, index, lanes) * factor * gain)


def sum_of_squares(e: Emitter, row: Value, width: int) -> Value:
    values = (floats.load(e, row, index, lanes) for index, lanes in e.runs(width))
    return sum_of(e, (each * each for each in values))


def softmax(e: Emitter, scores: Value, count: Value) -> None:
    """In place. The vector that follows the scores is overwritten."""
    lowest = e.constant(Vector(F32, LANES), -math.inf)
    floats.store(e, scores, count, lowest)
    largest = Variable(lowest)
    for index in e.range(0, count, LANES):
        largest.value = largest.value.max(floats.load(e, scores, index, LANES))
    peak = reduced(largest.value, Value.max)

    def weights() -> Iterator[Value]:
        for index in e.range(0, count, LANES):
            vector = exp(e, floats.load(e, scores, index, LANES) - peak)
            floats.store(e, scores, index, vector)
            yield vector

    factor = peak.like(1.0) / sum_of(e, weights())
    for index in e.range(0, count, LANES):
        floats.store(e, scores, index, floats.load(e, scores, index, LANES) * factor)


def rotate(e: Emitter, row: Value, width: int, block: int, signs: Value, inverse: bool) -> None:
    """The Hadamard transform of a float32 row, in place."""

    def signed(values: Value, index: Value) -> Value:
        return values * floats.load(e, signs, index, values.lanes, torch.int8)

    inner = min(block, 64)  # these butterflies stay in registers
    for index, lanes in e.runs(width, max(inner, LANES)):
        values = floats.load(e, row, index, lanes) * block**-0.5
        values = values if inverse else signed(values, index)
        for bit in (1 << stage for stage in range(inner.bit_length() - 1)):
            flips = [-1.0 if lane & bit else 1.0 for lane in range(lanes)]
            values = e.multiply_add(
                values, flips, values.shuffle(lane ^ bit for lane in range(lanes))
            )
        floats.store(e, row, index, values)
    distance = inner
    while distance < block:
        radix = min(block // distance, 4)
        for start in e.range(0, width, radix * distance):
            for index in e.range(start, start + distance, LANES):
                places = [index + part * distance for part in range(radix)]
                parts = [floats.load(e, row, place, LANES) for place in places]
                for _ in range(radix.bit_length() - 1):
                    pairs = list(zip(parts[::2], parts[1::2], strict=True))
                    parts = [a + b for a, b in pairs] + [a - b for a, b in pairs]
                for place, part in zip(places, parts, strict=True):
                    floats.store(e, row, place, part)
        distance *= radix
    if inverse:
        for index, lanes in e.runs(width):
            floats.store(e, row, index, signed(floats.load(e, row, index, lanes), index))


@dataclass(frozen=True)
class Prepare:
    """`quantize(rotate(norms(gate(x) * up)))`, each step if asked for. Input is float32."""

    arguments: ClassVar = ("x", "up", "stride", "first_norm", "second_norm", "signs", "out")

    width: int
    gate: Gate | None
    norms: tuple[RmsNorm, ...]
    rotation_block: int  # 0 for none
    quantizer: Quantizer | None  # without one, the output is float32

    @property
    def task_width(self) -> int:
        """Unless a step needs the whole row, threads share it, each where it has just written."""
        part = max(_LONGEST_CHUNK, self.rotation_block)
        whole = self.norms or self.width % part or (self.quantizer and self.quantizer.int8)
        return self.width if whole else part

    def emit(self, e: Emitter, job: Record, scratch: Value, task: Value) -> None:
        width, quantizer, parts = self.task_width, self.quantizer, self.width // self.task_width
        row, start = task // parts, task % parts * width
        part = scratch if quantizer else job.out + task * width * 4
        for index, lanes in e.runs(width):
            values = floats.load(e, job.x, row * job.stride + start + index, lanes)
            if self.gate:
                positive = (values < 0.0).select(values.like(0.0), values)
                values = silu(e, values) if self.gate == "silu" else positive * positive
                values *= floats.load(e, job.up, row * job.stride + start + index, lanes)
            floats.store(e, part, index, values)
        for norm, weight in zip(self.norms, (job.first_norm, job.second_norm), strict=False):
            norm.apply(e, part, part, width, weight)
        if self.rotation_block:
            rotate(e, part, width, self.rotation_block, job.signs + start, inverse=False)
        if quantizer:
            if padding := -width % quantizer.chunk:
                floats.store(e, part, width, e.constant(Vector(F32, padding), 0.0))
            quantizer.emit(e, part - start * 4, job.out + row * quantizer.row_bytes, start, width)


@dataclass(frozen=True)
class Lookup:
    """`out[task] = rotate(matrix[ids[task]]) * factor`. Without `ids`, the row is `task`.

    Activations count as a dense matrix, so this is also the Hadamard transform on its own.
    """

    arguments: ClassVar = (*MATRIX_ARGUMENTS, "ids", "signs", "factor", "out")

    layout: Layout
    dtype: torch.dtype  # of the output
    rotation_block: int = 0
    inverse: bool = True

    def emit(self, e: Emitter, job: Record, scratch: Value, task: Value) -> None:
        width, row = self.layout.in_features, Variable(task)
        with e.when(job.ids > 0):
            row.value = e.load(job.ids + task * 8, I64).max(0).min(job.height - 1)
        for index, lanes in e.runs(width):
            floats.store(e, scratch, index, self.layout.weights(e, job, row.value, index, lanes))
        if self.rotation_block:
            rotate(e, scratch, width, self.rotation_block, job.signs, self.inverse)
        factor = e.load(job.address_of("factor"), F32)
        for index, lanes in e.runs(width):
            values = floats.load(e, scratch, index, lanes) * factor
            floats.store(e, job.out, task * width + index, values, self.dtype)
