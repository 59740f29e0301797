"""How each kernel family divides a product among blocks and warps."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

import torch

from bitlinear.backends.base import Problem
from bitlinear.backends.cuda.gemm.variants import Gemm, GemmAsync, GemmCluster, GemmSmall
from bitlinear.backends.cuda.interface import Hardware
from bitlinear.backends.cuda.variants import (
    TILE_K,
    Gemv,
    dtype_holds_scales,
    group_width,
    multiplies_float32,
    round_up,
)
from bitlinear.packing import ceil_div

FEWEST_GEMV_FEATURES, MOST_GEMV_FEATURES = 8, 32
SMALL_GEMM_ROWS = 16
_REMEMBERED_VARIANTS = 4096  # each new row count weighs the same ones again


def gemv(problem: Problem, hardware: Hardware) -> Gemv:
    """All blocks should be resident at once, with an even share of the features each."""
    bases, k_tiles, aligned = problem.bases, _k_tiles(problem), problem.in_features % 64 == 0
    share = round_up(ceil_div(problem.out_features, hardware.num_sms), 4)
    most = MOST_GEMV_FEATURES if bases == 1 or (share <= 24 and bases <= 3) else 16
    # Narrower blocks let an SM overlap the loads of long rows, and spread more evenly over SMs.
    if bases == 1 and 28 < share <= 48 and k_tiles > 32:
        most = round_up(share // 2, 8)
    elif bases == 1 and most < share <= 48:
        most = 16
    features = min(max(share, FEWEST_GEMV_FEATURES), most, problem.out_features)
    stacked = ceil_div(ceil_div(problem.out_features, features), hardware.num_sms)

    # A second round of K tiles costs a trip to memory, so a warp takes one K tile if all fit. Float
    # tokens of one base stop sooner, since converting them is then most of a warp's work.
    few_registers = aligned and bases == 1
    most_warps = 16 if few_registers and problem.activations == "float" else 28
    one_round = k_tiles <= most_warps and stacked * k_tiles <= (40 if few_registers else 28)
    warps = k_tiles if one_round else _even_share(k_tiles, min(max(ceil_div(32, stacked), 4), 16))
    fetch_ahead = k_tiles > 2 * warps and bases >= 3 and features <= 16

    # Six pieces of codes fit in 64 registers, which allows 32 warps; unaligned ones take more.
    pieces = ceil_div(features, 8) * bases * (1 + fetch_ahead)
    warps_that_fit = 32 if pieces <= (6 if aligned else 2) else 20
    if bases == 3 and aligned and pieces == 6 and k_tiles > warps:  # a loop over them takes 80
        warps_that_fit = 24
        warps = min(warps, _even_share(k_tiles, warps_that_fit // min(stacked, 4)))
    return Gemv(
        features=features,
        tokens=1,
        split_k=1,
        # Prefetching more than about 8 MB only delays the kernel that is still running.
        prefetch_k=1024 if bases * problem.out_features <= 32_000 else 0,
        resident_blocks=min(max(warps_that_fit // warps, stacked if one_round else 1), 4),
        warps=warps,
        fetch_ahead=fetch_ahead,
    )


def small_gemms(
    problem: Problem, rows: int, hardware: Hardware, rotated: bool = False
) -> Iterator[GemmSmall]:
    """Every block reads all tokens over its inputs, so narrow layers split those in a cluster."""
    k_tiles = _k_tiles(problem)
    tiles_each = ceil_div(problem.out_features, 16) / _small_clusters(rows, hardware, 1)
    splits = (2, 4, 5) if tiles_each <= 3 else (2,) if tiles_each <= 16 else ()
    for split_k in (1, *splits) if hardware.is_hopper else (1,):
        if (split_k - 1) * ceil_div(k_tiles, split_k) < k_tiles:  # the last rank must have work
            yield _small_gemm(problem, rows, hardware, split_k, rotated, here=False)
    # A block that quantizes its own tokens holds them in registers; more would spill.
    most_values = 1 << 16 if hardware.is_hopper else 1 << 15
    if problem.activations == "int8" and _small_tokens(rows) * problem.in_features <= most_values:
        yield _small_gemm(problem, rows, hardware, 1, rotated, here=True)


def _small_gemm(
    problem: Problem, rows: int, hardware: Hardware, split_k: int, rotated: bool, here: bool
) -> GemmSmall:
    """Aims at one block on each SM. `here` is whether each quantizes its own tokens."""
    tokens, k_tiles = _small_tokens(rows), _k_tiles(problem)
    clusters = _small_clusters(rows, hardware, split_k)

    # Float32 multiplies each base apart, and spills if more than eight warps share the registers.
    eight_warps = multiplies_float32(problem) and problem.bases > 1
    if eight_warps and hardware.capability >= (10, 0):  # and there with more than eight tokens
        tokens = min(tokens, 8)
    most_tiles = 8 if eight_warps or problem.bases == 2 else 16
    all_tiles = ceil_div(problem.out_features, 16)
    block_tiles = _even_share(ceil_div(all_tiles, clusters), most_tiles)
    if here:
        block_tiles = _power_of_two(block_tiles)
    elif split_k == 5 and k_tiles == 2 * split_k:  # such short blocks do better small, and stacked
        block_tiles = min(block_tiles, 4)
    if multiplies_float32(problem) and tokens > 8:
        block_tiles = max(block_tiles, 2)  # one warp's registers cannot stage so many tokens
    # Two tiles a warp halve the reads of the tokens, where registers allow.
    sixteen_bit = problem.dtype != torch.float32
    paired = block_tiles >= 8 if problem.bases == 1 else problem.bases == 2 and split_k == 5
    tiles = 2 if paired and sixteen_bit and block_tiles > 1 else 1
    warps_n = ceil_div(block_tiles, tiles)

    # Eight warps leave room for a second block, of this kernel or of the next.
    if eight_warps or (block_tiles * clusters < all_tiles and problem.bases > 1):
        most_warps = 8
    elif _code_bytes(problem) < 14e6 and not here:
        most_warps = 12 if warps_n == 6 else 8
    else:
        most_warps = 16
    most_k = max(most_warps // warps_n, 1)
    rank_k_tiles = ceil_div(k_tiles, split_k)
    warps_k = min(_power_of_two(k_tiles), most_k) if here else _even_share(rank_k_tiles, most_k)
    lean = problem.in_features % 64 == 0 and hardware.capability < (10, 0)
    fits_128_registers = sixteen_bit and problem.bases <= (3 if lean else 2)
    variant = GemmSmall(
        features=16 * tiles * warps_n,
        tokens=tokens,
        split_k=split_k,
        prefetch_k=_small_prefetch_k(problem, warps_k, rotated),
        resident_blocks=2 if warps_n * warps_k <= 8 and fits_128_registers else 1,
        tiles=tiles,
        warps_k=warps_k,
        quantize_here=here,
    )
    while variant.shared_bytes(problem) > hardware.shared_bytes and variant.warps_k > 1:
        variant = replace(variant, warps_k=variant.warps_k // 2)
    return variant


def _small_tokens(rows: int) -> int:
    return min(max(_power_of_two(rows), 4), SMALL_GEMM_ROWS)


def _small_clusters(rows: int, hardware: Hardware, split_k: int) -> int:
    """Those that run at once for each tile of tokens."""
    row_blocks = min(_power_of_two(ceil_div(rows, SMALL_GEMM_ROWS)), 16)
    return max(hardware.max_exclusive_blocks(split_k) // split_k // row_blocks, 1)


def _small_prefetch_k(problem: Problem, warps_k: int, rotated: bool) -> int:
    """All of a small weight, or else the first stage. More delays the kernel that still runs."""
    behind_pass = rotated or problem.activations == "int8"
    if _code_bytes(problem) < (5e6 if behind_pass else 2e6):
        return problem.in_features
    return TILE_K * warps_k if problem.bases <= 2 else 0


def wgmma_gemms(problem: Problem, rows: int, hardware: Hardware) -> Iterator[Gemm]:
    # Sizes between the powers of two only serve to fill the last wave of a large call.
    sizes = (16, 32, 64, 96, 128, 160, 192, 256) if rows > 256 else (16, 32, 64, 128, 256)
    for tokens in (size for size in sizes if size < 2 * max(rows, 9)):
        splits = (1, 2, 4, 7) if tokens <= 32 else (1, 2, 4, 5) if tokens <= 128 else (1,)
        for warps in (4, 8) if tokens <= 128 else (8,):
            for split_k in splits:
                variant = _wgmma_gemm(problem, hardware, tokens, warps, split_k)
                slots = hardware.num_sms * variant.resident_blocks
                one_wave = variant.blocks(problem.out_features, rows) <= slots
                splits_well = split_k == 1 or (one_wave and split_k <= _k_tiles(problem))
                if splits_well and variant.stages >= 3:
                    yield variant


@lru_cache(maxsize=_REMEMBERED_VARIANTS)
def _wgmma_gemm(
    problem: Problem, hardware: Hardware, tokens: int, warps: int, split_k: int
) -> Gemm:
    """With as many stages as fit. Small tiles take a whole K tile to a stage."""
    small = tokens <= 32
    k_tile_steps = TILE_K * Gemm.operand(problem).itemsize // Gemm.STEP_BYTES
    variant = Gemm(
        features=16 * warps,
        tokens=tokens,
        split_k=split_k,
        prefetch_k=problem.in_features if _code_bytes(problem) < 6e6 else 0,
        resident_blocks=8 // warps + (small and problem.bases <= 12 // warps),
        tiles=1,
        stages=3 if small else 8,
        stage_steps=k_tile_steps if small else 1,
        wgmma=True,
    )
    budget = hardware.shared_bytes // variant.resident_blocks - 1024
    while variant.stages and variant.shared_bytes(problem) > budget:
        variant = replace(variant, stages=variant.stages - 1)
    return variant


def async_gemms(problem: Problem, rows: int, hardware: Hardware) -> Iterator[GemmAsync]:
    most_tokens = 160 if _scales_sums(problem, 256) else 256  # two sets of sums fill the registers
    sizes = (16, 32, 48, 64, 96, 128, 160, 192, 256) if rows > 256 else (16, 32, 48, 64, 128, 256)
    for tokens in (size for size in sizes if size < 2 * max(rows, 9) and size <= most_tokens):
        if not _suits_async(problem, tokens):
            continue
        # Features, parts, and the splits to try.
        if tokens <= 32:
            shapes = [(128, 1, (1, 2, 4, 5)), (64, 2, (1, 2, 4)), (128, 2, (2,)), (256, 1, (1,))]
            shapes += [(64, 4, (1, 2)), (192, 1, (5, 8))] * (tokens == 16)
        elif tokens <= 64:
            shapes = [(128, 1, (1, 2, 4, 5)), (64, 2, (1, 2)), (64, 1, (1, 2))]
        elif tokens <= 128:
            shapes = [(128, 1, (1, 2, 4, 5)), (64, 1, (1, 2))]
        else:
            shapes = [(128, 1, (1,))]
        for features, parts, splits in shapes:
            for split_k in splits:
                variant = _async_gemm(problem, hardware, features, tokens, split_k, parts)
                slots = hardware.num_sms * variant.resident_blocks
                one_wave = variant.blocks(problem.out_features, rows) <= slots
                if split_k * parts == 1 or (one_wave and split_k * parts <= _k_tiles(problem)):
                    yield variant


def _suits_async(problem: Problem, tokens: int) -> bool:
    # For these, ptxas saves registers by running the wgmmas one at a time.
    serialized = tokens <= 32 and problem.activations == "float" and problem.groups == 1
    return problem.bases == 1 and problem.in_features % 64 == 0 and not serialized


def _scales_sums(problem: Problem, tokens: int) -> bool:
    """With few tokens that takes fewer instructions than folding the scales into the weights."""
    can_fold = problem.activations == "float" and dtype_holds_scales(problem)
    return problem.groups > 1 and not (can_fold and tokens > 32)


@lru_cache(maxsize=_REMEMBERED_VARIANTS)
def _async_gemm(
    problem: Problem, hardware: Hardware, features: int, tokens: int, split_k: int, parts: int
) -> GemmAsync:
    """Its two rings grow in turn, for as long as they fit."""
    size, scales_sums = GemmAsync.operand(problem).itemsize, _scales_sums(problem, tokens)
    whole_groups = problem.groups == 1 or group_width(problem) % 128 == 0
    batch_k = 128 if whole_groups and (size == 1 or (scales_sums and tokens != 32)) else 64
    # Small tiles take more inputs to a stage, since its barriers would otherwise show.
    stage_k = max(batch_k, {16: TILE_K, 32: TILE_K // size}.get(tokens, Gemm.STEP_BYTES // size))
    early = tokens <= 32 and parts > 1
    variant = GemmAsync(
        features=features,
        tokens=tokens,
        split_k=split_k,
        prefetch_k=problem.in_features if _code_bytes(problem) < 6e6 else 0 if early else 1024,
        resident_blocks=2 if tokens <= 32 and features * parts == 128 else 1,
        tiles=1,
        stages=2,
        stage_steps=stage_k * size // Gemm.STEP_BYTES,
        wgmma=True,
        parts=parts,
        slots=2,
        batch_k=batch_k,
        fold=problem.groups > 1 and not scales_sums,
        early=early,
    )
    budget = hardware.shared_bytes // variant.resident_blocks - 1024
    for stages, slots in ((3, 2), (4, 2), (4, 3), (5, 3), (6, 3), (6, 4), (7, 4), (8, 4)):
        grown = replace(variant, stages=stages, slots=slots)
        if grown.shared_bytes(problem) <= budget:
            variant = grown
    return variant


def cluster_gemms(problem: Problem, rows: int, hardware: Hardware) -> Iterator[GemmCluster]:
    """With fewer than three bases, dequantizing once for two blocks saves no more than it costs."""
    if problem.bases < 3 or not dtype_holds_scales(problem):
        return
    for tokens, slots, stages in ((128, 4, 6), (192, 3, 4), (256, 3, 4)):
        variant = GemmCluster(
            features=128,
            tokens=tokens,
            split_k=1,
            prefetch_k=0,
            resident_blocks=1,
            tiles=1,
            stages=stages,
            stage_steps=1,
            wgmma=True,
            slots=slots,
        )
        if tokens < rows and variant.shared_bytes(problem) <= hardware.shared_bytes:
            yield variant


def mma_gemm(problem: Problem, rows: int, hardware: Hardware) -> Gemm:
    """The largest tile that still gives every SM a block."""
    for tiles, tokens in ((2, 64) if problem.bases == 1 else (1, 128), (1, 64), (1, 32)):
        variant = Gemm(
            features=64 * tiles,
            tokens=tokens,
            split_k=1,
            prefetch_k=0,
            resident_blocks=1,
            tiles=tiles,
            stages=3,
            stage_steps=1,
            wgmma=False,
        )
        fills_gpu = variant.blocks(problem.out_features, rows) >= hardware.num_sms
        if fills_gpu and tokens < 2 * rows:
            break
    return variant


def grouped_gemm(problem: Problem, share: int, hardware: Hardware) -> Gemm:
    tokens = min(max(_power_of_two(share), 16), 128)
    variant: Gemm
    if hardware.is_hopper and _suits_async(problem, tokens):
        variant = _async_gemm(problem, hardware, 128, tokens, 1, 1)
    elif hardware.is_hopper:
        variant = _wgmma_gemm(problem, hardware, tokens, 8, 1)
    else:
        variant = mma_gemm(problem._replace(out_features=1 << 20), tokens, hardware)
    variant = replace(variant, expert_features=problem.out_features, prefetch_k=0)
    if variant.shared_bytes(problem) > hardware.shared_bytes // variant.resident_blocks - 1024:
        return replace(variant, stages=max(variant.stages - 1, 2))  # room for the output rows
    return variant


def _code_bytes(problem: Problem) -> int:
    return problem.bases * problem.out_features * problem.in_features // 4


def _k_tiles(problem: Problem) -> int:
    return ceil_div(problem.in_features, TILE_K)


def _even_share(total: int, most: int) -> int:
    """The fewest at a time that get through `total` in as few rounds as `most` at a time would."""
    return ceil_div(total, ceil_div(total, most))


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
