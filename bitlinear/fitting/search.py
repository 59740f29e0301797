"""Finding a group's scales.

The error is a rugged function of the scales, so refining a few starts usually ends in a poor
minimum. But the error of any candidate is linear in the group's histogram: one matrix product
scores a thousand candidates for every group, and only the best one needs refining.
"""

from functools import cache

import torch

from bitlinear.fitting.levels import midpoints, refine, signed_levels

# For 1 to 4 bases.
_BINS = (64, 64, 128, 256)
_CANDIDATES = (32, 256, 1024, 1024)
_POOL_FACTOR = 8
_SCORE_BLOCK = 32
_SCORE_ELEMENTS = 1 << 24
# Levels are sought up to this many times the RMS. Only a long group can hold larger weights.
_REACH = 12.0


def fit_scales(
    groups: torch.Tensor, bases: int, importance: torch.Tensor | None = None, passes: int = 2
) -> torch.Tensor:
    """float32 `[groups, width]` -> the `[groups, bases]` scales of least squared error."""
    magnitudes = groups.abs().contiguous()
    tiny = torch.finfo(torch.float32).tiny
    peak = magnitudes.amax(dim=1, keepdim=True)
    magnitudes /= peak.clamp(min=tiny)
    if importance is None:
        importance = torch.ones_like(magnitudes)
    else:
        importance = importance / importance.amax(dim=1, keepdim=True).clamp(min=tiny)
    with torch.autocast(groups.device.type, enabled=False):
        mean_square = (magnitudes.square() * importance).sum(1) / importance.sum(1).clamp(min=tiny)
        reach = (_REACH * mean_square.sqrt()).clamp(1e-6, 1).unsqueeze(1)
        candidates, errors = _candidates(bases, groups.device)
        histograms = _histograms(magnitudes / reach, importance, len(errors))
        start = candidates[_best_candidate(histograms, errors)] * reach
        return refine(magnitudes, importance, start, passes) * peak


def _histograms(magnitudes: torch.Tensor, importance: torch.Tensor, bins: int) -> torch.Tensor:
    index = (magnitudes * (bins - 1)).add_(0.5).clamp_(max=bins - 1).long()
    return magnitudes.new_zeros(len(magnitudes), bins).scatter_add_(1, index, importance)


def _best_candidate(histograms: torch.Tensor, errors: torch.Tensor) -> torch.Tensor:
    best = []
    elements = _SCORE_ELEMENTS >> 6 if histograms.device.type == "cpu" else _SCORE_ELEMENTS
    for part in histograms.split(elements // errors.shape[1]):
        # argmin is many times slower than amin, so it is left only two short axes to search.
        scores = (part @ errors).unflatten(1, (_SCORE_BLOCK, -1))
        column = scores.amin(dim=1).argmin(dim=1)
        row = scores[torch.arange(len(part), device=part.device), :, column].argmin(dim=1)
        best.append(row * scores.shape[2] + column)
    return torch.cat(best)


@cache
def _candidates(bases: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """`[candidates, bases]` scales for magnitudes up to 1, and their `[bins, candidates]` errors.

    Each is the fit of one synthetic group, found by way of a larger, random pool.
    """
    if device.type != "cpu":
        candidates, errors = _candidates(bases, torch.device("cpu"))
        return candidates.to(device), errors.to(device)
    bins, count = _BINS[bases - 1], _CANDIDATES[bases - 1]
    with torch.device("cpu"), torch.autocast("cpu", enabled=False):
        generator = torch.Generator().manual_seed(0)
        trials = _trial_groups(count, generator)
        ones = torch.ones_like(trials)
        histograms = _histograms(trials, ones, bins)
        pool = torch.rand(_POOL_FACTOR * count, bases, generator=generator, dtype=torch.float32)
        top = torch.rand(len(pool), 1, generator=generator, dtype=torch.float32)
        pool *= (0.2 + top) / pool.sum(dim=1, keepdim=True)
        winners = pool[_best_candidate(histograms, _bin_errors(pool, bins))]
        candidates = refine(trials, ones, winners, passes=4)
        return candidates, _bin_errors(candidates, bins)


def _trial_groups(count: int, generator: torch.Generator) -> torch.Tensor:
    """Magnitudes up to 1: mostly near-normal, some with heavy tails."""
    normal = torch.randn(count, 64, generator=generator, dtype=torch.float32).abs()
    spread = torch.rand(count, 1, generator=generator, dtype=torch.float32)
    noise = torch.randn(count, 64, generator=generator, dtype=torch.float32)
    trials = normal * (noise * spread**3).exp()
    return trials / trials.amax(dim=1, keepdim=True)


def _bin_errors(scales: torch.Tensor, bins: int) -> torch.Tensor:
    levels = signed_levels(scales).abs().sort(dim=1).values
    centres = torch.linspace(0, 1, bins, dtype=torch.float32).repeat(len(scales), 1)
    nearest = levels.gather(1, torch.searchsorted(midpoints(levels), centres))
    return (centres - nearest).square_().T.contiguous()
