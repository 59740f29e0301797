"""DecoderOps on our kernels and CUDA graphs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

from bitlinear.backends.cuda.decoder.attention import cuda_mixers
from bitlinear.backends.cuda.decoder.graphs import Graphs
from bitlinear.backends.cuda.decoder.linears import Linears
from bitlinear.backends.cuda.decoder.sampling import STEPS_AHEAD, CudaSampler
from bitlinear.backends.cuda.interface import Device
from bitlinear.backends.decoder import (
    Attention,
    DeltaNet,
    Linear,
    Mixer,
    Prologue,
    Result,
    Sampler,
    Sequences,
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
        self.gpu, self.linears, self.graphs = gpu, Linears(gpu, dtype), Graphs()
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

    def project(self, layers: Sequence[Linear], prologue: Prologue) -> list[torch.Tensor]:
        return self.linears.project(layers, prologue)

    def add_to(
        self, residual: torch.Tensor, layer: Linear, prologue: Prologue
    ) -> torch.Tensor | None:
        return self.linears.add_to(residual, layer, prologue)

    def mixers(self, specs: Sequence[Attention | DeltaNet], sequences: Sequences) -> list[Mixer]:
        return cuda_mixers(specs, sequences, self.gpu, self.dtype)

    def sampler(self, sequences: Sequences, vocabulary: int) -> Sampler:
        if not self.steps_ahead:
            return super().sampler(sequences, vocabulary)
        return CudaSampler(self, sequences, vocabulary)

    def capture(self, work: Callable[[], Result]) -> Callable[[], Result]:
        return self.graphs.capture(work) if self.steps_ahead else work
