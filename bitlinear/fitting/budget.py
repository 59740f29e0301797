"""Spending a bit budget where it lowers the error most."""

import heapq
import math
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

import torch

from bitlinear.fitting import BasesChoice, GroupSizeChoice
from bitlinear.fitting.gptq import nearest_error
from bitlinear.packing import MAX_BASES, GroupSize, codes_shape, scales_shape

_SAMPLED_ROWS = 32
_GROUP_SIZES: tuple[GroupSize, ...] = (64, 128, 256, "row")


class Option(NamedTuple):
    """One way to store a layer: its size in bits, and what it is predicted to cost the model."""

    bases: int
    group_size: GroupSize
    bits: int
    loss: float = 0.0


class Trial(NamedTuple):
    """`stake` is the loss if the whole layer were error; each option's loss is a share of that."""

    stake: float
    options: list[Option]


def options_for(
    shape: tuple[int, int], bases: BasesChoice, group_size: GroupSizeChoice
) -> list[Option]:
    """The formats that a layer may take, where "auto" leaves the choice open."""
    counts = [bases] if isinstance(bases, int) else range(1, MAX_BASES + 1)
    sizes = [size for size in _GROUP_SIZES if size == "row" or int(size) < shape[1]]
    return [
        Option(count, size, _stored_bits(shape, count, size))
        for count in counts
        for size in (sizes if group_size == "auto" else [group_size])
    ]


def try_options(
    options: Sequence[Option],
    weight: torch.Tensor,
    importance: torch.Tensor,
    sensitivity: torch.Tensor,
) -> Trial:
    """Try each option on some rows. `sensitivity` is the loss per squared error of each output."""
    # Rows are drawn in proportion to what they stand to lose, as a few can outweigh all others.
    energy = weight.square() @ importance
    stake = float(energy @ sensitivity)
    shares = (energy * sensitivity if stake else energy).cumsum(0)
    marks = (torch.arange(_SAMPLED_ROWS, device=weight.device) + 0.5) / _SAMPLED_ROWS
    rows = torch.searchsorted(shares, marks * shares[-1]).clamp_(max=len(weight) - 1)
    tried = []
    for option in options:
        errors = nearest_error(weight[rows], importance, option.bases, option.group_size)
        tried.append(option._replace(loss=float((errors / energy[rows]).nan_to_num().mean())))
    return Trial(stake, tried)


def with_absolute_losses(trials: Sequence[Trial]) -> list[list[Option]]:
    """A layer whose stake could not be measured is given a typical one, not the fewest bits."""
    typical = median([trial.stake for trial in trials if trial.stake] or [1.0])
    return [
        [option._replace(loss=option.loss * (trial.stake or typical)) for option in trial.options]
        for trial in trials
    ]


def least_bits(layers: Sequence[Sequence[Option]]) -> int:
    return sum(min(option.bits for option in options) for options in layers)


def without_single_bases(layers: list[list[Option]], budget: int) -> list[list[Option]]:
    """Drop the options with one base, if the budget can do without them.

    Their errors are too large for a second-order prediction: one such layer can ruin a model.
    """
    safer = [[option for option in options if option.bases > 1] or options for options in layers]
    return safer if least_bits(safer) <= budget else layers


def allocate(layers: Sequence[Sequence[Option]], budget: int) -> list[Option]:
    """Start every layer at its smallest option, then buy the most loss per bit while bits last."""
    chosen = [min(options, key=lambda option: (option.bits, option.loss)) for options in layers]
    left = budget - least_bits(layers)
    offers: list[tuple[float, int, int]] = []

    def offer_best_upgrade(layer: int) -> None:
        now = chosen[layer]
        upgrades = [
            ((option.loss - now.loss) / (option.bits - now.bits), layer, index)
            for index, option in enumerate(layers[layer])
            if 0 < option.bits - now.bits <= left and option.loss <= now.loss
        ]
        if upgrades:
            heapq.heappush(offers, min(upgrades))

    for layer in range(len(layers)):
        offer_best_upgrade(layer)
    while offers:
        _, layer, index = heapq.heappop(offers)
        price = layers[layer][index].bits - chosen[layer].bits
        if price <= left:
            chosen[layer], left = layers[layer][index], left - price
        offer_best_upgrade(layer)
    return chosen


def _stored_bits(shape: tuple[int, int], bases: int, group_size: GroupSize) -> int:
    scale_bits = 32 if group_size == "matrix" else 16
    codes, scales = codes_shape(bases, shape), scales_shape(bases, shape, group_size)
    return 8 * math.prod(codes) + scale_bits * math.prod(scales)
