"""What a checkpoint is, from its headers alone."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from bitlinear.checkpoints.binding.floats import FloatWeight
from bitlinear.checkpoints.planning import Plan, plan_packing
from bitlinear.checkpoints.readers import read_headers
from bitlinear.checkpoints.storage.manifest import TRANSFORM
from bitlinear.checkpoints.storage.sources import Source, locate_headers
from bitlinear.checkpoints.storage.stored import Checkpoint, StoredLayer, dtype_name
from bitlinear.packing import GroupSize
from bitlinear.swap import Recipe
from bitlinear.text import format_table, some_of
from bitlinear.transforms import Hadamard

_REFUSALS_SHOWN = 5
_PACKED_ALREADY = "It is packed already."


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
    kind: str = "linear"
    tied_to: str | None = None  # the layer whose matrix it has

    @property
    def weights(self) -> int:
        return math.prod(self.shape)

    def cells(self) -> tuple[str, ...]:
        settings = (self.bases, self.group_size, self.activations)
        transform = ""
        if described := self.input_transform:
            transform = f", after {described['kind']} {described.get('block_size', '')}".rstrip()
        bases, scales, activations = ("-" if value is None else str(value) for value in settings)
        shape, bits = "{} x {}".format(*self.shape), f"{_bits_per_weight([self]):.2f}"
        role = "" if self.kind == "linear" else f" {self.kind}"
        encoding = f"tied to {self.tied_to}" if self.tied_to else self.encoding + role
        return shape, encoding, bases, scales, activations + transform, bits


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
        return asdict(self) | {
            "bits_per_weight": _bits_per_weight(_stored(self.layers)),
            "layers": layers,
        }

    def text(self, every_layer: bool) -> str:
        weights = sum(layer.weights for layer in _stored(self.layers))
        verdict = {True: "yes", False: "no", None: "only if the weights are ternary already"}
        lines = [
            f"Source:        {self.source}",
            f"Format:        {self.format}",
            f"Architecture:  {self.architecture or 'not stated'}",
            f"Tensors:       {self.nbytes / 1e6:,.2f} MB",
            f"Layers:        {len(self.layers)}, with {weights:,} weights at "
            f"{_bits_per_weight(_stored(self.layers)):.2f} bits a weight",
            f"Others:        {self.other_parameters:,} parameters",
            *self._features(),
            "Packed:        already; `bitlinear compare` measures any loss against the original"
            if self.reasons == [_PACKED_ALREADY]
            else f"Without loss:  {verdict[self.lossless]}",
            *(
                f"               {reason}"
                for reason in self.reasons[:_REFUSALS_SHOWN]
                if reason != _PACKED_ALREADY
            ),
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

    def _features(self) -> Iterator[str]:
        transforms = [layer.input_transform or {} for layer in self.layers]
        if blocks := [t["block_size"] for t in transforms if t.get("kind") == Hadamard.kind]:
            sizes = " and ".join(map(str, sorted(set(blocks))))
            yield f"Rotated:       {len(blocks)} layers, by Hadamard blocks of {sizes}"
        for table in (layer for layer in _stored(self.layers) if layer.kind == "embedding"):
            tied = [layer.name for layer in self.layers if layer.tied_to == table.name]
            ties = f", tied to {some_of(tied)}" if tied else ""
            yield f"Embedding:     {table.name}, stored as {table.encoding}{ties}"
        if experts := [layer for layer in self.layers if layer.kind == "experts"]:
            weights = sum(layer.weights for layer in _stored(experts))
            yield f"Experts:       {len(experts) // 2} sets, with {weights:,} weights"


def summarise(source: Source) -> Summary:
    with locate_headers(source) as path:
        checkpoint = read_headers(path)
    plan = Plan(checkpoint.layers, checkpoint.tensors)
    lossless: bool | None = False
    reasons = checkpoint.refusals
    if not reasons:
        plan = plan_packing(checkpoint, Recipe())
        lossless, reasons = _verdict(checkpoint)
    first_names: dict[object, str] = {}
    layers = [
        _packed_layer(name, layer, first_names.setdefault(layer.read, name))
        for name, layer in plan.layers.items()
    ]
    floats = [w for w in plan.destinations if not w.is_table or w.stored.rotated]
    for weight in floats:
        first = first_names.setdefault(weight.stored, weight.name)
        layers.append(_float_layer(weight, first))
    others = {
        k: t for k, t in plan.copied_beside(floats).items() if not k.endswith(f"{TRANSFORM}signs")
    }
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
    if checkpoint.manifest is not None:
        return True, [_PACKED_ALREADY]
    if any(layer.encoding == "master weights" for layer in checkpoint.layers.values()):
        return True, ["Packing keeps the ternary weights that the model computes from its floats."]
    return True, ["Reading also checks the values, and refuses any code that is not ternary."]


def _packed_layer(name: str, layer: StoredLayer, first: str) -> LayerSummary:
    record = layer.record
    settings = (record.bases, record.group_size, record.activations, record.input_transform)
    tied_to = None if first == name else first
    return LayerSummary(
        name, record.shape, layer.encoding, layer.nbytes, *settings, record.kind, tied_to
    )


def _float_layer(weight: FloatWeight, first: str) -> LayerSummary:
    stored, rotation = weight.stored.rotated or (weight.stored, None)
    return LayerSummary(
        weight.name,
        weight.shape,
        dtype_name(stored.dtype),
        stored.nbytes,
        input_transform=None if rotation is None else rotation.describe(),
        kind=weight.recipe.kind,
        tied_to=None if first == weight.name else first,
    )


def _stored(layers: list[LayerSummary]) -> list[LayerSummary]:
    return [layer for layer in layers if layer.tied_to is None]


def _bits_per_weight(layers: list[LayerSummary]) -> float:
    return (
        8 * sum(layer.nbytes for layer in layers) / max(sum(layer.weights for layer in layers), 1)
    )
