"""Fitting a model's layers to calibration data, within a bit budget if there is one."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch

from bitlinear.fitting import DEFAULT_BASES, DEFAULT_GROUP_SIZE, budget, pack
from bitlinear.fitting.gptq import pack_calibrated
from bitlinear.fitting.statistics import InputStatistics
from bitlinear.layer import BitLinear
from bitlinear.packing import GroupSize, PackedTensor
from bitlinear.swap.calibrate.calibration import Calibration
from bitlinear.swap.patterns import Format
from bitlinear.swap.selection import Candidate

Chosen = tuple[int, GroupSize]


class Fit(NamedTuple):
    """`output_error` is None for a layer that calibration never reached."""

    packed: PackedTensor
    output_error: float | None = None


class Budget:
    """`bits` for each weight of the layers to fit and of those that are `exact` already."""

    def __init__(
        self, bits: float, formats: Mapping[Candidate, Format], exact: list[PackedTensor]
    ) -> None:
        options = [budget.options_for(c.shape, *format) for c, format in formats.items()]
        weights = sum(math.prod(c.shape) for c in formats) + sum(p.shape.numel() for p in exact)
        spent = 8 * sum(packed.nbytes for packed in exact)
        self._bits = math.floor(bits * weights) - spent
        if (least := budget.least_bits(options)) > self._bits:
            needed = math.ceil(100 * (least + spent) / weights) / 100
            raise ValueError(f"bits={bits:g} is too few: these layers need at least {needed:.2f}")
        options = budget.without_single_bases(options, self._bits)
        self._options = {c.name: own for c, own in zip(formats, options, strict=True)}

    def spend(self, calibration: Calibration) -> dict[str, Chosen]:
        options = budget.with_absolute_losses(calibration.trials(self._options))
        chosen = zip(self._options, budget.allocate(options, self._bits), strict=True)
        return {name: (option.bases, option.group_size) for name, option in chosen}


def fit_calibrated(
    calibration: Calibration, formats: Mapping[Candidate, Format], limit: Budget | None, int8: bool
) -> dict[Candidate, Fit]:
    if limit is None:
        chosen = {candidate.name: _with_defaults(format) for candidate, format in formats.items()}
    else:
        chosen = limit.spend(calibration)
    fits: dict[str, Fit] = {}

    def fit(candidate: Candidate, statistics: InputStatistics) -> BitLinear | None:
        if candidate.name not in chosen:
            return None
        weight = candidate.weight.to(calibration.device, torch.float32)
        packed = pack_calibrated(weight, statistics, *chosen[candidate.name])
        error = statistics.output_error(weight, packed.unpack())
        packed = packed.to(candidate.weight.device)
        fits[candidate.name] = Fit(packed, error)
        # The fallback compiles nothing, and each layer runs only a few times here.
        return BitLinear(packed, None, "int8" if int8 else "float", "fallback")

    calibration.fit(fit, int8)
    return {c: fits.get(c.name) or Fit(pack(c.weight, *chosen[c.name])) for c in formats}


def _with_defaults(format: Format) -> Chosen:
    bases, group_size = format
    return (
        DEFAULT_BASES if bases == "auto" else bases,
        DEFAULT_GROUP_SIZE if group_size == "auto" else group_size,
    )
