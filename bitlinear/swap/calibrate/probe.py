"""A stand-in for a linear layer that shows calibration what goes in and out."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext

import torch
import torch.nn.functional as F
from torch import nn

from bitlinear.swap.candidates import Candidate
from bitlinear.swap.replace import standing_in
from bitlinear.swap.roles import is_compiled_module
from bitlinear.weight_view import WeightView

Handler = Callable[["Probe", torch.Tensor, torch.Tensor | None], torch.Tensor]


class Probe(nn.Module):
    """Is Viewable, so it also sees parents that use `.weight`."""

    def __init__(self, index: int, candidate: Candidate, handler: Handler) -> None:
        super().__init__()
        self.index, self.candidate, self.handler = index, candidate, handler
        self.out_features, self.in_features = candidate.shape
        self.bias = candidate.module.bias
        # As a parameter, it keeps the model's first device and dtype what they were.
        self.codes = candidate.module.weight

    @property
    def weight(self) -> torch.Tensor:
        return WeightView(self, self.codes.dtype)

    def dense_weight(self, dtype: torch.dtype) -> torch.Tensor:
        return self.candidate.weight.to(dtype)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self.multiply(input, self.bias)

    def multiply(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        if x.size(-1) != self.in_features:
            name = self.candidate.name
            raise ValueError(f"{name} takes {self.in_features} inputs, but was given {x.size(-1)}")
        if not x.is_nested:
            return self.handler(self, x, bias)
        parts = x.unbind()
        y = self.handler(self, torch.cat(parts), bias).split([len(part) for part in parts])
        return torch.nested.as_nested_tensor(list(y), layout=x.layout)

    def original(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        return F.linear(x, self.candidate.weight, bias)


@contextmanager
def probing(model: nn.Module, candidates: Sequence[Candidate], handler: Handler) -> Iterator[None]:
    """Send every product with these layers through `handler`."""
    probes = {c: Probe(index, c, handler) for index, c in enumerate(candidates)}
    is_compiled = any(is_compiled_module(m) or m._compiled_call_impl for m in model.modules())
    eagerly = torch.compiler.set_stance("force_eager") if is_compiled else nullcontext()
    with eagerly, standing_in(model, probes):
        yield
