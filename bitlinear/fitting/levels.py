"""The 3^B values that B scales can make, and the two steps that improve a fit.

The levels are symmetric about zero, so everything here works on magnitudes and on half of them.
"""

from functools import cache
from itertools import product

import torch
import torch.nn.functional as F

# Keeps a scale where it is when no weight, or no weight that tells it from another, uses its base.
_INERTIA = 1e-5


@cache
def sign_patterns(bases: int, device: torch.device) -> torch.Tensor:
    """`[levels, bases]`: zero, then one of each pair of opposite combinations of trits."""
    everything = list(product((-1.0, 0.0, 1.0), repeat=bases))
    with torch.inference_mode(False):
        return torch.tensor(everything[len(everything) // 2 :], dtype=torch.float32, device=device)


def signed_levels(scales: torch.Tensor) -> torch.Tensor:
    """`[groups, bases]` -> `[groups, levels]`, in the order of `sign_patterns`."""
    # Not a matmul, which autocast or TF32 would round.
    patterns = sign_patterns(scales.shape[1], scales.device)
    levels = scales[:, :1] * patterns[:, 0]
    for base in range(1, scales.shape[1]):
        levels.addcmul_(scales[:, base : base + 1], patterns[:, base])
    return levels


def ascending_levels(scales: torch.Tensor) -> torch.Tensor:
    """`[..., bases]` -> the `[..., levels]` that are not negative."""
    levels = signed_levels(scales.flatten(0, -2)).abs().sort(dim=1).values
    return levels.unflatten(0, scales.shape[:-1])


def midpoints(ascending: torch.Tensor) -> torch.Tensor:
    return ascending[..., :-1].lerp(ascending[..., 1:], 0.5)


def nearest_trits(groups: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """`[groups, width]` -> int8 `[bases, groups, width]`: the nearest level's trits."""
    levels = signed_levels(scales)
    ascending, order = levels.abs().sort(dim=1, stable=True)
    rank = torch.searchsorted(midpoints(ascending), groups.abs().contiguous())
    patterns = sign_patterns(scales.shape[1], scales.device).to(torch.int8).T.contiguous()
    trits = patterns[:, order] * levels.gather(1, order).sign().to(torch.int8)
    return trits.gather(2, rank.expand(len(trits), -1, -1)) * groups.sign().to(torch.int8)


def refine(
    magnitudes: torch.Tensor, importance: torch.Tensor, scales: torch.Tensor, passes: int
) -> torch.Tensor:
    """Alternate nearest levels and least-squares scales, for `[groups, width]` magnitudes.

    With the magnitudes in order, the weights at a level are a range, and prefix sums give their
    totals: a pass costs a search for each level instead of one for each weight.
    """
    bases = scales.shape[1]
    patterns = sign_patterns(bases, scales.device)
    outer_products = (patterns.unsqueeze(1) * patterns.unsqueeze(2)).flatten(1)
    magnitudes, order = magnitudes.sort(dim=1)
    importance = importance.gather(1, order)
    prefixes = F.pad(torch.stack([importance, importance * magnitudes]).cumsum(dim=2), (1, 0))
    inertia = _INERTIA * prefixes[0, :, -1:] + torch.finfo(torch.float32).eps
    for _ in range(passes):
        levels = signed_levels(scales)
        ascending, order = levels.abs().sort(dim=1)
        edges = F.pad(midpoints(ascending), (0, 1), value=torch.inf)
        ends = F.pad(torch.searchsorted(magnitudes, edges), (1, 0))
        totals = prefixes.gather(2, ends.expand(2, -1, -1)).diff(dim=2)
        mass, moment = torch.empty_like(totals).scatter_(2, order.expand(2, -1, -1), totals)
        hessian = (mass @ outer_products).view(-1, bases, bases)
        hessian.diagonal(dim1=1, dim2=2).add_(inertia)
        gradient = (moment * levels.sign() - mass * levels) @ patterns
        scales = (scales + solve_small(hessian, gradient)).abs()
    return scales


def solve_small(matrices: torch.Tensor, vectors: torch.Tensor) -> torch.Tensor:
    """Solve `[n, k, k]` positive definite systems; LAPACK would take them one at a time."""
    system = torch.cat([matrices, vectors.unsqueeze(2)], dim=2).permute(1, 2, 0).contiguous()
    for pivot in range(len(system)):
        row = system[pivot] / system[pivot, pivot]
        system -= system[:, pivot : pivot + 1] * row
        system[pivot] = row
    return system[:, -1].T
