"""The host side of each kernel family: prepare the input, then launch."""

import sys
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

from bitlinear.backends.base import Problem, Product
from bitlinear.backends.cuda.interface import Device, Hardware, Kernel
from bitlinear.backends.cuda.planner.plan import plan
from bitlinear.backends.cuda.variants import Gemm, Quantize, Tiled, Unpack, Variant, round_up
from bitlinear.packing import ceil_div

# struct Operands in kernels/common/layer.cuh: x, out, activation_scales, tokens, first_block,
# then the weight's codes, scales, bias and features.
OPERANDS = "QQQiIQQQi4x"
_TENSOR_MAP = "128s"
ALIGNMENT = 16
_UNPACK_SCRATCH_BYTES = 128 << 20
_REMEMBERED_ROW_COUNTS = 4096


def planned(problem: Problem, device: Device, may_unpack: bool) -> Product:
    """The product that runs, for each row count, the variant that `plan` picks."""
    by_variant: dict[Variant, Product] = {}
    by_rows: dict[int, Product] = {}

    def product(
        x: torch.Tensor,
        codes: torch.Tensor,
        scales: torch.Tensor,
        bias: torch.Tensor | None,
        out: torch.Tensor,
        rows: int,
    ) -> None:
        chosen = by_rows.get(rows)
        if chosen is None:
            variant = plan(problem, rows, device.hardware, may_unpack)
            if variant not in by_variant:
                by_variant[variant] = build(variant, problem, device)
            if len(by_rows) >= _REMEMBERED_ROW_COUNTS:
                by_rows.clear()
            chosen = by_rows[rows] = by_variant[variant]
        chosen(x, codes, scales, bias, out, rows)

    return product


def kernel_of(variant: Variant, problem: Problem) -> Kernel:
    layers = variant.layers if isinstance(variant, Tiled) else 1
    kernel = Kernel(
        f"bitlinear_{variant.family}",
        variant.source(problem),
        variant.block_threads(),
        variant.shared_bytes(problem),
        OPERANDS * layers + _TENSOR_MAP * isinstance(variant, Gemm),
    )
    if isinstance(variant, Tiled):
        return kernel._replace(
            cluster_size=variant.cluster_size, exclusive_sm=variant.exclusive_sm(problem)
        )
    return kernel


def kernels_of(variant: Variant, problem: Problem) -> list[Kernel]:
    """All that a variant launches, in order."""
    quantized = variant.quantized_input(problem) if isinstance(variant, Tiled) else None
    first = [] if quantized is None else [_quantize_kernel(problem, quantized)]
    return [*first, kernel_of(variant, problem)]


def build(variant: Variant, problem: Problem, device: Device) -> Product:
    if isinstance(variant, Tiled):
        return _tiled(variant, problem, device)
    assert isinstance(variant, Unpack)
    return _unpack_then_matmul(variant, problem, device)


def _quantize_kernel(problem: Problem, quantized: torch.dtype) -> Kernel:
    pieces = ceil_div(problem.in_features, Quantize.PIECE)
    threads = min(max(1 << (ceil_div(pieces, 2) - 1).bit_length(), 32), 512)
    # Layers that differ only in their weights share this kernel.
    inputs_only = problem._replace(
        bases=1, group_size="row", scale_dtype=torch.float32, bias_dtype=None
    )
    return kernel_of(Quantize(quantized, threads), inputs_only)


def aligned(tensor: torch.Tensor) -> torch.Tensor:
    """A view that starts at an odd offset is copied, since the kernels load 16 bytes at a time."""
    return tensor.clone() if tensor.data_ptr() % ALIGNMENT else tensor


def address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def most_blocks(variant: Tiled, hardware: Hardware) -> int:
    """Persistent blocks take one tile after another."""
    if not (isinstance(variant, Gemm) and variant.persistent):
        return sys.maxsize
    resident = hardware.num_sms * variant.resident_blocks
    return resident - resident % variant.cluster_size


class StagedInput(NamedTuple):
    owner: torch.Tensor  # must outlive the launch
    address: int
    activation_scales_address: int
    tensor_map: tuple[bytes, ...]  # the kernel's last argument, if it takes one


