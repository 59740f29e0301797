"""The layers of a step with one row, each group in one launch with the work around it."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache
from typing import ClassVar

import torch

from bitlinear.backends.base import Problem
from bitlinear.backends.cuda import products
from bitlinear.backends.cuda.decoder.operands import (
    GATES,
    format_of,
    is_narrow,
    norm_terms,
    shared_launch,
    tensors_of,
    widths_of,
)
from bitlinear.backends.cuda.gemv import stream
from bitlinear.backends.cuda.interface import Device, Launch
from bitlinear.backends.cuda.planner import tiling
from bitlinear.backends.cuda.products import address
from bitlinear.backends.cuda.variants import Gemv
from bitlinear.backends.decoder import Gate, Linear, Norm, Prologue, Rotation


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


class Gemvs:
    """Each method returns None, with nothing launched, if no kernel can take the layers."""

    def __init__(self, gpu: Device, dtype: torch.dtype) -> None:
        self.gpu, self.dtype = gpu, dtype
        self._stream = cache(self._build_stream)
        self._fused = cache(self._build_fused)

    def project(
        self,
        layers: Sequence[Linear],
        prologue: Prologue,
        residual: torch.Tensor | None = None,
    ) -> list[torch.Tensor] | None:
        """With `residual`, the output of the one layer is added to it."""
        if len(prologue.x) != 1 or prologue.pending is not None:
            return None
        accumulate = residual is not None
        outs = [residual] if residual is not None else self._outputs(layers, prologue, self.dtype)
        done = self._run_stream(layers, prologue, outs, None, accumulate)
        done = done or self._run_fused(layers, prologue, outs, accumulate)
        return outs if done else None

    def gated(
        self, layers: Sequence[Linear], prologue: Prologue, gate: Gate
    ) -> torch.Tensor | None:
        """The gate of the first layer's output, times the second's."""
        if len(prologue.x) != 1 or prologue.pending is not None:
            return None
        # Ahead of a norm, the product may be too large for float16.
        dtype = torch.float32 if self.dtype == torch.float16 else self.dtype
        outs = self._outputs(layers[:1], prologue, dtype) * 2
        return outs[0] if self._run_stream(layers, prologue, outs, gate) else None

    @staticmethod
    def _outputs(
        layers: Sequence[Linear], prologue: Prologue, dtype: torch.dtype
    ) -> list[torch.Tensor]:
        return [prologue.x.new_empty(1, width, dtype=dtype) for width in widths_of(layers)]

    def _run_stream(
        self,
        layers: Sequence[Linear],
        prologue: Prologue,
        outs: list[torch.Tensor],
        gate: Gate | None = None,
        accumulate: bool = False,
    ) -> bool:
        problem, rotation = format_of(layers[0], self.dtype), layers[0].transform
        if problem is None or prologue.up is not None or isinstance(rotation, Norm):
            return False
        targets: list[stream.Target] = []
        sides: list[tuple[torch.Tensor, torch.Tensor]] = []
        for layer, out in zip(layers, outs, strict=True):
            if format_of(layer, self.dtype) == problem and layer.transform is rotation:
                targets.append(stream.Target(*tensors_of(layer), out, layer.scale))
            elif is_narrow(layer) and gate is None and len(sides) < stream.MOST_SIDES:
                assert isinstance(layer.weight, torch.Tensor)
                sides.append((layer.weight, out))
            else:
                return False
        block_size = rotation.block_size if isinstance(rotation, Rotation) else 0
        steps = (prologue.norm is not None, block_size, GATES[gate], accumulate)
        fusion = stream.Fusion(prologue.x.dtype, outs[0].dtype, *steps, early=True)
        widths = tuple(target.codes.shape[1] for target in targets)
        launch = self._stream(problem, widths, fusion, sum(len(weight) for weight, _ in sides))
        if launch is None:
            return False
        signs = rotation.signs if rotation else None
        launch(prologue.x, targets, signs, norm_terms(prologue.norm), sides)
        return True

    def _run_fused(
        self,
        layers: Sequence[Linear],
        prologue: Prologue,
        outs: list[torch.Tensor],
        accumulate: bool,
    ) -> bool:
        formats = [format_of(layer, self.dtype) for layer in layers]
        ternary = all(each and not each.int8_weights for each in formats)
        plain = all(layer.transform is None and layer.scale == 1 for layer in layers)
        if not (ternary and plain) or min(widths_of(layers)) < tiling.MOST_GEMV_FEATURES:
            return False
        weight, eps, offset = norm_terms(prologue.norm)
        steps = (prologue.x.dtype, GATES[prologue.gate], weight is not None, accumulate)
        for problem in dict.fromkeys(formats):
            chosen = [index for index, each in enumerate(formats) if each == problem]
            group, written = [layers[i] for i in chosen], [outs[i] for i in chosen]
            variant, launch = self._fused(problem, widths_of(group), *steps)
            arguments = shared_launch(variant, group, written, prologue.x.data_ptr())
            launch(*arguments, address(prologue.up), address(weight), eps, offset)
        return True

    def _build_stream(
        self, problem: Problem, widths: tuple[int, ...], fusion: stream.Fusion, side_rows: int
    ) -> stream.StreamLaunch | None:
        planned = stream.plan_stream(problem, widths, fusion, self.gpu.hardware, side_rows)
        return planned and stream.StreamLaunch(*planned, problem, self.gpu)

    def _build_fused(
        self,
        problem: Problem,
        widths: tuple[int, ...],
        dtype: torch.dtype,
        gate: int,
        norm: bool,
        accumulate: bool,
    ) -> tuple[FusedGemv, Launch]:
        whole = problem._replace(out_features=sum(widths))
        plain = replace(tiling.gemv(whole, self.gpu.hardware), layers=len(widths), early=True)
        variant = FusedGemv(
            **asdict(plain), input=dtype, gate=gate, norm=norm, accumulate=accumulate
        )
        kernel = products.kernel_of(variant, whole)
        return variant, self.gpu.load(kernel._replace(arguments=kernel.arguments + "QQff"))
