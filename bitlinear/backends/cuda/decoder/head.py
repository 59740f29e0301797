"""A float head, screened by an int8 copy. See kernels/head/screening.cuh."""

from dataclasses import dataclass
from functools import cache
from math import gcd

import torch

from bitlinear.backends.base import Problem
from bitlinear.backends.cuda.decoder.body import addresses
from bitlinear.backends.cuda.decoder.linears import Linears
from bitlinear.backends.cuda.gemv.int8 import Int8Gemv, tile_tokens
from bitlinear.backends.cuda.interface import Device, Kernel, Launch
from bitlinear.backends.cuda.source import kernel_source
from bitlinear.backends.decoder import Linear, Prologue
from bitlinear.int8 import Int8Tensor
from bitlinear.packing import ceil_div

# With a smaller head, the second launch costs what the copy saves.
FEWEST_WEIGHTS = 24 << 20
_WARPS = 8  # of the kernels that make the copy and the exact logits
_SCANNERS = 128  # see kernels/head/exact_logits.cu


@dataclass(frozen=True)
class Screen:
    """Which logits must be exact: the marked ones, and the `keep` largest of the others."""

    keep: torch.Tensor  # an int32 on the device; 0 counts as 1
    marks: torch.Tensor | None = None  # int32 [rows, vocabulary]


class Head:
    """A model's head, with its copy once a request has wanted one."""

    def __init__(self, layer: Linear, linears: Linears) -> None:
        self.layer, self.linears = layer, linears
        self._screened: ScreenedHead | None = None

    def start(self, rows: int, keep: int) -> bool:
        """Begin a request that needs only the `keep` largest logits. Returns whether to screen."""
        layer, weight, hardware = self.layer, self.layer.weight, self.linears.gpu.hardware
        plain = layer.bias is None and layer.transform is None and layer.scale > 0
        if not (plain and isinstance(weight, torch.Tensor) and weight.numel() >= FEWEST_WEIGHTS):
            return False
        # Each SM's share of the head gives one bound. With too few to spare, many logits pass.
        if 4 * keep > 3 * hardware.num_sms or rows > tile_tokens(
            _copy_format(weight), rows, hardware
        ):
            return False
        self._screened = self._screened or ScreenedHead(weight, self.linears.gpu)
        self._screened.refresh()
        return True

    def screened_logits(self, prologue: Prologue, screen: Screen) -> torch.Tensor:
        assert self._screened is not None
        logits = self._screened.logits(self.linears.inputs(prologue), screen)
        return logits if self.layer.scale == 1 else logits.mul_(self.layer.scale)


class ScreenedHead:
    """The copy takes 53% of the memory of a 16-bit head."""

    def __init__(self, weight: torch.Tensor, gpu: Device) -> None:
        self.weight, self.gpu, self.format = weight, gpu, _copy_format(weight)
        self.shares, self.run = gpu.hardware.num_sms, gcd(len(weight), 8)
        self.codes = torch.empty_like(weight, dtype=torch.int8)
        self.scales = weight.new_empty(Int8Tensor.scales_shape(weight.shape), dtype=torch.float16)
        self.errors = weight.new_empty(len(weight), dtype=torch.float32)
        self._launch = cache(self._load)

    def refresh(self) -> None:
        """Make the copy. Nothing tells whether the head has changed, so each request does."""
        blocks = ceil_div(len(self.weight), _WARPS)
        self._launch("copy_head")(blocks, *self._matrices(), *[0] * 7)

    def logits(self, x: torch.Tensor, screen: Screen) -> torch.Tensor:
        """Those that the screen does not ask for are exact or -inf."""
        rows, vocabulary = len(x), len(self.weight)
        logits = x.new_empty(rows, vocabulary)
        uppers, lowers = (self.errors.new_empty(rows, size) for size in (vocabulary, self.shares))
        tensors = addresses(x, screen.keep, screen.marks, uppers, lowers, logits)
        operands = (*self._matrices(), *tensors, rows)
        tokens = tile_tokens(self.format, rows, self.gpu.hardware)
        self._launch("bound_logits", tokens)(self.shares, *operands)
        self._launch("exact_logits")(rows * ceil_div(vocabulary, _SCANNERS * self.run), *operands)
        return logits

    def _matrices(self) -> list[int]:
        copy = [*addresses(self.codes, self.scales, None), len(self.weight)]
        return [self.weight.data_ptr(), *copy, self.errors.data_ptr()]

    def _load(self, name: str, tokens: int = 0) -> Launch:
        variant = Int8Gemv(tokens) if tokens else Int8Gemv(1, _WARPS)
        shared_bytes = variant.shared_bytes(self.format) if tokens else 4 * _SCANNERS * self.run + 4
        settings = {**variant.settings(self.format), "shared_bytes": shared_bytes}
        settings |= {"shares": self.shares, "run": self.run, "scanners": _SCANNERS}
        source = kernel_source(f"head/{name}", settings)
        threads, arguments = variant.block_threads(), "4Qi4x7Qi4x"
        kernel = Kernel(f"bitlinear_{name}", source, threads, shared_bytes, arguments)
        return self.gpu.load(kernel._replace(overlaps=not tokens))  # as Int8Gemv's


def _copy_format(weight: torch.Tensor) -> Problem:
    features, width = weight.shape
    group_size = Int8Tensor.group_size
    return Problem(features, width, 1, group_size, "float", weight.dtype, torch.float16, None)
