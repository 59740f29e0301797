"""The experts' product: a GEMV a row while few rows share an expert, else the grouped GEMM."""

from dataclasses import asdict, dataclass, replace
from functools import cache
from typing import ClassVar

import torch

from bitlinear.backends.base import GroupedProduct, Problem
from bitlinear.backends.cuda.gemm import grouped
from bitlinear.backends.cuda.gemm.input_pass import aligned
from bitlinear.backends.cuda.interface import Device, Hardware, Kernel
from bitlinear.backends.cuda.planner import tiling
from bitlinear.backends.cuda.products import kernel_of
from bitlinear.backends.cuda.variants import Gemv

_MOST_ROWS_AN_EXPERT = 2  # on average, for the GEMV


@dataclass(frozen=True)
class GroupedGemv(Gemv):
    """See kernels/gemv/grouped_gemv.cu."""

    family: ClassVar[str] = "grouped_gemv"

    def kernel(self, problem: Problem) -> Kernel:
        return kernel_of(self, problem)._replace(arguments="6Qi4x2i")


def plan_grouped_gemv(problem: Problem, hardware: Hardware) -> GroupedGemv:
    """Tiled like the layer that a token's experts, usually eight, would make together."""
    plain = tiling.gemv(problem._replace(out_features=8 * problem.out_features), hardware)
    features = min(plain.features, problem.out_features)
    return GroupedGemv(**asdict(replace(plain, features=features, prefetch_k=0)))


def planned(problem: Problem, experts: int, top_k: int, gpu: Device) -> GroupedProduct:
    """`problem` is one expert's."""
    variant = plan_grouped_gemv(problem, gpu.hardware)
    gemv = cache(lambda: gpu.load(variant.kernel(problem)))
    has_gemm = grouped.can_group(problem, experts)
    gemm = grouped.planned(problem, experts, top_k, gpu) if has_gemm else None
    features, row_blocks = problem.out_features, variant.blocks(problem.out_features, 1)

    def product(
        x: torch.Tensor,
        choices: torch.Tensor,
        codes: torch.Tensor,
        scales: torch.Tensor,
        out: torch.Tensor,
        rows: int,
    ) -> None:
        if gemm is not None and rows > _MOST_ROWS_AN_EXPERT * experts:
            return gemm(x, choices, codes, scales, out, rows)
        x, codes = aligned(x), aligned(codes)
        weight = (codes.data_ptr(), scales.data_ptr(), 0, experts * features)
        tensors = (x.data_ptr(), choices.data_ptr(), out.data_ptr())
        return gemv()(rows * row_blocks, *tensors, *weight, features, top_k)

    return product
