"""convert(): swap a model's float layers for packed ones."""

import math
import warnings
from collections.abc import Iterable
from dataclasses import replace
from numbers import Real
from typing import Any

import torch
from torch import nn
from tqdm import tqdm

from bitlinear.backends.base import Activations
from bitlinear.fitting import BasesChoice, GroupSizeChoice, pack
from bitlinear.fitting.exact import may_be_exact
from bitlinear.layer import BitLinear
from bitlinear.packed_module import PackedModule
from bitlinear.record import Kind
from bitlinear.swap.bitnet import forget_bitnet_config, from_bitnet_layer
from bitlinear.swap.calibrate.batches import as_batches
from bitlinear.swap.calibrate.calibrated import Budget, fit_calibrated
from bitlinear.swap.calibrate.calibration import Calibration
from bitlinear.swap.calibrate.sampling import own_text
from bitlinear.swap.candidates import Candidate
from bitlinear.swap.patterns import Format, Overrides
from bitlinear.swap.recipe import (
    Embeddings,
    LayerRecipe,
    PackedLayer,
    Recipe,
    fit_layer,
    pack_layer_exactly,
)
from bitlinear.swap.replace import install, module_for, replace_module
from bitlinear.swap.report import Report, ReportWarning, SkippedLayer
from bitlinear.swap.resizing import keep_resizable
from bitlinear.swap.roles import unwrapped
from bitlinear.swap.selection import FLOAT_EXPERTS, Selection, has_bitnet_layers
from bitlinear.text import some_of


def convert(
    model: nn.Module,
    bases: BasesChoice = "auto",
    group_size: GroupSizeChoice = "auto",
    activations: Activations | None = None,
    skip: str | Iterable[str] = (),
    *,
    include: str | Iterable[str] = (),
    overrides: Overrides | None = None,
    calibration: Any = None,
    bits: float | None = None,
    device: torch.device | str | None = None,
    progress: bool = False,
    rotate: bool = False,
    embeddings: Embeddings | None = None,
) -> Report:
    """Swap a model's linear layers for BitLinear, in place. If this raises, nothing has changed.

    activations: by default "int8" for BitNet layers and "float" for the others.
    skip: name patterns of layers to leave, besides the output head, routers and tied weights.
    include: name patterns of output heads, routers and float experts to convert all the same.
    overrides: formats by name pattern, as in `{"down_proj": {"bases": 4, "group_size": 128}}`.
    calibration: batches of the model's inputs (tensors, tuples of arguments or dicts) to fit to.
    bits: a budget of bits per converted weight, which chooses every format left "auto". Without
        `calibration`, a causal language model samples text for itself.
    device: where fitting runs; the layers stay where they are. By default on each weight's device,
        or with calibration on the GPU if there is one.
    rotate: fit each layer behind a Hadamard rotation of its input, which lowers the error.
    embeddings: "int8" also packs the token embedding and the head, tied or not.
    """
    recipe = Recipe(bases, group_size, activations, skip, include, overrides, rotate, embeddings)
    if bits is not None and not (isinstance(bits, Real) and 0 < bits < math.inf):
        raise ValueError(f"bits must be a positive number, got {bits!r}")
    if calibration is not None and not isinstance(calibration, Calibration):
        calibration = as_batches(calibration, "calibration")
    model = unwrapped(model)
    selection = recipe.select(model)
    recipes = recipe.assign(selection)
    bitnet = {c: from_bitnet_layer(c.module, c.name) for c in recipes if c.kind == "bitnet"}
    layers, skipped = _pack_exactly(selection, recipes, bitnet)
    waiting = {c: own for c, own in recipes.items() if c not in layers and not own.only_if_exact}

    notes = []
    ternary = {c: own for c, own in waiting.items() if own.weights == "ternary"}
    exact = [layer.packed for c, layer in layers.items() if c not in selection.embeddings]
    budget = None if bits is None else Budget(bits, ternary, exact)
    if ternary and (calibration is not None or budget is not None):
        if not isinstance(calibration, Calibration):
            place = torch.device(device) if device else _best_device(next(iter(ternary)).stored)
            batches = calibration or own_text(model)
            calibration = Calibration(model, list(ternary), batches, place, progress)
        layers |= fit_calibrated(calibration, ternary, budget)
        notes += calibration.notes
        if unseen := [c.name for c in ternary if layers[c].report.output_error is None]:
            notes.append(f"fitted without calibration, which gave them no input: {some_of(unseen)}")
    plain = [candidate for candidate in waiting if candidate not in layers]
    for candidate in tqdm(plain, "Fitting", disable=not (progress and plain)):
        layer = fit_layer(candidate.name, candidate.weight.to(device), recipes[candidate])
        layers[candidate] = layer.to(candidate.stored.device)

    modules = _modules_for(layers, bitnet)
    originals = {c: c.stored if c.kind == "experts" else c.module for c in modules}
    converted = [layers[c].report for c in selection.layers + selection.experts if c in layers]
    tables = [layers[c].report for c in selection.embeddings]
    try:
        for candidate, module in modules.items():
            replace_module(model, candidate.names, module)
        report = Report.of(model, converted, skipped, notes, tables)
        for message in report.warnings:
            warnings.warn(message, ReportWarning, stacklevel=2)
    except BaseException:
        for candidate, original in originals.items():
            install(model, candidate.names, original)
        raise
    keep_resizable(model)
    if not has_bitnet_layers(model):
        forget_bitnet_config(model)
    return report


