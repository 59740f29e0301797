"""The plain fit: all bases' scales together, for the least squared error in the weights."""

import torch

from bitlinear.fitting.levels import nearest_trits
from bitlinear.fitting.measure import grouped, largest_magnitude, slices_of
from bitlinear.fitting.search import fit_scales
from bitlinear.packing import GroupSize, PackedTensor, codes_shape, pack_trits, scales_shape

# float16 keeps ten bits of any scale that matters to a group whose largest weight is in this range.
_FLOAT16_PEAKS = (2.0**-14, 2.0**14)
_MATRIX_BINS = 4096
_MATRIX_PASSES = 60


def pack_fitted(weight: torch.Tensor, bases: int, group_size: GroupSize) -> PackedTensor:
    shape = weight.shape
    data = weight.new_empty(codes_shape(bases, shape), dtype=torch.uint8)
    if group_size == "matrix":
        scales = matrix_scales(weight, bases).view(bases, 1, 1)
    else:
        dtype = scale_dtype(weight, group_size)
        scales = weight.new_empty(scales_shape(bases, shape, group_size), dtype=dtype)
    for rows in slices_of(weight):
        values = weight[rows].float()
        if group_size == "matrix":
            trits = nearest_trits(values, scales.view(1, bases).expand(len(values), -1))
        else:
            groups = grouped(values, group_size).flatten(0, 1)
            fitted = fit_scales(groups, bases, passes=passes_for(groups.shape[1]))
            fitted = round_scales(fitted, scales.dtype)
            scales[:, rows] = fitted.T.unflatten(1, (len(values), -1))
            trits = nearest_trits(groups, fitted.float()).view(bases, len(values), -1)
        data[:, rows] = pack_trits(trits[..., : shape[1]])
    return PackedTensor(data, scales, shape, group_size)


def passes_for(width: int) -> int:
    """Longer groups converge more slowly, and a pass costs less for each of their weights."""
    return min(max(2, width // 32), 24)


def scale_dtype(weight: torch.Tensor, group_size: GroupSize) -> torch.dtype:
    """float16, unless some group is so small or large that it needs bfloat16's range."""
    lowest, highest = _FLOAT16_PEAKS
    for rows in slices_of(weight):
        peaks = grouped(weight[rows].float().abs(), group_size).amax(dim=-1)
        if ((peaks > highest) | (peaks > 0) & (peaks < lowest)).any():
            return torch.bfloat16
    return torch.float16


def round_scales(scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return scales.clamp(max=torch.finfo(dtype).max).to(dtype)


def matrix_scales(weight: torch.Tensor, bases: int) -> torch.Tensor:
    """Fit a histogram of the whole matrix, with finer bins where the weights are small."""
    largest = largest_magnitude(weight)
    counts = weight.new_zeros(_MATRIX_BINS + 1, dtype=torch.int64)
    for rows in slices_of(weight):
        bins = (weight[rows].float().abs() / largest).sqrt_().mul_(_MATRIX_BINS).round_()
        counts += torch.bincount(bins.flatten().long(), minlength=len(counts))
    centres = torch.linspace(0, 1, len(counts), dtype=torch.float32, device=weight.device) ** 2
    return fit_scales(centres[None], bases, counts.float()[None], _MATRIX_PASSES) * largest
