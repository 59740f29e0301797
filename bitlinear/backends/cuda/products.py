"""The host side of each kernel family: prepare the input, then launch."""

import torch
import torch.nn.functional as F

from bitlinear.backends.base import Problem, Product
from bitlinear.backends.cuda.interface import Device, Kernel
from bitlinear.backends.cuda.plan import plan
from bitlinear.backends.cuda.variants import Prefill, Quantize, Tiled, Unpack, Variant, round_up
from bitlinear.packing import ceil_div

# struct Operands in kernels/layer.cuh: x, out, token_factors, tokens, then the weight's codes,
# scales, bias and features.
_OPERANDS = "QQQi4xQQQi4x"
_TENSOR_MAP = "128s"
_ALIGNMENT = 16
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
    return Kernel(
        f"bitlinear_{variant.family}",
        variant.source(problem),
        variant.block_threads(),
        variant.shared_bytes(problem),
        _OPERANDS + _TENSOR_MAP if isinstance(variant, Prefill) else _OPERANDS,
    )


def kernels_of(variant: Variant, problem: Problem) -> list[Kernel]:
    """All that a variant launches, in order."""
    rounded = variant.rounded_input(problem) if isinstance(variant, Tiled) else None
    first = [] if rounded is None else [_quantize_kernel(problem, rounded)]
    return [*first, kernel_of(variant, problem)]


def build(variant: Variant, problem: Problem, device: Device) -> Product:
    if isinstance(variant, Tiled):
        return _tiled(variant, problem, device)
    assert isinstance(variant, Unpack)
    return _unpack_then_matmul(variant, problem, device)


def _quantize_kernel(problem: Problem, rounded: torch.dtype) -> Kernel:
    pieces = ceil_div(problem.in_features, Quantize.PIECE)
    threads = min(max(1 << (ceil_div(pieces, 2) - 1).bit_length(), 32), 512)
    # Layers that differ only in their weights share this kernel.
    inputs_only = problem._replace(
        bases=1, group_size="row", scale_dtype=torch.float32, bias_dtype=None
    )
    return kernel_of(Quantize(rounded, threads), inputs_only)


def _aligned(tensor: torch.Tensor) -> torch.Tensor:
    """A view that starts at an odd offset is copied, since the kernels load 16 bytes at a time."""
    return tensor.clone() if tensor.data_ptr() % _ALIGNMENT else tensor


def _tiled(variant: Tiled, problem: Problem, device: Device) -> Product:
    launch = device.load(kernel_of(variant, problem))
    features, width = problem.out_features, problem.in_features
    tokens, blocks_per_tile_row = variant.tokens, variant.blocks(features, 1)
    is_prefill = isinstance(variant, Prefill)
    uses_copy_engine = isinstance(variant, Prefill) and variant.wgmma
    most_blocks = None
    if isinstance(variant, Prefill):
        most_blocks = variant.most_blocks(device.hardware.multiprocessors)

    rounded = variant.rounded_input(problem)
    if rounded is not None:
        quantize = device.load(_quantize_kernel(problem, rounded))
        row_bytes = round_up(width, Quantize.PIECE) * rounded.itemsize
    else:
        row_bytes = round_up(width * problem.dtype.itemsize, _ALIGNMENT)
    padding = row_bytes // problem.dtype.itemsize - width if is_prefill else 0

    def product(
        x: torch.Tensor,
        codes: torch.Tensor,
        scales: torch.Tensor,
        bias: torch.Tensor | None,
        out: torch.Tensor,
        rows: int,
    ) -> None:
        x_at, codes_at, scales_at = x.data_ptr(), codes.data_ptr(), scales.data_ptr()
        if (x_at | codes_at | scales_at) % _ALIGNMENT:
            return product(_aligned(x), _aligned(codes), _aligned(scales), bias, out, rows)
        factors_at = 0
        if rounded is not None:
            # The rounded rows, then a float for each.
            scratch = codes.new_empty(rows * (row_bytes + 4))
            factors_at = scratch.data_ptr() + rows * row_bytes
            quantize(rows, x_at, scratch.data_ptr(), factors_at, rows, 0, 0, 0, 0)
            x_at = scratch.data_ptr()
        elif padding:
            x = F.pad(x.view(rows, width), (0, padding))
            x_at = x.data_ptr()
        blocks = blocks_per_tile_row * -(-rows // tokens)
        bias_at = 0 if bias is None else bias.data_ptr()
        operands = (x_at, out.data_ptr(), factors_at, rows, codes_at, scales_at, bias_at, features)
        if not is_prefill:
            return launch(blocks, *operands)
        tensor_map = device.tensor_map(x_at, rows, row_bytes, tokens) if uses_copy_engine else b""
        return launch(min(blocks, most_blocks or blocks), *operands, tensor_map)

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
        x, out, codes = x.detach().view(rows, width), out.view(rows, features), _aligned(codes)
        dense = x.new_empty(step, width)
        for first in range(0, features, step):
            count = min(step, features - first)
            codes_at = codes.data_ptr() + first * codes.shape[2]
            scales_at = scales.data_ptr() + first * scale_bytes
            blocks = variant.blocks(count, width)
            launch(blocks, 0, dense.data_ptr(), 0, count, codes_at, scales_at, 0, features)
            columns = slice(first, first + count)
            if bias is None:
                torch.mm(x, dense[:count].T, out=out[:, columns])
            else:
                torch.addmm(bias.detach()[columns], x, dense[:count].T, out=out[:, columns])

    return product