def _pack_exactly(
    selection: Selection, recipes: dict[Candidate, LayerRecipe], bitnet: dict[Candidate, BitLinear]
) -> tuple[dict[Candidate, PackedLayer], list[SkippedLayer]]:
    """The layers that need no fitting, and those that stay in floats."""
    layers, skipped = {}, list(selection.skipped)
    for candidate, recipe in recipes.items():
        if candidate in bitnet:
            layers[candidate] = _repacked(candidate.name, bitnet[candidate], recipe)
        elif recipe.only_if_exact and not _first_expert_may_be_exact(candidate):
            continue
        elif layer := pack_layer_exactly(candidate.name, candidate.weight, recipe):
            layers[candidate] = layer
    for pair in zip(selection.experts[::2], selection.experts[1::2], strict=True):
        if any(c.only_if_exact and c not in layers for c in pair):
            skipped.append(SkippedLayer(pair[0].name.rpartition(".")[0], FLOAT_EXPERTS))
            layers = {c: layer for c, layer in layers.items() if c not in pair}
    return layers, skipped


def _first_expert_may_be_exact(candidate: Candidate) -> bool:
    """Asked first, since stacking transposed experts copies them all."""
    first = candidate.stored[:1]
    return not first.is_meta and may_be_exact(candidate.oriented(first))


def _repacked(name: str, layer: BitLinear, recipe: LayerRecipe) -> PackedLayer:
    packed = layer.packed
    if recipe.format != Format():
        packed = pack(packed.unpack(), *recipe.format, name=f"{name}.weight")
    recipe = replace(recipe, activations=recipe.activations or layer.activations)
    return PackedLayer.of(name, packed, recipe, 0.0, layer.input_transform)


def _modules_for(
    layers: dict[Candidate, PackedLayer], bitnet: dict[Candidate, BitLinear]
) -> dict[Candidate, PackedModule]:
    modules = {}
    for candidate, (packed, transform, record, _) in layers.items():
        replaces = bitnet.get(candidate, candidate.module)
        modules[candidate] = module_for(record, packed, replaces, transform)
        for other in candidate.tied:
            kind: Kind = "embedding" if other.kind == "embedding" else "linear"
            modules[other] = module_for(replace(record, kind=kind), packed, other.module)
            modules[other].tie_to(modules[candidate])
    return modules


def _best_device(weight: torch.Tensor) -> torch.device:
    return torch.device("cuda") if weight.is_cpu and torch.cuda.is_available() else weight.device
