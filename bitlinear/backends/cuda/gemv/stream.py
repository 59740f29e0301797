"""The streaming GEMV: which layers it takes, how it divides them, and its launch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import ClassVar, NamedTuple

import torch

from bitlinear.backends.base import Problem
from bitlinear.backends.cuda.gemm.input_pass import ALIGNMENT, aligned
from bitlinear.backends.cuda.interface import Device, Hardware, Kernel
from bitlinear.backends.cuda.products import SignedProduct, address
from bitlinear.backends.cuda.variants import Variant, scale_comes_last
from bitlinear.packing import ceil_div

STRIP = 8  # features, the unit in which blocks share a layer
_K_TILE = 512
_MOST_WARPS = 16
_MOST_PASS_WARPS = 12  # where there are several passes, whose registers and rings need the room
_SLOT_BYTES = 2048
_MOST_TILE_BYTES = 36 << 10  # of the scales and sums of a block's N tiles
_HALF_SM_BYTES = 113 << 10  # of Hopper's shared memory, less what the driver adds to a block
_PREFETCH_BYTES = 24 << 10  # of each block's codes, where it may not load them early
MOST_SIDES = 2  # see StreamOperands


class Fusion(NamedTuple):
    """The work around the product. See kernels/gemv/stream_gemv.cuh."""

    input: torch.dtype
    output: torch.dtype
    norm: bool = False
    rotation: int = 0  # the Hadamard block
    gate: int = 0
    accumulate: bool = False
    early: bool = False  # whether weights are loaded while the previous kernel still runs


@dataclass(frozen=True)
class StreamGemv(Variant):
    """See kernels/gemv/stream_gemv.cu."""

    folder: ClassVar[str] = "gemv"
    family: ClassVar[str] = "stream_gemv"

    input: torch.dtype
    output: torch.dtype
    norm: bool
    rotation: int
    gate: int
    accumulate: bool
    early: bool
    layers: int
    side_rows: int  # for each block
    warps_k: int
    warps_n: int
    most_tiles: int  # N tiles of a block
    slots: int  # in each warp's ring
    prefetch_strips: int  # that go to the L2 cache ahead of the start, unless `early`
    claimed_bytes: int

    def block_threads(self) -> int:
        return 32 * self.warps_k * self.warps_n

    def shared_bytes(self, problem: Problem) -> int:
        return self.claimed_bytes

    def needed_bytes(self, problem: Problem) -> int:
        rings = self.warps_k * self.warps_n * self.slots * _SLOT_BYTES
        one_digit = problem.activations == "int8" and self.rotation <= _K_TILE
        token = self.warps_k * ((1024 if one_digit else 2048) + 12 + 4 * max(self.side_rows, 1))
        return rings + token + self.most_tiles * _tile_bytes(problem, self.warps_k) + 320

    def kernel(self, problem: Problem) -> Kernel:
        arguments = "QQQff" + "QQQi4xQfi" * self.layers + "2i" + "QQi4x" * MOST_SIDES
        return Kernel(
            f"bitlinear_{self.family}",
            self.source(problem),
            self.block_threads(),
            self.claimed_bytes,
            arguments,
        )


def plan_stream(
    problem: Problem, widths: Sequence[int], fusion: Fusion, hardware: Hardware, side_rows: int = 0
) -> tuple[StreamGemv, int] | None:
    """The variant and its number of blocks, or None if the kernel cannot take these layers."""
    whole_groups = problem.groups == 1 or int(problem.group_size) % 128 == 0
    fits_format = problem.bases == 1 and whole_groups and problem.in_features % 64 == 0
    # Later GPUs have no one-bit tensor cores, and two digits do not hold a float32 token.
    if hardware.capability >= (10, 0) or not fits_format or problem.dtype == torch.float32:
        return None
    k_tiles, run = ceil_div(problem.in_features, _K_TILE), ceil_div(fusion.rotation or 1, _K_TILE)
    if any(width % STRIP for width in widths) or run > _MOST_WARPS:
        return None

    most_k = _MOST_WARPS if k_tiles <= _MOST_WARPS else _MOST_PASS_WARPS
    passes = ceil_div(k_tiles // run, max(most_k // run, 1))
    warps_k = ceil_div(k_tiles // run, passes) * run
    most_n = max(_MOST_WARPS // warps_k, 1) if passes == 1 else 1
    tile_limit = min(
        max(_MOST_TILE_BYTES // _tile_bytes(problem, warps_k), 1), 2 * warps_k * most_n
    )
    together = 2 if fusion.gate else 1
    shares = sum(widths) // STRIP // together
    waves = ceil_div(shares * together, 2 * tile_limit * hardware.num_sms)
    blocks = min(waves * hardware.num_sms, shares)
    most_tiles = ceil_div(ceil_div(shares, blocks) * together, 2)
    warps_n = ceil_div(most_tiles, ceil_div(most_tiles, most_n))
    # Blocks that add to the residual take over half of an SM, and those between them the rest. So
    # no two of one launch meet on an SM, and leave another idle.
    claimed_bytes = _HALF_SM_BYTES + (1024 if fusion.accumulate else -1024)
    variant = StreamGemv(
        *fusion,
        layers=len(widths),
        side_rows=ceil_div(side_rows, blocks),
        warps_k=warps_k,
        warps_n=warps_n,
        most_tiles=most_tiles,
        slots=min(ceil_div(most_tiles, warps_n) * passes, 8),
        prefetch_strips=ceil_div(_PREFETCH_BYTES, 2 * problem.in_features),
        claimed_bytes=min(claimed_bytes, hardware.shared_bytes),
    )
    while variant.slots and variant.needed_bytes(problem) > variant.claimed_bytes:
        variant = replace(variant, slots=variant.slots - 1)
    fits = variant.slots and variant.side_rows <= 32 and 2 * warps_k * warps_n >= most_tiles
    return (variant, blocks) if fits else None


def _tile_bytes(problem: Problem, warps_k: int) -> int:
    """Of an N tile's scales, sums and addresses."""
    scales = 0 if scale_comes_last(problem) else problem.groups * problem.scale_dtype.itemsize
    return 16 * (scales + 4 * warps_k + 1)


