"""Which kernel variant runs a call: a pure function of its shape, its dtypes and the GPU.

The rules here and in `tiling` come from sweeps on an H100. For other GPUs they are only reasoned.
"""

import torch

from bitlinear.backends.base import Problem
from bitlinear.backends.cuda import cost, tiling
from bitlinear.backends.cuda.interface import Hardware
from bitlinear.backends.cuda.variants import Prefill, Unpack, Variant

_LONGEST_INT32_SUM = 1 << 18  # inputs; each adds up to 127 * 64
_TINY_PRODUCT = 5.5e7  # multiplications; below this, the launch is most of the time


def plan(problem: Problem, rows: int, hardware: Hardware, may_unpack: bool) -> Variant:
    if rows == 1 and problem.out_features >= tiling.FEWEST_VECTOR_FEATURES:
        return tiling.vector(problem, hardware)
    if _suits_decode(problem, rows, hardware):
        return tiling.decode(problem, rows, hardware)
    may_unpack = may_unpack and can_unpack(problem)
    if not hardware.is_hopper:
        # Unpacking takes about as long as 200 rows, and mma.sync is a third behind cuBLAS.
        unpacks = may_unpack and rows * problem.bases >= 400
        return Unpack() if unpacks else tiling.mma_prefill(problem, rows, hardware)
    times = {
        variant: cost.prefill(variant, problem, rows, hardware)
        for variant in tiling.wgmma_prefills(problem, rows, hardware)
    }
    best = min(times, key=times.__getitem__)
    return Unpack() if may_unpack and cost.unpacking_wins(problem, rows, times[best]) else best


def _suits_decode(problem: Problem, rows: int, hardware: Hardware) -> bool:
    if problem.dtype == torch.float32 or problem.in_features >= _LONGEST_INT32_SUM:
        return True
    one_launch = tiling.quantizes_here(problem, rows)
    weights = problem.out_features * problem.in_features
    multiplications = (1 << (rows - 1).bit_length()) * weights
    if (one_launch or rows <= 64) and multiplications <= _TINY_PRODUCT * (3 if one_launch else 1):
        return True
    # The prefill kernel would first need a padded copy of the input.
    ragged = problem.in_features % 8 and problem.activations == "float"
    if ragged and rows <= 64 and multiplications <= 20 * _TINY_PRODUCT:
        return True
    if not hardware.is_hopper:
        return rows <= 2 * tiling.DECODE_ROWS
    # wgmma takes sixteen int8 tokens in fewer issue slots, but is worse at very long rows.
    integer = Prefill.operand(problem) == torch.int8
    if integer and rows > 8 and problem.in_features <= 16384 and not one_launch:
        return False
    # Up to these sizes, decoding the weights twice costs less than the prefill kernel's start.
    twice = problem.activations == "float" and weights <= (5e6 if problem.bases == 1 else 1.7e7)
    return rows <= tiling.DECODE_ROWS * (2 if twice else 1)


def can_unpack(problem: Problem) -> bool:
    """cuBLAS must compute the same thing: no int8 rounding, and scales that the dtype can hold."""
    in_range = problem.dtype == torch.bfloat16 or problem.scale_dtype == torch.float16
    plain = problem.activations == "float" and problem.bias_dtype in (None, problem.dtype)
    # With output rows that are not 16-byte aligned, cuBLAS takes more than twice as long.
    return in_range and plain and problem.in_features % 8 == problem.out_features % 8 == 0
