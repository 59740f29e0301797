"""Split-KV attention for one new token of each sequence."""

from collections.abc import Sequence

import torch

from bitlinear.backends.cuda.decoder.linears import address
from bitlinear.backends.cuda.interface import Device, Kernel, Launch
from bitlinear.backends.cuda.source import kernel_source
from bitlinear.backends.decoder import Attention, DeltaNet, Mixer, Sequences
from bitlinear.backends.torch_decoder.mixers import TorchAttention, TorchDeltaNet
from bitlinear.packing import ceil_div

_THREADS = 256
_OPERANDS = "11Q2f3i4x"  # struct AttentionOperands in kernels/decoder/heads.cuh


def cuda_mixers(
    specs: Sequence[Attention | DeltaNet], sequences: Sequences, gpu: Device, dtype: torch.dtype
) -> list[Mixer]:
    def mixer(spec: Attention | DeltaNet) -> Mixer:
        if isinstance(spec, DeltaNet):
            return TorchDeltaNet(spec, sequences, dtype)
        plain = not spec.gated and spec.rope.size == spec.head_size
        if plain and spec.head_size % 16 == 0 and spec.head_size <= 256:
            return CudaAttention(spec, sequences, dtype, gpu)
        return TorchAttention(spec, sequences, dtype)

    return [mixer(spec) for spec in specs]


class CudaAttention(TorchAttention):
    def __init__(
        self, spec: Attention, sequences: Sequences, dtype: torch.dtype, gpu: Device
    ) -> None:
        super().__init__(spec, sequences, dtype)
        size, sharing = spec.head_size, spec.heads // spec.kv_heads
        block_heads = max(count for count in (1, 2, 3, 4) if sharing % count == 0)
        slots = _THREADS // (8 if size <= 64 else 16 if size <= 128 else 32)
        self.tile = slots * (2 if dtype == torch.float32 or size <= 64 else 4)
        self.head_blocks = len(self.positions) * spec.heads // block_heads
        # No more blocks than are resident at once.
        self.most_splits = max(gpu.hardware.num_sms // self.head_blocks, 1)

        def load(family: str, shared_bytes: int) -> Launch:
            constants = {"value": dtype, "heads": spec.heads, "key_heads": spec.kv_heads}
            constants |= {"head_size": size, "head_norm": bool(spec.head_norms)}
            constants |= {"threads": _THREADS, "block_heads": block_heads, "tile": self.tile}
            source = kernel_source(f"decoder/{family}", constants | {"shared_bytes": shared_bytes})
            return gpu.load(
                Kernel(f"bitlinear_{family}", source, _THREADS, shared_bytes, _OPERANDS)
            )

        self._attend_split = load("attention", 4 * (size + 4) * (block_heads * (slots + 1) + 2))
        self._reduce = load("attention_reduce", 4 * (size + 4) * 8)

    def reserve(self, capacity: int) -> bool:
        valid = super().reserve(capacity)
        self.splits = min(self.most_splits, ceil_div(capacity, self.tile))
        heads = len(self.positions) * self.spec.heads
        self.partials = self.angles.new_empty(heads * self.splits, self.spec.head_size + 4)
        return valid

    def step(self, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        out, norms = torch.empty_like(inputs[0]), self.spec.head_norms
        weights = [norm.weight for norm in norms] if norms else [None, None]
        tensors = (*inputs, self.keys, self.values, *weights, self.angles, self.positions)
        operands = (
            *map(address, (*tensors, self.partials, out)),
            norms[0].eps if norms else 0.0,
            self.spec.scaling,
            self.keys.shape[2],
            self.splits,
            1,
        )
        self._attend_split(self.head_blocks * self.splits, *operands)
        self._reduce(len(out) * self.spec.heads, *operands)
        return out
