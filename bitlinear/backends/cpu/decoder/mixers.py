"""Attention and the gated delta rule: their state, and their launches."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from bitlinear.backends.cpu.decoder.recorder import Recorder
from bitlinear.backends.cpu.kernels.attention import KEY_TILE, AppendKv, Attend, Heads
from bitlinear.backends.cpu.kernels.delta_rule import Convolve, DeltaRule
from bitlinear.backends.cpu.kernels.rows import RmsNorm
from bitlinear.backends.decoder import Attention, Chunk, DeltaNet, Rope, Sequences
from bitlinear.packing import ceil_div

_MOST_HEADS_TOGETHER = 6  # their sums fill the registers


class CpuAttention:
    recurrent: Sequence[torch.Tensor] = ()

    def __init__(
        self,
        recorder: Recorder,
        spec: Attention,
        sequences: Sequences,
        dtype: torch.dtype,
        angles: Callable[[Rope, int], torch.Tensor],
    ) -> None:
        self.recorder, self.spec, self.angles = recorder, spec, angles
        self.heads = Heads(spec.heads, spec.kv_heads, spec.head_size, spec.rope.size, dtype)
        self.next_token = Chunk(sequences.positions, torch.ones_like(sequences.positions))
        shape = (2, len(sequences.positions), spec.kv_heads, 0, spec.head_size)
        self.cache = sequences.positions.new_empty(shape, dtype=dtype)

    def reserve(self, capacity: int) -> bool:
        old, capacity = self.cache, ceil_div(capacity, KEY_TILE) * KEY_TILE
        kept = min(old.shape[3], capacity)
        # Left uninitialised, a page takes no memory until a position on it is reached.
        self.cache = old.new_empty(*old.shape[:3], capacity, old.shape[4])
        self.cache[:, :, :, :kept] = old[:, :, :, :kept]
        return False

    def step(self, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        return self.prefill(inputs, self.next_token)

    def prefill(self, inputs: Sequence[torch.Tensor], chunk: Chunk) -> torch.Tensor:
        spec, (queries, new_keys, new_values) = self.spec, inputs
        rows, capacity = len(queries), self.cache.shape[3]
        shared: dict[str, Any] = {
            "keys": self.cache[0],
            "values": self.cache[1],
            "capacity": capacity,
            "angles": self.angles(spec.rope, capacity),
            "starts": chunk.starts,
            "lengths": chunk.lengths,
            "width": rows // len(chunk.starts),
        }
        query_norm, key_norm = [RmsNorm.of(norm) for norm in spec.head_norms or ()] or (None, None)
        query_gain, key_gain = [norm.weight for norm in spec.head_norms or ()] or (None, None)
        attend = Attend(self.heads, query_norm, spec.scaling, spec.gated, self._together(rows))
        with self.recorder.launching() as launcher:
            out = launcher.buffers.take(rows, spec.heads * spec.head_size)
            launcher.program.add(
                AppendKv(self.heads, key_norm),
                rows * spec.kv_heads,
                spec.head_size * 4,
                **shared,
                norm=key_gain,
                new_keys=new_keys,
                new_values=new_values,
            )
            launcher.program.add(
                attend,
                rows * spec.heads // attend.together,
                attend.scratch_bytes(capacity),
                work=out.numel() * capacity // 8,
                **shared,
                norm=query_gain,
                queries=queries,
                rows=rows,
                out=out,
            )
        return out

    def _together(self, rows: int) -> int:
        """As many heads as leave each thread two tasks, since they share the KV cache's loads."""
        sharing = self.spec.heads // self.spec.kv_heads
        most = min(rows * self.spec.heads // (2 * torch.get_num_threads()), _MOST_HEADS_TOGETHER)
        return max((count for count in range(1, most + 1) if sharing % count == 0), default=1)


class CpuDeltaNet:
    def __init__(self, recorder: Recorder, spec: DeltaNet, sequences: Sequences) -> None:
        self.recorder, self.spec, self.ones = recorder, spec, torch.ones_like(sequences.positions)
        self.convolve = Convolve(spec.conv.shape[0], spec.conv.shape[1], spec.conv.dtype)
        sizes = (spec.key_heads, spec.value_heads, spec.key_size, spec.value_size)
        self.rule = DeltaRule(*sizes, spec.a_log.dtype, spec.dt_bias.dtype, RmsNorm.of(spec.norm))
        self.recurrent: Sequence[torch.Tensor] = ()

    def reserve(self, capacity: int) -> bool:
        if bool(capacity) == bool(self.recurrent):
            return True
        spec, (channels, taps) = self.spec, self.spec.conv.shape
        sizes = (spec.value_heads * spec.key_size * spec.value_size, (taps - 1) * channels)
        self.recurrent = [
            self.ones.new_zeros(len(self.ones), size, dtype=torch.float32)
            for size in sizes
            if capacity
        ]
        return False

    def prefill(self, inputs: Sequence[torch.Tensor], chunk: Chunk) -> torch.Tensor:
        for sequence in (chunk.starts == 0).nonzero()[:, 0].tolist():
            for state in self.recurrent:
                state[sequence].zero_()
        return self._advance(inputs, chunk.lengths)

    def step(self, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        return self._advance(inputs, self.ones)

    def _advance(self, inputs: Sequence[torch.Tensor], lengths: torch.Tensor) -> torch.Tensor:
        spec, (qkv, z, b, a), (state, earlier) = self.spec, inputs, self.recurrent
        batch, width = len(lengths), len(qkv) // len(lengths)
        with self.recorder.launching() as launcher:
            convolved, out = launcher.buffers.take(*qkv.shape), launcher.buffers.take(*z.shape)
            launcher.program.add(
                self.convolve,
                batch * self.convolve.channels // self.convolve.task_channels,
                x=qkv,
                weights=spec.conv,
                earlier=earlier,
                lengths=lengths,
                width=width,
                out=convolved,
            )
            launcher.program.add(
                self.rule,
                batch * spec.value_heads,
                self.rule.scratch_bytes,
                work=out.numel() * spec.key_size // 2,
                qkv=convolved,
                z=z,
                b=b,
                a=a,
                a_log=spec.a_log,
                dt_bias=spec.dt_bias,
                norm=spec.norm.weight,
                state=state,
                lengths=lengths,
                width=width,
                out=out,
            )
        return out
