"""The linear layers of a decoder, with the norms, gates and residual sums that lie between them."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache
from itertools import groupby
from math import gcd
from typing import ClassVar

import torch

from bitlinear.backends.base import Problem
from bitlinear.backends.cuda import products
from bitlinear.backends.cuda.input_pass import Stager
from bitlinear.backends.cuda.interface import Device, Kernel, Launch
from bitlinear.backends.cuda.planner import plan, tiling
from bitlinear.backends.cuda.source import kernel_source
from bitlinear.backends.cuda.variants import Gemv, Tiled, round_up
from bitlinear.backends.decoder import Linear, Prologue
from bitlinear.backends.torch_decoder import functional
from bitlinear.packing import PackedTensor, ceil_div

# Past this, a launch for each layer costs little, and its blocks can be persistent.
_MOST_ROWS_TOGETHER = 128
_GATES = {None: 0, "silu": 1, "relu2": 2}  # enum Gate in kernels/decoder/math.cuh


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

    def project(self, layers: Sequence[Linear], prologue: Prologue) -> list[torch.Tensor]:
        """Each layer's output. Neighbours of one format share a launch."""
        rows = len(prologue.x)
        x = None if self._can_fuse(layers, prologue) else self.normalize(prologue)
        outputs: list[torch.Tensor] = []
        for problem, same in groupby(layers, self._format):
            group = list(same)
            if problem is None:
                assert x is not None
                outputs += [functional.linear(layer, x) for layer in group]
                continue
            outs = [prologue.x.new_empty(rows, width, dtype=self.dtype) for width in _widths(group)]
            if x is None:
                self._run_fused(problem, group, prologue, outs, accumulate=False)
            else:
                self._run(problem, group, x, outs)
            outputs += outs
        return outputs

    def add_to(
        self, residual: torch.Tensor, layer: Linear, prologue: Prologue
    ) -> torch.Tensor | None:
        problem = self._format(layer)
        if problem and self._can_fuse([layer], prologue):
            self._run_fused(problem, [layer], prologue, [residual], accumulate=True)
            return None
        return self.project([layer], prologue)[0]

    def normalize(self, prologue: Prologue) -> torch.Tensor:
        x, norm, up, gate, pending = prologue
        if (norm is None and up is None and pending is None) or (norm and norm.offset):
            return functional.prologue(prologue, self.dtype)
        out = torch.empty_like(x, dtype=self.dtype)
        steps = (pending is not None, _GATES[gate], norm is not None)
        launch = self._normalizer(x.dtype, x.shape[1], *steps)
        other = address(up if pending is None else pending)
        weight, eps = (norm.weight, norm.eps) if norm else (None, 0.0)
        launch(len(x), x.data_ptr(), other, address(weight), out.data_ptr(), eps)
        return out

    def _format(self, layer: Linear) -> Problem | None:
        """What layers must share to share a kernel; None for one that torch must run."""
        weight, bias = layer.weight, layer.bias
        if not isinstance(weight, PackedTensor) or layer.transform or layer.scale != 1:
            return None
        dtypes = (self.dtype, weight.scales.dtype, None if bias is None else bias.dtype)
        return Problem(
            0, weight.shape[1], weight.bases, weight.group_size, layer.activations, *dtypes
        )

    def _can_fuse(self, layers: Sequence[Linear], prologue: Prologue) -> bool:
        return (
            len(prologue.x) == 1
            and prologue.pending is None
            and not (prologue.norm and prologue.norm.offset)
            and all(map(self._format, layers))
            and min(_widths(layers)) >= tiling.MOST_GEMV_FEATURES
        )

    def _run(
        self, problem: Problem, layers: Sequence[Linear], x: torch.Tensor, outs: list[torch.Tensor]
    ) -> None:
        rows = len(x)
        if len(layers) > 1 and 1 < rows <= _MOST_ROWS_TOGETHER:
            variant, launch, stage = self._together(problem, _widths(layers), rows)
            staged = stage(x, rows)
            arguments = _arguments(
                variant, layers, outs, staged.address, staged.activation_scales_address
            )
            launch(*arguments, *staged.tensor_map)
            return
        for layer, out in zip(layers, outs, strict=True):
            product = self._alone(problem._replace(out_features=layer.weight.shape[0]))
            product(x, *_tensors(layer), out, rows)

    def _run_fused(
        self,
        problem: Problem,
        layers: Sequence[Linear],
        prologue: Prologue,
        outs: list[torch.Tensor],
        accumulate: bool,
    ) -> None:
        norm = prologue.norm
        weight, eps = (norm.weight, norm.eps) if norm else (None, 0.0)
        steps = (prologue.x.dtype, _GATES[prologue.gate], weight is not None, accumulate)
        variant, launch = self._fused(problem, _widths(layers), *steps)
        arguments = _arguments(variant, layers, outs, prologue.x.data_ptr(), 0)
        launch(*arguments, address(prologue.up), address(weight), eps)

    def _build_together(
        self, problem: Problem, widths: tuple[int, ...], rows: int
    ) -> tuple[Tiled, Launch, Stager]:
        whole = problem._replace(out_features=sum(widths))
        variant = plan.plan(whole, rows, self.gpu.hardware, may_unpack=False)
        assert isinstance(variant, Tiled)
        variant = replace(variant, layers=len(widths))
        # The kernel may count only on an alignment of the outputs that all the layers have.
        launch = self.gpu.load(
            products.kernel_of(variant, whole._replace(out_features=gcd(*widths)))
        )
        return variant, launch, Stager(variant, whole, self.gpu)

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


def _tensors(layer: Linear) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    assert isinstance(layer.weight, PackedTensor)
    return layer.weight.data, layer.weight.scales, layer.bias


def _widths(layers: Sequence[Linear]) -> tuple[int, ...]:
    return tuple(layer.weight.shape[0] for layer in layers)


def _arguments(
    variant: Tiled, layers: Sequence[Linear], outs: list[torch.Tensor], x_at: int, scales_at: int
) -> list[int]:
    """The number of blocks, then the Operands of each layer."""
    blocks, operands = 0, []
    for layer, out in zip(layers, outs, strict=True):
        operands += [x_at, out.data_ptr(), scales_at, len(out), blocks]
        operands += [*map(address, _tensors(layer)), layer.weight.shape[0]]
        blocks += variant.blocks(layer.weight.shape[0], len(out))
    return [blocks, *operands]
