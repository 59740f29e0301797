"""Which kernel variant runs a call: a pure function of its shape, its dtypes and the GPU.

The rules come from sweeps on an H100. For other GPUs they are reasoned, not measured.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch

from bitlinear.backends.base import Problem
from bitlinear.backends.cuda import cost
from bitlinear.backends.cuda.interface import Hardware
from bitlinear.backends.cuda.variants import (
    SLAB,
    Decode,
    Prefill,
    Unpack,
    Variant,
    Vector,
    round_up,
)
from bitlinear.packing import ceil_div

_DECODE_ROWS = 16
_LONGEST_INT32_SUM = 1 << 18  # inputs; each adds up to 127 * 64
_TINY_PRODUCT = 4e7  # multiplications; below this, the launch is most of the time
_PREFILL_TOKENS = (16, 32, 64, 96, 128, 160, 192, 256)


def plan(problem: Problem, rows: int, hardware: Hardware, may_unpack: bool) -> Variant:
    if rows == 1 and problem.out_features >= 8:
        return vector(problem, hardware)
    if _suits_decode(problem, rows, hardware):
        return decode(problem, rows, hardware)
    may_unpack = may_unpack and _can_unpack(problem)
    if not hardware.is_hopper:
        # Unpacking takes about as long as 200 rows, and mma.sync is a third behind cuBLAS.
        if may_unpack and rows * problem.bases >= 400:
            return Unpack()
        return mma_prefill(problem, rows, hardware)
    times = {
        variant: cost.prefill(variant, problem, rows, hardware)
        for variant in wgmma_prefills(problem, rows, hardware)
    }
    best = min(times, key=times.__getitem__)
    return Unpack() if may_unpack and cost.unpack(problem, rows) < times[best] else best


def vector(problem: Problem, hardware: Hardware) -> Vector:
    """All blocks should be resident at once, with an even share of the features each."""
    share = round_up(ceil_div(problem.out_features, hardware.multiprocessors), 4)
    most = 32 if problem.bases == 1 or (share <= 24 and problem.bases <= 3) else 16
    features = min(max(share, 8), most, problem.out_features)
    stacked = ceil_div(ceil_div(problem.out_features, features), hardware.multiprocessors)
    slabs = _slabs(problem)
    # A second round of slabs costs a trip to memory, and is worth avoiding with up to 40 warps.
    # Float tokens of one base are the exception: their conversion is then most of the work.
    roomy = problem.in_features % 64 != 0 or problem.bases > 1  # needs more registers
    most_warps = 16 if problem.activations == "float" and not roomy else 28
    one_round = slabs <= most_warps and stacked * slabs <= (28 if roomy else 40)
    warps = slabs if one_round else _even_share(slabs, min(max(ceil_div(32, stacked), 4), 16))
    fetch_ahead = slabs > 2 * warps and problem.bases >= 3 and features <= 16
    # Six pieces of codes fit in 64 registers, which allows 32 warps; unaligned ones take more.
    pieces = ceil_div(features, 8) * problem.bases * (1 + fetch_ahead)
    warps_that_fit = 32 if pieces <= (6 if problem.in_features % 64 == 0 else 2) else 20
    resident = min(max(warps_that_fit // warps, stacked if one_round else 1), 4)
    # Prefetching more than memory delivers between two kernels only delays the running one.
    prefetch_k = 1024 if problem.bases * problem.out_features <= 32_000 else 0
    return Vector(features, 1, 1, prefetch_k, resident, warps, fetch_ahead)


def decode(problem: Problem, rows: int, hardware: Hardware) -> Decode:
    """Every block reads all tokens over its inputs, so narrow layers split those in a cluster."""
    tokens = 4 if rows <= 4 else 8 if rows <= 8 else _DECODE_ROWS
    row_blocks = min(_power_of_two(ceil_div(rows, tokens)), 16)
    processors = max(hardware.multiprocessors // row_blocks, 1)
    all_tiles, slabs = ceil_div(problem.out_features, 16), _slabs(problem)
    light = problem.bases == 1 and problem.dtype != torch.float32
    quantize_here = _quantizes_here(problem, rows)

    ranks = 1
    if hardware.is_hopper and slabs >= 6 and not quantize_here:
        if all_tiles <= processors * 3 // 2:
            ranks = 5 if slabs % 5 == 0 else 4 if slabs > 12 else 2
        elif all_tiles <= processors * (7 if light else 4):
            ranks = 2
    clusters = max(processors // ranks if ranks <= 2 else processors * 10 // 11 // ranks, 1)
    block_tiles = _even_share(ceil_div(all_tiles, clusters), 8 if problem.bases == 2 else 16)
    if ranks == 5 and slabs == 10:  # two slabs a block: small enough to stack two
        block_tiles = min(block_tiles, 4)
    if quantize_here:
        block_tiles = _power_of_two(block_tiles)
    tiles = 2 if light and block_tiles >= 8 else 1
    warps_n = ceil_div(block_tiles, tiles)

    # Short kernels leave half the registers free, so that the next one can start beside them.
    short = _code_bytes(problem) < 14e6 and not quantize_here
    most_k = (12 if warps_n == 6 else 8) // warps_n if short else 16 // warps_n
    if block_tiles * clusters < all_tiles and problem.bases > 1:  # blocks share a multiprocessor
        most_k = 8 // warps_n
    if quantize_here:
        warps_k = min(_power_of_two(slabs), max(most_k, 1))
    else:
        warps_k = _even_share(ceil_div(slabs, ranks), max(most_k, 1))
    lean = (
        problem.bases <= (3 if problem.in_features % 64 == 0 else 2) and problem.dtype.itemsize == 2
    )
    resident = 2 if warps_n * warps_k <= 8 and lean else 1
    variant = Decode(
        16 * tiles * warps_n,
        tokens,
        ranks,
        problem.in_features if _code_bytes(problem) < 3e6 else 0,
        resident,
        tiles,
        warps_k,
        quantize_here,
    )
    while variant.shared_bytes(problem) > hardware.shared_bytes:
        variant = replace(variant, warps_k=variant.warps_k // 2)
    return variant


def wgmma_prefills(problem: Problem, rows: int, hardware: Hardware) -> Iterator[Prefill]:
    """The candidates for the cost model."""
    slab_steps = SLAB * Prefill.operand(problem).itemsize // Prefill.STEP_BYTES
    for tokens in _PREFILL_TOKENS:
        small = tokens <= 32
        # Sizes between the powers of two only serve to fill the last wave of a large call.
        if tokens >= 2 * max(rows, 9) or (tokens & (tokens - 1) and rows <= 256):
            continue
        for warps in (4, 8) if tokens <= 128 else (8,):
            resident = 8 // warps + (small and problem.bases <= 12 // warps)
            for ranks in (1, 2, 4, 7) if small else (1, 2, 4, 5) if tokens <= 128 else (1,):
                steps, stages = (slab_steps, 3) if small else (1, 8)
                variant = Prefill(
                    16 * warps,
                    tokens,
                    ranks,
                    _prefetch_k(problem),
                    resident,
                    1,
                    stages,
                    steps,
                    True,
                )
                one_wave = (
                    variant.blocks(problem.out_features, rows)
                    <= hardware.multiprocessors * resident
                )
                if ranks > 1 and not (one_wave and ranks <= _slabs(problem)):
                    continue
                budget = hardware.shared_bytes // resident - 1024
                while variant.stages >= 3 and variant.shared_bytes(problem) > budget:
                    variant = replace(variant, stages=variant.stages - 1)
                if variant.stages >= 3:
                    yield variant


def mma_prefill(problem: Problem, rows: int, hardware: Hardware) -> Prefill:
    """The largest tile that still gives every multiprocessor a block."""
    widest = 2 if problem.bases == 1 else 1
    for tiles, tokens in ((widest, 128 // widest), (1, 64), (1, 32)):
        variant = Prefill(64 * tiles, tokens, 1, 0, 1, tiles, 3, 1, False)
        if (
            tokens < 2 * rows
            and variant.blocks(problem.out_features, rows) >= hardware.multiprocessors
        ):
            break
    return variant


def _suits_decode(problem: Problem, rows: int, hardware: Hardware) -> bool:
    if problem.dtype == torch.float32 or problem.in_features >= _LONGEST_INT32_SUM:
        return True
    tiny = _TINY_PRODUCT * (3 if _quantizes_here(problem, rows) else 1)
    if rows <= 128 and rows * problem.out_features * problem.in_features <= tiny:
        return True
    if not hardware.is_hopper:
        return rows <= 2 * _DECODE_ROWS
    # wgmma takes sixteen int8 tokens in fewer issue slots, but is worse at very long rows.
    integer = Prefill.operand(problem) == torch.int8
    if integer and rows > 8 and problem.in_features <= 16384 and not _quantizes_here(problem, rows):
        return False
    return rows <= _DECODE_ROWS


def _quantizes_here(problem: Problem, rows: int) -> bool:
    """Whether rounding the tokens in every block costs less than a second launch."""
    values = min(max(_power_of_two(rows), 4), _DECODE_ROWS) * problem.in_features
    return problem.activations == "int8" and values <= 1 << 15 and rows <= 128


def _can_unpack(problem: Problem) -> bool:
    """cuBLAS must compute the same thing: no int8 rounding, and scales that the dtype can hold."""
    in_range = problem.dtype == torch.bfloat16 or problem.scale_dtype == torch.float16
    plain = problem.activations == "float" and problem.bias_dtype in (None, problem.dtype)
    return in_range and plain and problem.in_features % 8 == 0


def _prefetch_k(problem: Problem) -> int:
    return problem.in_features if _code_bytes(problem) < 6e6 else 0


def _code_bytes(problem: Problem) -> int:
    return problem.bases * problem.out_features * problem.in_features // 4


def _slabs(problem: Problem) -> int:
    return ceil_div(problem.in_features, SLAB)


def _even_share(total: int, most: int) -> int:
    """The fewest at a time that get through `total` in as few rounds as `most` at a time would."""
    return ceil_div(total, ceil_div(total, most))


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
