"""How each kernel family divides a product among blocks and warps."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from bitlinear.backends.base import Problem
from bitlinear.backends.cuda.interface import Hardware
from bitlinear.backends.cuda.variants import (
    SLAB,
    Decode,
    Pooled,
    Prefill,
    Vector,
    dtype_holds_scales,
    multiplies_float32,
    round_up,
)
from bitlinear.packing import ceil_div

FEWEST_VECTOR_FEATURES, MOST_VECTOR_FEATURES = 8, 32
DECODE_ROWS = 16


def vector(problem: Problem, hardware: Hardware) -> Vector:
    """All blocks should be resident at once, with an even share of the features each."""
    bases, slabs, aligned = problem.bases, _slabs(problem), problem.in_features % 64 == 0
    share = round_up(ceil_div(problem.out_features, hardware.multiprocessors), 4)
    most = MOST_VECTOR_FEATURES if bases == 1 or (share <= 24 and bases <= 3) else 16
    features = min(max(share, FEWEST_VECTOR_FEATURES), most, problem.out_features)
    stacked = ceil_div(ceil_div(problem.out_features, features), hardware.multiprocessors)

    # A second round of slabs costs a trip to memory, so a warp takes one slab if all fit. Float
    # tokens of one base stop sooner, since converting them is then most of a warp's work.
    few_registers = aligned and bases == 1
    most_warps = 16 if few_registers and problem.activations == "float" else 28
    one_round = slabs <= most_warps and stacked * slabs <= (40 if few_registers else 28)
    warps = slabs if one_round else _even_share(slabs, min(max(ceil_div(32, stacked), 4), 16))
    fetch_ahead = slabs > 2 * warps and bases >= 3 and features <= 16

    # Six pieces of codes fit in 64 registers, which allows 32 warps; unaligned ones take more.
    pieces = ceil_div(features, 8) * bases * (1 + fetch_ahead)
    warps_that_fit = 32 if pieces <= (6 if aligned else 2) else 20
    if bases == 3 and aligned and pieces == 6 and slabs > warps:  # a loop over them takes 80
        warps_that_fit = 24
        warps = min(warps, _even_share(slabs, warps_that_fit // min(stacked, 4)))
    return Vector(
        features=features,
        tokens=1,
        ranks=1,
        # Prefetching more than about 8 MB only delays the kernel that is still running.
        prefetch_k=1024 if bases * problem.out_features <= 32_000 else 0,
        resident_blocks=min(max(warps_that_fit // warps, stacked if one_round else 1), 4),
        warps=warps,
        fetch_ahead=fetch_ahead,
    )


def decodes(problem: Problem, rows: int, hardware: Hardware) -> Iterator[Decode]:
    """Every block reads all tokens over its inputs, so narrow layers split those in a cluster."""
    slabs = _slabs(problem)
    tiles_each = ceil_div(problem.out_features, 16) / _decode_clusters(rows, hardware, 1)
    splits = (2, 4, 5) if tiles_each <= 3 else (2,) if tiles_each <= 16 else ()
    for ranks in (1, *splits) if hardware.is_hopper else (1,):
        if (ranks - 1) * ceil_div(slabs, ranks) < slabs:  # the last rank must have work
            yield _decode(problem, rows, hardware, ranks, here=False)
    if problem.activations == "int8" and _decode_tokens(rows) * problem.in_features <= 1 << 16:
        yield _decode(problem, rows, hardware, 1, here=True)


def _decode(problem: Problem, rows: int, hardware: Hardware, ranks: int, here: bool) -> Decode:
    """Aims at one block on each multiprocessor. `here` is whether each rounds its own tokens."""
    tokens, slabs = _decode_tokens(rows), _slabs(problem)
    clusters = _decode_clusters(rows, hardware, ranks)

    # Float32 multiplies each base apart, and spills if more than eight warps share the registers.
    eight_warps = multiplies_float32(problem) and problem.bases > 1
    most_tiles = 8 if eight_warps or problem.bases == 2 else 16
    all_tiles = ceil_div(problem.out_features, 16)
    block_tiles = _even_share(ceil_div(all_tiles, clusters), most_tiles)
    if here:
        block_tiles = _power_of_two(block_tiles)
    elif ranks == 5 and slabs == 2 * ranks:  # such short blocks do better small, and stacked
        block_tiles = min(block_tiles, 4)
    if multiplies_float32(problem) and tokens > 8:
        block_tiles = max(block_tiles, 2)  # one warp's registers cannot stage so many tokens
    # Two tiles a warp halve the reads of the tokens, where registers allow.
    sixteen_bit = problem.dtype != torch.float32
    paired = block_tiles >= 8 if problem.bases == 1 else problem.bases == 2 and ranks == 5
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
    rank_slabs = ceil_div(slabs, ranks)
    warps_k = min(_power_of_two(slabs), most_k) if here else _even_share(rank_slabs, most_k)
    fits_128_registers = sixteen_bit and problem.bases <= (2 if problem.in_features % 64 else 3)
    variant = Decode(
        features=16 * tiles * warps_n,
        tokens=tokens,
        ranks=ranks,
        prefetch_k=_decode_prefetch_k(problem, warps_k, here),
        resident_blocks=2 if warps_n * warps_k <= 8 and fits_128_registers else 1,
        tiles=tiles,
        warps_k=warps_k,
        quantize_here=here,
    )
    while variant.shared_bytes(problem) > hardware.shared_bytes and variant.warps_k > 1:
        variant = replace(variant, warps_k=variant.warps_k // 2)
    return variant


def _decode_tokens(rows: int) -> int:
    return min(max(_power_of_two(rows), 4), DECODE_ROWS)


def _decode_clusters(rows: int, hardware: Hardware, ranks: int) -> int:
    """Those that run at once for each tile of tokens."""
    row_blocks = min(_power_of_two(ceil_div(rows, DECODE_ROWS)), 16)
    return max(hardware.lone_blocks(ranks) // ranks // row_blocks, 1)


def _decode_prefetch_k(problem: Problem, warps_k: int, here: bool) -> int:
    """All of a small weight, or else the first stage. More delays the kernel that still runs."""
    if _code_bytes(problem) < (5e6 if here else 2e6):
        return problem.in_features
    return SLAB * warps_k if problem.bases <= 2 else 0


def wgmma_prefills(problem: Problem, rows: int, hardware: Hardware) -> Iterator[Prefill]:
    # Sizes between the powers of two only serve to fill the last wave of a large call.
    sizes = (16, 32, 64, 96, 128, 160, 192, 256) if rows > 256 else (16, 32, 64, 128, 256)
    for tokens in (size for size in sizes if size < 2 * max(rows, 9)):
        splits = (1, 2, 4, 7) if tokens <= 32 else (1, 2, 4, 5) if tokens <= 128 else (1,)
        for warps in (4, 8) if tokens <= 128 else (8,):
            for ranks in splits:
                variant = _wgmma_prefill(problem, hardware, tokens, warps, ranks)
                slots = hardware.multiprocessors * variant.resident_blocks
                one_wave = variant.blocks(problem.out_features, rows) <= slots
                splits_well = ranks == 1 or (one_wave and ranks <= _slabs(problem))
                if splits_well and variant.stages >= 3:
                    yield variant


def _wgmma_prefill(
    problem: Problem, hardware: Hardware, tokens: int, warps: int, ranks: int
) -> Prefill:
    """With as many stages as fit. Small tiles take a whole slab to a stage."""
    small = tokens <= 32
    slab_steps = SLAB * Prefill.operand(problem).itemsize // Prefill.STEP_BYTES
    variant = Prefill(
        features=16 * warps,
        tokens=tokens,
        ranks=ranks,
        prefetch_k=problem.in_features if _code_bytes(problem) < 6e6 else 0,
        resident_blocks=8 // warps + (small and problem.bases <= 12 // warps),
        tiles=1,
        stages=3 if small else 8,
        stage_steps=slab_steps if small else 1,
        wgmma=True,
    )
    budget = hardware.shared_bytes // variant.resident_blocks - 1024
    while variant.stages and variant.shared_bytes(problem) > budget:
        variant = replace(variant, stages=variant.stages - 1)
    return variant


def pooled_prefills(problem: Problem, rows: int, hardware: Hardware) -> Iterator[Pooled]:
    """With fewer than three bases, decoding once for two blocks saves no more than it costs."""
    if problem.bases < 3 or not dtype_holds_scales(problem):
        return
    for tokens, slots, stages in ((128, 4, 6), (192, 3, 4), (256, 3, 4)):
        variant = Pooled(
            features=128,
            tokens=tokens,
            ranks=1,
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


def mma_prefill(problem: Problem, rows: int, hardware: Hardware) -> Prefill:
    """The largest tile that still gives every multiprocessor a block."""
    for tiles, tokens in ((2, 64) if problem.bases == 1 else (1, 128), (1, 64), (1, 32)):
        variant = Prefill(
            features=64 * tiles,
            tokens=tokens,
            ranks=1,
            prefetch_k=0,
            resident_blocks=1,
            tiles=tiles,
            stages=3,
            stage_steps=1,
            wgmma=False,
        )
        fills_gpu = variant.blocks(problem.out_features, rows) >= hardware.multiprocessors
        if fills_gpu and tokens < 2 * rows:
            break
    return variant


def _code_bytes(problem: Problem) -> int:
    return problem.bases * problem.out_features * problem.in_features // 4


def _slabs(problem: Problem) -> int:
    return ceil_div(problem.in_features, SLAB)


def _even_share(total: int, most: int) -> int:
    """The fewest at a time that get through `total` in as few rounds as `most` at a time would."""
    return ceil_div(total, ceil_div(total, most))


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
