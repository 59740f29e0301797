"""A variant is one kernel of a family, with its compile-time settings."""

import sys
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import ClassVar

import torch

from bitlinear.backends.base import Problem
from bitlinear.backends.cuda.interface import Device
from bitlinear.backends.cuda.source import Settings, kernel_source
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

    def threads(self, problem: Problem) -> int:
        pieces = ceil_div(problem.in_features, self.PIECE)
        two_pieces_each = min(1 << (ceil_div(pieces, 2) - 1).bit_length(), 512)
        wanted = two_pieces_each if self.quantizes else 128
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
