"""Bringing the input into the form that a kernel reads: padded, quantized, rotated or reordered."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F

from bitlinear.backends.base import Problem
from bitlinear.backends.cuda.gemm.variants import Gemm
from bitlinear.backends.cuda.interface import Device, Kernel
from bitlinear.backends.cuda.variants import InputPass, Tiled, Variant, round_up
from bitlinear.packing import ceil_div

ALIGNMENT = 16


class StagedInput(NamedTuple):
    owner: torch.Tensor  # must outlive the launch
    address: int
    activation_scales_address: int
    tensor_map: tuple[bytes, ...]  # the kernel's last argument, if it takes one


class Sorted(NamedTuple):
    """Where the rows of an expert product go."""

    places_address: int
    rows: int  # once sorted and padded, at most


def aligned(tensor: torch.Tensor) -> torch.Tensor:
    """A view that starts at an odd offset is copied, since the kernels load 16 bytes at a time."""
    return tensor.clone() if tensor.data_ptr() % ALIGNMENT else tensor


def can_rotate(problem: Problem, block_size: int) -> bool:
    return problem.in_features % InputPass.PIECE == 0 and block_size <= InputPass.LARGEST_ROTATION


def input_pass_of(
    variant: Variant, problem: Problem, rotation: int = 0, top_k: int = 0
) -> InputPass | None:
    """The kernel that must run ahead of the variant, if one must."""
    wanted = variant.input_pass(problem) if isinstance(variant, Tiled) else None
    if wanted is None and not (rotation or top_k):
        return None
    return replace(wanted or InputPass(problem.dtype), rotation=rotation, top_k=top_k)


def input_pass_kernel(input_pass: InputPass, problem: Problem) -> Kernel:
    # Layers that differ only in their weights share this kernel.
    inputs_only = problem._replace(
        bases=1, group_size="row", scale_dtype=torch.float32, bias_dtype=None
    )
    source, threads = input_pass.source(inputs_only), input_pass.threads(problem)
    shared_bytes = input_pass.shared_bytes(problem)
    return Kernel("bitlinear_input_pass", source, threads, shared_bytes, "5QI4x")


class Stager:
    """Stages aligned input for one variant. `rotation` is the size of a Hadamard block, or 0."""

    def __init__(
        self, variant: Variant, problem: Problem, device: Device, rotation: int = 0, top_k: int = 0
    ) -> None:
        self.width, self.hardware, self.tensor_map = (
            problem.in_features,
            device.hardware,
            device.tensor_map,
        )
        self.gemm = variant if isinstance(variant, Gemm) else None
        self.input_pass = input_pass_of(variant, problem, rotation, top_k)
        if self.input_pass is None:
            self.row_bytes = round_up(self.width * problem.dtype.itemsize, ALIGNMENT)
            self.padding = self.row_bytes // problem.dtype.itemsize - self.width
        else:
            self.row_bytes = round_up(self.width, InputPass.PIECE) * self.input_pass.staged.itemsize
            kernel = input_pass_kernel(self.input_pass, problem)
            self.claiming = cache(
                lambda claim: device.load(
                    kernel._replace(shared_bytes=max(kernel.shared_bytes, claim))
                )
            )
            self.row_pieces, self.block_pieces = self.input_pass.row_share(problem)

    def __call__(
        self,
        x: torch.Tensor,
        rows: int,
        signs: torch.Tensor | None = None,
        order: Sorted | None = None,
        fill: Callable[[int, int], None] | None = None,
    ) -> StagedInput:
        """A caller's `fill(address, activation_scales_address)` may stand in for the pass."""
        scales_at, given = 0, rows
        if self.input_pass is not None:
            places_at, rows = order or (0, rows)
            signs = signs if signs is None else aligned(signs)
            # The rows, then a float for each, which the product reads four at a time.
            staged = x.new_empty(rows * (self.row_bytes + 4) + 12, dtype=torch.uint8)
            scales_at = staged.data_ptr() + rows * self.row_bytes
            addresses = (staged.data_ptr(), scales_at)
            if fill is None:
                signs_at = 0 if signs is None else signs.data_ptr()
                blocks = ceil_div(given * self.row_pieces, self.block_pieces)
                launch = self.claiming(self._claim(blocks))
                launch(
                    blocks,
                    x.data_ptr(),
                    *addresses,
                    signs_at,
                    places_at,
                    given,
                )
            else:
                fill(*addresses)
            x = staged
        elif self.gemm is not None and self.padding:
            x = F.pad(x.view(rows, self.width), (0, self.padding))
        x_at, gemm = x.data_ptr(), self.gemm
        if gemm is None:
            return StagedInput(x, x_at, scales_at, ())
        described = self.tensor_map(x_at, rows, self.row_bytes, gemm.tokens) if gemm.wgmma else b""
        return StagedInput(x, x_at, scales_at, (described,))

    def _claim(self, blocks: int) -> int:
        """The shared memory that spreads the blocks of a short pass over the SMs.

        Left alone, they pile up on the few that the GEMM before leaves idle. The claim also costs
        the next GEMM its L1 cache, which only the kernels with wgmma can spare.
        """
        each = ceil_div(blocks, self.hardware.num_sms)
        if self.gemm is None or not self.gemm.wgmma or each > 4:
            return 0
        return self.hardware.shared_bytes * 2 // 9 * (2 if each <= 2 else 1)
