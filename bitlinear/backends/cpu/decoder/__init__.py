"""DecoderOps for the CPU. A captured step is one program. All activations are float32."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache

import torch

from bitlinear.backends.cpu.decoder.mixers import CpuAttention, CpuDeltaNet
from bitlinear.backends.cpu.decoder.recorder import Recorder
from bitlinear.backends.cpu.decoder.sampling import CpuSampler
from bitlinear.backends.cpu.instruction_sets import InstructionSet
from bitlinear.backends.cpu.kernels.matrices import Layout
from bitlinear.backends.cpu.kernels.routing import AddExperts, Route
from bitlinear.backends.cpu.kernels.rows import row_scratch_bytes
from bitlinear.backends.cpu.launches import (
    LEAST_GEMM_ROWS,
    Input,
    Launcher,
    Routes,
    Weights,
    choose_quantizer,
    sorted_slots,
)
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
    Rotation,
    Sampler,
    Sequences,
)
from bitlinear.int8 import Matrix


class CpuOps:
    steps_ahead = 0

    def __init__(self, isa: InstructionSet, dtype: torch.dtype) -> None:
        self.recorder, self.dtype = Recorder(isa), dtype

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            yield
        finally:
            self.recorder.reset()

    def deferring(self) -> AbstractContextManager[None]:
        return self.recorder.deferring()

    def embed(self, table: Embedding, tokens: torch.Tensor) -> torch.Tensor:
        with self.recorder.launching() as launcher:
            residual = launcher.buffers.take(len(tokens), table.weight.shape[1])
            launcher.look_up(
                _weights(table.weight, None, table.scale), tokens, residual, table.rotation
            )
        return residual

    def project(self, layers: Sequence[Linear], prologue: Prologue) -> list[torch.Tensor]:
        with self.recorder.launching() as launcher:
            outs = [launcher.buffers.take(len(prologue.x), each.weight.shape[0]) for each in layers]
            self._multiply(launcher, layers, prologue, outs)
        return outs

    def add_to(self, residual: torch.Tensor, layer: Linear, prologue: Prologue) -> None:
        with self.recorder.launching() as launcher:
            self._multiply(launcher, [layer], prologue, [residual], accumulate=True)

    def add_mlp(
        self,
        gate_up: Sequence[Linear],
        gate: Gate,
        inner_norm: Norm | None,
        down: Linear,
        prologue: Prologue,
    ) -> None:
        x, up = self.project(gate_up, prologue)
        self.add_to(prologue.x, down, Prologue(x, inner_norm, up, gate))

    def add_experts(self, experts: Experts, prologue: Prologue) -> None:
        (rows, hidden), count, active = prologue.x.shape, experts.count, experts.active
        (logits,) = self.project([experts.router], prologue)
        with self.recorder.launching() as launcher:
            take = launcher.buffers.take
            shares, choices = take(rows, active), take(rows, active, torch.int64)
            kernel = Route(count, active, experts.renormalize)
            launcher.program.add(
                kernel,
                rows,
                row_scratch_bytes(count),
                logits=logits,
                shares=shares,
                choices=choices,
            )
        # Sorting needs the choices, which a step that is being captured does not have yet.
        slots = None
        if rows * active >= LEAST_GEMM_ROWS * count and not self.recorder.capturing:
            self.recorder.flush()
            slots = sorted_slots(choices, count)
        with self.recorder.launching() as launcher:
            inner = take(rows * active, experts.gate_up.weight.shape[0] // count)
            outputs, (x, up) = take(rows * active, hidden), inner.chunk(2, dim=1)
            self._multiply(
                launcher, [experts.gate_up], prologue, [inner], Routes(choices, active, slots)
            )
            gated = Prologue(x, None, up, experts.gate)
            self._multiply(launcher, [experts.down], gated, [outputs], Routes(choices, 1, slots))
            launcher.program.add(
                AddExperts(hidden, active),
                rows,
                outputs=outputs,
                shares=shares,
                residual=prologue.x,
            )

    def mixers(self, specs: Sequence[Attention | DeltaNet], sequences: Sequences) -> list[Mixer]:
        angles = lru_cache(maxsize=1)(lambda rope, capacity: rope.table(capacity).contiguous())
        return [
            CpuDeltaNet(self.recorder, spec, sequences)
            if isinstance(spec, DeltaNet)
            else CpuAttention(self.recorder, spec, sequences, self.dtype, angles)
            for spec in specs
        ]

    def sampler(self, sequences: Sequences, vocabulary: int) -> Sampler:
        return CpuSampler(self, self.recorder, sequences, vocabulary)

    def compile_ahead(self, works: Sequence[Callable[[], object]]) -> None:
        """Kernels compile as their launches are recorded."""

    def capture(self, work: Callable[[], Result]) -> Callable[[], Result]:
        return self.recorder.capture(work)

    def _multiply(
        self,
        launcher: Launcher,
        layers: Sequence[Linear],
        prologue: Prologue,
        outs: Sequence[torch.Tensor],
        routes: Routes | None = None,
        accumulate: bool = False,
    ) -> None:
        """Layers that transform and quantize alike share an input, and no barrier parts them."""
        many_rows = routes.slots is not None if routes else len(prologue.x) >= LEAST_GEMM_ROWS
        weights = [_weights(layer.weight, layer.bias, layer.scale) for layer in layers]
        kinds = [
            (
                layer.transform,
                choose_quantizer(
                    each.layout,
                    layer.activations == "int8",
                    self.dtype,
                    many_rows,
                    self.recorder.isa,
                ),
            )
            for layer, each in zip(layers, weights, strict=True)
        ]
        prepared: dict[object, Input] = {}
        for transform, quantizer in dict.fromkeys(kinds):
            norms = [each for each in (prologue.norm, transform) if isinstance(each, Norm)]
            rotation = transform if isinstance(transform, Rotation) else None
            steps = (prologue.up, prologue.gate, norms, rotation)
            prepared[transform, quantizer] = launcher.prepare(
                prologue.x, quantizer, *steps, barrier=not prepared
            )
        inputs = {kind: launcher.arrange(x, routes) for kind, x in prepared.items()}
        for index, (each, kind, out) in enumerate(zip(weights, kinds, outs, strict=True)):
            launcher.multiply(each, inputs[kind], out, routes, accumulate, barrier=not index)


def _weights(matrix: Matrix | torch.Tensor, bias: torch.Tensor | None, factor: float) -> Weights:
    if isinstance(matrix, torch.Tensor):
        return Weights(Layout(matrix.dtype, matrix.shape[1]), matrix, None, bias, factor)
    codes, scales = matrix.data, matrix.scales
    layout = Layout(codes.dtype, matrix.shape[1], matrix.bases, matrix.group_size, scales.dtype)
    return Weights(layout, codes, scales, bias, factor)
