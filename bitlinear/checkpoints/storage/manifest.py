"""The `quantization_config` of our format: what the tensors alone don't say.

Files of every released version must keep opening, so a field's meaning never changes. A reader
refuses any field or value that it doesn't know, which is what lets later versions add some.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import torch

from bitlinear.backends.base import Activations
from bitlinear.layer import BitLinear, check_choice
from bitlinear.packing import GroupSize, check_bases, check_group_size
from bitlinear.transforms import InputTransform, transform_from_description

QUANT_METHOD = "bitlinear"
FORMAT_VERSION = 1

Layout = Literal["out_in", "in_out"]

_MAX_FEATURES = 2**31 - 1
_LAYER_FIELDS = {"shape", "bases", "group_size", "activations", "input_transform"}


@dataclass(frozen=True)
class LayerRecord:
    shape: tuple[int, int]
    bases: int
    group_size: GroupSize
    activations: Activations = "float"
    input_transform: dict[str, Any] | None = None
    # Set when a weight was packed with no model to say which axis is its input. A loader checks it
    # against the module, since a square weight would otherwise load transposed.
    assumed_layout: Layout | None = None

    @classmethod
    def of(cls, layer: BitLinear) -> Self:
        packed, transform = layer.packed, layer.input_transform
        shape = (layer.out_features, layer.in_features)
        description = None if transform is None else transform.describe()
        return cls(shape, packed.bases, packed.group_size, layer.activations, description)

    @classmethod
    def from_json(cls, fields: Any) -> Self:
        _check_fields(fields, _LAYER_FIELDS, optional={"assumed_layout"})
        shape = fields["shape"]
        sizes = shape if isinstance(shape, list | tuple) else ()
        if len(sizes) != 2 or any(type(n) is not int or not 0 <= n <= _MAX_FEATURES for n in sizes):
            raise ValueError(f"shape must be [out, in], got {shape!r}")
        check_bases(fields["bases"])
        check_group_size(fields["group_size"])
        check_choice("activations", fields["activations"], Activations)
        if "assumed_layout" in fields:
            check_choice("assumed_layout", fields["assumed_layout"], Layout)
        if not isinstance(fields["input_transform"], dict | None):
            raise ValueError(f"unknown input_transform {fields['input_transform']!r}")
        record = cls(**{**fields, "shape": tuple(shape)})
        record.new_transform()
        return record

    def to_json(self) -> dict[str, Any]:
        fields = {**vars(self), "shape": list(self.shape)}
        if self.assumed_layout is None:
            del fields["assumed_layout"]
        return fields

    def new_transform(self) -> InputTransform | None:
        """The layer's input transform, with its tensors on the meta device."""
        if self.input_transform is None:
            return None
        with torch.device("meta"):
            return transform_from_description(self.input_transform, self.shape[1])


@dataclass
class Manifest:
    layers: dict[str, LayerRecord] = field(default_factory=dict)
    # A tensor with several names is stored once: other name -> stored name.
    shared: dict[str, str] = field(default_factory=dict)

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        version = fields.get("format_version")
        if type(version) is not int or version != FORMAT_VERSION:
            raise ValueError(
                f"the checkpoint has format_version {version!r}, and this release of bitlinear "
                f"reads version {FORMAT_VERSION}; a later version needs an upgrade"
            )
        with about("quantization_config"):
            _check_fields(fields, {"quant_method", "format_version", "layers"}, {"shared"})
            layers, shared = fields["layers"], fields.get("shared", {})
            if not isinstance(layers, dict):
                raise ValueError("layers must map layer names to their settings")
            if not isinstance(shared, dict) or not all(type(v) is str for v in shared.values()):
                raise ValueError("shared must map tensor names to tensor names")
        records = {}
        for name, layer in layers.items():
            with about(f"layer {name}"):
                records[name] = LayerRecord.from_json(layer)
        return cls(records, dict(shared))

    def to_json(self) -> dict[str, Any]:
        return {
            "quant_method": QUANT_METHOD,
            "format_version": FORMAT_VERSION,
            "layers": {name: record.to_json() for name, record in self.layers.items()},
            "shared": dict(self.shared),
        }


@contextmanager
def about(subject: object) -> Iterator[None]:
    """Say what a ValueError raised inside is about."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{subject}: {error}") from error


def _check_fields(fields: Any, required: set[str], optional: set[str]) -> None:
    if not isinstance(fields, Mapping):
        raise ValueError(f"expected a JSON object, got {fields!r}")
    if unknown := sorted(fields.keys() - required - optional):
        raise ValueError(f"unknown field {unknown[0]!r}; a later release of bitlinear may read it")
    if missing := sorted(required - fields.keys()):
        raise ValueError(f"the field {missing[0]!r} is missing")
