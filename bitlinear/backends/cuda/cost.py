"""Rough run times in microseconds, good enough to rank the variants for many rows.

The constants were fitted to about 1,500 timings on an H100, weighted towards the variants that win.
They describe the kernels, and no particular shape.
"""

import torch

from bitlinear.backends.base import Problem
from bitlinear.backends.cuda.interface import Hardware
from bitlinear.backends.cuda.variants import SLAB, Prefill, scale_comes_last
from bitlinear.packing import ceil_div

_GROUP_MULTIPROCESSORS = 18  # a cluster must lie within one such group


def prefill(variant: Prefill, problem: Problem, rows: int, hardware: Hardware) -> float:
    blocks, ranks = variant.blocks(problem.out_features, rows), variant.ranks
    stacked = ceil_div(blocks, hardware.multiprocessors)  # blocks on the busiest multiprocessor
    together = min(stacked, variant.resident_blocks)
    slabs = stacked / together * variant.rank_k(problem) / SLAB
    multiplying = slabs * _slab(variant, problem, together)
    crowded = ceil_div(blocks, _usable_multiprocessors(ranks, hardware))
    if crowded > stacked:
        multiplying *= 1 + (0.387 if crowded <= variant.resident_blocks else 1) / stacked

    outputs = stacked * variant.tokens * variant.features
    total = 0.862 + multiplying + 4.78e-5 * outputs
    if ranks > 1:
        total += 0.367 + 1.99e-4 * outputs * (1 - 1 / ranks)
    if problem.activations == "int8":
        total += 0.906 + 2.75e-7 * rows * problem.in_features
    # Large clusters seem to share multiprocessors, where they can, while others are still idle.
    doubles_up = ranks > 4 and variant.resident_blocks > 1 and 2 * blocks > hardware.multiprocessors
    return total * (1.2 if doubles_up and crowded == 1 else 1)


def unpacking_wins(problem: Problem, rows: int, prefill_time: float) -> bool:
    weights = problem.out_features * problem.in_features
    unpack_time = 6.05 + weights * (9.03e-7 + 3.57e-8 * problem.bases + 2.52e-9 * rows)
    # Nothing hides the staging of a tile's first slab, which shows in short rows of several bases.
    # It costs all prefill variants alike, so their own times leave it out.
    staging = 0.32 * (problem.bases - 1) * SLAB / problem.in_features
    return unpack_time < prefill_time * (1 + staging)


def _slab(variant: Prefill, problem: Problem, together: int) -> float:
    """The time in which `together` blocks on one multiprocessor each get through 256 inputs."""
    integer = variant.operand(problem) == torch.int8
    decoding = 0.102 if integer else 0.375 if scale_comes_last(problem) else 0.311 * problem.bases
    size = variant.tokens / (256 if integer else 128)
    warps_per_scheduler = together * variant.warps / 4
    limits = (
        0.263 * size * warps_per_scheduler,  # the tensor cores
        (decoding + 0.158 * size) * (warps_per_scheduler + 0.244),  # issuing instructions
        0.43 if variant.prefetch_k else 0.566,  # waiting for the next weights
    )
    soft_maximum: float = sum(limit**4 for limit in limits) ** 0.25
    return soft_maximum + 0.307 * size * together


def _usable_multiprocessors(ranks: int, hardware: Hardware) -> int:
    if ranks <= 2:
        return hardware.multiprocessors
    groups = max(hardware.multiprocessors // _GROUP_MULTIPROCESSORS, 1)
    return groups * (_GROUP_MULTIPROCESSORS // ranks * ranks)
