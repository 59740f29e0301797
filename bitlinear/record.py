"""LayerRecord: what a packed module's tensors don't say, as checkpoints store it.

A field's meaning never changes, and one that format version 1 lacks is left out at its default.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal, Self, get_args

import torch

from bitlinear.backends.base import Activations
from bitlinear.int8 import Int8Tensor, Matrix, packed_matrix
from bitlinear.packing import GroupSize, check_bases, check_group_size
from bitlinear.transforms import Hadamard, InputTransform, transform_from_description

Layout = Literal["out_in", "in_out"]
Kind = Literal["linear", "embedding", "experts"]
Weights = Literal["ternary", "int8"]

_MAX_FEATURES = 2**31 - 1
_REQUIRED_FIELDS = {"shape", "bases", "group_size", "activations", "input_transform"}
_OPTIONAL_FIELDS = {"assumed_layout": None, "kind": "linear", "weights": "ternary"}


@dataclass(frozen=True)
class LayerRecord:
    """`shape` is the matrix's: an embedding has a row for each token, and experts are stacked."""

    shape: tuple[int, int]
    bases: int
    group_size: GroupSize
    activations: Activations = "float"
    input_transform: dict[str, Any] | None = None
    # Set when a weight was packed with no model to say which axis is its input. A loader checks it
    # against the module, since a square weight would otherwise load transposed.
    assumed_layout: Layout | None = None
    kind: Kind = "linear"
    weights: Weights = "ternary"

    @classmethod
    def of(
        cls,
        packed: Matrix,
        activations: Activations = "float",
        input_transform: InputTransform | None = None,
        kind: Kind = "linear",
    ) -> Self:
        return cls(
            (packed.shape[0], packed.shape[1]),
            packed.bases,
            packed.group_size,
            activations,
            None if input_transform is None else input_transform.describe(),
            kind=kind,
            weights="int8" if isinstance(packed, Int8Tensor) else "ternary",
        )

    @classmethod
    def from_json(cls, fields: Any) -> Self:
        check_fields(fields, _REQUIRED_FIELDS, set(_OPTIONAL_FIELDS))
        shape = fields["shape"]
        sizes = shape if isinstance(shape, list | tuple) else ()
        if len(sizes) != 2 or any(type(n) is not int or not 0 <= n <= _MAX_FEATURES for n in sizes):
            raise ValueError(f"shape must be [out, in], got {shape!r}")
        if "assumed_layout" in fields:
            check_choice("assumed_layout", fields["assumed_layout"], Layout)
        if not isinstance(fields["input_transform"], dict | None):
            raise ValueError(f"unknown input_transform {fields['input_transform']!r}")
        record = cls(**{**fields, "shape": tuple(shape)})
        record._check()
        return record

    def to_json(self) -> dict[str, Any]:
        fields = {**asdict(self), "shape": list(self.shape)}
        unset = {name for name, default in _OPTIONAL_FIELDS.items() if fields[name] == default}
        return {name: value for name, value in fields.items() if name not in unset}

    @property
    def format_version(self) -> int:
        """The first version of the format that can hold this layer."""
        rotated = (self.input_transform or {}).get("kind") == Hadamard.kind
        return 2 if rotated or (self.kind, self.weights) != ("linear", "ternary") else 1

    def matrix(self, codes: torch.Tensor, scales: torch.Tensor) -> Matrix:
        """The stored tensors as this layer's matrix, with their shapes and values checked."""
        matrix = packed_matrix(codes, scales, self.shape[1], self.group_size, check_values=True)
        if matrix.shape != self.shape:
            raise ValueError(f"the codes hold a {tuple(matrix.shape)} matrix, not {self.shape}")
        return matrix

    def new_transform(self) -> InputTransform | None:
        """The layer's input transform, with its tensors on the meta device."""
        if self.input_transform is None:
            return None
        with torch.device("meta"):
            return transform_from_description(self.input_transform, self.shape[1])

    def _check(self) -> None:
        check_choice("kind", self.kind, Kind)
        check_choice("weights", self.weights, Weights)
        check_choice("activations", self.activations, Activations)
        check_bases(self.bases)
        if self.weights == "ternary":
            check_group_size(self.group_size)
        elif (self.bases, self.group_size, self.activations) != (1, Int8Tensor.group_size, "float"):
            raise ValueError("int8 weights have one base, groups of 32 and float activations")
        elif self.kind == "experts":
            raise ValueError("the weights of experts must be ternary")
        transform = self.new_transform()
        if self.kind == "embedding" and not isinstance(transform, Hadamard | None):
            raise ValueError(f"an embedding cannot have the transform {self.input_transform}")


def check_choice(name: str, value: object, choices: Any) -> None:
    """Refuse a value that is not one of a Literal type's."""
    if value not in get_args(choices):
        raise ValueError(f"{name} must be one of {get_args(choices)}, got {value!r}")


def check_fields(fields: Any, required: set[str], optional: set[str]) -> None:
    if not isinstance(fields, Mapping):
        raise ValueError(f"expected a JSON object, got {fields!r}")
    if unknown := sorted(fields.keys() - required - optional):
        raise ValueError(f"unknown field {unknown[0]!r}; a later release of bitlinear may read it")
    if missing := sorted(required - fields.keys()):
        raise ValueError(f"the field {missing[0]!r} is missing")
