"""The gated delta rule, in chunks for prompts and in one launch for a new token."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from bitlinear.backends.cuda.decoder.body import Body, MixerMemory, addresses, padded_tile_bytes
from bitlinear.backends.cuda.interface import Device, Hardware
from bitlinear.backends.decoder import Chunk, DeltaNet, Sequences
from bitlinear.packing import ceil_div

_CHUNK = 16
_HEAD_SIZES = (16, 32, 64, 128)
_MOST_TAPS = 8


@dataclass(frozen=True, kw_only=True)
class _Delta(Body):
    """See kernels/delta/state.cuh, and chunks.cuh for the sizes."""

    operands: ClassVar[str] = "13Q2f2i"

    value: torch.dtype
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int
    tap: torch.dtype
    a_log: torch.dtype
    dt_bias: torch.dtype
    gain: torch.dtype

    @property
    def channels(self) -> int:
        return 2 * self.key_size + self.value_size

    @property
    def state_floats(self) -> int:
        pending = self.key_size + self.value_size + 4
        return self.key_size * self.value_size + pending + (self.taps - 1) * self.channels

    @property
    def key_chunk_bytes(self) -> int:
        return 2 * self.tile_bytes(self.key_size)

    @property
    def value_chunk_bytes(self) -> int:
        return self.tile_bytes(self.value_size) + 2 * self.tile_bytes(_CHUNK) + 4 * (3 * _CHUNK + 4)

    def tile_bytes(self, columns: int) -> int:
        return padded_tile_bytes(self.value, _CHUNK, columns)


@dataclass(frozen=True, kw_only=True)
class DeltaStep(_Delta):
    header: ClassVar[str] = "delta/step"
    triggers_first: ClassVar[bool] = True

    def shared_bytes(self) -> int:
        return 4 * self.channels + 16 * (self.cluster_size * self.threads // 32 + 1)


@dataclass(frozen=True, kw_only=True)
class DeltaChunks(_Delta):
    header: ClassVar[str] = "delta/chunks"

    def shared_bytes(self) -> int:
        return self.key_chunk_bytes + 3 * 4 * _CHUNK * (_CHUNK + 1)

    def scratch_bytes(self) -> int:
        """For each block."""
        return self.key_chunk_bytes + self.value_heads // self.key_heads * self.value_chunk_bytes


@dataclass(frozen=True, kw_only=True)
class DeltaScan(_Delta):
    header: ClassVar[str] = "delta/scan"

    stages: int

    def shared_bytes(self) -> int:
        return self.stages * (self.key_chunk_bytes + self.value_chunk_bytes)


@dataclass(frozen=True, kw_only=True)
class DeltaNorm(_Delta):
    header: ClassVar[str] = "delta/norm"


def has_kernels(spec: DeltaNet) -> bool:
    sizes = spec.key_size in _HEAD_SIZES and spec.value_size in _HEAD_SIZES
    return sizes and 2 <= spec.conv.shape[1] <= _MOST_TAPS


def variants(
    spec: DeltaNet, dtype: torch.dtype, batch: int, hardware: Hardware
) -> tuple[DeltaStep, DeltaChunks, DeltaScan, DeltaNorm]:
    shape: dict[str, Any] = {
        "value": dtype,
        "key_heads": spec.key_heads,
        "value_heads": spec.value_heads,
        "key_size": spec.key_size,
        "value_size": spec.value_size,
        "taps": spec.conv.shape[1],
        "tap": spec.conv.dtype,
        "a_log": spec.a_log.dtype,
        "dt_bias": spec.dt_bias.dtype,
        "gain": spec.norm.weight.dtype,
    }
    # One SM takes microseconds to read and write a whole matrix, so idle ones help.
    blocks = max(2 * hardware.num_sms // (batch * spec.value_heads), 1)
    most = min(spec.key_size // 4, spec.value_size // 4, 8) if hardware.is_hopper else 1
    cluster_size = min(1 << blocks.bit_length() - 1, most)
    step_threads = max(spec.value_size, 32) if cluster_size > 1 else 2 * spec.value_size
    return (
        DeltaStep(**shape, threads=step_threads, cluster_size=cluster_size),
        DeltaChunks(**shape, threads=128),
        # A warp for each of an SM's four schedulers.
        DeltaScan(
            **shape, threads=min(2 * spec.value_size, 128), stages=3 if dtype.itemsize == 4 else 4
        ),
        DeltaNorm(**shape, threads=256),
    )


class CudaDeltaNet:
    def __init__(
        self,
        spec: DeltaNet,
        sequences: Sequences,
        dtype: torch.dtype,
        gpu: Device,
        memory: MixerMemory,
    ) -> None:
        self.spec, self.batch = spec, len(sequences.positions)
        step, chunks, scan, norm = variants(spec, dtype, self.batch, gpu.hardware)
        self._step, self._chunks, self._scan, self._norm = (
            gpu.load(variant.kernel()) for variant in (step, chunks, scan, norm)
        )
        self._step_blocks = self.batch * spec.value_heads * step.cluster_size
        self._scan_blocks = self.batch * spec.value_heads * 2 * spec.value_size // scan.threads
        self._state_shape = (self.batch, spec.value_heads, step.state_floats)
        self._scratch_bytes = chunks.scratch_bytes()
        self._record = next(memory.records)  # struct DeltaRecord
        self.recurrent: Sequence[torch.Tensor] = ()

    def reserve(self, capacity: int) -> bool:
        if not capacity:
            self.recurrent = ()
        elif not self.recurrent:
            self.recurrent = (self._record.new_zeros(self._state_shape, dtype=torch.float32),)
            self._record.fill_(self.recurrent[0].data_ptr())
        return True

    def prefill(self, inputs: Sequence[torch.Tensor], chunk: Chunk) -> torch.Tensor:
        out = torch.empty_like(inputs[1])
        blocks = ceil_div(len(out) // self.batch, _CHUNK) * self.batch * self.spec.key_heads
        scratch = out.new_empty(blocks * self._scratch_bytes, dtype=torch.uint8)
        operands = self._operands(inputs, out, *chunk, scratch)
        self._chunks(blocks, *operands)
        self._scan(self._scan_blocks, *operands)
        self._norm(len(out), *operands)
        return out

    def step(self, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
        out = torch.empty_like(inputs[1])
        self._step(self._step_blocks, *self._operands(inputs, out, *[None] * 3))
        return out

    def _operands(
        self, inputs: Sequence[torch.Tensor], out: torch.Tensor, *for_prompts: torch.Tensor | None
    ) -> list[float]:
        spec = self.spec
        return [
            *addresses(*inputs, out, self._record, *for_prompts),
            *addresses(spec.conv, spec.a_log, spec.dt_bias, spec.norm.weight),
            spec.norm.eps,
            spec.norm.offset,
            self.batch,
            len(out) // self.batch,
        ]