def input_stager(variant: Tiled, problem: Problem, device: Device) -> Callable[..., StagedInput]:
    """Brings `rows` rows of aligned input into the form that the variant reads.

    Where that is quantized, a caller's `fill(address, activation_scales_address)` may write it.
    """
    width, quantized = problem.in_features, variant.quantized_input(problem)
    if quantized is not None:
        quantize = device.load(_quantize_kernel(problem, quantized))
        row_bytes = round_up(width, Quantize.PIECE) * quantized.itemsize
    else:
        row_bytes = round_up(width * problem.dtype.itemsize, ALIGNMENT)
    padding = row_bytes // problem.dtype.itemsize - width if isinstance(variant, Gemm) else 0

    def stage(
        x: torch.Tensor, rows: int, fill: Callable[[int, int], None] | None = None
    ) -> StagedInput:
        activation_scales_at = 0
        if quantized is not None:
            # The quantized rows, then a float for each, which the product reads four at a time.
            scratch = x.new_empty(rows * (row_bytes + 4) + 12, dtype=torch.uint8)
            activation_scales_at = scratch.data_ptr() + rows * row_bytes
            addresses = (scratch.data_ptr(), activation_scales_at)
            if fill is None:
                quantize(rows, x.data_ptr(), *addresses, rows, 0, 0, 0, 0, 0)
            else:
                fill(*addresses)
            x = scratch
        elif padding:
            x = F.pad(x.view(rows, width), (0, padding))
        x_at = x.data_ptr()
        if not isinstance(variant, Gemm):
            return StagedInput(x, x_at, activation_scales_at, ())
        described = (
            device.tensor_map(x_at, rows, row_bytes, variant.tokens) if variant.wgmma else b""
        )
        return StagedInput(x, x_at, activation_scales_at, (described,))

    return stage


def _tiled(variant: Tiled, problem: Problem, device: Device) -> Product:
    launch, stage = device.load(kernel_of(variant, problem)), input_stager(variant, problem, device)
    reads_input_as_it_is = not (isinstance(variant, Gemm) or variant.quantized_input(problem))
    features, tokens = problem.out_features, variant.PEERS * variant.tokens
    blocks_per_tile_row, limit = variant.blocks(features, 1), most_blocks(variant, device.hardware)

    def product(
        x: torch.Tensor,
        codes: torch.Tensor,
        scales: torch.Tensor,
        bias: torch.Tensor | None,
        out: torch.Tensor,
        rows: int,
    ) -> None:
        x_at, codes_at, scales_at = x.data_ptr(), codes.data_ptr(), scales.data_ptr()
        if (x_at | codes_at | scales_at) % ALIGNMENT:
            return product(aligned(x), aligned(codes), aligned(scales), bias, out, rows)
        blocks = blocks_per_tile_row * -(-rows // tokens)
        weight = (codes_at, scales_at, 0 if bias is None else bias.data_ptr(), features)
        if reads_input_as_it_is:
            return launch(blocks, x_at, out.data_ptr(), 0, rows, 0, *weight)
        x, x_at, activation_scales_at, tensor_map = stage(x, rows)
        blocks = min(blocks, limit)
        return launch(
            blocks, x_at, out.data_ptr(), activation_scales_at, rows, 0, *weight, *tensor_map
        )

    return product


def _unpack_then_matmul(variant: Unpack, problem: Problem, device: Device) -> Product:
    launch = device.load(kernel_of(variant, problem))
    features, width = problem.out_features, problem.in_features
    most = max(_UNPACK_SCRATCH_BYTES // (width * problem.dtype.itemsize), 1)
    # Even slices of whole cuBLAS tiles.
    step = min(round_up(ceil_div(features, ceil_div(features, most)), 128), most, features)
    scale_bytes = (
        0 if problem.group_size == "matrix" else problem.groups * problem.scale_dtype.itemsize
    )

    def product(
        x: torch.Tensor,
        codes: torch.Tensor,
        scales: torch.Tensor,
        bias: torch.Tensor | None,
        out: torch.Tensor,
        rows: int,
    ) -> None:
        x, out, codes = x.detach().view(rows, width), out.view(rows, features), aligned(codes)
        dense = x.new_empty(step, width)
        for first in range(0, features, step):
            count = min(step, features - first)
            codes_at = codes.data_ptr() + first * codes.shape[2]
            scales_at = scales.data_ptr() + first * scale_bytes
            blocks = variant.blocks(count, width)
            launch(blocks, 0, dense.data_ptr(), 0, count, 0, codes_at, scales_at, 0, features)
            columns = slice(first, first + count)
            if bias is None:
                torch.mm(x, dense[:count].T, out=out[:, columns])
            else:
                torch.addmm(bias.detach()[columns], x, dense[:count].T, out=out[:, columns])

    return product
