"""Rough run times in microseconds, good enough to rank the variants of a call.

The constants were fitted to over 15,000 timings of some 30 shapes on an H100, so that the variant
with the least estimate loses little to the fastest. They describe the kernels, and no particular
shape.
"""

import torch

from bitlinear.backends.base import Problem
from bitlinear.backends.cuda.interface import Hardware
from bitlinear.backends.cuda.variants import (
    TILE_K,
    Gemm,
    GemmCluster,
    GemmSmall,
    Tiled,
    Variant,
    multiplies_float32,
    scale_comes_last,
)
from bitlinear.packing import ceil_div

_FITTED_SMS = 132


def microseconds(variant: Variant, problem: Problem, rows: int, hardware: Hardware) -> float:
    if not isinstance(variant, (GemmSmall, Gemm)):
        return _unpack_and_matmul(problem, rows, hardware)
    stacked, together, waves = _occupancy(variant, problem, rows, hardware)
    if isinstance(variant, GemmSmall):
        product = _small_gemm(variant, problem, stacked, together, waves)
    elif isinstance(variant, GemmCluster):
        product = _gemm_cluster(variant, problem, waves)
    else:
        product = _gemm(variant, problem, stacked, together, waves)
    return _input_pass(variant, problem, rows) + product + 0.0402 * variant.split_k


def _occupancy(
    variant: Tiled, problem: Problem, rows: int, hardware: Hardware
) -> tuple[int, int, float]:
    """For the busiest SM: its blocks, those that run at once, and their turns."""
    blocks = variant.blocks(problem.out_features, rows)
    stacked = ceil_div(blocks, hardware.num_sms)
    together = min(stacked, variant.resident_blocks)
    # Large clusters cannot use every SM, so they crowd the others.
    crowded = ceil_div(blocks, hardware.max_exclusive_blocks(variant.split_k))
    extra = 0 if crowded <= stacked else 0.629 if crowded <= variant.resident_blocks else 1.39
    return stacked, together, (stacked + extra) / together


def _input_pass(variant: Tiled, problem: Problem, rows: int) -> float:
    values = rows * problem.in_features
    if variant.quantized_input(problem):
        return 0.905 + 7.01e-7 * values
    padded = isinstance(variant, Gemm) and problem.in_features % 8
    return 3.59 + 3.09e-6 * values if padded else 0


def _small_gemm(
    variant: GemmSmall, problem: Problem, stacked: int, together: int, waves: float
) -> float:
    width, k_tiles_at_once = problem.in_features, together * variant.warps_k
    warps_per_scheduler = ceil_div(together * variant.warps, 4)
    step = _soft_maximum(
        (warps_per_scheduler + 0.142) * variant.tiles * _small_tile(variant, problem),
        0.512 if variant.prefetch_k >= width else 0.571,  # waiting for the next weights
    )
    float32 = problem.dtype == torch.float32
    if variant.quantize_here:
        quantization = 5.04e-5 * stacked * variant.tokens * width * (1 + float32 + bool(width % 64))
    else:
        slowness = 1 + (3.77 * float32 + 1.99 * bool(width % 8)) * (problem.activations == "float")
        step += 0.0073 * k_tiles_at_once * variant.tokens * slowness  # staging the tokens
        quantization = 0
    steps = ceil_div(variant.rank_k(problem), TILE_K * variant.warps_k)
    first_loads = 0.00217 * k_tiles_at_once * variant.features * problem.bases
    outputs = 1.59e-4 * stacked * variant.features * variant.tokens + 0.239 * (variant.split_k > 1)
    return quantization + first_loads + waves * (0.515 + steps * step) + outputs


def _small_tile(variant: GemmSmall, problem: Problem) -> float:
    """The time for which a K tile of 16 features keeps a scheduler busy."""
    scaled = not scale_comes_last(problem)
    narrow_loads = 0.0425 * problem.bases * bool(problem.in_features % 64)
    if problem.activations == "int8":
        return 0.122 + 0.136 * problem.bases * scaled + narrow_loads
    if multiplies_float32(problem):
        products = ceil_div(variant.tokens, 8) * (0.122 + 0.108 * problem.bases)
        return products + (0.0767 + 0.163 * (problem.groups > 1)) * problem.bases + narrow_loads
    return 0.184 * problem.bases + 0.0624 * scaled + narrow_loads


def _gemm(variant: Gemm, problem: Problem, stacked: int, together: int, waves: float) -> float:
    k_tiles = variant.rank_k(problem) / TILE_K
    first_loads = 0.0151 * problem.bases * together * variant.warps
    outputs = stacked * variant.tokens * variant.features
    total = 0.714 + waves * (first_loads + k_tiles * _gemm_k_tile(variant, problem, together))
    if variant.split_k > 1:
        total += 0.509 + 1.39e-4 * outputs * (1 - 1 / variant.split_k)
    return total + 7.01e-5 * outputs


def _gemm_k_tile(variant: Gemm, problem: Problem, together: int) -> float:
    """The time in which `together` blocks on one SM each get through 256 inputs."""
    integer = variant.operand(problem) == torch.int8
    scaled = not scale_comes_last(problem)
    dequantizing = 0.116 if integer else 0.249 * problem.bases + 0.0366 * scaled
    size = variant.tokens / (256 if integer else 128)
    warps_per_scheduler = together * variant.warps / 4
    split_cache_lines = 0.173 * problem.bases * bool(problem.in_features % 512)
    busiest = _soft_maximum(
        0.466 * size * warps_per_scheduler,  # the tensor cores
        (dequantizing + 0.108 * size) * (warps_per_scheduler + 0.601),  # issuing instructions
        (0.316 if variant.prefetch_k else 0.472) + split_cache_lines,  # waiting for weights
    )
    loading_tokens = size * (0.621 if problem.in_features % 64 else 0.16)
    return busiest + together * (0.0545 + loading_tokens)


def _gemm_cluster(variant: GemmCluster, problem: Problem, waves: float) -> float:
    size = variant.tokens / 128
    k_tile = 0.794 + 0.199 * problem.bases + size * (1.07 if problem.in_features % 64 else 0.721)
    return 1.72 + waves * (1.34 * size + k_tile * ceil_div(problem.in_features, TILE_K // 2) / 2)


def _unpack_and_matmul(problem: Problem, rows: int, hardware: Hardware) -> float:
    if multiplies_float32(problem):  # torch leaves TF32 off by default
        launches, per_feature = 10.0, problem.in_features * (3.38e-6 + 3.98e-8 * rows)
    else:
        launches, per_row = 5.3, 2.41e-9 if problem.in_features % 512 else 2.25e-9
        per_feature = problem.in_features * (1.05e-6 + per_row * rows) + 2.12e-7 * rows
    slowness = _FITTED_SMS / hardware.num_sms
    return launches + slowness * problem.out_features * per_feature


def _soft_maximum(*limits: float) -> float:
    return float(sum(limit**4 for limit in limits) ** 0.25)
