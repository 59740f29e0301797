"""DecoderOps on our kernels and CUDA graphs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

from bitlinear.backends.cuda.decoder import attention, delta, expert_layers
from bitlinear.backends.cuda.decoder.body import MixerMemory
from bitlinear.backends.cuda.decoder.embedding import Embeddings
from bitlinear.backends.cuda.decoder.graphs import Graphs, LazyGpu
from bitlinear.backends.cuda.decoder.head import Head
from bitlinear.backends.cuda.decoder.linears import Linears
from bitlinear.backends.cuda.decoder.sampling import STEPS_AHEAD, CudaSampler
from bitlinear.backends.cuda.interface import Device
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
    Unsupported,
)
from bitlinear.backends.torch_decoder import TorchOps


class CudaOps(TorchOps):
    """With an emulated `gpu` the device is the CPU, and nothing is captured."""

    def __init__(
        self,
        gpu: Device,
        device: torch.device,
        dtype: torch.dtype,
        stages: Sequence[Sequence[Linear]] = (),
    ) -> None:
        super().__init__(device, dtype)
        self.gpu = LazyGpu(gpu)
        self.graphs = Graphs(self.gpu)
        self.linears = Linears(self.gpu, dtype)
        self.experts, self.embeddings = (
            expert_layers.ExpertLayers(self.linears),
            Embeddings(self.gpu),
        )
        self.head = Head(stages[-1][0], self.linears) if stages else None
        self.steps_ahead = STEPS_AHEAD if device.type == "cuda" else 0

    @contextmanager
    def running(self) -> Iterator[None]:
        if not self.steps_ahead:
            yield
            return
        with torch.cuda.device(self.device):
            try:
                yield
            finally:
                # Steps that were queued ahead must end before the caller may change the weights.
                torch.cuda.current_stream().synchronize()

    def embed(self, table: Embedding, tokens: torch.Tensor) -> torch.Tensor:
        return self.embeddings.embed(table, tokens)

    def project(self, layers: Sequence[Linear], prologue: Prologue) -> list[torch.Tensor]:
        return self.linears.project(layers, prologue)

    def add_to(
        self, residual: torch.Tensor, layer: Linear, prologue: Prologue
    ) -> torch.Tensor | None:
        return self.linears.add_to(residual, layer, prologue)

    def add_mlp(
        self,
        gate_up: Sequence[Linear],
        gate: Gate,
        inner_norm: Norm | None,
        down: Linear,
        prologue: Prologue,
    ) -> torch.Tensor | None:
        return self.linears.add_mlp(gate_up, gate, inner_norm, down, prologue)

    def add_experts(self, experts: Experts, prologue: Prologue) -> torch.Tensor | None:
        if expert_layers.has_kernels(experts):
            self.experts.add(experts, prologue)
            return None
        if self.steps_ahead:  # the plain version waits for the device
            raise Unsupported("the experts are not packed, or over 32 are active")
        return super().add_experts(experts, prologue)

    def mixers(self, specs: Sequence[Attention | DeltaNet], sequences: Sequences) -> list[Mixer]:
        memory = MixerMemory(len(specs), self.device)
        return [self._mixer(spec, sequences, memory) for spec in specs]

    def _mixer(
        self, spec: Attention | DeltaNet, sequences: Sequences, memory: MixerMemory
    ) -> Mixer:
        if isinstance(spec, Attention) and attention.has_kernels(spec, self.dtype):
            return attention.CudaAttention(spec, sequences, self.dtype, self.gpu, memory)
        if isinstance(spec, DeltaNet) and delta.has_kernels(spec):
            return delta.CudaDeltaNet(spec, sequences, self.dtype, self.gpu, memory)
        return super().mixers([spec], sequences)[0]

    def sampler(self, sequences: Sequences, vocabulary: int) -> Sampler:
        return CudaSampler(self, self.gpu, sequences, vocabulary, self.head)

    def compile_ahead(self, works: Sequence[Callable[[], object]]) -> None:
        self.gpu.rehearse(works)

    def capture(self, work: Callable[[], Result]) -> Callable[[], Result]:
        return self.graphs.capture(work) if self.steps_ahead else work
