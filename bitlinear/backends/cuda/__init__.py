"""The fused CUDA backend: `plan` picks a variant, `compiler` builds it, `products` runs it."""

from collections.abc import Sequence

import torch

from bitlinear.backends.base import (
    GroupedProduct,
    Lookup,
    Problem,
    Product,
    Rotate,
    RotatedProduct,
    Rotation,
    TransposedProduct,
    Trial,
)
from bitlinear.backends.cuda import products
from bitlinear.backends.cuda.decoder import CudaOps
from bitlinear.backends.cuda.gemm import input_pass, unpacking
from bitlinear.backends.cuda.gemv import expert_products, int8, lookup, row_pass, stream
from bitlinear.backends.cuda.installation import check_device, describe
from bitlinear.backends.cuda.interface import Device
from bitlinear.backends.cuda.planner.plan import streams_one_row
from bitlinear.backends.cuda.self_test import of_every_family
from bitlinear.backends.decoder import Linear

__all__ = [
    "check_device",
    "decoder_ops",
    "describe",
    "prepare",
    "prepare_grouped",
    "prepare_hadamard",
    "prepare_int8",
    "prepare_lookup",
    "prepare_rotated",
    "prepare_transposed",
    "trials",
]


def prepare(problem: Problem, device: torch.device, may_unpack: bool) -> Product:
    gpu = _gpu(device)
    planned = products.planned(problem, gpu, may_unpack)
    return stream.for_one_row(planned, problem, gpu) if streams_one_row(problem) else planned


def prepare_rotated(
    problem: Problem, block_size: int, device: torch.device, may_unpack: bool
) -> RotatedProduct | None:
    if not input_pass.can_rotate(problem, block_size):
        return None
    gpu = _gpu(device)
    planned = products.planned(problem, gpu, may_unpack, block_size)
    signed = stream.for_one_row(planned, problem, gpu, block_size)
    return lambda x, signs, *rest: signed(x, *rest, signs)


def prepare_grouped(
    problem: Problem, experts: int, top_k: int, device: torch.device
) -> GroupedProduct:
    return expert_products.planned(problem, experts, top_k, _gpu(device))


def prepare_hadamard(rotation: Rotation, device: torch.device) -> Rotate | None:
    return row_pass.hadamard(rotation, _gpu(device))


def prepare_int8(problem: Problem, device: torch.device) -> Product:
    return int8.planned(problem, _gpu(device))


def prepare_lookup(problem: Problem, device: torch.device) -> Lookup:
    return lookup.Rows(problem, _gpu(device))


def prepare_transposed(problem: Problem, device: torch.device) -> TransposedProduct | None:
    return unpacking.transposed(problem, _gpu(device))


def trials(device: torch.device) -> list[Trial]:
    return of_every_family(_gpu(device))


def decoder_ops(
    device: torch.device, dtype: torch.dtype, stages: Sequence[Sequence[Linear]] = ()
) -> CudaOps:
    return CudaOps(_gpu(device), device, dtype, stages)


def _gpu(device: torch.device) -> Device:
    from bitlinear.backends.cuda.runtime import Gpu  # imports CuPy

    return Gpu(device.index)
