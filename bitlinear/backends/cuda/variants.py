"""The kernel families, and the compile-time settings that make one variant of each."""

import sys
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import ClassVar

import torch

from bitlinear.backends.base import Problem
from bitlinear.backends.cuda.interface import Device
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

    @property
    def entry(self) -> str:
        """The name of the kernel, and of its file."""
        return self.family

    def source(self, problem: Problem) -> str:
        return kernel_source(f"{self.folder}/{self.entry}", self.settings(problem), self.preamble())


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

    def most_blocks(self, num_sms: int) -> int:
        """In one launch."""
        return sys.maxsize

    @property
    def cluster_size(self) -> int:
        return self.split_k * self.PEERS

    def quantized_input(self, problem: Problem) -> torch.dtype | None:
        """The dtype in which a separate kernel must hand over int8 values, if one must."""
        raise NotImplementedError

    def input_pass(self, problem: Problem) -> "InputPass | None":
        """The kernel that must first write the input as this variant reads it, if one must."""
        quantized = self.quantized_input(problem)
        return None if quantized is None else InputPass(quantized, quantizes=True)

    def exclusive_sm(self, problem: Problem) -> bool:
        """Whether to force one block per SM: otherwise some SMs get two and others none."""
        return self.input_pass(problem) is not None or self.split_k > 4

    def code_maps(
        self, problem: Problem, device: Device, weights: Iterable[tuple[int, int]]
    ) -> tuple[bytes, ...]:
        """The arguments that follow the tokens' tensor map, from each layer's address and rows."""
        return ()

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

    def folds(self, problem: Problem) -> bool:
        sixteen_bit = problem.activations == "float" and problem.dtype != torch.float32
        return sixteen_bit and dtype_holds_scales(problem) and not scale_comes_last(problem)

    def run(self, problem: Problem) -> int:
        """The neighbouring words of codes that a lane takes, so that a quad stays in one group."""
        group = group_width(problem)
        if self.folds(problem) or problem.groups == 1 or group % TILE_K == 0:
            return 4
        one_product = problem.bases == 1 and problem.activations == "int8"
        return 2 if one_product and group % 128 == 0 and problem.in_features % 32 == 0 else 1

    def settings(self, problem: Problem) -> Settings:
        return {**super().settings(problem), "fold": self.folds(problem), "run": self.run(problem)}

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
    expert_features: int = field(default=0, kw_only=True)  # if the rows are sorted by expert

    @property
    def entry(self) -> str:
        return "grouped_gemm" if self.expert_features else "gemm"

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

    def most_blocks(self, num_sms: int) -> int:
        resident = num_sms * self.resident_blocks
        return resident - resident % self.cluster_size if self.persistent else sys.maxsize

    def exclusive_sm(self, problem: Problem) -> bool:
        """Two blocks of many bases leave too little L1 cache for their scales."""
        return super().exclusive_sm(problem) or problem.bases >= 3

    @staticmethod
    def operand(problem: Problem) -> torch.dtype:
        """What the tensor cores multiply. Scaled weights meet int8 values held as 16-bit floats."""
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
        """Each warp's terms of the tokens, and the barriers of the tokens."""
        terms = (problem.activations == "int8", self.expert_features)
        return (
            self.warps * sum(4 * self.tokens if kept else 16 for kept in terms) + 16 * self.stages
        )

    def settings(self, problem: Problem) -> Settings:
        mma = wgmma_struct(self.tokens, self.operand(problem), self.WEIGHTS_IN_REGISTERS)
        return {
            **super().settings(problem),
            "async": False,
            "operand": self.operand(problem),
            "persistent": self.persistent,
            "whole_stores": problem.out_features % (2 * self.tiles) == 0,
            **({"mma": mma} if self.wgmma else {}),
        }


