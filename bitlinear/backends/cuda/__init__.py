"""The fused CUDA backend: `plan` picks a variant, `compiler` builds it, `products` runs it."""

from collections.abc import Sequence

import torch

from bitlinear.backends.base import Problem, Product
from bitlinear.backends.cuda import products
from bitlinear.backends.cuda.decoder import CudaOps
from bitlinear.backends.cuda.installation import check_device, describe
from bitlinear.backends.decoder import Linear

__all__ = ["check_device", "decoder_ops", "describe", "prepare"]


def prepare(problem: Problem, device: torch.device, may_unpack: bool) -> Product:
    from bitlinear.backends.cuda.runtime import Gpu  # imports CuPy

    return products.planned(problem, Gpu(device.index), may_unpack)


def decoder_ops(
    device: torch.device, dtype: torch.dtype, stages: Sequence[Sequence[Linear]] = ()
) -> CudaOps:
    from bitlinear.backends.cuda.runtime import Gpu  # imports CuPy

    return CudaOps(Gpu(device.index), device, dtype, stages)
