"""Attention and the gated delta rule."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from bitlinear.backends.decoder import Attention, Chunk, DeltaNet, Sequences
from bitlinear.backends.torch_decoder.functional import gated, rms_norm

_L2_NORM_EPS = 1e-6


class TorchAttention:
    recurrent: Sequence[torch.Tensor] = ()

    def __init__(self, spec: Attention, sequences: Sequences, dtype: torch.dtype) -> None:
        self.spec, self.positions = spec, sequences.positions
        shape = (2, len(self.positions), spec.kv_heads, 0, spec.head_size)
        self.cache = self.positions.new_zeros(shape, dtype=dtype)

    def reserve(self, capacity: int) -> bool:
        # One more position takes what padding writes. Zeros, since a masked NaN would still spread.
        self.cache = F.pad(self.cache, (0, 0, 0, capacity + 1 - self.cache.shape[3])).clone()
        self.keys, self.values = self.cache.unbind()
        self.angles = self.spec.rope.table(max(capacity, 1))
        return False

    def prefill(self, inputs: Sequence[torch.Tensor], chunk: Chunk) -> torch.Tensor:
        self.cache.masked_fill_((chunk.starts == 0)[:, None, None, None], 0)
        rows = torch.arange(len(inputs[0]) // len(self.positions), device=self.positions.device)
        real = rows < chunk.lengths[:, None]
        positions = (chunk.starts[:, None] + rows) * real
        return self._attend(inputs, positions, positions.where(real, len(self.angles)))

    def step(self, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        return self._attend(inputs, self.positions[:, None], self.positions[:, None])

    def _attend(
        self, inputs: Sequence[torch.Tensor], positions: torch.Tensor, slots: torch.Tensor
    ) -> torch.Tensor:
        spec, dtype = self.spec, self.keys.dtype
        queries, keys, values = (
            each.view(*positions.shape, heads, -1).transpose(1, 2)
            for each, heads in zip(inputs, (spec.heads, spec.kv_heads, spec.kv_heads), strict=True)
        )
        if spec.gated:
            queries, gates = queries.chunk(2, dim=3)
        if spec.head_norms:
            queries, keys = map(rms_norm, (queries, keys), spec.head_norms)
        queries, keys = (self._rope(each, positions).to(dtype) for each in (queries, keys))
        self.keys.scatter_(2, slots[:, None, :, None].expand_as(keys), keys)
        self.values.scatter_(2, slots[:, None, :, None].expand_as(values), values)

        # Only the CPU can tell without waiting how much of the KV cache is in use.
        end = int(positions.max()) + 1 if positions.is_cpu else len(self.angles)
        # Heads that share keys attend as further rows of one head.
        latest = positions.repeat(1, spec.heads // spec.kv_heads)[:, None, :, None]
        mixed = F.scaled_dot_product_attention(
            queries.reshape(len(queries), spec.kv_heads, -1, spec.head_size),
            self.keys[:, :, :end],
            self.values[:, :, :end],
            torch.arange(end, device=positions.device) <= latest,
            scale=spec.scaling,
        ).reshape(queries.shape)
        if spec.gated:
            mixed = (mixed * gates.float().sigmoid()).to(dtype)
        return mixed.transpose(1, 2).reshape(positions.numel(), -1).contiguous()

    def _rope(self, heads: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        cosines, sines = self.angles[positions][:, None].chunk(2, dim=3)
        half = self.spec.rope.size // 2
        low, high, rest = heads.float().tensor_split([half, 2 * half], dim=3)
        return torch.cat([low * cosines - high * sines, high * cosines + low * sines, rest], dim=3)


class TorchDeltaNet:
    def __init__(self, spec: DeltaNet, sequences: Sequences, dtype: torch.dtype) -> None:
        self.spec, self.batch, self.dtype = spec, len(sequences.positions), dtype
        self._allocate(0)

    def reserve(self, capacity: int) -> bool:
        if bool(capacity) == bool(len(self.state)):
            return True
        self._allocate(self.batch if capacity else 0)
        return False

    def _allocate(self, batch: int) -> None:
        spec, (channels, taps) = self.spec, self.spec.conv.shape
        shape = (batch, spec.value_heads, spec.key_size, spec.value_size)
        self.state = spec.conv.new_zeros(shape, dtype=torch.float32)
        self.earlier = spec.conv.new_zeros((batch, taps - 1, channels), dtype=self.dtype)
        self.recurrent: Sequence[torch.Tensor] = (self.state, self.earlier)

    def prefill(self, inputs: Sequence[torch.Tensor], chunk: Chunk) -> torch.Tensor:
        for state in self.recurrent:
            state.flatten(1).masked_fill_(chunk.starts[:, None] == 0, 0)
        return self._advance(inputs, chunk.lengths)

    def step(self, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        return self._advance(inputs, self.state.new_ones(len(self.state), dtype=torch.int64))

    def _advance(self, inputs: Sequence[torch.Tensor], lengths: torch.Tensor) -> torch.Tensor:
        spec, state = self.spec, self.state
        qkv, z, b, a = (each.unflatten(0, (len(state), -1)) for each in inputs)
        queries, keys, values = self._heads(self._convolve(qkv, lengths))
        real = (torch.arange(qkv.shape[1], device=qkv.device) < lengths[:, None])[:, :, None]
        beta = b.float().sigmoid() * real
        decay = (-spec.a_log.float().exp() * F.softplus(a.float() + spec.dt_bias) * real).exp()
        outputs = []
        for time in range(qkv.shape[1]):
            key = keys[:, time, :, :, None]
            state *= decay[:, time, :, None, None]
            change = (values[:, time] - (key * state).sum(dim=2)) * beta[:, time, :, None]
            state.addcmul_(key, change[:, :, None])
            outputs.append((queries[:, time, :, :, None] * state).sum(dim=2))
        normed = rms_norm(torch.stack(outputs, dim=1), spec.norm)
        return gated(z, normed.flatten(2), "silu").flatten(0, 1).to(z.dtype)

    def _convolve(self, qkv: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        taps = self.spec.conv.shape[1]
        window = torch.cat([self.earlier, qkv], dim=1)
        latest = lengths[:, None] + torch.arange(taps - 1, device=qkv.device)
        self.earlier.copy_(window.gather(1, latest[:, :, None].expand_as(self.earlier)))
        return F.silu((window.unfold(1, taps, 1) * self.spec.conv.float()).sum(dim=3))

    def _heads(self, qkv: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Queries, keys and values `[batch, time, value heads, size]`."""
        spec = self.spec
        both, values = qkv.tensor_split([2 * spec.key_heads * spec.key_size], dim=2)
        both = both.unflatten(2, (-1, spec.key_size))
        both = both * (both.square().sum(dim=3, keepdim=True) + _L2_NORM_EPS).rsqrt()
        both = both.repeat_interleave(spec.value_heads // spec.key_heads, dim=2)
        queries, keys = both.chunk(2, dim=2)
        return queries * spec.key_size**-0.5, keys, values.unflatten(2, (-1, spec.value_size))
