"""The static key/value cache, and attention over it."""

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from bitlinear.backends.cuda.interface import Device, Kernel, Launch
from bitlinear.backends.cuda.variants import kernel_source
from bitlinear.decoding.description import Decoder
from bitlinear.decoding.linears import address
from bitlinear.packing import ceil_div

_THREADS = 256
_OPERANDS = "11Q2f3i4x"  # struct AttentionOperands in kernels/decoder/heads.cuh
# cuDNN is left out, since it builds a new plan for every prompt length.
_PROMPT_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Attention:
    def __init__(self, decoder: Decoder, gpu: Device, batch: int, capacity: int) -> None:
        self.decoder, self.capacity = decoder, capacity
        heads, device = decoder.heads, decoder.device
        shape = (len(decoder.blocks), 2, batch, heads.keys, capacity, heads.size)
        self.cache = torch.empty(shape, dtype=decoder.dtype, device=device)
        self.caches = [pair.unbind() for pair in self.cache]
        self.positions = torch.zeros(batch, dtype=torch.int64, device=device)
        self.rotations = _rotations(decoder, capacity)

        sharing = heads.queries // heads.keys
        block_heads = max(count for count in (1, 2, 3, 4) if sharing % count == 0)
        slots = _THREADS // (8 if heads.size <= 64 else 16 if heads.size <= 128 else 32)
        tile = slots * (2 if decoder.dtype == torch.float32 or heads.size <= 64 else 4)
        self.head_blocks = batch * heads.queries // block_heads
        # No more blocks than are resident at once.
        splits = max(gpu.hardware.num_sms // self.head_blocks, 1)
        self.splits = min(splits, ceil_div(capacity, tile))
        partial_floats = heads.size + 4
        self.partials = self.rotations.new_empty(
            batch * heads.queries * self.splits, partial_floats
        )

        def load(family: str, shared_bytes: int) -> Launch:
            constants = {"value": decoder.dtype, "heads": heads.queries, "key_heads": heads.keys}
            constants |= {"head_size": heads.size, "head_norm": bool(decoder.blocks[0].head_norms)}
            constants |= {"threads": _THREADS, "block_heads": block_heads, "tile": tile}
            source = kernel_source(f"decoder/{family}", constants | {"shared_bytes": shared_bytes})
            return gpu.load(
                Kernel(f"bitlinear_{family}", source, _THREADS, shared_bytes, _OPERANDS)
            )

        self._rotate = load("rope", 0)
        self._attend = load("attention", 4 * partial_floats * (block_heads * (slots + 1) + 2))
        self._merge = load("attention_reduce", 4 * partial_floats * 8)

    def over_prompts(self, index: int, projected: list[torch.Tensor]) -> torch.Tensor:
        """Causal attention of block `index` for sequences that start at position 0."""
        queries, batch, heads = projected[0], len(self.positions), self.decoder.heads
        length = len(queries) // batch
        self._rotate(len(queries), *self._operands(index, projected, None, length))
        keys, values = (cached[:, :, :length] for cached in self.caches[index])
        queries = queries.view(batch, length, heads.queries, heads.size).transpose(1, 2)
        if queries.dtype == torch.float32:
            # The one kernel for float32 that needs no length x length matrix takes no shared keys.
            sharing = heads.queries // heads.keys
            keys, values = (each.repeat_interleave(sharing, dim=1) for each in (keys, values))
        with sdpa_kernel(_PROMPT_BACKENDS):
            mixed = F.scaled_dot_product_attention(
                queries, keys, values, is_causal=True, scale=heads.scaling, enable_gqa=True
            )
        return mixed.transpose(1, 2).reshape(batch * length, -1).contiguous()

    def for_new_tokens(self, index: int, projected: list[torch.Tensor]) -> torch.Tensor:
        """Attention of block `index` for one token of each sequence, at `positions`."""
        out = torch.empty_like(projected[0])
        operands = self._operands(index, projected, out, 1)
        self._attend(self.head_blocks * self.splits, *operands)
        self._merge(len(out) * self.decoder.heads.queries, *operands)
        return out

    def _operands(
        self, index: int, projected: list[torch.Tensor], out: torch.Tensor | None, length: int
    ) -> tuple[float, ...]:
        norms = self.decoder.blocks[index].head_norms
        weights = [norm.weight for norm in norms] if norms else [None, None]
        tensors = (*projected, *self.caches[index], *weights)
        return (
            *map(address, (*tensors, self.rotations, self.positions, self.partials, out)),
            norms[0].eps if norms else 0.0,
            self.decoder.heads.scaling,
            self.capacity,
            self.splits,
            length,
        )


def _rotations(decoder: Decoder, capacity: int) -> torch.Tensor:
    """The model's own cosines and sines in float32, so that any fixed rope scaling carries over."""
    positions = torch.arange(capacity, device=decoder.device)
    cosines, sines = decoder.rotary(positions.float(), positions[None])
    half = decoder.heads.size // 2
    return torch.cat([cosines[0, :, :half], sines[0, :, :half]], dim=1)
