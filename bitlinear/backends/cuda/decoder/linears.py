"""The linear layers of a decoder, with the norms, gates and residual sums that lie between them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import groupby
from math import gcd
from typing import ClassVar, NamedTuple

import torch

from bitlinear.backends.base import Problem, Product
from bitlinear.backends.cuda import products
from bitlinear.backends.cuda.decoder.body import Body, addresses
from bitlinear.backends.cuda.decoder.gemvs import Gemvs
from bitlinear.backends.cuda.decoder.operands import (
    GATES,
    format_of,
    is_narrow,
    norm_terms,
    shared_launch,
    tensors_of,
    widths_of,
)
from bitlinear.backends.cuda.gemm.input_pass import Stager
from bitlinear.backends.cuda.gemv import int8
from bitlinear.backends.cuda.gemv.row_pass import RowPass, can_rotate
from bitlinear.backends.cuda.interface import Device, Launch
from bitlinear.backends.cuda.planner import plan
from bitlinear.backends.cuda.variants import InputPass, Tiled
from bitlinear.backends.decoder import Gate, Linear, Norm, Prologue, Rotation
from bitlinear.backends.torch_decoder import functional

# Where each layer has so many blocks for each SM, a launch of its own costs little, and its blocks
# can be persistent.
_WAVES_TO_LAUNCH_APART = 1.5
_MOST_NARROW_OUTPUTS = 2048


@dataclass(frozen=True, kw_only=True)
class NarrowGemv(Body):
    header: ClassVar[str] = "gemv/narrow"
    operands: ClassVar[str] = "3Qi4x"

    value: torch.dtype
    width: int


class _Gemm(NamedTuple):
    """Multiplies one staged input by `variant.layers` layers a launch."""

    variant: Tiled
    launch: Launch
    stage: Stager


class Linears:
    """Launches the layers of one model. Its weights must not change while kernels are queued."""

    def __init__(self, gpu: Device, dtype: torch.dtype) -> None:
        self.gpu, self.dtype, self.gemvs = gpu, dtype, Gemvs(gpu, dtype)
        self._alone = cache(self._build_alone)
        self._gemm = cache(self._build_gemm)
        self._loaded = cache(lambda variant: gpu.load(variant.kernel()))

    def project(self, layers: Sequence[Linear], prologue: Prologue) -> list[torch.Tensor]:
        """Each layer's output. Neighbours of one format and one input share a launch."""
        if fused := self.gemvs.project(layers, prologue):
            return fused
        rotation, width = layers[0].transform, prologue.x.shape[1]
        if not (isinstance(rotation, Rotation) and can_rotate(width, rotation.block_size)):
            rotation = None
        runs = [list(same) for _, same in groupby(layers, self._launch_key)]
        outs: list[torch.Tensor] = []
        if runs[0][0].transform is rotation and format_of(runs[0][0], self.dtype):
            # The pass writes the first layers' input as they read it, and a plain one for the rest.
            plain = prologue.x.new_empty(prologue.x.shape, dtype=self.dtype) if runs[1:] else None
            outs += self._multiply(runs.pop(0), prologue, rotation, plain)
        else:
            plain = self.inputs(prologue)
        for run in runs:
            assert plain is not None
            if format_of(run[0], self.dtype):
                outs += self._multiply(run, Prologue(functional.transform(run[0].transform, plain)))
            else:
                outs += [self._multiply_floats(layer, plain) for layer in run]
        return outs

    def add_to(
        self, residual: torch.Tensor, layer: Linear, prologue: Prologue
    ) -> torch.Tensor | None:
        if self.gemvs.project([layer], prologue, residual):
            return None
        return self.project([layer], prologue)[0]

    def add_mlp(
        self,
        gate_up: Sequence[Linear],
        gate: Gate,
        inner_norm: Norm | None,
        down: Linear,
        prologue: Prologue,
    ) -> torch.Tensor | None:
        gated = self.gemvs.gated(gate_up, prologue, gate)
        if gated is not None:
            return self.add_to(prologue.x, down, Prologue(gated, inner_norm))
        x, up = self.project(gate_up, prologue)
        return self.add_to(prologue.x, down, Prologue(x, inner_norm, up, gate))

    def inputs(
        self,
        prologue: Prologue,
        rotation: Rotation | None = None,
        plain: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """The prologue's result, rotated. `plain` gets it as it was before the rotation."""
        if not self._needs_pass(prologue, rotation, plain):
            return prologue.x
        out = prologue.x.new_empty(prologue.x.shape, dtype=self.dtype)
        self._run_pass(prologue, rotation, plain, InputPass(self.dtype), out.data_ptr(), 0)
        return out

    def _launch_key(self, layer: Linear) -> tuple[Problem | None, Rotation | Norm | None]:
        return format_of(layer, self.dtype), layer.transform

    def _needs_pass(
        self, prologue: Prologue, rotation: Rotation | None, plain: torch.Tensor | None
    ) -> bool:
        steps = (*prologue[1:], rotation, plain)
        return prologue.x.dtype != self.dtype or any(step is not None for step in steps)

    def _run_pass(
        self,
        prologue: Prologue,
        rotation: Rotation | None,
        plain: torch.Tensor | None,
        form: InputPass,
        out_at: int,
        activation_scales_at: int,
    ) -> None:
        x, norm, up, gate, pending = prologue
        steps = RowPass(
            x.shape[1],
            x.stride(0),
            self.dtype,
            x.dtype,
            form.staged,
            add=pending is not None,
            gate=GATES[gate],
            norm=norm is not None,
            plain=plain is not None,
            rotation=rotation.block_size if rotation else 0,
            quantize=form.quantizes,
            ordered=form.ordered,
            early=True,
        )
        weight, eps, offset = norm_terms(norm)
        signs = rotation.signs if rotation else None
        tensors = addresses(x, up if pending is None else pending, weight, signs, plain)
        blocks = len(x) * steps.shape()[2]
        self._loaded(steps)(blocks, *tensors, out_at, activation_scales_at, eps, offset)

    def _multiply(
        self,
        layers: Sequence[Linear],
        prologue: Prologue,
        rotation: Rotation | None = None,
        plain: torch.Tensor | None = None,
    ) -> list[torch.Tensor]:
        """For packed layers of one format."""
        problem, rows = format_of(layers[0], self.dtype), len(prologue.x)
        assert problem is not None
        widths, needs_pass = widths_of(layers), self._needs_pass(prologue, rotation, plain)
        outs = [prologue.x.new_empty(rows, width, dtype=self.dtype) for width in widths]
        gemm = self._gemm(problem, widths, rows, needs_pass)
        if gemm is None:
            x = self.inputs(prologue, rotation, plain)
            for layer, out in zip(layers, outs, strict=True):
                product = self._alone(problem._replace(out_features=out.shape[1]))
                product(x, *tensors_of(layer), out, rows)
        else:
            variant, launch, stage = gemm
            if stage.input_pass is not None and problem.in_features % InputPass.PIECE == 0:
                fill = partial(self._run_pass, prologue, rotation, plain, stage.input_pass)
                staged = stage(prologue.x, rows, fill=fill)
            else:
                staged = stage(self.inputs(prologue, rotation, plain), rows)
            for first in range(0, len(layers), variant.layers):
                part = slice(first, first + variant.layers)
                blocks, *operands = shared_launch(
                    variant,
                    layers[part],
                    outs[part],
                    staged.address,
                    staged.activation_scales_address,
                )
                blocks = min(blocks, variant.most_blocks(self.gpu.hardware.num_sms))
                weights = [
                    (each.weight.data.data_ptr(), each.weight.shape[0]) for each in layers[part]
                ]
                code_maps = variant.code_maps(problem, self.gpu, weights)
                launch(blocks, *operands, *staged.tensor_map, *code_maps)
        pairs = zip(layers, outs, strict=True)
        return [out if layer.scale == 1 else out.mul_(layer.scale) for layer, out in pairs]

    def _multiply_floats(self, layer: Linear, x: torch.Tensor) -> torch.Tensor:
        features, width = layer.weight.shape
        if not is_narrow(layer) or width % 8 or len(x) * features > _MOST_NARROW_OUTPUTS:
            return functional.linear(layer, x)
        assert isinstance(layer.weight, torch.Tensor)
        out = x.new_empty(len(x), features)
        launch = self._loaded(NarrowGemv(threads=32, value=self.dtype, width=width))
        launch(out.numel(), *addresses(x, layer.weight, out), features)
        return out

    def _build_alone(self, problem: Problem) -> Product:
        if problem.int8_weights:
            return int8.planned(problem, self.gpu)
        return products.planned(problem, self.gpu, may_unpack=True)

    def _build_gemm(
        self, problem: Problem, widths: tuple[int, ...], rows: int, after_pass: bool
    ) -> _Gemm | None:
        """None where each layer is best left to its own product."""
        if rows == 1 or problem.int8_weights:
            return None
        whole, hardware = problem._replace(out_features=sum(widths)), self.gpu.hardware
        variant = plan.plan(whole, rows, hardware, may_unpack=True, rotated=after_pass)
        if not isinstance(variant, Tiled):
            return None
        if variant.blocks(min(widths), rows) < _WAVES_TO_LAUNCH_APART * hardware.num_sms:
            variant = replace(variant, layers=len(widths))
        # The kernel may count only on an alignment of the outputs that all the layers have.
        kernel = products.kernel_of(variant, whole._replace(out_features=gcd(*widths)))
        return _Gemm(variant, self.gpu.load(kernel), Stager(variant, whole, self.gpu))
