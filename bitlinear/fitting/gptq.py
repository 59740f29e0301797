"""The calibrated fit, by GPTQ: the least squared error in a layer's outputs, not in its weights."""

from collections.abc import Callable

import torch

from bitlinear.fitting.descent import descend
from bitlinear.fitting.joint import matrix_scales, passes_for, round_scales, scale_dtype
from bitlinear.fitting.levels import ascending_levels, midpoints, nearest_trits
from bitlinear.fitting.measure import grouped, slices_of
from bitlinear.fitting.search import fit_scales
from bitlinear.fitting.statistics import GptqFactors, InputStatistics
from bitlinear.packing import GroupSize, PackedTensor, codes_shape, pack_trits

_BLOCK = 32


def pack_calibrated(
    weight: torch.Tensor, statistics: InputStatistics, bases: int, group_size: GroupSize
) -> PackedTensor:
    """Fit float32 `weight`, which is on the device of `statistics`, behind their rotation."""
    target, factors = statistics.rotated(statistics.corrected(weight)), statistics.gptq_factors
    scales = weighted_scales(target, factors.importance, bases, group_size)
    levels = ascending_levels(scales.float().expand(-1, len(target), -1).permute(2, 1, 0))
    edges = midpoints(levels)

    def nearest(group: int, values: torch.Tensor) -> torch.Tensor:
        rank = torch.searchsorted(edges[group], values.abs().unsqueeze(1))
        return levels[group].gather(1, rank).squeeze(1).copysign_(values)

    width = group_size if isinstance(group_size, int) else target.shape[1]
    rounded = round_by_gptq(target, factors, width, nearest)
    if statistics.rotation is not None:  # without one, the fit stays what earlier releases gave
        descend(target, statistics.damped_hessian(), rounded, scales, group_size)

    by_group = scales.float().expand(-1, len(target), -1).permute(1, 2, 0)
    data = weight.new_empty(codes_shape(bases, weight.shape), dtype=torch.uint8)
    for rows in slices_of(weight):
        groups = grouped(rounded[rows], group_size)
        trits = nearest_trits(groups.flatten(0, 1), by_group[rows].flatten(0, 1))
        data[:, rows] = pack_trits(trits.view(bases, len(groups), -1)[..., : weight.shape[1]])
    return PackedTensor(data, scales, weight.shape, group_size)


def weighted_scales(
    weight: torch.Tensor, importance: torch.Tensor, bases: int, group_size: GroupSize
) -> torch.Tensor:
    """`[bases, out or 1, groups]`, fitted with each input's error weighted by its importance."""
    if group_size == "matrix":
        return matrix_scales(weight, bases).view(bases, 1, 1)
    parts = []
    for rows in slices_of(weight):
        groups = grouped(weight[rows], group_size)
        weights = grouped(importance, group_size).repeat(len(groups), 1)
        scales = fit_scales(groups.flatten(0, 1), bases, weights, passes_for(groups.shape[2]))
        parts.append(scales.T.unflatten(1, (len(groups), -1)))
    return round_scales(torch.cat(parts, dim=1), scale_dtype(weight, group_size))


def nearest_error(
    weight: torch.Tensor, importance: torch.Tensor, bases: int, group_size: GroupSize
) -> torch.Tensor:
    """Each row's weighted squared error by plain rounding, which predicts that of GPTQ."""
    groups = grouped(weight, group_size)
    scales = weighted_scales(weight, importance, bases, group_size).float()
    levels = ascending_levels(scales.expand(-1, len(weight), -1).permute(1, 2, 0))
    magnitudes = groups.abs().contiguous()
    nearest = levels.gather(2, torch.searchsorted(midpoints(levels), magnitudes))
    return ((magnitudes - nearest).square_() * grouped(importance, group_size)).sum((1, 2))


def round_by_gptq(
    target: torch.Tensor,
    factors: GptqFactors,
    width: int,
    nearest: Callable[[int, torch.Tensor], torch.Tensor],
) -> torch.Tensor:
    """Round `target [out, in]` an input at a time, by `nearest(group, values [out])`."""
    order, carry, _ = factors
    groups = (order // width).tolist()
    columns = target.T[order].contiguous()
    errors = torch.empty_like(columns)
    for start in range(0, len(columns), _BLOCK):
        block = slice(start, start + _BLOCK)
        aims = torch.addmm(columns[block], carry[:start, block].T, errors[:start])
        for index, aim in enumerate(aims, start):
            aim.addmv_(errors[start:index].T, carry[start:index, index])
            torch.sub(columns[index], nearest(groups[index], aim), out=errors[index])
    return columns.sub_(errors)[order.argsort()].T
