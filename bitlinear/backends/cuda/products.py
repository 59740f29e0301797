"""The host side of each kernel family: prepare the input, then launch."""

from collections.abc import Callable
from typing import Any

import torch

from bitlinear.backends.base import Problem
from bitlinear.backends.cuda.gemm import unpacking
from bitlinear.backends.cuda.gemm.input_pass import (
    ALIGNMENT,
    Stager,
    aligned,
    input_pass_kernel,
    input_pass_of,
)
from bitlinear.backends.cuda.gemm.variants import Gemm, GemmAsync, Unpack
from bitlinear.backends.cuda.interface import Device, Kernel
from bitlinear.backends.cuda.planner.plan import plan
from bitlinear.backends.cuda.variants import Tiled, Variant

# struct Operands in kernels/common/layer.cuh: x, out, activation_scales, tokens, first_block,
# then the weight's codes, scales, bias and features.
OPERANDS = "QQQiIQQQi4x"
_TENSOR_MAP = "128s"
_REMEMBERED_ROW_COUNTS = 4096

# A Product that, if it was built with a rotation, takes that rotation's signs as one more argument.
SignedProduct = Callable[..., None]


def planned(problem: Problem, device: Device, may_unpack: bool, rotation: int = 0) -> SignedProduct:
    """Runs, for each row count, the variant that `plan` picks.

    `rotation` is the size of the Hadamard blocks that the input passes first, or 0.
    """
    by_variant: dict[Variant, SignedProduct] = {}
    by_rows: dict[int, SignedProduct] = {}

    def product(*operands: Any) -> None:
        rows = operands[5]
        chosen = by_rows.get(rows)
        if chosen is None:
            variant = plan(problem, rows, device.hardware, may_unpack, rotated=rotation > 0)
            if variant not in by_variant:
                by_variant[variant] = build(variant, problem, device, rotation)
            if len(by_rows) >= _REMEMBERED_ROW_COUNTS:
                by_rows.clear()
            chosen = by_rows[rows] = by_variant[variant]
        chosen(*operands)

    return product


def address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def kernel_of(variant: Variant, problem: Problem, rotation: int = 0) -> Kernel:
    if isinstance(variant, Unpack):
        return unpacking.unpack_kernel(variant, problem)
    assert isinstance(variant, Tiled)
    tensor_maps = isinstance(variant, Gemm) + variant.layers * isinstance(variant, GemmAsync)
    return Kernel(
        f"bitlinear_{variant.entry}",
        variant.source(problem),
        variant.block_threads(),
        variant.shared_bytes(problem),
        OPERANDS * variant.layers + _TENSOR_MAP * tensor_maps,
        variant.cluster_size,
        variant.exclusive_sm(problem) or rotation > 0,
    )


def kernels_of(variant: Variant, problem: Problem, rotation: int = 0) -> list[Kernel]:
    """All that a variant launches, in order."""
    input_pass = input_pass_of(variant, problem, rotation)
    first = [] if input_pass is None else [input_pass_kernel(input_pass, problem)]
    return [*first, kernel_of(variant, problem, rotation)]


def build(variant: Variant, problem: Problem, device: Device, rotation: int = 0) -> SignedProduct:
    stage = Stager(variant, problem, device, rotation)
    if isinstance(variant, Tiled):
        return _tiled(variant, problem, device, stage, rotation)
    assert isinstance(variant, Unpack)
    product = unpacking.forward(variant, problem, device)
    if not rotation:
        return product

    def rotate_first(x: torch.Tensor, *rest: Any) -> None:
        *operands, rows, signs = rest
        staged = stage(aligned(x), rows, signs).owner
        product(staged[: x.nbytes].view(x.dtype), *operands, rows)  # type: ignore[call-arg]

    return rotate_first


def _tiled(
    variant: Tiled, problem: Problem, device: Device, stage: Stager, rotation: int
) -> SignedProduct:
    launch = device.load(kernel_of(variant, problem, rotation))
    reads_input_as_it_is = not isinstance(variant, Gemm) and stage.input_pass is None
    features, tokens = problem.out_features, variant.PEERS * variant.tokens
    blocks_per_tile_row = variant.blocks(features, 1)
    most_blocks = variant.most_blocks(device.hardware.num_sms)

    def product(
        x: torch.Tensor,
        codes: torch.Tensor,
        scales: torch.Tensor,
        bias: torch.Tensor | None,
        out: torch.Tensor,
        rows: int,
        signs: torch.Tensor | None = None,
    ) -> None:
        x_at, codes_at, scales_at = x.data_ptr(), codes.data_ptr(), scales.data_ptr()
        if (x_at | codes_at | scales_at) % ALIGNMENT:
            return product(aligned(x), aligned(codes), aligned(scales), bias, out, rows, signs)
        blocks = blocks_per_tile_row * -(-rows // tokens)
        weight = (codes_at, scales_at, 0 if bias is None else bias.data_ptr(), features)
        if reads_input_as_it_is:
            return launch(blocks, x_at, out.data_ptr(), 0, rows, 0, *weight)
        x, x_at, activation_scales_at, tensor_map = stage(x, rows, signs)
        blocks = min(blocks, most_blocks)
        code_maps = variant.code_maps(problem, device, [(codes_at, features)])
        return launch(
            blocks,
            x_at,
            out.data_ptr(),
            activation_scales_at,
            rows,
            0,
            *weight,
            *tensor_map,
            *code_maps,
        )

    return product
