"""Reading rows of a matrix as floats."""

from dataclasses import dataclass
from math import gcd
from typing import ClassVar

import torch

from bitlinear.backends.base import Problem
from bitlinear.backends.cuda.gemm.input_pass import aligned
from bitlinear.backends.cuda.interface import Device, Kernel
from bitlinear.backends.cuda.products import address
from bitlinear.backends.cuda.variants import Variant
from bitlinear.packing import ceil_div

_NO_LOWEST_ID = -(1 << 63)


@dataclass(frozen=True)
class RowLookup(Variant):
    """See kernels/gemv/lookup.cu."""

    folder: ClassVar[str] = "gemv"
    family: ClassVar[str] = "lookup"

    ternary: bool
    stored: torch.dtype
    piece: int
    threads: int = 128


class Rows:
    """Launches the lookup in a packed matrix, or with `floats` in a matrix of that dtype."""

    def __init__(self, problem: Problem, gpu: Device, floats: torch.dtype | None = None) -> None:
        ternary = floats is None and not problem.int8_weights
        variant = RowLookup(ternary, floats or torch.int8, gcd(problem.in_features, 8))
        source = variant.source(problem)
        self.launch = gpu.load(Kernel("bitlinear_lookup", source, variant.threads, 0, "5Qi4xqf4x"))
        self.row_blocks = ceil_div(problem.in_features, variant.piece * variant.threads)

    def __call__(
        self,
        ids: torch.Tensor | None,
        codes: torch.Tensor,
        scales: torch.Tensor | None,
        out: torch.Tensor,
        rows: int,
        lowest_id: int = _NO_LOWEST_ID,
        factor: float = 1.0,
    ) -> None:
        """Without `ids`, the first rows."""
        codes = aligned(codes)
        weight = (codes.data_ptr(), address(scales), 0, codes.shape[-2])
        self.launch(
            rows * self.row_blocks, address(ids), out.data_ptr(), *weight, lowest_id, factor
        )
