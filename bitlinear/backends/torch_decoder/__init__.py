"""DecoderOps in plain torch: the reference for the backends', and the base that they build on."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch

from bitlinear.backends.decoder import (
    Attention,
    DeltaNet,
    Embedding,
    Experts,
    Gate,
    Linear,
    Mixer,
    Norm,
    Prologue,
    Result,
    Sampler,
    Sequences,
)
from bitlinear.backends.torch_decoder import functional
from bitlinear.backends.torch_decoder.mixers import TorchAttention, TorchDeltaNet
from bitlinear.backends.torch_decoder.sampling import TorchSampler


class TorchOps:
    steps_ahead = 0

    def __init__(
        self, device: torch.device, dtype: torch.dtype, stages: Sequence[Sequence[Linear]] = ()
    ) -> None:
        self.device, self.dtype = device, dtype

    def running(self) -> AbstractContextManager[object]:
        return nullcontext()

    def deferring(self) -> AbstractContextManager[object]:
        return nullcontext()

    def embed(self, table: Embedding, tokens: torch.Tensor) -> torch.Tensor:
        return functional.embed(table, tokens)

    def project(self, layers: Sequence[Linear], prologue: Prologue) -> list[torch.Tensor]:
        x = functional.prologue(prologue, self.dtype)
        return [functional.linear(layer, x) for layer in layers]

    def add_to(
        self, residual: torch.Tensor, layer: Linear, prologue: Prologue
    ) -> torch.Tensor | None:
        return self.project([layer], prologue)[0]

    def add_mlp(
        self,
        gate_up: Sequence[Linear],
        gate: Gate,
        inner_norm: Norm | None,
        down: Linear,
        prologue: Prologue,
    ) -> torch.Tensor | None:
        x, up = self.project(gate_up, prologue)
        return self.add_to(prologue.x, down, Prologue(x, inner_norm, up, gate))

    def add_experts(self, experts: Experts, prologue: Prologue) -> torch.Tensor | None:
        return functional.experts(experts, functional.prologue(prologue, self.dtype))

    def mixers(self, specs: Sequence[Attention | DeltaNet], sequences: Sequences) -> list[Mixer]:
        return [
            TorchDeltaNet(spec, sequences, self.dtype)
            if isinstance(spec, DeltaNet)
            else TorchAttention(spec, sequences, self.dtype)
            for spec in specs
        ]

    def sampler(self, sequences: Sequences, vocabulary: int) -> Sampler:
        return TorchSampler(self, sequences, vocabulary)

    def compile_ahead(self, works: Sequence[Callable[[], object]]) -> None:
        pass

    def capture(self, work: Callable[[], Result]) -> Callable[[], Result]:
        return work
