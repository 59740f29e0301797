"""ggml's block types that stay packed: bytes -> codes and scales, on any device."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from bitlinear.packing import from_offset_codes

# uint8 [blocks, bytes] -> the codes of one block after another, and float16 scales [blocks]
Converter = Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]]


class BlockType(NamedTuple):
    name: str
    values: int
    nbytes: int
    convert: Converter


def convert_i2_s(data: torch.Tensor) -> torch.Tensor:
    """Whole blocks -> our codes. Unlike TQ2_0, a byte's high bits are its first input."""
    return _from_runs(data, shifts=(6, 4, 2, 0))


def _from_runs(data: torch.Tensor, shifts: tuple[int, ...]) -> torch.Tensor:
    """Every 32 bytes hold four runs of 32 inputs, one at each of these bit positions."""
    words = from_offset_codes(data).view(-1).view(torch.int32)
    runs = [_gathered(words, shift) for shift in shifts]
    # A run is now 8 bytes, and moves much faster as one word.
    return torch.stack([run.view(torch.int64) for run in runs], dim=1).view(torch.uint8)


def _from_digits(digits: torch.Tensor) -> torch.Tensor:
    """A byte for each `t + 1` -> our codes."""
    return from_offset_codes(_gathered(digits.view(torch.int32), 0))


def _gathered(words: torch.Tensor, shift: int) -> torch.Tensor:
    """For each int32, one byte of the two bits that start at `shift` in each of its four."""
    mask = int.from_bytes(bytes([3 << shift]) * 4, signed=True)
    # The multiplication adds shifted copies, which meet without carries in the top byte.
    return (words & mask).mul_(0x01041040 >> shift).bitwise_right_shift_(24).to(torch.uint8)


def _split(blocks: torch.Tensor, scale_first: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """Each block's payload, contiguous, and its scale."""
    payload = blocks[:, 2:] if scale_first else blocks[:, :-2]
    scales = blocks.view(torch.float16)[:, 0 if scale_first else -1]
    return payload.clone(memory_format=torch.contiguous_format), scales


def _base_three(
    runs: tuple[tuple[int, int], ...], blocks: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """`runs` are (bytes, digits in each). A run holds its first digits, then its second, ..."""
    payload, scales = _split(blocks, scale_first=False)
    parts = payload.split([length for length, _ in runs], dim=1)
    # A byte is a fraction of 256, and each multiplication by 3 brings its next digit to the top.
    fractions = torch.cat(
        [part * 3**k for part, (_, digits) in zip(parts, runs, strict=True) for k in range(digits)],
        dim=1,
    )
    return _from_digits((fractions > 85).view(torch.uint8) + (fractions > 170)), scales


def _tq2_0(blocks: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    payload, scales = _split(blocks, scale_first=False)
    return _from_runs(payload, shifts=(0, 2, 4, 6)), scales


def _q2_0(blocks: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    payload, scales = _split(blocks, scale_first=True)
    return from_offset_codes(payload), scales


def _q1_0(blocks: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    payload, scales = _split(blocks, scale_first=True)
    bits = payload.unsqueeze(-1) >> torch.arange(8, dtype=torch.uint8, device=blocks.device) & 1
    return _from_digits(bits.flatten(1) * 2), scales


def _q8_0(blocks: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    payload, scales = _split(blocks, scale_first=True)
    return payload.view(torch.int8), scales


I2_S = 36
Q8_0 = 8
INT8_BLOCK = BlockType("Q8_0", 32, 34, _q8_0)
# By type id. Where one id has had two layouts, only the size of a tensor tells them apart.
TERNARY_BLOCKS = {
    34: [BlockType("TQ1_0", 256, 54, partial(_base_three, ((32, 5), (16, 5), (4, 4))))],
    35: [BlockType("TQ2_0", 256, 66, _tq2_0)],
    41: [BlockType("Q1_0", 128, 18, _q1_0)],
    42: [BlockType("Q2_0", 64, 18, _q2_0), BlockType("Q2_0", 128, 34, _q2_0)],
    142: [BlockType("PQ2_0", 128, 34, _q2_0)],
    143: [BlockType("PTQ1_0", 128, 28, partial(_base_three, ((16, 5), (8, 5), (2, 4))))],
}
