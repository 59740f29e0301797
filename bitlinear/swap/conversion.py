"""convert(): swap a model's linear layers for BitLinear."""

import math
import warnings
from collections.abc import Iterable
from numbers import Real
from typing import Any

import torch
from torch import nn
from tqdm import tqdm

from bitlinear.backends.base import Activations
from bitlinear.fitting import BasesChoice, GroupSizeChoice, pack, pack_if_exact, relative_error
from bitlinear.layer import BitLinear, check_choice
from bitlinear.packing import PackedTensor
from bitlinear.swap.bitnet import forget_bitnet_config, from_bitnet_layer
from bitlinear.swap.calibrate.batches import as_batches
from bitlinear.swap.calibrate.calibrated import Budget, Fit, fit_calibrated
from bitlinear.swap.calibrate.calibration import Calibration
from bitlinear.swap.calibrate.sampling import own_text
from bitlinear.swap.patterns import Format, Overrides, resolve_formats
from bitlinear.swap.replace import replace_module, restore
from bitlinear.swap.report import LayerReport, Report, ReportWarning
from bitlinear.swap.selection import Candidate, has_bitnet_layers, select_layers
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
) -> Report:
    """Swap a model's linear layers for BitLinear, in place. If this raises, nothing has changed.

    activations: by default "int8" for BitNet layers and "float" for the others.
    skip: name patterns of layers to leave, besides the output head and tied weights.
    include: name patterns of output heads to convert all the same.
    overrides: formats by name pattern, as in `{"down_proj": {"bases": 4, "group_size": 128}}`.
    calibration: batches of the model's inputs (tensors, tuples of arguments or dicts) to fit to.
    bits: a budget of bits per converted weight, which chooses every format left "auto". Without
        `calibration`, a causal language model samples text for itself.
    device: where fitting runs; the layers stay where they are. By default on each weight's device,
        or with calibration on the GPU if there is one.
    """
    if activations is not None:
        check_choice("activations", activations, Activations)
    if bits is not None and not (isinstance(bits, Real) and 0 < bits < math.inf):
        raise ValueError(f"bits must be a positive number, got {bits!r}")
    if calibration is not None and not isinstance(calibration, Calibration):
        calibration = as_batches(calibration, "calibration")
    selection = select_layers(model, skip, include)
    names = [candidate.names for candidate in selection.layers]
    requested = resolve_formats(names, Format(bases, group_size), overrides)

    layers, formats = {}, {}
    for candidate, format in zip(selection.layers, requested, strict=True):
        if (layer := _exact_layer(candidate, format)) is not None:
            layers[candidate] = layer
        else:
            formats[candidate] = format

    notes = []
    exact = [layer.packed for layer in layers.values()]
    budget = None if bits is None else Budget(bits, formats, exact)
    if formats and (calibration is not None or budget is not None):
        if not isinstance(calibration, Calibration):
            place = torch.device(device) if device else _best_device(next(iter(formats)).weight)
            batches = calibration or own_text(model)
            calibration = Calibration(model, list(formats), batches, place, progress)
        fits = fit_calibrated(calibration, formats, budget, int8=activations == "int8")
        notes += calibration.notes
        if unseen := [c.name for c, fit in fits.items() if fit.output_error is None]:
            notes.append(f"fitted without calibration, which gave them no input: {some_of(unseen)}")
    else:
        fits = {
            c: Fit(pack(c.weight.to(device), *format).to(c.weight.device))
            for c, format in tqdm(formats.items(), "Fitting", disable=not (progress and formats))
        }
    layers |= {candidate: _layer_for(candidate, fit.packed) for candidate, fit in fits.items()}

    reports = []
    for candidate in selection.layers:
        layer, fit = layers[candidate], fits.get(candidate)
        layer.activations = activations or layer.activations
        error = (
            0.0 if candidate.kind == "bitnet" else relative_error(candidate.weight, layer.packed)
        )
        output_error = None if fit is None else fit.output_error
        reports.append(
            LayerReport.of(candidate.name, layer.packed, layer.activations, error, output_error)
        )

    try:
        for candidate, layer in layers.items():
            replace_module(model, candidate.names, layer)
        report = Report.of(model, reports, selection.skipped, notes)
        for message in report.warnings:
            warnings.warn(message, ReportWarning, stacklevel=2)
    except BaseException:
        restore(model, layers)
        raise
    if not has_bitnet_layers(model):
        forget_bitnet_config(model)
    return report


def _exact_layer(candidate: Candidate, format: Format) -> BitLinear | None:
    name = f"{candidate.name}.weight"
    if candidate.kind != "bitnet":
        packed = pack_if_exact(candidate.weight, *format, name=name)
        return None if packed is None else _layer_for(candidate, packed)
    layer = from_bitnet_layer(candidate.module, candidate.name)
    if format == Format():
        return layer
    packed = pack(layer.packed.unpack(), *format, name=name)
    norm, dtype = layer.input_transform, layer.weight.dtype
    return BitLinear(packed, layer.bias, "int8", input_transform=norm, dtype=dtype)


def _layer_for(candidate: Candidate, packed: PackedTensor) -> BitLinear:
    return BitLinear(packed, candidate.module.bias, dtype=candidate.weight.dtype)


def _best_device(weight: torch.Tensor) -> torch.device:
    return torch.device("cuda") if weight.is_cpu and torch.cuda.is_available() else weight.device
