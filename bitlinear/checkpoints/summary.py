"""What a checkpoint is, from its headers alone."""

import math
from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any

from bitlinear.checkpoints.planning import plan_packing
from bitlinear.checkpoints.readers import native, read_headers
from bitlinear.checkpoints.storage.sources import Source, locate_headers
from bitlinear.checkpoints.storage.stored import Checkpoint, StoredLayer, dtype_name
from bitlinear.packing import GroupSize
from bitlinear.text import format_table

_REFUSALS_SHOWN = 5


@dataclass(frozen=True)
class LayerSummary:
    name: str
    shape: tuple[int, int]
    encoding: str
    nbytes: int
    bases: int | None = None
    group_size: GroupSize | None = None
    activations: str | None = None
    input_transform: dict[str, Any] | None = None

    @property
    def weights(self) -> int:
        return math.prod(self.shape)

    def cells(self) -> tuple[str, ...]:
        settings = (self.bases, self.group_size, self.activations)
        transform = f", after {self.input_transform['kind']}" if self.input_transform else ""
        bases, scales, activations = ("-" if value is None else str(value) for value in settings)
        shape, bits = "{} x {}".format(*self.shape), f"{_bits_per_weight([self]):.2f}"
        return shape, self.encoding, bases, scales, activations + transform, bits


@dataclass
class Summary:
    """`lossless` is None where only the values can tell."""

    source: str
    format: str
    architecture: str | None
    nbytes: int
    other_parameters: int
    lossless: bool | None
    reasons: list[str]
    layers: list[LayerSummary] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        layers = [
            asdict(layer) | {"bits_per_weight": _bits_per_weight([layer])} for layer in self.layers
        ]
        return asdict(self) | {"bits_per_weight": _bits_per_weight(self.layers), "layers": layers}

    def text(self, every_layer: bool) -> str:
        weights = sum(layer.weights for layer in self.layers)
        verdict = {True: "yes", False: "no", None: "only if the weights are ternary already"}
        lines = [
            f"Source:        {self.source}",
            f"Format:        {self.format}",
            f"Architecture:  {self.architecture or 'not stated'}",
            f"Tensors:       {self.nbytes / 1e6:,.2f} MB",
            f"Layers:        {len(self.layers)}, with {weights:,} weights at "
            f"{_bits_per_weight(self.layers):.2f} bits a weight",
            f"Others:        {self.other_parameters:,} parameters",
            f"Without loss:  {verdict[self.lossless]}",
            *(f"               {reason}" for reason in self.reasons[:_REFUSALS_SHOWN]),
        ]
        if len(self.reasons) > _REFUSALS_SHOWN:
            lines.append(f"               and {len(self.reasons) - _REFUSALS_SHOWN} more")
        if every_layer:
            rows = [(layer.name, *layer.cells()) for layer in self.layers]
        else:
            kinds = Counter(layer.cells() for layer in self.layers)
            rows = [(str(count), *cells) for cells, count in kinds.items()]
        header = [
            "layer" if every_layer else "layers",
            "shape",
            "stored as",
            "bases",
            "scales",
            "activations",
            "bits",
        ]
        return "\n".join(lines + (["", format_table(header, rows)] if rows else []))


def summarise(source: Source) -> Summary:
    with locate_headers(source) as path:
        checkpoint = read_headers(path)
    layers = [_ternary_layer(name, layer) for name, layer in checkpoint.layers.items()]
    others = checkpoint.tensors
    lossless: bool | None = False
    reasons = checkpoint.refusals
    if not reasons:
        plan = plan_packing(checkpoint)
        others = plan.copied
        layers += [
            LayerSummary(
                layer.names[0], layer.shape, dtype_name(layer.weight.dtype), layer.weight.nbytes
            )
            for layer in plan.floats
        ]
        lossless, reasons = _verdict(checkpoint)
    names = checkpoint.config.get("architectures")
    return Summary(
        str(source),
        checkpoint.format,
        str(names[0]) if isinstance(names, list) and names else None,
        checkpoint.nbytes,
        sum(math.prod(tensor.shape) for tensor in set(others.values())),
        lossless,
        reasons,
        layers,
    )


def _verdict(checkpoint: Checkpoint) -> tuple[bool | None, list[str]]:
    if not checkpoint.layers:
        return None, ["Headers cannot tell; `pack` checks each layer, and fits those that are not."]
    if checkpoint.format == native.FORMAT:
        return True, ["It is packed already."]
    if any(layer.encoding == "master weights" for layer in checkpoint.layers.values()):
        return True, ["Packing keeps the ternary weights that the model computes from its floats."]
    return True, ["Reading also checks the values, and refuses any code that is not ternary."]


def _ternary_layer(name: str, layer: StoredLayer) -> LayerSummary:
    record = layer.record
    settings = (record.bases, record.group_size, record.activations, record.input_transform)
    return LayerSummary(name, record.shape, layer.encoding, layer.nbytes, *settings)


def _bits_per_weight(layers: list[LayerSummary]) -> float:
    return (
        8 * sum(layer.nbytes for layer in layers) / max(sum(layer.weights for layer in layers), 1)
    )
