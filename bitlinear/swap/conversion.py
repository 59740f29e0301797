"""convert(): swap a model's linear layers for BitLinear."""

import warnings
from collections.abc import Iterable
from typing import Any

from torch import nn
from tqdm import tqdm

from bitlinear.backends.base import Activations
from bitlinear.fitting import BasesChoice, GroupSizeChoice, pack, relative_error
from bitlinear.fitting.measure import check_weight
from bitlinear.layer import BitLinear, check_choice
from bitlinear.packing import PackedTensor
from bitlinear.swap.bitnet import forget_bitnet_config, from_bitnet_layer
from bitlinear.swap.patterns import Format, Overrides, resolve_formats
from bitlinear.swap.replace import replace_module, restore
from bitlinear.swap.report import LayerReport, Report
from bitlinear.swap.selection import Candidate, select_layers


def convert(
    model: nn.Module,
    bases: BasesChoice = "auto",
    group_size: GroupSizeChoice = "auto",
    activations: Activations | None = None,
    skip: str | Iterable[str] = (),
    *,
    include: str | Iterable[str] = (),
    overrides: Overrides | None = None,
    progress: bool = False,
) -> Report:
    """Swap a model's linear layers for BitLinear, in place. If this raises, nothing has changed.

    activations: by default "int8" for BitNet layers and "float" for the others.
    skip: name patterns of layers to leave, besides the output head and tied weights.
    include: name patterns of output heads to convert all the same.
    overrides: formats by name pattern, as in `{"down_proj": {"bases": 4, "group_size": 128}}`.
    """
    if activations is not None:
        check_choice("activations", activations, Activations)
    selection = select_layers(model, skip, include)
    names = [candidate.names for candidate in selection.layers]
    formats = resolve_formats(names, Format(bases, group_size), overrides)
    for candidate in selection.layers:
        if candidate.kind != "bitnet":
            check_weight(candidate.weight, f"{candidate.name}.weight")

    layers, reports = {}, []
    for candidate, format in tqdm(
        list(zip(selection.layers, formats, strict=True)), "Packing", disable=not progress
    ):
        layer, error = _convert_layer(candidate, format)
        layer.activations = activations or layer.activations
        layers[candidate] = layer
        reports.append(LayerReport.of(candidate.name, layer.packed, layer.activations, error))

    try:
        for candidate, layer in layers.items():
            replace_module(model, candidate.names, layer)
        report = Report.of(model, reports, selection.skipped)
        for message in report.warnings:
            warnings.warn(message, stacklevel=2)
    except BaseException:
        restore(model, layers)
        raise
    if not any(type(module).__module__.endswith(".bitnet") for module in model.modules()):
        forget_bitnet_config(model)
    return report


def _convert_layer(candidate: Candidate, format: Format) -> tuple[BitLinear, float]:
    name = f"{candidate.name}.weight"
    if candidate.kind != "bitnet":
        packed = pack(candidate.weight, *format, name=name)
        return _layer_for(candidate.module, packed), relative_error(candidate.weight, packed)
    layer = from_bitnet_layer(candidate.module, candidate.name)
    if format != Format():
        packed = pack(layer.packed.unpack(), *format, name=name)
        norm, dtype = layer.input_transform, layer.weight.dtype
        layer = BitLinear(packed, layer.bias, "int8", input_transform=norm, dtype=dtype)
    return layer, 0.0


def _layer_for(module: Any, packed: PackedTensor) -> BitLinear:
    return BitLinear(packed, module.bias, dtype=module.weight.dtype)
