"""Checks and error measures that walk a weight a slice at a time."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F

from bitlinear.int8 import Matrix
from bitlinear.packing import FLOAT_DTYPES, GroupSize, row_slices


def slices_of(weight: torch.Tensor) -> Iterator[slice]:
    """Row ranges that stay in a CPU's cache, or are large enough to keep a GPU busy."""
    elements = 1 << 18 if weight.device.type == "cpu" else 1 << 22
    return row_slices(weight.shape[0], weight.shape[1], elements)


def grouped(values: torch.Tensor, group_size: GroupSize) -> torch.Tensor:
    """`[..., in]` -> `[..., groups, width]`, with a short last group filled up with zeros."""
    if isinstance(group_size, str) or group_size >= values.shape[-1]:
        return values.unsqueeze(-2)
    if short := -values.shape[-1] % group_size:
        values = F.pad(values, (0, short))
    return values.unflatten(-1, (-1, group_size))


def check_weight(weight: torch.Tensor, name: str) -> None:
    if not isinstance(weight, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(weight).__name__}")
    if weight.dim() != 2 or weight.layout != torch.strided:
        raise ValueError(f"{name} must be a dense [out, in] matrix, got {list(weight.shape)}")
    if weight.dtype not in (*FLOAT_DTYPES, torch.float64):
        raise ValueError(
            f"{name} must be float16, bfloat16, float32 or float64, got {weight.dtype}; "
            "PackedTensor.from_ternary takes int8 trits with their scales"
        )
    if weight.is_meta:
        raise ValueError(f"{name} is on the meta device and has no values to pack")
    largest = largest_magnitude(weight)
    if not math.isfinite(largest):
        raise ValueError(f"{name} contains NaN or Inf")
    limits = torch.finfo(torch.float32)
    if weight.dtype == torch.float64 and largest and not limits.tiny <= largest <= limits.max:
        raise ValueError(f"{name} reaches {largest:.3g}, outside the range of float32 scales")


def largest_magnitude(weight: torch.Tensor) -> float:
    if not weight.numel():
        return 0.0
    weight = weight.detach()
    return float(torch.stack([weight[rows].abs().amax() for rows in slices_of(weight)]).amax())


def relative_error(weight: torch.Tensor, packed: Matrix) -> float:
    """`|packed - weight| / |weight|` in the Frobenius norm."""
    weight = weight.detach()
    unit = largest_magnitude(weight)  # squares of tiny or huge weights would leave float32's range
    if not unit:
        return 0.0
    wide = torch.promote_types(weight.dtype, torch.float32)
    error = total = 0.0
    for rows in slices_of(weight):
        original = weight[rows].to(wide)
        error += float((packed.rows(rows).unpack(wide) - original).div_(unit).square_().sum())
        total += float((original / unit).square_().sum())
    return math.sqrt(error / total)
