"""The kernel families, and the compile-time settings that make one variant of each."""

from dataclasses import asdict, dataclass, field
from typing import ClassVar

import torch

from bitlinear.backends.base import Problem
from bitlinear.backends.cuda.source import Settings, kernel_source, wgmma_struct
from bitlinear.packing import ceil_div

TILE_K = 256  # inputs that a warp loads at once


def round_up(value: int, step: int) -> int:
    return ceil_div(value, step) * step


def group_width(problem: Problem) -> int:
    return int(problem.group_size) if problem.groups > 1 else problem.in_features


def scale_comes_last(problem: Problem) -> bool:
    return problem.bases == 1 and problem.groups == 1


def multiplies_float32(problem: Problem) -> bool:
    return problem.dtype == torch.float32 and problem.activations == "float"


def dtype_holds_scales(problem: Problem) -> bool:
    """Whether the input's dtype has the range of the scales."""
    return problem.dtype != torch.float16 or problem.scale_dtype == torch.float16


@dataclass(frozen=True)
class Variant:
    """Each field becomes a constant of the kernel's config: `warps_k` is `kWarpsK`."""

    folder: ClassVar[str] = "gemm"  # of kernels/
    family: ClassVar[str]

    def block_threads(self) -> int:
        raise NotImplementedError

    def shared_bytes(self, problem: Problem) -> int:
        """The kernel asserts at compile time that this is enough."""
        return 0

    def preamble(self) -> list[str]:
        return []

    def settings(self, problem: Problem) -> Settings:
        """The members of the kernel's config. See kernels/common/layer.cuh."""
        return {
            "value": problem.dtype,
            "scale": problem.scale_dtype,
            "bias": problem.bias_dtype or problem.dtype,
            "in": problem.in_features,
            "bases": problem.bases,
            "group": group_width(problem),
            "row_bytes": ceil_div(problem.in_features, 4),
            "groups": problem.groups,
            "scale_last": scale_comes_last(problem),
            "matrix_scale": problem.group_size == "matrix",
            "has_bias": problem.bias_dtype is not None,
            "int8": problem.activations == "int8",
            "shared_bytes": self.shared_bytes(problem),
            **asdict(self),
        }

    def source(self, problem: Problem) -> str:
        return kernel_source(
            f"{self.folder}/{self.family}", self.settings(problem), self.preamble()
        )


@dataclass(frozen=True)
class Tiled(Variant):
    """A product whose clusters of `split_k` blocks each own `features` x `tokens` outputs."""

    PEERS: ClassVar[int] = 1  # blocks that take the same features and different tokens

    features: int
    tokens: int
    split_k: int
    prefetch_k: int  # inputs whose weights a block sends to the L2 cache ahead of its start
    resident_blocks: int  # that must fit on one SM, which caps the registers
    layers: int = field(default=1, kw_only=True)  # that share one launch

    def rank_k(self, problem: Problem) -> int:
        """The inputs that fall to one block."""
        return round_up(ceil_div(problem.in_features, self.split_k), TILE_K)

    def blocks(self, out_features: int, rows: int) -> int:
        down = ceil_div(rows, self.PEERS * self.tokens)
        return ceil_div(out_features, self.features) * down * self.cluster_size

    @property
    def cluster_size(self) -> int:
        return self.split_k * self.PEERS

    def quantized_input(self, problem: Problem) -> torch.dtype | None:
        """The dtype in which a separate kernel must hand over int8 values, if one must."""
        raise NotImplementedError

    def exclusive_sm(self, problem: Problem) -> bool:
        """Whether to force one block per SM: otherwise some SMs get two and others none."""
        return self.quantized_input(problem) is not None or self.split_k > 4

    def preamble(self) -> list[str]:
        return [
            "#define CLUSTER " + (f"__cluster_dims__({self.split_k})" if self.split_k > 1 else "")
        ]

    def _partial_sum_bytes(self, parts: int, cells: int, width: int = 1) -> int:
        return self.split_k * parts * ceil_div(cells, self.split_k) * width * 512 + 16


@dataclass(frozen=True)
class Gemv(Tiled):
    """See kernels/gemv/gemv.cu. Takes one token, and a weight of at least `features` rows."""

    folder: ClassVar[str] = "gemv"
    family: ClassVar[str] = "gemv"

    warps: int
    fetch_ahead: bool  # whether a warp loads its next K tile before it multiplies this one
    # Whether it loads its first while the previous kernel still runs. Only for a caller who knows
    # that no queued kernel writes the weights.
    early: bool = False

    def block_threads(self) -> int:
        return 32 * self.warps

    def quantized_input(self, problem: Problem) -> torch.dtype | None:
        return None

    def shared_bytes(self, problem: Problem) -> int:
        digits = 1 if problem.activations == "int8" else 4
        return self.warps * (320 * digits + 8 * round_up(self.features, 16) + 16)


