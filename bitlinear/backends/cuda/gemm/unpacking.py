"""Products that write slices of the dense weight to scratch memory, for cuBLAS to multiply."""

from collections.abc import Callable

import torch

from bitlinear.backends.base import Problem, Product, TransposedProduct
from bitlinear.backends.cuda.gemm.input_pass import aligned
from bitlinear.backends.cuda.gemm.variants import Unpack
from bitlinear.backends.cuda.interface import Device, Kernel
from bitlinear.backends.cuda.variants import dtype_holds_scales, round_up
from bitlinear.packing import ceil_div

_SCRATCH_BYTES = 128 << 20


def unpack_kernel(variant: Unpack, problem: Problem) -> Kernel:
    return Kernel("bitlinear_unpack", variant.source(problem), variant.threads, 0, "QQQi4xQii")


def forward(variant: Unpack, problem: Problem, device: Device) -> Product:
    launch = device.load(unpack_kernel(variant, problem))
    scale_bytes = (
        0 if problem.group_size == "matrix" else problem.groups * problem.scale_dtype.itemsize
    )

    def unpack(codes: torch.Tensor, scales: torch.Tensor, first: int, dense: torch.Tensor) -> None:
        codes_at = codes.data_ptr() + first * codes.shape[2]
        scales_at = scales.data_ptr() + first * scale_bytes
        weight = (codes_at, scales_at, 0, problem.out_features)
        launch(variant.blocks(*dense.shape), *weight, dense.data_ptr(), len(dense), 0)

    return by_row_slices(problem, unpack)


def by_row_slices(
    problem: Problem, unpack: Callable[[torch.Tensor, torch.Tensor, int, torch.Tensor], None]
) -> Product:
    """`unpack(codes, scales, first, dense)` fills `dense` with the rows from `first` on."""
    features, width = problem.out_features, problem.in_features
    step = _slice_length(features, width * problem.dtype.itemsize)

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
            columns = slice(first, first + step)
            # Each view costs the host as much as a small product costs the GPU.
            part, target = (
                (dense, out) if step == features else (dense[: features - first], out[:, columns])
            )
            unpack(codes, scales, first, part)
            if bias is None:
                torch.mm(x, part.T, out=target)
            else:
                torch.addmm(bias.detach()[columns].to(x.dtype), x, part.T, out=target)

    return product


def transposed(problem: Problem, device: Device) -> TransposedProduct | None:
    """Goes through the weight in slices of columns, so that each result is rounded once."""
    features, width = problem.out_features, problem.in_features
    if width % 8 or not dtype_holds_scales(problem):
        return None
    step = round_up(_slice_length(width, features * problem.dtype.itemsize), 8)
    variant = Unpack(columns=step)
    launch, blocks = device.load(unpack_kernel(variant, problem)), variant.blocks(features, step)
    # The last slice moves back to be as wide as the others.
    starts = [min(first, width - step) for first in range(0, width, step)]

    def product(
        grad: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, out: torch.Tensor, rows: int
    ) -> None:
        if grad.requires_grad or grad.dim() != 2:
            grad, out = grad.detach().view(rows, features), out.view(rows, width)
        codes, dense = aligned(codes), grad.new_empty(features, step)
        weight = (codes.data_ptr(), scales.data_ptr(), 0, features)
        for first in starts:
            launch(blocks, *weight, dense.data_ptr(), features, first)
            torch.mm(grad, dense, out=out if step == width else out[:, first : first + step])

    return product


def _slice_length(total: int, bytes_each: int) -> int:
    """Even slices of whole cuBLAS tiles, which fit in the scratch memory."""
    most = max(_SCRATCH_BYTES // bytes_each, 1)
    return min(round_up(ceil_div(total, ceil_div(total, most)), 128), most, total)
