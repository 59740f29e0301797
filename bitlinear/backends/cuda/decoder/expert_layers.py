"""A block's experts, chosen and run without the host."""

from dataclasses import dataclass
from functools import cache, partial
from math import gcd
from typing import ClassVar

import torch

from bitlinear.backends.cuda.decoder.body import Body, addresses
from bitlinear.backends.cuda.decoder.linears import Linears
from bitlinear.backends.cuda.decoder.operands import format_of, tensors_of
from bitlinear.backends.cuda.gemv import expert_products
from bitlinear.backends.decoder import Experts, Linear, Prologue
from bitlinear.backends.torch_decoder import functional
from bitlinear.packing import PackedTensor, ceil_div


@dataclass(frozen=True, kw_only=True)
class ChooseExperts(Body):
    header: ClassVar[str] = "experts/choose"
    operands: ClassVar[str] = "3Q"

    value: torch.dtype
    experts: int
    active: int
    renormalize: bool


@dataclass(frozen=True, kw_only=True)
class CombineExperts(Body):
    header: ClassVar[str] = "experts/combine"
    operands: ClassVar[str] = "3Q"

    value: torch.dtype
    width: int
    active: int


def has_kernels(spec: Experts) -> bool:
    packed = all(isinstance(layer.weight, PackedTensor) for layer in (spec.gate_up, spec.down))
    return packed and spec.active <= 32 and spec.down.weight.shape[1] % 2 == 0


class ExpertLayers:
    def __init__(self, linears: Linears) -> None:
        self.linears, gpu = linears, linears.gpu
        self._launch = cache(lambda body: gpu.load(body.kernel()))
        self._product = cache(partial(expert_products.planned, gpu=gpu))

    def add(self, spec: Experts, prologue: Prologue) -> None:
        x = self.linears.inputs(prologue)
        (tokens, width), active = x.shape, spec.active
        logits = self.linears.project([spec.router], Prologue(x))[0]
        choices = x.new_empty(tokens * active, dtype=torch.int64)
        shares = torch.empty_like(choices, dtype=torch.float32)
        choose = ChooseExperts(
            threads=32,
            value=x.dtype,
            experts=spec.count,
            active=active,
            renormalize=spec.renormalize,
        )
        self._launch(choose)(tokens, *addresses(logits, choices, shares))

        gate, up = self._multiply(spec.gate_up, spec.count, x, choices).chunk(2, dim=1)
        inner = self.linears.inputs(Prologue(gate, None, up, spec.gate))
        outputs = self._multiply(spec.down, spec.count, inner, choices)
        combine = CombineExperts(threads=128, value=x.dtype, width=width, active=active)
        blocks = tokens * ceil_div(width, gcd(width, 4) * combine.threads)
        self._launch(combine)(blocks, *addresses(outputs, shares, prologue.x))

    def _multiply(
        self, layer: Linear, count: int, x: torch.Tensor, choices: torch.Tensor
    ) -> torch.Tensor:
        problem, rows = format_of(layer, x.dtype), len(choices)
        assert problem is not None and layer.bias is None
        problem = problem._replace(out_features=layer.weight.shape[0] // count)
        out = x.new_empty(rows, problem.out_features)
        x = functional.transform(layer.transform, x)
        self._product(problem, count, rows // len(x))(x, choices, *tensors_of(layer)[:2], out, rows)
        return out if layer.scale == 1 else out.mul_(layer.scale)
