"""What packing a checkpoint will do with each of its tensors, decided from the headers alone."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from bitlinear.checkpoints.binding.floats import FloatWeight, Group, groups_of, table_groups
from bitlinear.checkpoints.binding.guessing import guess_layers
from bitlinear.checkpoints.binding.matching import match
from bitlinear.checkpoints.binding.naming import Naming
from bitlinear.checkpoints.binding.skeleton import UnknownArchitecture, build_skeleton
from bitlinear.checkpoints.storage.manifest import transform_tensors
from bitlinear.checkpoints.storage.stored import Checkpoint, StoredLayer, StoredTensor
from bitlinear.record import Layout
from bitlinear.swap import Recipe, SkippedLayer
from bitlinear.text import some_of


@dataclass(frozen=True)
class Destination:
    """Where a float weight goes once it is packed."""

    name: str  # on disk
    origins: Collection[str]  # the keys on disk that it is made from
    assumed_layout: Layout | None = None


@dataclass
class Plan:
    """All by their names on disk."""

    layers: dict[str, StoredLayer]  # those that are packed already
    tensors: dict[str, StoredTensor]
    groups: list[Group] = field(default_factory=list)
    destinations: dict[FloatWeight, Destination] = field(default_factory=dict)
    # One stored tensor may hold several of the model's: their key, its key on disk and origins.
    parts: dict[str, tuple[str, StoredTensor, Collection[str]]] = field(default_factory=dict)
    skipped: list[SkippedLayer] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def copied_beside(self, packed: Collection[FloatWeight]) -> dict[str, StoredTensor]:
        """The tensors that stay in floats if these weights are packed."""
        consumed = {key for weight in packed for key in self.destinations[weight].origins}
        packed_keys = {key for weight in packed for key in weight.keys}
        copied = {key: tensor for key, tensor in self.tensors.items() if key not in consumed}
        for key, (disk_key, tensor, origins) in self.parts.items():
            if key not in packed_keys and not consumed.isdisjoint(origins):
                copied[disk_key] = tensor
        return copied


def plan_packing(
    checkpoint: Checkpoint, recipe: Recipe, transposed: Iterable[str] | None = None
) -> Plan:
    """In a checkpoint that has ternary layers, the other weights were left in floats on purpose."""
    if checkpoint.layers and (recipe.skip or recipe.include or transposed):
        raise ValueError(
            f"the layers of this checkpoint ({checkpoint.format}) are ternary already: "
            "skip, include and transposed only choose among float weights"
        )
    try:
        model = build_skeleton(checkpoint)
    except (UnknownArchitecture, ImportError) as reason:
        if recipe.embeddings is not None:
            raise ValueError(f"cannot tell which tensor is the embedding: {reason}") from None
        if checkpoint.layers:
            return Plan(dict(checkpoint.layers), dict(checkpoint.tensors))
        return _plan_by_names(checkpoint, str(reason), recipe, transposed)
    if transposed:
        raise ValueError(f"transposed is not needed: {type(model).__name__} says how it is stored")
    return _plan_by_model(checkpoint, model, recipe)


def _plan_by_model(checkpoint: Checkpoint, model: Any, recipe: Recipe) -> Plan:
    found, naming = match(model, checkpoint), Naming(model)
    needed = {key for name in found.tensors for key in found.origins.get(name, ())}
    needed.update(found.unused)
    tensors = {key: t for key, t in checkpoint.tensors.items() if key in needed}
    plan = Plan(dict(checkpoint.layers), tensors)
    if found.unused:
        plan.notes.append(
            f"copied, though {type(model).__name__} has no use for them: {some_of(found.unused)}"
        )
    for name in found.tied:
        disk_name = naming.disk_name(name) or name
        layer = plan.layers[disk_name] = found.layers[name]
        parts = transform_tensors(layer.record)
        tensors |= {f"{disk_name}.{part}": found.tensors[f"{name}.{part}"] for part in parts}

    groups = []
    if not checkpoint.layers:
        selection = recipe.select(model)
        groups, plan.skipped = groups_of(selection, recipe, found), list(selection.skipped)
    if bool(checkpoint.layers) == (recipe.embeddings is not None):
        groups += table_groups(model, recipe, found)
    for group in groups:
        destinations = {weight: _destination(weight, found.origins, naming) for weight in group}
        if all(place.name for place in destinations.values()) and any(
            place.origins for place in destinations.values()
        ):
            plan.groups.append(group)
            plan.destinations |= destinations
        elif not (group[0].is_table and group[0].recipe.only_if_exact):
            reason = "transformers rearranges or computes its weight while loading"
            plan.skipped.append(SkippedLayer(group[0].name, reason))
    consumed = {key for place in plan.destinations.values() for key in place.origins}
    plan.parts = {
        key: (naming.disk_key(key), tensor, found.origins[key])
        for key, tensor in found.tensors.items()
        if not consumed.isdisjoint(found.origins.get(key, ()))
    }
    return plan


def _destination(weight: FloatWeight, origins: dict[str, list[str]], naming: Naming) -> Destination:
    keys = [origin for key in weight.keys for origin in origins.get(key, ())]
    preferred = keys[0].removesuffix(".weight") if keys else None
    return Destination(naming.disk_name(weight.name, preferred) or "", keys)


def _plan_by_names(
    checkpoint: Checkpoint, reason: str, recipe: Recipe, transposed: Iterable[str] | None
) -> Plan:
    guess = guess_layers(checkpoint.tensors, recipe.skip, recipe.include, transposed)
    plan = Plan({}, dict(checkpoint.tensors), skipped=guess.skipped)
    recipes = recipe.resolve((name,) for name in guess.layers)
    for name, own in zip(guess.layers, recipes, strict=True):
        keys = (f"{name}.weight",)
        stored, is_transposed = checkpoint.tensors[keys[0]], name in guess.transposed
        rows, columns = stored.shape[::-1] if is_transposed else stored.shape
        oriented = torch.t if is_transposed else torch.detach
        weight = FloatWeight((name,), keys, (rows, columns), stored, oriented, own)
        plan.groups.append((weight,))
        plan.destinations[weight] = Destination(name, keys, "in_out" if is_transposed else "out_in")
    plan.notes.append(
        f"layers were chosen by their names, because {reason}. Correct the choice with --skip, "
        "--include and --transposed, and open the result with bitlinear.load_into"
    )
    if guess.transposed:
        plan.notes.append(f"taken to be stored as [in, out]: {some_of(sorted(guess.transposed))}")
    return plan
