"""Fitting a model's layers to calibration data, within a bit budget if there is one."""

import math
from collections.abc import Mapping
from dataclasses import replace

import torch

from bitlinear.fitting import DEFAULT_BASES, DEFAULT_GROUP_SIZE, budget, relative_error
from bitlinear.fitting.gptq import pack_calibrated
from bitlinear.fitting.statistics import InputStatistics
from bitlinear.int8 import Matrix
from bitlinear.layer import BitLinear
from bitlinear.packing import GroupSize
from bitlinear.swap.calibrate.calibration import Calibration
from bitlinear.swap.candidates import Candidate
from bitlinear.swap.patterns import Format
from bitlinear.swap.recipe import LayerRecipe, PackedLayer, fit_layer, shared_rotation

Chosen = tuple[int, GroupSize]


class Budget:
    """`bits` for each weight of the layers to fit and of those that are `exact` already."""

    def __init__(
        self, bits: float, recipes: Mapping[Candidate, LayerRecipe], exact: list[Matrix]
    ) -> None:
        formats = {candidate: recipe.format for candidate, recipe in recipes.items()}
        options = [budget.options_for(c.shape, *format) for c, format in formats.items()]
        weights = sum(math.prod(c.shape) for c in formats) + sum(p.shape.numel() for p in exact)
        spent = 8 * sum(packed.nbytes for packed in exact)
        self._bits = math.floor(bits * weights) - spent
        if (least := budget.least_bits(options)) > self._bits:
            needed = math.ceil(100 * (least + spent) / weights) / 100
            raise ValueError(f"bits={bits:g} is too few: these layers need at least {needed:.2f}")
        options = budget.without_single_bases(options, self._bits)
        self._options = {c.name: own for c, own in zip(formats, options, strict=True)}

    def spend(self, calibration: Calibration, rotate: bool) -> dict[str, Chosen]:
        options = budget.with_absolute_losses(calibration.trials(self._options, rotate))
        chosen = zip(self._options, budget.allocate(options, self._bits), strict=True)
        return {name: (option.bases, option.group_size) for name, option in chosen}


def fit_calibrated(
    calibration: Calibration, recipes: Mapping[Candidate, LayerRecipe], limit: Budget | None
) -> dict[Candidate, PackedLayer]:
    """A layer that calibration never reaches is fitted without it, and has no `output_error`."""
    rotate = any(recipe.rotate for recipe in recipes.values())
    int8 = any(recipe.activations == "int8" for recipe in recipes.values())
    by_name = {candidate.name: recipe for candidate, recipe in recipes.items()}
    if limit is None:
        chosen = {name: _with_defaults(recipe.format) for name, recipe in by_name.items()}
    else:
        chosen = limit.spend(calibration, rotate)
    layers: dict[str, PackedLayer] = {}

    def fit(candidate: Candidate, statistics: InputStatistics) -> BitLinear | None:
        if (name := candidate.name) not in chosen:
            return None
        weight = candidate.weight.to(calibration.device, torch.float32)
        packed = pack_calibrated(weight, statistics, *chosen[name])
        rotation = shared_rotation(weight.shape[1], weight.device) if rotate else None
        # The fallback compiles nothing, and each layer runs only a few times here.
        layer = BitLinear(
            packed, None, "int8" if int8 else "float", "fallback", input_transform=rotation
        )
        error = relative_error(statistics.rotated(weight), packed)
        output_error = statistics.output_error(weight, layer.dense_weight(torch.float32))
        layer.to(candidate.weight.device)
        layers[name] = PackedLayer.of(
            name, layer.packed, by_name[name], error, rotation, output_error
        )
        return layer

    def fit_plainly(candidate: Candidate) -> PackedLayer:
        recipe = replace(recipes[candidate], format=Format(*chosen[candidate.name]))
        return fit_layer(candidate.name, candidate.weight, recipe)

    calibration.fit(fit, int8, rotate)
    return {
        candidate: layers.get(candidate.name) or fit_plainly(candidate) for candidate in recipes
    }


def _with_defaults(format: Format) -> Chosen:
    bases, group_size = format
    return (
        DEFAULT_BASES if bases == "auto" else bases,
        DEFAULT_GROUP_SIZE if group_size == "auto" else group_size,
    )
