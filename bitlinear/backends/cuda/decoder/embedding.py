"""The start of a step: tokens to a float32 residual stream."""

from functools import cache

import torch

from bitlinear.backends.base import Problem, Rotation
from bitlinear.backends.cuda.gemv import lookup, row_pass
from bitlinear.backends.cuda.interface import Device
from bitlinear.backends.decoder import Embedding
from bitlinear.backends.torch_decoder import functional

_FLOAT = torch.float32


class Embeddings:
    def __init__(self, gpu: Device) -> None:
        self._rows = cache(lambda problem, floats: lookup.Rows(problem, gpu, floats))
        self._inverse = cache(lambda rotation: row_pass.hadamard(rotation, gpu))

    def embed(self, table: Embedding, tokens: torch.Tensor) -> torch.Tensor:
        weight, rotation = table.weight, table.rotation
        features, width = weight.shape
        if rotation and not row_pass.can_rotate(width, rotation.block_size):
            return functional.embed(table, tokens)
        problem = Problem(features, width, 1, "row", "float", _FLOAT, _FLOAT, None)
        if isinstance(weight, torch.Tensor):
            read, codes, scales = self._rows(problem, weight.dtype), weight, None
        else:
            codes, scales = weight.data, weight.scales
            problem = problem._replace(
                bases=weight.bases, group_size=weight.group_size, scale_dtype=scales.dtype
            )
            read = self._rows(problem, None)
        rows = tokens.new_empty(len(tokens), width, dtype=_FLOAT)
        read(tokens, codes, scales, rows, len(rows), lowest_id=0, factor=table.scale)
        if rotation:
            rotate = self._inverse(Rotation(width, rotation.block_size, _FLOAT, inverse=True))
            assert rotate is not None
            rotate(rows, rotation.signs, rows, len(rows))  # each thread writes what it has read
        return rows
