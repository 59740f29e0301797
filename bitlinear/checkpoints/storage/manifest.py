"""The `quantization_config` of our format: what the tensors alone don't say.

Files of every released version must keep opening, so a field's meaning never changes. A reader
refuses any field or value that it doesn't know, which is what lets later versions add some.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Self

import torch

from bitlinear.record import LayerRecord, check_fields

QUANT_METHOD = "bitlinear"
FORMAT_VERSIONS = (1, 2)
TRANSFORM = "input_transform."


@dataclass
class Manifest:
    layers: dict[str, LayerRecord] = field(default_factory=dict)
    # A tensor with several names is stored once: other name -> stored name.
    shared: dict[str, str] = field(default_factory=dict)

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        version = fields.get("format_version")
        if type(version) is not int or version not in FORMAT_VERSIONS:
            raise ValueError(
                f"the checkpoint has format_version {version!r}, and this release of bitlinear "
                f"reads up to version {FORMAT_VERSIONS[-1]}; a later version needs an upgrade"
            )
        with about("quantization_config"):
            check_fields(fields, {"quant_method", "format_version", "layers"}, {"shared"})
            layers, shared = fields["layers"], fields.get("shared", {})
            if not isinstance(layers, dict):
                raise ValueError("layers must map layer names to their settings")
            if not isinstance(shared, dict) or not all(type(v) is str for v in shared.values()):
                raise ValueError("shared must map tensor names to tensor names")
        records = {}
        for name, layer in layers.items():
            with about(f"layer {name}"):
                records[name] = LayerRecord.from_json(layer)
        manifest = cls(records, dict(shared))
        if version != manifest.version:
            raise ValueError(
                f"the checkpoint has format_version {version}, but its layers are those of "
                f"version {manifest.version}"
            )
        return manifest

    @property
    def version(self) -> int:
        """The earliest that can hold these layers, so that as many releases as possible open it."""
        return max((record.format_version for record in self.layers.values()), default=1)

    def to_json(self) -> dict[str, Any]:
        return {
            "quant_method": QUANT_METHOD,
            "format_version": self.version,
            "layers": {name: record.to_json() for name, record in self.layers.items()},
            "shared": dict(self.shared),
        }


def transform_tensors(record: LayerRecord) -> dict[str, torch.Tensor]:
    """Those of a layer's input transform, on the meta device, by their names inside the layer."""
    transform = record.new_transform()
    return {} if transform is None else transform.state_dict(prefix=TRANSFORM, keep_vars=True)


@contextmanager
def about(subject: object) -> Iterator[None]:
    """Say what a ValueError raised inside is about."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{subject}: {error}") from error
