"""Packing the weights that a checkpoint holds in floats, for `load` and `pack` alike."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import nn

from bitlinear.checkpoints.binding.matching import Match
from bitlinear.checkpoints.binding.targets import find
from bitlinear.checkpoints.storage.stored import StoredTensor, same_matrix
from bitlinear.fitting import is_ternary, relative_error
from bitlinear.int8 import Int8Tensor
from bitlinear.swap import Candidate, LayerRecipe, PackedLayer, Recipe, Selection, pack_layer
from bitlinear.swap.recipe import pack_layer_exactly

_PROBE_ROWS = 64


@dataclass(frozen=True, eq=False)
class FloatWeight:
    names: tuple[str, ...]  # those of its module, if there is a model
    keys: tuple[str, ...]  # in the model's state dict
    shape: tuple[int, int]
    stored: StoredTensor
    oriented: Callable[[torch.Tensor], torch.Tensor]  # to `[out, in]`
    recipe: LayerRecipe

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def is_table(self) -> bool:
        """Whether it is a token embedding or a head."""
        return self.recipe.weights == "int8"


# Weights that are packed together or not at all: one layer, both projections of some experts, or
# an embedding with what is tied to it.
Group = tuple[FloatWeight, ...]


def groups_of(selection: Selection, recipe: Recipe, found: Match) -> list[Group]:
    """What was selected, as far as the checkpoint holds it in floats."""
    recipes = recipe.assign(selection)
    together: list[tuple[Candidate, ...]] = [(layer,) for layer in selection.layers]
    together += zip(selection.experts[::2], selection.experts[1::2], strict=True)
    together += [(table, *table.tied) for table in selection.embeddings]
    groups = []
    for members in together:
        held = [member for member in members if member.keys[0] in found.tensors]
        if weights := tuple(
            _weight(member, recipes.get(member, recipes[members[0]]), found) for member in held
        ):
            groups.append(weights)
    return groups


def table_groups(model: nn.Module, recipe: Recipe, found: Match) -> list[Group]:
    """The token embedding and the head. Unless the recipe asks, only if they prove ternary."""
    try:
        selection = replace(recipe, embeddings="int8").select(model)
    except ValueError:  # it has none
        if recipe.embeddings is not None:
            raise
        return []
    tables = Selection(embeddings=selection.embeddings)
    groups = groups_of(tables, replace(recipe, overrides=None), found)
    if recipe.embeddings is None:
        return [tuple(map(exactly, group)) for group in groups]
    for layer in selection.skipped:
        if isinstance(find(model, layer.name), nn.Embedding) and layer.name not in found.layers:
            warnings.warn(f"{layer.name} stays in floats: {layer.reason}", stacklevel=4)
    return groups


def exactly(weight: FloatWeight) -> FloatWeight:
    return replace(weight, recipe=replace(weight.recipe, only_if_exact=True))


def pack_group(group: Group, device: torch.device) -> dict[FloatWeight, PackedLayer]:
    """Empty if it stays in floats. Tied weights that are equal get one matrix."""
    layers: dict[FloatWeight, PackedLayer] = {}
    for weight in group:
        first = layers.get(group[0]) if weight.is_table else None
        layer = first if first and weight.stored is group[0].stored else _pack(weight, device)
        if layer is None:
            return {}
        if first and not layer.input_transform and same_matrix(layer.packed, first.packed):
            layer = layer if first.input_transform else first
        layers[weight] = layer._replace(record=replace(layer.record, kind=weight.recipe.kind))
    return layers


def _weight(candidate: Candidate, recipe: LayerRecipe, found: Match) -> FloatWeight:
    if recipe.weights == "int8":
        recipe = replace(recipe, kind="embedding" if candidate.kind == "embedding" else "linear")
    stored = found.tensors[candidate.keys[0]]
    keys = tuple(candidate.keys)
    return FloatWeight(candidate.names, keys, candidate.shape, stored, candidate.oriented, recipe)


def _pack(weight: FloatWeight, device: torch.device) -> PackedLayer | None:
    name, stored, recipe = weight.name, weight.stored, weight.recipe

    def read(source: StoredTensor) -> torch.Tensor:
        return weight.oriented(source.read_as(source.dtype, name, device))

    if stored.rotated is not None:
        if weight.oriented(torch.empty(1, 2, device="meta")).shape != (1, 2):
            raise ValueError(f"{name} is stored as [in, out], and its rotation is of the outputs")
        raw, rotation = stored.rotated
        may_be_exact = not weight.is_table or _starts_ternary(raw)
        if may_be_exact and (exact := pack_layer_exactly(name, read(raw), recipe)):
            return PackedLayer.of(name, exact.packed, recipe, 0.0, rotation.transform())
    if not weight.is_table or _starts_ternary(stored):
        return pack_layer(name, read(stored), recipe)
    return None if recipe.only_if_exact else _as_int8(weight, device)


def _starts_ternary(stored: StoredTensor) -> bool:
    """Spares reading all of a table that is not. Its first rows may all be zero."""
    rows = next(stored.row_blocks())[:_PROBE_ROWS]
    return bool(rows.isfinite().all()) and is_ternary(rows)


def _as_int8(weight: FloatWeight, device: torch.device) -> PackedLayer:
    """A few rows at a time, since a table can be gigabytes in floats."""
    data = torch.empty(weight.shape, dtype=torch.int8, device=device)
    scales = data.new_empty(Int8Tensor.scales_shape(weight.shape), dtype=torch.float16)
    start, squares, squared_errors = 0, 0.0, 0.0
    for block in weight.stored.row_blocks():
        rows, block = slice(start, start + len(block)), block.to(device)
        part = Int8Tensor.from_float(block, weight.keys[0])
        data[rows], scales[rows], start = part.data, part.scales, rows.stop
        square = float(torch.linalg.vector_norm(block.float())) ** 2
        squares += square
        squared_errors += square * relative_error(block, part) ** 2
    error = math.sqrt(squared_errors / squares) if squares else 0.0
    return PackedLayer.of(weight.name, Int8Tensor(data, scales), weight.recipe, error)
