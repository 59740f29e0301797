"""The families of kernels/gemm, and the settings that make one variant of each."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import ClassVar

import torch

from bitlinear.backends.base import Problem
from bitlinear.backends.cuda.interface import Device
from bitlinear.backends.cuda.source import Settings, wgmma_struct
from bitlinear.backends.cuda.variants import (
    TILE_K,
    InputPass,
    Tiled,
    Variant,
    dtype_holds_scales,
    group_width,
    multiplies_float32,
    round_up,
    scale_comes_last,
)
from bitlinear.packing import ceil_div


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

    def input_pass(self, problem: Problem) -> InputPass | None:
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
