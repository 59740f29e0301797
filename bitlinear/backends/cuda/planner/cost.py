"""Rough run times in microseconds, good enough to rank the variants of a call.

The fit passes arrays as constants, to try many at once: nothing here branches on a constant.
"""

from typing import NamedTuple

import torch

from bitlinear.backends.base import Problem
from bitlinear.backends.cuda.gemm.variants import Gemm, GemmAsync, GemmCluster, GemmSmall
from bitlinear.backends.cuda.interface import Hardware
from bitlinear.backends.cuda.planner import constants
from bitlinear.backends.cuda.planner.constants import FITTED, Constants
from bitlinear.backends.cuda.variants import (
    TILE_K,
    Tiled,
    Variant,
    multiplies_float32,
    scale_comes_last,
)
from bitlinear.packing import ceil_div

_FITTED_SMS = 132
_PILED_UP_VALUES = 1 << 16  # that fill the idle SMs; the rest of a pass spreads by itself


class _Occupancy(NamedTuple):
    """Of the busiest SM."""

    stacked: int  # its blocks
    together: int  # those that run at once
    waves: float  # their turns


def microseconds(
    variant: Variant,
    problem: Problem,
    rows: int,
    hardware: Hardware,
    fitted: Constants = FITTED,
    rotated: bool = False,
) -> float:
    """A `rotated` input needs a pass whatever the variant."""
    if not isinstance(variant, (GemmSmall, Gemm)):
        rotation = _rotation(variant, problem, rows, fitted.launch) if rotated else 0
        return rotation + _unpack_and_matmul(problem, rows, hardware, fitted.unpack)
    occupancy = _occupancy(variant, problem, rows, hardware, fitted.launch)
    if isinstance(variant, GemmSmall):
        product = _gemm_small(variant, problem, occupancy, fitted.gemm_small)
    elif isinstance(variant, GemmAsync):
        product = _gemm_async(variant, problem, occupancy, fitted.gemm_async)
    elif isinstance(variant, GemmCluster):
        product = _gemm_cluster(variant, problem, occupancy, fitted.gemm_cluster)
    else:
        product = _gemm(variant, problem, occupancy, fitted.gemm)
    input_pass = (_rotation if rotated else _input_pass)(variant, problem, rows, fitted.launch)
    # The next pass starts early only where it fits beside these blocks.
    fills_sm = occupancy.together * variant.shared_bytes(problem) > hardware.shared_bytes // 2
    late_pass = fitted.launch.late_pass * (
        fills_sm and bool(rotated or variant.input_pass(problem))
    )
    return input_pass + late_pass + product + fitted.launch.per_rank * variant.split_k


def _occupancy(
    variant: Tiled, problem: Problem, rows: int, hardware: Hardware, cost: constants.Launch
) -> _Occupancy:
    blocks = variant.blocks(problem.out_features, rows)
    stacked = ceil_div(blocks, hardware.num_sms)
    together = min(stacked, variant.resident_blocks)
    # Large clusters cannot use every SM, so they crowd the others.
    crowded = ceil_div(blocks, hardware.max_exclusive_blocks(variant.split_k))
    extra = cost.crowded_waves if crowded <= variant.resident_blocks else cost.overflowing_waves
    return _Occupancy(stacked, together, (stacked + extra * (crowded > stacked)) / together)


def _input_pass(variant: Tiled, problem: Problem, rows: int, cost: constants.Launch) -> float:
    values = rows * problem.in_features
    if input_pass := variant.input_pass(problem):
        per_value = cost.input_pass_per_value if input_pass.quantizes else cost.reordering_per_value
        return cost.input_pass + per_value * values
    padded = isinstance(variant, Gemm) and problem.in_features % 8
    return cost.padding + cost.padding_per_value * values if padded else 0


def _rotation(variant: Variant, problem: Problem, rows: int, cost: constants.Launch) -> float:
    """Ahead of the small GEMM, the pass cannot claim the shared memory that would spread it."""
    values = rows * problem.in_features
    piles_up = isinstance(variant, GemmSmall) and problem.activations == "float"
    piled_up = cost.piled_up_rotation_per_value * min(values, _PILED_UP_VALUES) * piles_up
    return cost.rotation + cost.rotation_per_value * values + piled_up


def _gemm_small(
    variant: GemmSmall, problem: Problem, occupancy: _Occupancy, cost: constants.GemmSmall
) -> float:
    stacked, together, waves = occupancy
    width, k_tiles_at_once = problem.in_features, together * variant.warps_k
    warps = ceil_div(together * variant.warps, 4) + cost.idle_warps  # on one scheduler
    step = _soft_maximum(
        warps * variant.tiles * _gemm_small_tile(variant, problem, cost),
        cost.weights_from_cache if variant.prefetch_k >= width else cost.weights_from_memory,
    )
    float32, quantizing = problem.dtype == torch.float32, 0.0
    if variant.quantize_here:
        values = stacked * variant.tokens * width * (1 + float32 + bool(width % 64))
        quantizing = cost.quantizing_per_value * values
    else:
        slower = cost.float32_staging * float32 + cost.unaligned_staging * bool(width % 8)
        slowness = 1 + slower * (problem.activations == "float")
        step += cost.staging_per_token * k_tiles_at_once * variant.tokens * slowness
    steps = ceil_div(variant.rank_k(problem), TILE_K * variant.warps_k)
    first_loads = cost.first_loads_per_row * k_tiles_at_once * variant.features * problem.bases
    outputs = cost.per_output * stacked * variant.features * variant.tokens
    split_k = cost.split_k * (variant.split_k > 1)
    return quantizing + first_loads + waves * (cost.per_wave + steps * step) + outputs + split_k


