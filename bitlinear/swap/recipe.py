"""Recipe: the options of every way to pack a model. `pack_layer` packs one weight by them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from hashlib import shake_128
from typing import Literal, NamedTuple

import torch
from torch import nn

from bitlinear.backends.base import Activations
from bitlinear.fitting import (
    BasesChoice,
    GroupSizeChoice,
    check_format,
    pack,
    pack_if_exact,
    relative_error,
)
from bitlinear.fitting.exact import may_be_exact
from bitlinear.grouped import with_row_scales
from bitlinear.int8 import Int8Tensor, Matrix
from bitlinear.packing import PackedTensor
from bitlinear.record import Kind, LayerRecord, Weights, check_choice
from bitlinear.swap.candidates import Candidate
from bitlinear.swap.patterns import Format, Overrides, resolve_formats
from bitlinear.swap.report import LayerReport
from bitlinear.swap.selection import Selection, select_layers
from bitlinear.transforms import Hadamard, InputTransform

Embeddings = Literal["int8"]

# Each doubling of a rotation's block costs one more stage at every call.
_LARGEST_BLOCK = 1024


@dataclass(frozen=True)
class LayerRecipe:
    """How to pack one weight. One that is ternary already is packed as it is, without loss."""

    format: Format
    activations: Activations | None = None
    rotate: bool = False
    kind: Kind = "linear"
    weights: Weights = "ternary"
    only_if_exact: bool = False


@dataclass(frozen=True)
class Recipe:
    """`convert`'s options, checked once."""

    bases: BasesChoice = "auto"
    group_size: GroupSizeChoice = "auto"
    activations: Activations | None = None
    skip: str | Iterable[str] = ()
    include: str | Iterable[str] = ()
    overrides: Overrides | None = None
    rotate: bool = False
    embeddings: Embeddings | None = None

    def __post_init__(self) -> None:
        check_format(self.bases, self.group_size)
        if self.activations is not None:
            check_choice("activations", self.activations, Activations)
        if self.embeddings is not None:
            check_choice("embeddings", self.embeddings, Embeddings)
        if not isinstance(self.rotate, bool):
            raise TypeError(f"rotate must be True or False, got {self.rotate!r}")
        for name in ("skip", "include"):
            patterns = getattr(self, name)
            object.__setattr__(
                self, name, (patterns,) if isinstance(patterns, str) else (*patterns,)
            )

    def select(self, model: nn.Module) -> Selection:
        return select_layers(model, self.skip, self.include, self.embeddings is not None)

    def resolve(self, layers: Iterable[Sequence[str]]) -> list[LayerRecipe]:
        """For linear layers, each given by all its names."""
        formats = resolve_formats(layers, Format(self.bases, self.group_size), self.overrides)
        return [LayerRecipe(format, self.activations, self.rotate) for format in formats]

    def assign(self, selection: Selection) -> dict[Candidate, LayerRecipe]:
        """For all that was selected: the linear layers, the experts, and the embeddings."""
        ternary = selection.layers + selection.experts
        recipes = dict(zip(ternary, self.resolve(c.names for c in ternary), strict=True))
        for c in selection.experts:
            recipes[c] = replace(recipes[c], kind="experts", only_if_exact=c.only_if_exact)
        for c in selection.embeddings:
            kind: Kind = "embedding" if c.kind == "embedding" else "linear"
            recipes[c] = LayerRecipe(Format(), kind=kind, weights="int8")
        return recipes


class PackedLayer(NamedTuple):
    packed: Matrix
    input_transform: InputTransform | None
    record: LayerRecord
    report: LayerReport

    @classmethod
    def of(
        cls,
        name: str,
        packed: Matrix,
        recipe: LayerRecipe,
        error: float,
        transform: InputTransform | None = None,
        output_error: float | None = None,
    ) -> "PackedLayer":
        if recipe.kind == "experts" and isinstance(packed, PackedTensor):
            packed = with_row_scales(packed)
        activations = recipe.activations or "float"
        record = LayerRecord.of(packed, activations, transform, recipe.kind)
        report = LayerReport.of(name, packed, activations, error, output_error)
        return cls(packed, transform, record, report)

    def to(self, device: torch.device) -> "PackedLayer":
        transform = self.input_transform and self.input_transform.to(device)
        return self._replace(packed=self.packed.to(device), input_transform=transform)


def pack_layer(name: str, weight: torch.Tensor, recipe: LayerRecipe) -> PackedLayer | None:
    """Pack float `weight [out, in]` on its own device. None only for a recipe `only_if_exact`."""
    if (layer := pack_layer_exactly(name, weight, recipe)) or recipe.only_if_exact:
        return layer
    return fit_layer(name, weight, recipe)


def fit_layer(name: str, weight: torch.Tensor, recipe: LayerRecipe) -> PackedLayer:
    """What `pack_layer` returns for a weight that is not ternary."""
    packed: Matrix
    rotation = shared_rotation(weight.shape[1], weight.device) if recipe.rotate else None
    if rotation is not None:
        weight = rotation(weight.detach().float())
    if recipe.weights == "int8":
        packed = Int8Tensor.from_float(weight, f"{name}.weight")
    else:
        packed = pack(weight, *recipe.format, name=f"{name}.weight")
    return PackedLayer.of(name, packed, recipe, relative_error(weight, packed), rotation)


def shared_rotation(in_features: int, device: torch.device) -> Hadamard | None:
    """It follows from the width alone, so layers that share an input agree. An odd one has none."""
    block_size = min(in_features & -in_features, _LARGEST_BLOCK)
    if block_size < 2:
        return None
    noise = torch.tensor(list(shake_128(b"%d" % in_features).digest(in_features)), device=device)
    return Hadamard(in_features, block_size, 1 - 2 * (noise & 1))


def pack_layer_exactly(name: str, weight: torch.Tensor, recipe: LayerRecipe) -> PackedLayer | None:
    """What `pack_layer` returns if it has no need to fit."""
    if recipe.only_if_exact and not may_be_exact(weight):
        return None
    key = name if recipe.kind == "experts" else f"{name}.weight"
    packed = pack_if_exact(weight, *recipe.format, name=key)
    if packed is None:
        return None
    # Only a float64 weight can have digits that no scale holds.
    error = relative_error(weight, packed) if weight.dtype == torch.float64 else 0.0
    return PackedLayer.of(name, packed, recipe, error)
