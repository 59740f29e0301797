"""The fused CUDA backend: `plan` picks a variant, `compiler` builds it, `products` runs it."""

import torch

from bitlinear.backends.base import Problem, Product
from bitlinear.backends.cuda import products
from bitlinear.backends.cuda.installation import check_device, describe

__all__ = ["check_device", "describe", "prepare"]


def prepare(problem: Problem, device: torch.device, may_unpack: bool) -> Product:
    from bitlinear.backends.cuda.runtime import Gpu  # imports CuPy

    return products.planned(problem, Gpu(device.index), may_unpack)
