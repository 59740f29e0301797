"""Attention over a KV cache, for prompts and for one new token of each sequence."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import torch

from bitlinear.backends.cuda.decoder.body import Body, MixerMemory, addresses, padded_tile_bytes
from bitlinear.backends.cuda.interface import Device, Hardware
from bitlinear.backends.decoder import Attention, Chunk, Sequences
from bitlinear.packing import ceil_div

_MOST_BLOCK_HEADS = 8
_MOST_CLUSTER_SIZE = 8
_MOST_SPLITS = 16

# One for all blocks of a model, by its Rope and its length.
_rope_tables: WeakValueDictionary[tuple[object, int], torch.Tensor] = WeakValueDictionary()


@dataclass(frozen=True, kw_only=True)
class _Heads(Body):
    """See kernels/attention/heads.cuh."""

    operands: ClassVar[str] = "10Q3f2i4x"

    value: torch.dtype
    heads: int
    kv_heads: int
    head_size: int
    rope_size: int
    head_norm: bool
    gated: bool


@dataclass(frozen=True, kw_only=True)
class Rope(_Heads):
    header: ClassVar[str] = "attention/rope"


@dataclass(frozen=True, kw_only=True)
class AttentionPrefill(_Heads):
    header: ClassVar[str] = "attention/prefill"

    warp_squares: int  # each of 16 queries
    tile_keys: int

    @property
    def tile_rows(self) -> int:
        return self.threads // 32 * 16 * self.warp_squares

    def shared_bytes(self) -> int:
        return padded_tile_bytes(self.value, self.tile_rows + 2 * self.tile_keys, self.head_size)


@dataclass(frozen=True, kw_only=True)
class AttentionStep(_Heads):
    header: ClassVar[str] = "attention/step"
    triggers_first: ClassVar[bool] = True

    block_heads: int
    splits: int  # the most clusters that share one context
    unsplit_rounds: int  # up to so many tiles for each warp, one cluster takes it all

    @property
    def _cells(self) -> int:
        return self.block_heads * ceil_div(self.head_size, 64) * 16 // self.cluster_size

    def blocks_per_split(self, batch: int) -> int:
        return batch * self.heads // self.block_heads * self.cluster_size

    def scratch_bytes(self, batch: int) -> int:
        return self.blocks_per_split(batch) * (32 * self.splits * self._cells + 16)

    def shared_bytes(self) -> int:
        parts = self.cluster_size * self.threads // 32
        new_token = (self.block_heads + 2) * (self.head_size * self.value.itemsize + 64)
        return 16 * parts * (self._cells + self.block_heads + 2) + new_token + 16


def has_kernels(spec: Attention, dtype: torch.dtype) -> bool:
    norms = {(norm.eps, norm.offset, norm.weight.dtype) for norm in spec.head_norms or ()}
    alike = len(norms) <= 1 and all(norm_dtype == dtype for _, _, norm_dtype in norms)
    return alike and spec.head_size % 16 == 0 and spec.head_size <= 256 and spec.rope.size > 0


def step_variant(shape: dict[str, Any], batch: int, hardware: Hardware) -> AttentionStep:
    """Small blocks, about two for each SM, so that they fit beside those of the GEMVs."""
    sharing = shape["heads"] // shape["kv_heads"]
    block_heads = max(count for count in range(1, _MOST_BLOCK_HEADS + 1) if sharing % count == 0)
    narrow = shape["head_size"] * shape["value"].itemsize <= 256  # half the registers
    blocks = max((1 + narrow) * hardware.num_sms * block_heads // (batch * shape["heads"]), 1)
    cluster_size = (
        min(1 << blocks.bit_length() - 1, _MOST_CLUSTER_SIZE) if hardware.is_hopper else 1
    )
    # One block of twice the size is faster than two that must meet.
    doubled = narrow and blocks > 1 and cluster_size <= 2
    return AttentionStep(
        **shape,
        threads=256 if doubled else 128,
        cluster_size=1 if doubled else cluster_size,
        block_heads=block_heads,
        splits=min(blocks // (2 if doubled else cluster_size), _MOST_SPLITS),
        unsplit_rounds=2,
    )


def prefill_variant(shape: dict[str, Any]) -> AttentionPrefill:
    row_bytes = shape["head_size"] * shape["value"].itemsize
    tile_keys = 64 if row_bytes <= 256 else 32 if row_bytes <= 512 else 16
    resident = 3 if row_bytes <= 256 and shape["value"].itemsize == 2 else 1
    return AttentionPrefill(
        **shape, threads=128, resident_blocks=resident, warp_squares=1, tile_keys=tile_keys
    )


class CudaAttention:
    recurrent: Sequence[torch.Tensor] = ()

    def __init__(
        self,
        spec: Attention,
        sequences: Sequences,
        dtype: torch.dtype,
        gpu: Device,
        memory: MixerMemory,
    ) -> None:
        self.spec, self.positions, self.batch = spec, sequences.positions, len(sequences.positions)
        shape: dict[str, Any] = {
            "value": dtype,
            "heads": spec.heads,
            "kv_heads": spec.kv_heads,
            "head_size": spec.head_size,
            "rope_size": spec.rope.size,
            "head_norm": spec.head_norms is not None,
            "gated": spec.gated,
        }
        step, prefill = step_variant(shape, self.batch, gpu.hardware), prefill_variant(shape)
        self._step_blocks = step.blocks_per_split(self.batch) * step.splits
        self._tile_rows = prefill.tile_rows
        self._rope, self._prefill, self._step = (
            gpu.load(variant.kernel()) for variant in (Rope(**shape, threads=128), prefill, step)
        )
        self._splits = memory.scratch(step, step.scratch_bytes(self.batch) * (step.splits > 1))
        self._record = next(memory.records)[:3]  # struct KvCache
        empty = (self.batch, spec.kv_heads, 2, 0, spec.head_size)
        self.cache = self.positions.new_empty(empty, dtype=dtype)
        self._angles: torch.Tensor | None = None

    def reserve(self, capacity: int) -> bool:
        old = self.cache
        cache = old.new_empty(*old.shape[:3], capacity, self.spec.head_size)
        cache[:, :, :, : old.shape[3]] = old[:, :, :, :capacity]
        angles = _rope_tables.get((self.spec.rope, capacity))
        if angles is None and capacity:
            angles = _rope_tables[self.spec.rope, capacity] = self.spec.rope.table(capacity)
        self._record.copy_(torch.tensor([*addresses(cache, angles), capacity], device="cpu"))
        self.cache, self._angles = cache, angles
        return True

    def prefill(self, inputs: Sequence[torch.Tensor], chunk: Chunk) -> torch.Tensor:
        out, operands = self._operands(inputs, chunk.starts, chunk.lengths)
        tiles = ceil_div(len(out) // self.batch, self._tile_rows)
        self._rope(len(out), *operands)
        self._prefill(tiles * self.batch * self.spec.heads, *operands)
        return out

    def step(self, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        out, operands = self._operands(inputs, self.positions, None)
        self._step(self._step_blocks, *operands)
        return out

    def _operands(
        self, inputs: Sequence[torch.Tensor], starts: torch.Tensor, lengths: torch.Tensor | None
    ) -> tuple[torch.Tensor, list[float]]:
        spec, rows, norms = self.spec, len(inputs[0]), self.spec.head_norms
        out = inputs[0].new_empty(rows, spec.heads * spec.head_size)
        weights = [norm.weight for norm in norms] if norms else [None, None]
        return out, [
            *addresses(*inputs, out, self._record, starts, lengths, self._splits, *weights),
            *((norms[0].eps, norms[0].offset) if norms else (0.0, 0.0)),
            spec.scaling,
            self.batch,
            rows // self.batch,
        ]
