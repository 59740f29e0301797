"""llama.cpp's block formats, as the `gguf` package rounds to them. For accuracy and size only."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch

from bitlinear.checkpoints.storage.extras import require
from bitlinear.swap import Candidate

FORMATS = ("Q8_0", "Q5_1")
_EMBEDDING_FORMAT = "Q8_0"
_BLOCK = 32


class Rounding(NamedTuple):
    nbytes: int
    error: float


@contextmanager
def rounded_to(
    format: str, layers: Sequence[Candidate], embeddings: Sequence[Candidate]
) -> Iterator[dict[Candidate, Rounding]]:
    """For a while, the model's weights hold what a file of that format would give.

    A weight whose rows are not whole blocks stays as it is, as in llama.cpp.
    """
    formats = dict.fromkeys(layers, format) | dict.fromkeys(embeddings, _EMBEDDING_FORMAT)
    originals, roundings = {}, {}
    try:
        for candidate in (each for each in formats if each.shape[1] % _BLOCK == 0):
            weight = candidate.weight
            values, nbytes = _round(weight, formats[candidate])
            error = (values - weight).norm() / weight.float().norm().clamp(min=1e-30)
            roundings[candidate] = Rounding(nbytes, float(error))
            originals[candidate] = candidate.stored.data
            candidate.stored.data = candidate.oriented(values).to(weight.dtype).contiguous()
        yield roundings
    finally:
        for candidate, original in originals.items():
            candidate.stored.data = original


def _round(weight: torch.Tensor, format: str) -> tuple[torch.Tensor, int]:
    gguf = require("gguf", f"the {format} baseline")
    kind = gguf.GGMLQuantizationType[format]
    blocks = gguf.quantize(weight.float().cpu().contiguous().numpy(), kind)
    return torch.from_numpy(gguf.dequantize(blocks, kind)).to(weight.device), blocks.nbytes
