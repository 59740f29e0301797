"""ggml's ternary block types: bytes -> codes and scales."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from bitlinear.checkpoints.storage.extras import require
from bitlinear.packing import from_offset_codes, pack_trits, separate_codes

# uint8 [blocks, bytes] -> our codes [blocks, values / 4] and float16 scales [blocks]
Decoder = Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]]

_RUN_BYTES = 32  # the four codes of a byte are inputs this far apart
_HALF_ONE = np.ones(1, "<f2").view(np.uint8)


class BlockType(NamedTuple):
    name: str
    values: int
    nbytes: int
    decode: Decoder


def decode_i2_s(data: torch.Tensor) -> torch.Tensor:
    """Whole blocks -> our codes, flat. Unlike TQ2_0, a byte's high bits are its first input."""
    return _runs(data).flip(1).flatten()


def _runs(data: torch.Tensor) -> torch.Tensor:
    """Codes `[n, 4, 8]`: for every 32 bytes, the run of inputs in each of their bit positions."""
    return separate_codes(from_offset_codes(data).reshape(-1, _RUN_BYTES)).transpose(0, 1)


def _half(columns: torch.Tensor) -> torch.Tensor:
    return columns.clone(memory_format=torch.contiguous_format).view(torch.float16).flatten()


def _decode_tq1_0(blocks: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    gguf = require("gguf", "reading TQ1_0 tensors")
    # With every scale set to one, the dequantized values are the trits.
    unscaled = blocks.numpy().copy()
    unscaled[:, -2:] = _HALF_ONE
    trits = gguf.dequantize(unscaled, gguf.GGMLQuantizationType.TQ1_0)
    return pack_trits(torch.from_numpy(trits).to(torch.int8)[None])[0], _half(blocks[:, -2:])


def _decode_tq2_0(blocks: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return _runs(blocks[:, :-2]).reshape(len(blocks), -1), _half(blocks[:, -2:])


def _decode_q2_0(blocks: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return from_offset_codes(blocks[:, 2:]), _half(blocks[:, :2])


def _decode_q1_0(blocks: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    bits = np.unpackbits(blocks[:, 2:].numpy(), axis=1, bitorder="little")
    trits = torch.from_numpy(bits).view(torch.int8).mul_(2).sub_(1)
    return pack_trits(trits[None])[0], _half(blocks[:, :2])


I2_S = 36
# By type id. Where one id has had two layouts, only the size of a tensor tells them apart.
BLOCK_TYPES = {
    34: [BlockType("TQ1_0", 256, 54, _decode_tq1_0)],
    35: [BlockType("TQ2_0", 256, 66, _decode_tq2_0)],
    41: [BlockType("Q1_0", 128, 18, _decode_q1_0)],
    42: [BlockType("Q2_0", 64, 18, _decode_q2_0), BlockType("Q2_0", 128, 34, _decode_q2_0)],
    142: [BlockType("PQ2_0", 128, 34, _decode_q2_0)],
}
