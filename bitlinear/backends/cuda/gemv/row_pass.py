"""The pass over a product's input that adds, gates, normalises, rotates and quantizes it."""

from math import gcd
from typing import NamedTuple

import torch

from bitlinear.backends.base import Rotate, Rotation
from bitlinear.backends.cuda.gemm.input_pass import aligned
from bitlinear.backends.cuda.interface import Device, Kernel
from bitlinear.backends.cuda.source import kernel_source
from bitlinear.backends.cuda.variants import round_up
from bitlinear.packing import ceil_div

_SEGMENT_THREADS, _MOST_THREADS = 128, 1024


class RowPass(NamedTuple):
    """See kernels/decoder/row_pass.cu."""

    width: int  # even
    pitch: int  # of the input's rows, a multiple of the width
    value: torch.dtype
    input: torch.dtype
    output: torch.dtype
    add: bool = False
    gate: int = 0
    norm: bool = False
    plain: bool = False
    rotation: int = 0  # the Hadamard block
    inverse: bool = False
    quantize: bool = False  # these two need a width that is a multiple of 16
    ordered: bool = False
    early: bool = False  # whether signs and norm weights are read while the previous kernel runs

    @property
    def piece(self) -> int:
        """A thread's neighbouring values. Eight keep loads whole, unless a step wants more."""
        return gcd(self.width, 16 if self.rotation or self.quantize or self.ordered else 8)

    def shape(self) -> tuple[int, int, int]:
        """The threads, the pieces that each takes, and the blocks of a row."""
        pieces, together = self.width // self.piece, max(self.rotation // self.piece, 32)
        if not (self.norm or self.quantize):
            threads = max(min(round_up(pieces, 32), _SEGMENT_THREADS), together)
            return threads, 1, ceil_div(pieces, threads)
        turns = ceil_div(pieces, _MOST_THREADS)
        return round_up(ceil_div(pieces, turns), together), turns, 1

    def kernel(self) -> Kernel:
        threads, turns, segments = self.shape()
        shared_bytes = 32 * threads * (self.rotation > 32 * self.piece) + 288
        settings = self._asdict() | {"piece": self.piece, "threads": threads, "turns": turns}
        settings |= {"segments": segments, "shared_bytes": shared_bytes}
        source = kernel_source("decoder/row_pass", settings)
        return Kernel("bitlinear_row_pass", source, threads, shared_bytes, "7Q2f")


def can_rotate(width: int, block_size: int) -> bool:
    """A thread takes four values or more, and a block's threads hold a whole run."""
    return width % 4 == 0 and block_size <= 16 * _MOST_THREADS


def hadamard(rotation: Rotation, gpu: Device) -> Rotate | None:
    width, block_size, dtype, inverse = rotation
    if not can_rotate(width, block_size):
        return None
    steps = RowPass(width, width, dtype, dtype, dtype, rotation=block_size, inverse=inverse)
    launch, segments = gpu.load(steps.kernel()), steps.shape()[2]

    def rotate(x: torch.Tensor, signs: torch.Tensor, out: torch.Tensor, rows: int) -> None:
        x, signs = aligned(x), aligned(signs)
        launch(rows * segments, x.data_ptr(), 0, 0, signs.data_ptr(), 0, out.data_ptr(), 0, 0, 0)

    return rotate
