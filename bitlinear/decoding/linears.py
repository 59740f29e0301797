"""The linear layers of a decoder, with the norms, gates and residual sums that lie between them."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache
from itertools import groupby
from math import gcd
from typing import ClassVar, NamedTuple

import torch
from torch import nn

from bitlinear.backends.base import Problem
from bitlinear.backends.cuda import products
from bitlinear.backends.cuda.interface import Device, Kernel, Launch
from bitlinear.backends.cuda.planner import plan, tiling
from bitlinear.backends.cuda.variants import Gemv, Tiled, kernel_source, round_up
from bitlinear.decoding.description import NO_GATE, Norm
from bitlinear.layer import BitLinear
from bitlinear.packing import ceil_div

# Past this, a launch for each layer costs little, and its blocks can be persistent.
_MOST_ROWS_TOGETHER = 128


class Feed(NamedTuple):
    """The input `norm(gate(x, up))` of some layers, not yet computed."""

    x: torch.Tensor
    norm: Norm | None = None
    up: torch.Tensor | None = None
    gate: int = NO_GATE
    addend: torch.Tensor | None = None  # is added into x first


@dataclass(frozen=True, kw_only=True)
class FusedGemv(Gemv):
    """See kernels/gemv/fused_gemv.cu."""

    family: ClassVar[str] = "fused_gemv"

    input: torch.dtype
    gate: int
    norm: bool
    accumulate: bool

    def shared_bytes(self, problem: Problem) -> int:
        return super().shared_bytes(problem) + 4 * self.warps


class Linears:
    """Launches the layers of one model. Its weights must not change while kernels are queued."""

    def __init__(self, gpu: Device, dtype: torch.dtype) -> None:
        self.gpu, self.dtype = gpu, dtype
        self._alone = cache(lambda problem: products.planned(problem, gpu, may_unpack=True))
        self._together = cache(self._build_together)
        self._fused = cache(self._build_fused)
        self._normalizer = cache(self._build_normalizer)

    def project(self, layers: Sequence[nn.Module], feed: Feed) -> list[torch.Tensor]:
        """Each layer's output. Neighbours of one format share a launch."""
        rows = len(feed.x)
        x = None if self._can_fuse(layers, feed) else self.normalize(feed)
        outputs: list[torch.Tensor] = []
        for problem, same in groupby(layers, self._format):
            group = list(same)
            if problem is None:
                outputs += [layer(x) for layer in group]
                continue
            packed = [layer for layer in group if isinstance(layer, BitLinear)]
            outs = [feed.x.new_empty(rows, each.out_features, dtype=self.dtype) for each in packed]
            if x is None:
                self._run_fused(problem, packed, feed, outs, accumulate=False)
            else:
                self._run(problem, packed, x, outs)
            outputs += outs
        return outputs

    def add_to(self, residual: torch.Tensor, layer: nn.Module, feed: Feed) -> torch.Tensor | None:
        """Add the layer's output to the residual, or return it for the next Feed to add."""
        problem = self._format(layer)
        if problem and isinstance(layer, BitLinear) and self._can_fuse([layer], feed):
            self._run_fused(problem, [layer], feed, [residual], accumulate=True)
            return None
        return self.project([layer], feed)[0]

    def normalize(self, feed: Feed) -> torch.Tensor:
        x, norm, up, gate, addend = feed
        if norm is None and up is None and addend is None:
            return x
        out = torch.empty_like(x, dtype=self.dtype)
        launch = self._normalizer(x.dtype, x.shape[1], addend is not None, gate, norm is not None)
        other = address(up if addend is None else addend)
        weight, eps = norm or (None, 0.0)
        launch(len(x), x.data_ptr(), other, address(weight), out.data_ptr(), eps)
        return out

    def _format(self, layer: nn.Module) -> Problem | None:
        """What layers must share to share a kernel; None for one that must be called itself."""
        if not isinstance(layer, BitLinear) or layer.input_transform is not None:
            return None
        in_features, group_size, activations, _ = layer._settings
        dtypes = (self.dtype, layer.scales.dtype, None if layer.bias is None else layer.bias.dtype)
        return Problem(0, in_features, len(layer.codes), group_size, activations, *dtypes)

    def _can_fuse(self, layers: Sequence[nn.Module], feed: Feed) -> bool:
        return (
            len(feed.x) == 1
            and feed.addend is None
            and all(
                isinstance(layer, BitLinear)
                and layer.input_transform is None
                and layer.out_features >= tiling.MOST_GEMV_FEATURES
                for layer in layers
            )
        )

    def _run(
        self, problem: Problem, layers: list[BitLinear], x: torch.Tensor, outs: list[torch.Tensor]
    ) -> None:
        rows = len(x)
        if len(layers) > 1 and 1 < rows <= _MOST_ROWS_TOGETHER:
            variant, launch, stage = self._together(problem, _widths(layers), rows)
            staged = stage(x, rows)
            arguments = _arguments(variant, layers, outs, staged.address, staged.factors_address)
            launch(*arguments, *staged.tensor_map)
            return
        for layer, out in zip(layers, outs, strict=True):
            product = self._alone(problem._replace(out_features=layer.out_features))
            product(x, layer.codes, layer.scales, layer.bias, out, rows)

    def _run_fused(
        self,
        problem: Problem,
        layers: list[BitLinear],
        feed: Feed,
        outs: list[torch.Tensor],
        accumulate: bool,
    ) -> None:
        weight, eps = feed.norm or (None, 0.0)
        steps = (feed.x.dtype, feed.gate, weight is not None, accumulate)
        variant, launch = self._fused(problem, _widths(layers), *steps)
        arguments = _arguments(variant, layers, outs, feed.x.data_ptr(), 0)
        launch(*arguments, address(feed.up), address(weight), eps)

    def _build_together(
        self, problem: Problem, widths: tuple[int, ...], rows: int
    ) -> tuple[Tiled, Launch, Callable[[torch.Tensor, int], products.StagedInput]]:
        whole = problem._replace(out_features=sum(widths))
        variant = plan.plan(whole, rows, self.gpu.hardware, may_unpack=False)
        assert isinstance(variant, Tiled)
        variant = replace(variant, layers=len(widths))
        # The kernel may count only on an alignment of the outputs that all the layers have.
        launch = self.gpu.load(
            products.kernel_of(variant, whole._replace(out_features=gcd(*widths)))
        )
        return variant, launch, products.input_stager(variant, whole, self.gpu)

    def _build_fused(
        self,
        problem: Problem,
        widths: tuple[int, ...],
        dtype: torch.dtype,
        gate: int,
        norm: bool,
        accumulate: bool,
    ) -> tuple[Tiled, Launch]:
        whole = problem._replace(out_features=sum(widths))
        plain = replace(tiling.gemv(whole, self.gpu.hardware), layers=len(widths), early=True)
        variant = FusedGemv(
            **asdict(plain), input=dtype, gate=gate, norm=norm, accumulate=accumulate
        )
        kernel = products.kernel_of(variant, whole)
        return variant, self.gpu.load(kernel._replace(arguments=kernel.arguments + "QQf4x"))

    def _build_normalizer(
        self, dtype: torch.dtype, width: int, add: bool, gate: int, norm: bool
    ) -> Launch:
        threads, shared_bytes = min(round_up(ceil_div(width, 8), 32), 1024), 128
        constants = {"value": self.dtype, "input": dtype, "width": width, "threads": threads}
        constants |= {"add": add, "gate": gate, "norm": norm, "shared_bytes": shared_bytes}
        source = kernel_source("decoder/rms_norm", constants)
        return self.gpu.load(Kernel("bitlinear_rms_norm", source, threads, shared_bytes, "QQQQf4x"))


def address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _widths(layers: list[BitLinear]) -> tuple[int, ...]:
    return tuple(layer.out_features for layer in layers)


def _arguments(
    variant: Tiled, layers: list[BitLinear], outs: list[torch.Tensor], x_at: int, factors_at: int
) -> list[int]:
    """The number of blocks, then the Operands of each layer."""
    blocks, operands = 0, []
    for layer, out in zip(layers, outs, strict=True):
        operands += [x_at, out.data_ptr(), factors_at, len(out), blocks]
        operands += [*map(address, (layer.codes, layer.scales, layer.bias)), layer.out_features]
        blocks += variant.blocks(layer.out_features, len(out))
    return [blocks, *operands]
