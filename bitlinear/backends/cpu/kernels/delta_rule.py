"""The gated delta rule and the convolution before it, for prompts and new tokens alike.

Each sequence has `width` rows, of which `lengths` are not padding.
"""

from dataclasses import dataclass
from math import gcd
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
from bitlinear.backends.cpu.codegen.vectors import exp, sigmoid, silu, softplus
from bitlinear.backends.cpu.kernels.rows import RmsNorm, sum_of_squares
from bitlinear.backends.cpu.memory import CACHE_LINE

_L2_NORM_EPS = 1e-6
_PREFETCH_BYTES = 2048


@dataclass(frozen=True)
class Convolve:
    """The causal convolution and SiLU. `earlier` is float32 `[sequence, taps - 1, channels]`."""

    arguments: ClassVar = ("x", "weights", "earlier", "lengths", "width", "out")

    channels: int
    taps: int
    dtype: torch.dtype  # of the weights

    @property
    def task_channels(self) -> int:
        return gcd(self.channels, 256)

    def emit(self, e: Emitter, job: Record, scratch: Value, task: Value) -> None:
        channels, taps, start = self.channels, self.taps, task * self.task_channels
        sequence = start // channels
        first_row, length = sequence * job.width, e.load(job.lengths + sequence * 8, I64)
        for index, lanes in e.runs(self.task_channels):
            channel = start % channels + index
            weights = floats.load(e, job.weights, channel * taps, lanes * taps, self.dtype)
            weights_by_tap = [weights[tap::taps] for tap in range(taps)]
            places = [(sequence * (taps - 1) + tap) * channels + channel for tap in range(taps - 1)]
            earlier = [Variable(floats.load(e, job.earlier, place, lanes)) for place in places]
            for row in e.range(first_row, first_row + length):
                window = [each.value for each in earlier]
                window.append(floats.load(e, job.x, row * channels + channel, lanes))
                total = window[0].like(0.0)
                for values, weight in zip(window, weights_by_tap, strict=True):
                    total = e.multiply_add(values, weight, total)
                floats.store(e, job.out, row * channels + channel, silu(e, total))
                for variable, values in zip(earlier, window[1:], strict=True):
                    variable.value = values
            for place, variable in zip(places, earlier, strict=True):
                floats.store(e, job.earlier, place, variable.value)


@dataclass(frozen=True)
class DeltaRule:
    """A task is one value head of one sequence, through its gated norm.

    A head's state is float32, in panels of columns that each fit the L1 cache.
    """

    arguments: ClassVar = (
        *("qkv", "z", "b", "a", "a_log", "dt_bias", "norm"),
        *("state", "lengths", "width", "out"),
    )

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    a_log_dtype: torch.dtype
    dt_bias_dtype: torch.dtype
    norm: RmsNorm

    @property
    def scratch_bytes(self) -> int:
        return self.value_size * 4

    def emit(self, e: Emitter, job: Record, scratch: Value, task: Value) -> None:
        heads, key_size, size = self.value_heads, self.key_size, self.value_size
        sequence, head = task // heads, task % heads
        first_row, length = sequence * job.width, e.load(job.lengths + sequence * 8, I64)
        key_head, key_channels = head // (heads // self.key_heads), self.key_heads * key_size
        rate = exp(e, floats.load(e, job.a_log, head, 1, self.a_log_dtype)) * -1.0
        dt_bias = floats.load(e, job.dt_bias, head, 1, self.dt_bias_dtype)
        for row in e.range(first_row, first_row + length):
            qkv, number = job.qkv + row * (2 * key_channels + heads * size) * 4, row * heads + head
            query, key = (qkv + (key_head * key_size + start) * 4 for start in (0, key_channels))
            query_length, key_length = (
                e.intrinsic("sqrt", sum_of_squares(e, each, key_size) + _L2_NORM_EPS)
                for each in (query, key)
            )
            beta = sigmoid(e, floats.load(e, job.b, number, 1))[0]
            decay = exp(e, softplus(e, floats.load(e, job.a, number, 1) + dt_bias) * rate)[0]
            for column, lanes in e.runs(size, 4 * e.isa.lanes):
                panel = job.state + (task * size + column) * key_size * 4
                value = floats.load(e, qkv, 2 * key_channels + head * size + column, lanes)
                recalled = self._recall(e, panel, key, lanes) * (decay / key_length)
                change = (value - recalled) * (beta / key_length)
                out = self._update(e, panel, query, key, change, decay)
                floats.store(e, scratch, column, out * (decay.like(key_size**-0.5) / query_length))
            self.norm.apply(e, scratch, scratch, size, job.norm)
            for column, lanes in e.runs(size):
                gate = silu(e, floats.load(e, job.z, number * size + column, lanes))
                floats.store(
                    e,
                    job.out,
                    number * size + column,
                    floats.load(e, scratch, column, lanes) * gate,
                )

    def _recall(self, e: Emitter, panel: Value, key: Value, lanes: int) -> Value:
        """`key @ state`."""
        total = Variable(e.constant(Vector(F32, lanes), 0.0))
        for index in e.range(0, self.key_size):
            for line in range(0, lanes * 4, CACHE_LINE):
                e.prefetch(panel + index * lanes * 4 + _PREFETCH_BYTES + line)
            state = floats.load(e, panel, index * lanes, lanes)
            total.value = e.multiply_add(state, e.load(key + index * 4, F32), total.value)
        return total.value

    def _update(
        self, e: Emitter, panel: Value, query: Value, key: Value, change: Value, decay: Value
    ) -> Value:
        """`state = state * decay + outer(key, change)`. Returns `query @ state`."""
        total, lanes = Variable(change.like(0.0)), change.lanes
        for index in e.range(0, self.key_size):
            state = floats.load(e, panel, index * lanes, lanes) * decay
            state = e.multiply_add(change, e.load(key + index * 4, F32), state)
            floats.store(e, panel, index * lanes, state)
            total.value = e.multiply_add(state, e.load(query + index * 4, F32), total.value)
        return total.value