@dataclass(frozen=True)
class GemmSmall(Tiled):
    """See kernels/gemm/gemm_small.cu."""

    family: ClassVar[str] = "gemm_small"

    tiles: int  # of 16 features, for each warp
    warps_k: int
    quantize_here: bool

    @property
    def warps(self) -> int:
        return self.features // (16 * self.tiles) * self.warps_k

    def block_threads(self) -> int:
        return 32 * self.warps

    def quantized_input(self, problem: Problem) -> torch.dtype | None:
        return torch.int8 if problem.activations == "int8" and not self.quantize_here else None

    def shared_bytes(self, problem: Problem) -> int:
        stage_k, rank_k = TILE_K * self.warps_k, self.rank_k(problem)
        slots = 1 if self.quantize_here else min(2, ceil_div(rank_k, stage_k))
        size = 1 if problem.activations == "int8" else 2
        terms = 3 if multiplies_float32(problem) else 1
        pitch = (rank_k if self.quantize_here else stage_k) // 64 * (64 * size + 16) + 64
        inputs = slots * terms * self.tokens * pitch
        cells = self.features // 16 * ceil_div(self.tokens, 8)
        partials = self._partial_sum_bytes(self.warps_k, cells)
        reuses_ring = self.split_k == 1 and partials > 8192
        working = max(inputs, partials) if reuses_ring else inputs + partials
        return working + 8 * self.features + 256


@dataclass(frozen=True)
class Gemm(Tiled):
    """See kernels/gemm/gemm.cu."""

    family: ClassVar[str] = "gemm"
    STEP_BYTES: ClassVar[int] = 128
    WEIGHTS_IN_REGISTERS: ClassVar[bool] = True

    tiles: int  # of 16 features, for each warp
    stages: int
    stage_steps: int
    wgmma: bool

    @property
    def warps(self) -> int:
        """Those that multiply. With wgmma, four more are the producer."""
        return self.features // (16 * self.tiles)

    def rank_k(self, problem: Problem) -> int:
        step_k = self.STEP_BYTES // self.operand(problem).itemsize
        return round_up(ceil_div(problem.in_features, self.split_k), step_k)

    def block_threads(self) -> int:
        return 32 * (self.warps + 4 * self.wgmma)

    @property
    def persistent(self) -> bool:
        """Whether a block takes one tile after another."""
        return self.wgmma and self.split_k == 1 and self.layers == 1

    def exclusive_sm(self, problem: Problem) -> bool:
        """Two blocks of many bases leave too little L1 cache for their scales."""
        return super().exclusive_sm(problem) or problem.bases >= 3

    @staticmethod
    def operand(problem: Problem) -> torch.dtype:
        """What the tensor cores multiply."""
        integer = problem.activations == "int8" and scale_comes_last(problem)
        return torch.int8 if integer else problem.dtype

    def quantized_input(self, problem: Problem) -> torch.dtype | None:
        return self.operand(problem) if problem.activations == "int8" else None

    def shared_bytes(self, problem: Problem) -> int:
        ring = self.stages * self.stage_steps * self.tokens * self.STEP_BYTES
        cells = self.warps * self.tokens // 8
        partials = self._partial_sum_bytes(1, cells, self.tiles) if self.split_k > 1 else 16
        codes = problem.bases * 2 * self.tiles * 64 * (8 * self.operand(problem).itemsize + 2)
        scales = 32 if scale_comes_last(problem) else problem.bases * 256 * self.tiles
        return ring + self.warps * (codes + scales) + partials + self._small_bytes(problem)

    def _small_bytes(self, problem: Problem) -> int:
        """Each warp's activation scales, and the barriers of the tokens."""
        factors = 4 * self.tokens if problem.activations == "int8" else 16
        return self.warps * factors + 16 * self.stages

    def settings(self, problem: Problem) -> Settings:
        mma = wgmma_struct(self.tokens, self.operand(problem), self.WEIGHTS_IN_REGISTERS)
        return {
            **super().settings(problem),
            "whole_stores": problem.out_features % (2 * self.tiles) == 0,
            **({"mma": mma} if self.wgmma else {}),
        }


@dataclass(frozen=True)
class GemmCluster(Gemm):
    """See kernels/gemm/gemm_cluster.cu."""

    family: ClassVar[str] = "gemm_cluster"
    PEERS: ClassVar[int] = 2
    WEIGHTS_IN_REGISTERS: ClassVar[bool] = False

    slots: int  # in the ring of weights, each of two steps

    def exclusive_sm(self, problem: Problem) -> bool:
        return False

    def shared_bytes(self, problem: Problem) -> int:
        rings = (2 * self.slots * self.features + self.stages * self.tokens) * self.STEP_BYTES
        return rings + 16 * self.slots + self._small_bytes(problem)


@dataclass(frozen=True)
class Quantize(Variant):
    """See kernels/common/quantize.cu."""

    folder: ClassVar[str] = "common"
    family: ClassVar[str] = "quantize"
    PIECE: ClassVar[int] = 16  # quantized rows are padded to a multiple of this many values

    quantized: torch.dtype
    threads: int

    def block_threads(self) -> int:
        return self.threads

    def shared_bytes(self, problem: Problem) -> int:
        return 128


@dataclass(frozen=True)
class Unpack(Variant):
    """See kernels/gemm/unpack.cu."""

    family: ClassVar[str] = "unpack"

    threads: int = 256
    features_each: int = 4  # for each thread, so that several loads are in flight

    def block_threads(self) -> int:
        return self.threads

    def blocks(self, features: int, in_features: int) -> int:
        return ceil_div(ceil_div(features, self.features_each) * (in_features // 8), self.threads)
