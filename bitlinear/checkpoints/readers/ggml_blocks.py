"""ggml's ternary block types: bytes -> trits and scales."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from bitlinear.checkpoints.extras import require

LOW_FIRST, HIGH_FIRST = (0, 2, 4, 6), (6, 4, 2, 0)

# uint8 [blocks, bytes] -> int8 trits [blocks, values] and float16 scales [blocks]
Decoder = Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]]

_LOW_BITS = 0b01010101
_HALF_ONE = np.ones(1, "<f2").view(np.uint8)


class BlockType(NamedTuple):
    name: str
    values: int
    nbytes: int
    decode: Decoder


def offset_trits(codes: torch.Tensor, shifts: tuple[int, ...]) -> torch.Tensor:
    """Bytes `[..., n]` of four 2-bit `t + 1` -> int8 `[..., 4 * n]`, a run of n for each shift."""
    if (codes >> 1).bitwise_and_(codes).bitwise_and_(_LOW_BITS).max():
        raise ValueError("it holds the code 3 (+2), which is not ternary")
    runs = torch.stack([codes >> shift for shift in shifts], dim=-2)
    return runs.bitwise_and_(3).view(torch.int8).sub_(1).flatten(-2)


def decode_i2_s(codes: torch.Tensor) -> torch.Tensor:
    """Whole blocks of 32 bytes -> their trits, flat."""
    return offset_trits(codes.view(-1, 32), HIGH_FIRST).flatten()


def _half(columns: torch.Tensor) -> torch.Tensor:
    return columns.clone(memory_format=torch.contiguous_format).view(torch.float16).flatten()


def _decode_tq1_0(blocks: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    gguf = require("gguf", "reading TQ1_0 tensors")
    # With every scale set to one, the dequantized values are the trits.
    unscaled = blocks.numpy().copy()
    unscaled[:, -2:] = _HALF_ONE
    trits = gguf.dequantize(unscaled, gguf.GGMLQuantizationType.TQ1_0)
    return torch.from_numpy(trits).to(torch.int8), _half(blocks[:, -2:])


def _decode_tq2_0(blocks: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    halves = blocks[:, :-2].unflatten(1, (2, 32))
    return offset_trits(halves, LOW_FIRST).flatten(1), _half(blocks[:, -2:])


def _decode_q2_0(blocks: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    runs = offset_trits(blocks[:, 2:], LOW_FIRST).unflatten(1, (len(LOW_FIRST), -1))
    return runs.transpose(1, 2).flatten(1), _half(blocks[:, :2])


def _decode_q1_0(blocks: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    bits = np.unpackbits(blocks[:, 2:].numpy(), axis=1, bitorder="little")
    return torch.from_numpy(bits).view(torch.int8).mul_(2).sub_(1), _half(blocks[:, :2])


I2_S = 36
# By type id. Where one id has had two layouts, only the size of a tensor tells them apart.
BLOCK_TYPES = {
    34: [BlockType("TQ1_0", 256, 54, _decode_tq1_0)],
    35: [BlockType("TQ2_0", 256, 66, _decode_tq2_0)],
    41: [BlockType("Q1_0", 128, 18, _decode_q1_0)],
    42: [BlockType("Q2_0", 64, 18, _decode_q2_0), BlockType("Q2_0", 128, 34, _decode_q2_0)],
    142: [BlockType("PQ2_0", 128, 34, _decode_q2_0)],
}