class Target(NamedTuple):
    """A layer's tensors, where its output goes, and a factor on that."""

    codes: torch.Tensor
    scales: torch.Tensor
    bias: torch.Tensor | None
    out: torch.Tensor
    factor: float = 1.0


class StreamLaunch:
    def __init__(self, variant: StreamGemv, blocks: int, problem: Problem, gpu: Device) -> None:
        self.launch, self.blocks = gpu.load(variant.kernel(problem)), blocks
        self.together = 2 if variant.gate else 1

    def __call__(
        self,
        x: torch.Tensor,
        targets: Sequence[Target],
        signs: torch.Tensor | None = None,
        norm: tuple[torch.Tensor | None, float, float] = (None, 0.0, 0.0),
        sides: Sequence[tuple[torch.Tensor, torch.Tensor]] = (),
    ) -> None:
        """`norm` is a weight, eps and offset, and each side a weight and its output."""
        arguments = [x.data_ptr(), address(norm[0]), address(signs), *norm[1:]]
        strips = 0
        for codes, scales, bias, out, factor in targets:
            features = codes.shape[1]
            arguments += [codes.data_ptr(), scales.data_ptr(), address(bias), features]
            arguments += [out.data_ptr(), factor, strips]
            strips += features // STRIP
        arguments += divmod(strips // self.together, self.blocks)
        for weight, out in sides:
            arguments += [weight.data_ptr(), out.data_ptr(), len(weight)]
        self.launch(self.blocks, *arguments, *[0] * 3 * (MOST_SIDES - len(sides)))


def for_one_row(
    others: SignedProduct, problem: Problem, gpu: Device, rotation: int = 0
) -> SignedProduct:
    """A layer's product: this kernel at one row, if it can take the layer, and else `others`."""
    fusion = Fusion(problem.dtype, problem.dtype, rotation=rotation)
    planned = plan_stream(problem, [problem.out_features], fusion, gpu.hardware)
    if planned is None:
        return others
    variant, blocks = planned
    loaded = cache(lambda: gpu.load(variant.kernel(problem)))
    # StreamLaunch's arguments, at half of its cost to the host.
    features = problem.out_features
    last = (1.0, 0, *divmod(features // STRIP, blocks), *[0] * 3 * MOST_SIDES)

    def product(
        x: torch.Tensor,
        codes: torch.Tensor,
        scales: torch.Tensor,
        bias: torch.Tensor | None,
        out: torch.Tensor,
        rows: int,
        signs: torch.Tensor | None = None,
    ) -> None:
        if rows > 1:
            return others(x, codes, scales, bias, out, rows, signs)
        x_at, signs_at = x.data_ptr(), address(signs)
        codes_at, scales_at = codes.data_ptr(), scales.data_ptr()
        if (x_at | signs_at | codes_at | scales_at) % ALIGNMENT:
            copies = (aligned(x), aligned(codes), aligned(scales))
            return product(*copies, bias, out, rows, signs if signs is None else aligned(signs))
        weight = (codes_at, scales_at, address(bias), features)
        return loaded()(blocks, x_at, 0, signs_at, 0, 0, *weight, out.data_ptr(), *last)

    return product
