"""Products with an int8 matrix: a kernel for a few rows, and dense slices for cuBLAS past that."""

from dataclasses import dataclass
from functools import cache
from typing import ClassVar

import torch

from bitlinear.backends.base import Problem, Product
from bitlinear.backends.cuda.gemm import unpacking
from bitlinear.backends.cuda.gemm.input_pass import aligned
from bitlinear.backends.cuda.gemv.lookup import Rows
from bitlinear.backends.cuda.interface import Device, Hardware, Kernel
from bitlinear.backends.cuda.products import OPERANDS, address
from bitlinear.backends.cuda.variants import Variant
from bitlinear.packing import ceil_div

_MOST_PASSES = 4  # over the weights, each for a tile of tokens
SPARE_SHARED_BYTES = 2048  # for what a kernel keeps beside the tokens


@dataclass(frozen=True)
class Int8Gemv(Variant):
    """See kernels/gemv/int8_gemv.cu."""

    folder: ClassVar[str] = "gemv"
    family: ClassVar[str] = "int8_gemv"

    tokens: int
    warps: int = 24

    def block_threads(self) -> int:
        return 32 * self.warps

    def shared_bytes(self, problem: Problem) -> int:
        return self.tokens * (problem.in_features + 8) * 2 + SPARE_SHARED_BYTES

    def kernel(self, problem: Problem) -> Kernel:
        source, shared_bytes = self.source(problem), self.shared_bytes(problem)
        # Its loads need the L1 cache, which an SM keeps as shared memory until it is idle. One
        # block that started too early would hold up the whole launch.
        return Kernel(
            "bitlinear_int8_gemv",
            source,
            self.block_threads(),
            shared_bytes,
            OPERANDS,
            overlaps=False,
        )


def tile_tokens(problem: Problem, rows: int, hardware: Hardware) -> int:
    """The tokens that a block of the kernel takes, or 0 if it cannot run."""
    if problem.dtype == torch.float32 or problem.in_features % 64:
        return 0
    fitting = [
        n for n in (1, 4, 8, 16) if Int8Gemv(n).shared_bytes(problem) <= hardware.shared_bytes
    ]
    return next((n for n in fitting if n >= rows), max(fitting, default=0))


def planned(problem: Problem, gpu: Device) -> Product:
    kernels = cache(lambda tokens: gpu.load(Int8Gemv(tokens).kernel(problem)))
    unpacked = cache(lambda: _through_cublas(problem, gpu))
    tokens_for = cache(lambda rows: tile_tokens(problem, rows, gpu.hardware))

    def product(
        x: torch.Tensor,
        codes: torch.Tensor,
        scales: torch.Tensor,
        bias: torch.Tensor | None,
        out: torch.Tensor,
        rows: int,
    ) -> None:
        tokens = tokens_for(min(rows, 16))
        if rows > _MOST_PASSES * tokens:
            return unpacked()(x, codes, scales, bias, out, rows)
        x, codes, passes = aligned(x), aligned(codes), ceil_div(rows, tokens)
        blocks = max(gpu.hardware.num_sms // passes, 1) * passes
        weight = (codes.data_ptr(), scales.data_ptr(), address(bias), problem.out_features)
        return kernels(tokens)(blocks, x.data_ptr(), out.data_ptr(), 0, rows, 0, *weight)

    return product


def _through_cublas(problem: Problem, gpu: Device) -> Product:
    read = Rows(problem, gpu)

    def unpack(codes: torch.Tensor, scales: torch.Tensor, first: int, dense: torch.Tensor) -> None:
        read(None, codes[first:], scales[first:], dense, len(dense))

    return unpacking.by_row_slices(problem, unpack)
