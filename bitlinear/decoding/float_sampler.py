"""Sampling many texts from a float model by the fused decoder, as a teacher does."""

from typing import Any

import torch

from bitlinear.backends import registry
from bitlinear.backends.decoder import Sampling
from bitlinear.decoding import description, inspection, loop
from bitlinear.decoding.engine import Engine
from bitlinear.decoding.request import Request


class FloatSampler:
    """Raises Unsupported or BackendUnavailable. The model must not change while this lives."""

    def __init__(self, model: Any, rows: int, length: int) -> None:
        inspection.check_modules(model)
        decoder = description.describe(model)
        description.check_length(model, length)
        backend: Any = registry.fused_backend(decoder.device)
        ops = backend.decoder_ops(decoder.device, decoder.dtype, decoder.stages())
        with ops.running():
            self._engine, self._length = Engine(decoder, ops, rows), length

    @torch.no_grad()
    def __call__(self, starts: torch.Tensor, seed: int) -> torch.Tensor:
        """`starts [rows, 1]`, continued from the unaltered distribution. Both are on the CPU."""
        mask, sampling = torch.ones_like(starts, dtype=torch.bool), Sampling(1.0, seed=seed)
        request = Request(starts, mask, self._length - 1, sampling, (), None, None)
        with self._engine.ops.running():
            return torch.cat([starts, loop.run(self._engine, request)], dim=1)
