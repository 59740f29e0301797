"""Causal attention over a KV cache, for prompts and new tokens alike.

Values are `[sequence, kv head, position, size]`. Keys are the same but transposed within each tile
of positions, so that both products are sums of rows and need no reduction across lanes.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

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
from bitlinear.backends.cpu.codegen.vectors import LANES, sigmoid
from bitlinear.backends.cpu.kernels.rows import RmsNorm, softmax
from bitlinear.backends.cpu.memory import CACHE_LINE

KEY_TILE = 64  # positions

# Each sequence has `width` rows from position `starts`, of which `lengths` are not padding.
_ARGUMENTS = ("keys", "values", "capacity", "angles", "norm", "starts", "lengths", "width")
_PREFETCH_BYTES = 2048


@dataclass(frozen=True)
class Heads:
    queries: int
    kv_heads: int
    size: int
    rope_size: int
    dtype: torch.dtype  # of the KV cache


class _Token(NamedTuple):
    position: Value
    keys: Value  # the addresses of its sequence's head
    values: Value


def _unless_padding(
    e: Emitter, job: Record, heads: Heads, row: Value, kv_head: Value
) -> Iterator[_Token]:
    sequence, index = row // job.width, row % job.width
    with e.when(index < e.load(job.lengths + sequence * 8, I64)):
        head = (
            (sequence * heads.kv_heads + kv_head) * job.capacity * heads.size * heads.dtype.itemsize
        )
        position = e.load(job.starts + sequence * 8, I64) + index
        with e.when((position >= 0) & (position < job.capacity)):
            yield _Token(position, job.keys + head, job.values + head)


def _norm_and_rope(
    e: Emitter,
    job: Record,
    heads: Heads,
    norm: RmsNorm | None,
    source: Value,
    target: Value,
    position: Value,
) -> None:
    if norm:
        norm.apply(e, source, target, heads.size, job.norm)
    else:
        for index, lanes in e.runs(heads.size):
            floats.store(e, target, index, floats.load(e, source, index, lanes))
    half, angles = heads.rope_size // 2, job.angles + position * heads.rope_size * 4
    for index, lanes in e.runs(half):
        low, high, cosine, sine = (
            floats.load(e, array, index + start, lanes)
            for array in (target, angles)
            for start in (0, half)
        )
        floats.store(e, target, index, low * cosine - high * sine)
        floats.store(e, target, index + half, high * cosine + low * sine)


@dataclass(frozen=True)
class AppendKv:
    """A task is one KV head of one row."""

    arguments: ClassVar = (*_ARGUMENTS, "new_keys", "new_values")

    heads: Heads
    norm: RmsNorm | None

    def emit(self, e: Emitter, job: Record, scratch: Value, task: Value) -> None:
        heads, size, dtype = self.heads, self.heads.size, self.heads.dtype
        for token in _unless_padding(e, job, heads, task // heads.kv_heads, task % heads.kv_heads):
            position = token.position
            _norm_and_rope(
                e, job, heads, self.norm, job.new_keys + task * size * 4, scratch, position
            )
            column = (position & -KEY_TILE) * size + position % KEY_TILE
            for index, lanes in e.runs(size):
                values = floats.load(e, job.new_values, task * size + index, lanes)
                floats.store(e, token.values, position * size + index, values, dtype)
                keys = floats.narrowed(floats.load(e, scratch, index, lanes), dtype)
                for lane in range(lanes):
                    e.store(
                        token.keys + (column + (index + lane) * KEY_TILE) * dtype.itemsize,
                        keys[lane],
                    )


@dataclass(frozen=True)
class Attend:
    """A task is `together` query heads of one row, which share a KV head. Rows vary fastest."""

    arguments: ClassVar = (*_ARGUMENTS, "queries", "rows", "out")

    heads: Heads
    norm: RmsNorm | None
    scaling: float
    gated: bool
    together: int

    def scratch_bytes(self, capacity: int) -> int:
        return self.together * (self.heads.size + capacity + LANES) * 4

    def emit(self, e: Emitter, job: Record, scratch: Value, task: Value) -> None:
        heads, size, each = self.heads, self.heads.size, range(self.together)
        row, first = task % job.rows, task // job.rows * self.together
        numbers = [row * heads.queries + first + head for head in each]
        sources = [job.queries + number * size * (1 + self.gated) * 4 for number in numbers]
        queries = [scratch + head * size * 4 for head in each]
        scores = [
            scratch + ((job.capacity + LANES) * head + self.together * size) * 4 for head in each
        ]
        most = min(e.isa.registers * 3 // 4 // self.together, 8)
        columns = e.isa.lanes << most.bit_length() - 1
        for token in _unless_padding(
            e, job, heads, row, first // (heads.queries // heads.kv_heads)
        ):
            count = token.position + 1
            for head in e.range(0, self.together):
                source = sources[0] + head * size * (1 + self.gated) * 4
                _norm_and_rope(
                    e, job, heads, self.norm, source, scratch + head * size * 4, token.position
                )
            lanes = min(columns, KEY_TILE)
            for start in e.range(0, count, lanes):
                keys = (
                    token.keys
                    + ((start & -KEY_TILE) * size + start % KEY_TILE) * heads.dtype.itemsize
                )
                sums = self._sum_rows(e, queries, keys, KEY_TILE, size, lanes)
                for target, vector in zip(scores, sums, strict=True):
                    floats.store(e, target, start, vector * self.scaling)
            for head in e.range(0, self.together):
                softmax(e, scores[0] + head * (job.capacity + LANES) * 4, count)
            for index, lanes in e.runs(size, columns):
                values = token.values + index * heads.dtype.itemsize
                sums = self._sum_rows(e, scores, values, size, count, lanes)
                for number, vector in zip(numbers, sums, strict=True):
                    floats.store(e, job.out, number * size + index, vector)
            if self.gated:
                self._gate(e, sources[0], job.out + numbers[0] * size * 4)

    def _sum_rows(
        self,
        e: Emitter,
        weights: list[Value],
        rows: Value,
        stride: int,
        count: Value | int,
        lanes: int,
    ) -> list[Value]:
        """For each array of `weights`, the weighted sum of the first `lanes` values of the rows."""
        dtype = self.heads.dtype
        sums = [Variable(e.constant(Vector(F32, lanes), 0.0)) for _ in weights]
        for index in e.range(0, count):
            row = rows + index * stride * dtype.itemsize
            for line in range(0, lanes * dtype.itemsize, CACHE_LINE):
                e.prefetch(row + _PREFETCH_BYTES + line)
            vector = floats.load(e, row, 0, lanes, dtype)
            for total, array in zip(sums, weights, strict=True):
                total.value = e.multiply_add(vector, e.load(array + index * 4, F32), total.value)
        return [total.value for total in sums]

    def _gate(self, e: Emitter, queries: Value, out: Value) -> None:
        size = self.heads.size
        for head in e.range(0, self.together):
            for index, lanes in e.runs(size):
                gate = sigmoid(e, floats.load(e, queries, (head * 2 + 1) * size + index, lanes))
                place = head * size + index
                floats.store(e, out, place, floats.load(e, out, place, lanes) * gate)