@dataclass(frozen=True)
class GemmAsync(Gemm):
    """See kernels/gemm/gemm_async.cuh."""

    family: ClassVar[str] = "gemm_async"

    parts: int  # sets of warpgroups that split a block's inputs
    slots: int  # of 512 inputs, in a warp's ring of codes
    batch_k: int  # inputs in a batch of wgmmas
    fold: bool  # whether group scales go into the weights, and not onto the sums of a batch
    early: bool  # whether weights load during the input pass

    @property
    def producer_warps(self) -> int:
        """Four can give their registers to the consumers, which only large tiles need."""
        return 4 if self.tokens >= 96 else self.parts

    @property
    def persistent(self) -> bool:
        return super().persistent and self.parts == 1

    def block_threads(self) -> int:
        return 32 * (self.warps * self.parts + self.producer_warps)

    def part_k(self, problem: Problem) -> int:
        step_k = self.STEP_BYTES // self.operand(problem).itemsize
        unit = max(step_k, self.batch_k, 0 if scale_comes_last(problem) else group_width(problem))
        return round_up(ceil_div(problem.in_features, self.split_k * self.parts), unit)

    def rank_k(self, problem: Problem) -> int:
        return self.parts * self.part_k(problem)

    @staticmethod
    def operand(problem: Problem) -> torch.dtype:
        return torch.int8 if problem.activations == "int8" else problem.dtype

    def input_pass(self, problem: Problem) -> "InputPass | None":
        quantizes = problem.activations == "int8"
        return InputPass(self.operand(problem), quantizes, ordered=True, waits_first=self.early)

    def shared_bytes(self, problem: Problem) -> int:
        ring = self.stages * self.stage_steps * self.tokens * self.STEP_BYTES
        split, cells = self.split_k * self.parts > 1, self.warps * self.tokens // 8
        partials = self._partial_sum_bytes(self.parts, cells, self.tiles) if split else 16
        codes = self.warps * self.slots * (16 * 128 + 8)
        return self.parts * (ring + codes + self._small_bytes(problem)) + partials + 8

    def code_maps(
        self, problem: Problem, device: Device, weights: Iterable[tuple[int, int]]
    ) -> tuple[bytes, ...]:
        return tuple(device.tensor_map(*each, problem.in_features // 4, 16) for each in weights)

    def settings(self, problem: Problem) -> Settings:
        derived = {"part_k": self.part_k(problem), "producer_warps": self.producer_warps}
        return {**super().settings(problem), "async": True, **derived}


@dataclass(frozen=True)
class GemmCluster(Gemm):
    """See kernels/gemm/gemm_cluster.cu."""

    family: ClassVar[str] = "gemm_cluster"
    PEERS: ClassVar[int] = 2
    WEIGHTS_IN_REGISTERS: ClassVar[bool] = False

    slots: int  # in the ring of weights, each of two steps

    @property
    def entry(self) -> str:
        return self.family

    def exclusive_sm(self, problem: Problem) -> bool:
        return False

    def shared_bytes(self, problem: Problem) -> int:
        rings = (2 * self.slots * self.features + self.stages * self.tokens) * self.STEP_BYTES
        return rings + 16 * self.slots + self._small_bytes(problem)


@dataclass(frozen=True)
class InputPass(Variant):
    """See kernels/common/input_pass.cu."""

    folder: ClassVar[str] = "common"
    family: ClassVar[str] = "input_pass"
    PIECE: ClassVar[int] = 16  # values that a thread takes at once; rows are padded to whole ones
    LARGEST_ROTATION: ClassVar[int] = 512 * PIECE

    staged: torch.dtype
    quantizes: bool = False
    ordered: bool = False
    waits_first: bool = False
    rotation: int = 0
    top_k: int = 0
    pieces_each: int = 2  # for a thread that quantizes

    def threads(self, problem: Problem) -> int:
        pieces = ceil_div(problem.in_features, self.PIECE)
        for_a_row = min(
            1 << (ceil_div(pieces, self.pieces_each) - 1).bit_length(), 1024 // self.pieces_each
        )
        wanted = for_a_row if self.quantizes else 128
        return max(wanted, self.rotation // self.PIECE, 32)

    def row_share(self, problem: Problem) -> tuple[int, int]:
        """The blocks that a row takes, as a fraction."""
        pieces = ceil_div(problem.in_features, self.PIECE)
        return (1, 1) if self.quantizes else (pieces, self.threads(problem))

    def shared_bytes(self, problem: Problem) -> int:
        across_warps = self.rotation > 32 * self.PIECE
        return 144 + 4 * self.PIECE * self.threads(problem) * across_warps

    def settings(self, problem: Problem) -> Settings:
        return {**super().settings(problem), "threads": self.threads(problem)}


@dataclass(frozen=True)
class Unpack(Variant):
    """See kernels/gemm/unpack.cu."""

    family: ClassVar[str] = "unpack"

    threads: int = 256
    features_each: int = 4  # for each thread, so that several loads are in flight
    columns: int = 0  # to write of each row, if not all

    def block_threads(self) -> int:
        return self.threads

    def blocks(self, features: int, columns: int) -> int:
        return ceil_div(ceil_div(features, self.features_each) * (columns // 8), self.threads)