def _gemm_small_tile(variant: GemmSmall, problem: Problem, cost: constants.GemmSmall) -> float:
    """The time for which a K tile of 16 features keeps a scheduler busy."""
    scaled, bases = not scale_comes_last(problem), problem.bases
    narrow_loads = cost.narrow_loads_per_base * bases * bool(problem.in_features % 64)
    if problem.activations == "int8":
        halves = bases == 1 and variant.run(problem) > 1
        scaling = cost.int8_scaling_halves if halves else cost.int8_scaling_per_base * bases
        return cost.int8 + scaling * scaled + narrow_loads
    if multiplies_float32(problem):
        products = cost.float32_products + cost.float32_products_per_base * bases
        per_base = cost.float32_per_base + cost.float32_groups_per_base * (problem.groups > 1)
        return ceil_div(variant.tokens, 8) * products + per_base * bases + narrow_loads
    return cost.sixteen_bit_per_base * bases + cost.sixteen_bit_scaling * scaled + narrow_loads


def _gemm(variant: Gemm, problem: Problem, occupancy: _Occupancy, cost: constants.Gemm) -> float:
    stacked, together, waves = occupancy
    k_tiles = variant.rank_k(problem) / TILE_K * _gemm_k_tile(variant, problem, together, cost)
    first_loads = cost.first_loads_per_warp * problem.bases * together * variant.warps
    outputs = stacked * variant.tokens * variant.features
    total = cost.start + waves * (first_loads + k_tiles) + cost.per_output * outputs
    if variant.split_k > 1:
        total += cost.split_k + cost.per_output_sent * outputs * (1 - 1 / variant.split_k)
    return total


def _gemm_k_tile(variant: Gemm, problem: Problem, together: int, cost: constants.Gemm) -> float:
    """The time in which `together` blocks on one SM each get through a K tile."""
    integer, width = variant.operand(problem) == torch.int8, problem.in_features
    scaling = cost.scaling * (not scale_comes_last(problem))
    dequantizing = (
        cost.int8_dequantizing if integer else cost.dequantizing_per_base * problem.bases + scaling
    )
    size = variant.tokens / (256 if integer else 128)
    warps = together * variant.warps / 4  # on one scheduler
    weights = cost.weights_from_cache if variant.prefetch_k else cost.weights_from_memory
    busiest = _soft_maximum(
        cost.tensor_cores * size * warps,
        (dequantizing + cost.issuing_wgmmas * size) * (warps + cost.idle_warps),
        weights + cost.split_cache_lines_per_base * problem.bases * bool(width % 512),
    )
    loading = cost.loading_unaligned_tokens if width % 64 else cost.loading_tokens
    return busiest + together * (cost.per_block + loading * size)


def _gemm_async(
    variant: GemmAsync, problem: Problem, occupancy: _Occupancy, cost: constants.GemmAsync
) -> float:
    stacked, together, waves = occupancy
    k_tiles = variant.part_k(problem) / TILE_K * _async_k_tile(variant, problem, together, cost)
    memory = cost.per_weight_byte * problem.out_features * problem.in_features / 4
    outputs = stacked * variant.tokens * variant.features
    total = cost.start + _soft_maximum(waves * (cost.per_wave + k_tiles), memory)
    if variant.split_k * variant.parts > 1:
        sent = outputs * variant.parts * (1 - 1 / variant.split_k)
        total += cost.split_k * (variant.split_k > 1) + cost.per_output_sent * sent
        total += cost.per_output_joined * outputs * variant.parts
    return total + cost.per_output * outputs


def _async_k_tile(
    variant: GemmAsync, problem: Problem, together: int, cost: constants.GemmAsync
) -> float:
    """The time in which all the warpgroups on one SM each get through a K tile."""
    integer, size = problem.activations == "int8", variant.tokens / 128
    products = size * (cost.int8_tensor_cores if integer else cost.tensor_cores)
    others = cost.int8_dequantizing if integer else cost.dequantizing
    latency = cost.latency
    if variant.fold:
        others = others + cost.folding
    elif problem.groups > 1:
        per_batch = cost.scaling_per_group + cost.scaling * size / (1 if integer else 2)
        others = others + per_batch * 128 / variant.batch_k
        latency = cost.scaling_latency if integer else cost.float_scaling_latency
    warpgroups = together * variant.parts * variant.warps / 4
    busiest = _soft_maximum(
        warpgroups * (products + cost.overlapped_share * others), latency + products + others
    )
    loading = cost.int8_loading_tokens if integer else cost.loading_tokens
    return busiest + together * variant.parts * size * loading


def _gemm_cluster(
    variant: GemmCluster, problem: Problem, occupancy: _Occupancy, cost: constants.GemmCluster
) -> float:
    size = variant.tokens / 128
    tokens = cost.unaligned_tokens if problem.in_features % 64 else cost.tokens
    k_tile = cost.k_tile + cost.per_base * problem.bases + tokens * size
    k_tiles = ceil_div(problem.in_features, TILE_K // 2) / 2
    return cost.start + occupancy.waves * (cost.outputs * size + k_tile * k_tiles)


def _unpack_and_matmul(
    problem: Problem, rows: int, hardware: Hardware, cost: constants.Unpack
) -> float:
    width = problem.in_features
    if multiplies_float32(problem):  # torch leaves TF32 off by default
        launches = cost.float32_launches
        per_feature = width * (cost.float32_per_weight + cost.float32_per_product * rows)
    else:
        launches = cost.launches
        per_product = cost.per_unaligned_product if width % 512 else cost.per_product
        per_feature = width * (cost.per_weight + per_product * rows) + cost.per_output * rows
    return launches + _FITTED_SMS / hardware.num_sms * problem.out_features * per_feature


def _soft_maximum(*limits: float) -> float:
    norm: float = sum(limit**4 for limit in limits) ** 0.25
    return norm
