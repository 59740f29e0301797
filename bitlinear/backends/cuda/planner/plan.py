"""Which kernel variant runs a call: a pure function of its shape, its dtypes and the GPU.

The rules here and in `tiling`, and the times in `cost`, come from sweeps on Hopper. For other
GPUs they are only reasoned.
"""

import torch

from bitlinear.backends.base import Problem
from bitlinear.backends.cuda.gemm.variants import Gemm, Unpack
from bitlinear.backends.cuda.interface import Hardware
from bitlinear.backends.cuda.planner import cost, tiling
from bitlinear.backends.cuda.variants import Variant, dtype_holds_scales

_LONGEST_INT32_SUM = 1 << 18  # inputs; each adds up to 127 * 64
_MOST_STREAMED_IN_ONE_PASS = 8192  # inputs
_TINY_WEIGHT = 3e6  # trits; below this, a token as fixed point or planes costs more than it saves


def plan(
    problem: Problem, rows: int, hardware: Hardware, may_unpack: bool, rotated: bool = False
) -> Variant:
    if rows == 1 and _suits_gemv(problem):
        return tiling.gemv(problem, hardware)
    return min(
        candidates(problem, rows, hardware, may_unpack, rotated),
        key=lambda variant: cost.microseconds(variant, problem, rows, hardware, rotated=rotated),
    )


def streams_one_row(problem: Problem) -> bool:
    """Whether the streaming GEMV should take one row that is not rotated, if it can."""
    # It would round a float token, which no rotation has freed of outliers.
    if problem.activations == "float":
        return False
    tiny = problem.out_features * problem.in_features <= _TINY_WEIGHT
    return not tiny and problem.in_features <= _MOST_STREAMED_IN_ONE_PASS


def plan_grouped(problem: Problem, share: int, hardware: Hardware) -> Gemm:
    """For experts that have `share` rows each on average."""
    return tiling.grouped_gemm(problem, share, hardware)


def candidates(
    problem: Problem, rows: int, hardware: Hardware, may_unpack: bool, rotated: bool = False
) -> list[Variant]:
    """The variants, other than the GEMV, that can run the call and might be fastest."""
    may_unpack = may_unpack and can_unpack(problem)
    small_gemms: list[Variant] = list(tiling.small_gemms(problem, rows, hardware, rotated))
    if problem.dtype == torch.float32:
        return (
            [*small_gemms, Unpack()]
            if may_unpack and rows > tiling.SMALL_GEMM_ROWS
            else small_gemms
        )
    if rows <= 2 or problem.in_features >= _LONGEST_INT32_SUM:
        return small_gemms
    few_rows = rows <= 2 * tiling.SMALL_GEMM_ROWS
    if not hardware.is_hopper:
        if few_rows:
            return small_gemms
        # Unpacking takes about as long as 200 rows, and mma.sync is a third behind cuBLAS.
        unpacks = may_unpack and rows * problem.bases >= 400
        return [Unpack() if unpacks else tiling.mma_gemm(problem, rows, hardware)]
    small = rows <= 512 and rows * problem.out_features * problem.in_features < 2e9
    # Over many rows, a pass that only reorders the input costs all that the async GEMM gains.
    pass_pays = rotated or problem.activations == "int8" or rows <= 256
    return [
        *(small_gemms if few_rows or small else []),
        *tiling.wgmma_gemms(problem, rows, hardware),
        *(tiling.async_gemms(problem, rows, hardware) if pass_pays else []),
        *tiling.cluster_gemms(problem, rows, hardware),
        *([Unpack()] if may_unpack and rows >= 128 else []),
    ]


def _suits_gemv(problem: Problem) -> bool:
    sixteen_bit = problem.activations == "float" and problem.dtype != torch.float32
    tiny = problem.bases * problem.out_features * problem.in_features <= _TINY_WEIGHT
    return problem.out_features >= tiling.FEWEST_GEMV_FEATURES and not (sixteen_bit and tiny)


def can_unpack(problem: Problem) -> bool:
    """cuBLAS must compute the same thing: float activations, and scales that the dtype holds."""
    plain = problem.activations == "float" and problem.bias_dtype in (None, problem.dtype)
    # With 16-bit output rows that are not 16-byte aligned, cuBLAS takes more than twice as long.
    fast_output = problem.dtype == torch.float32 or problem.out_features % 8 == 0
    return dtype_holds_scales(problem) and plain and fast_output and problem.in_features % 8 == 0
