"""The fused CUDA backend: `plan` picks a variant, `compiler` builds it, `products` runs it."""

from collections.abc import Sequence

import torch

from bitlinear.backends.base import (
    GroupedProduct,
    Problem,
    Product,
    RotatedProduct,
    TransposedProduct,
    Trial,
)
from bitlinear.backends.cuda import grouped, input_pass, products, unpacking
from bitlinear.backends.cuda.decoder import CudaOps
from bitlinear.backends.cuda.installation import check_device, describe
from bitlinear.backends.cuda.interface import Device
from bitlinear.backends.cuda.self_test import of_every_family
from bitlinear.backends.decoder import Linear

__all__ = [
    "check_device",
    "decoder_ops",
    "describe",
    "prepare",
    "prepare_grouped",
    "prepare_rotated",
    "prepare_transposed",
    "trials",
]


def prepare(problem: Problem, device: torch.device, may_unpack: bool) -> Product:
    return products.planned(problem, _gpu(device), may_unpack)


def prepare_rotated(
    problem: Problem, block_size: int, device: torch.device, may_unpack: bool
) -> RotatedProduct | None:
    if not input_pass.can_rotate(problem, block_size):
        return None
    return products.rotated(problem, block_size, _gpu(device), may_unpack)


def prepare_grouped(
    problem: Problem, experts: int, top_k: int, device: torch.device
) -> GroupedProduct | None:
    if not grouped.can_group(problem, experts):
        return None
    return grouped.planned(problem, experts, top_k, _gpu(device))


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
