"""Coordinate descent on a layer's output error, from what GPTQ gave.

GPTQ rounds each input once, before it knows the later ones, and to scales that were fitted before
any rounding. Here every row revisits both, a group at a time.
"""

import torch

from bitlinear.fitting.levels import ascending_levels, midpoints, nearest_trits, solve_small
from bitlinear.packing import GROUP_MULTIPLE, GroupSize

_SWEEPS = 3
_MOVES = 3  # for each row, in each run of 64 inputs
# A longer group's scales gain next to nothing from a refit, which costs its width squared.
_WIDEST_REFIT = 256
_RIDGE = 1e-3


def descend(
    target: torch.Tensor,
    hessian: torch.Tensor,
    rounded: torch.Tensor,
    scales: torch.Tensor,
    group_size: GroupSize,
) -> None:
    """Improve `rounded [out, in]` and its `scales [bases, out or 1, groups]`, in place."""
    in_features = target.shape[1]
    width = group_size if isinstance(group_size, int) else in_features
    errors = target - rounded
    for _ in range(_SWEEPS):
        for group, start in enumerate(range(0, in_features, width)):
            columns = slice(start, min(start + width, in_features))
            values, curvature = rounded[:, columns], hessian[columns, columns]
            slopes, own = errors @ hessian[:, columns], scales[:, :, group].T
            if width <= _WIDEST_REFIT and group_size != "matrix":
                _refit_scales(values, slopes, curvature, own)
            levels = ascending_levels(own.float().expand(len(target), -1))
            for first in range(0, values.shape[1], GROUP_MULTIPLE):
                run = slice(first, first + GROUP_MULTIPLE)
                change = _best_moves(values[:, run], slopes[:, run], curvature[run, run], levels)
                values[:, run] += change
                slopes.addmm_(change, curvature[run], alpha=-1)
            errors[:, columns] = target[:, columns] - values


def _refit_scales(
    values: torch.Tensor, slopes: torch.Tensor, curvature: torch.Tensor, scales: torch.Tensor
) -> None:
    """Least squares for one group's `scales [out, bases]`, with its trits as they are."""
    trits = nearest_trits(values, scales.float()).float().transpose(0, 1)
    normal = (trits @ curvature) @ trits.mT
    normal.diagonal(dim1=1, dim2=2).add_(_RIDGE * curvature.diagonal().mean())
    step = solve_small(normal, (trits * slopes.unsqueeze(1)).sum(2))
    refitted = (scales + step).to(scales.dtype)
    scales.copy_(refitted.where((refitted.isfinite() & (refitted >= 0)).all(1, True), scales))
    change = (trits * scales.unsqueeze(2)).sum(1) - values
    values += change
    slopes.addmm_(change, curvature, alpha=-1)


def _best_moves(
    values: torch.Tensor, slopes: torch.Tensor, curvature: torch.Tensor, levels: torch.Tensor
) -> torch.Tensor:
    """What to add to `values`. At each move, a row takes the change of level that gains most."""
    edges, strength = midpoints(levels), curvature.diagonal()
    moved, slopes = values.contiguous().clone(), slopes.clone()
    for _ in range(_MOVES):
        aims = torch.addcdiv(moved, slopes, strength).contiguous()
        steps = levels.gather(1, torch.searchsorted(edges, aims.abs())).copysign_(aims).sub_(moved)
        best = (steps * (2 * slopes - steps * strength)).argmax(dim=1, keepdim=True)
        step = steps.gather(1, best)
        moved.scatter_add_(1, best, step)
        slopes.addcmul_(curvature[best.squeeze(1)], step, value=-1)
    return moved - values
