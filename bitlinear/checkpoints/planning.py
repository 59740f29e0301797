"""What packing a checkpoint will do with each of its tensors, decided from the headers alone."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from bitlinear.checkpoints.binding.guessing import guess_layers
from bitlinear.checkpoints.binding.matching import match
from bitlinear.checkpoints.binding.naming import Naming
from bitlinear.checkpoints.binding.skeleton import UnknownArchitecture, build_skeleton
from bitlinear.checkpoints.storage.stored import Checkpoint, StoredTensor
from bitlinear.record import Layout
from bitlinear.swap import SkippedLayer, select_layers
from bitlinear.text import some_of


@dataclass(frozen=True)
class FloatLayer:
    """A float weight to pack."""

    names: tuple[str, ...]  # as the user knows it: those of its module, if there is a model
    disk_name: str
    weight: StoredTensor
    transposed: bool
    guessed: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self.weight.shape
        return (columns, rows) if self.transposed else (rows, columns)

    @property
    def assumed_layout(self) -> Layout | None:
        if not self.guessed:
            return None
        return "in_out" if self.transposed else "out_in"

    def read(self) -> torch.Tensor:
        weight = self.weight.read()
        return weight.T if self.transposed else weight


@dataclass
class Plan:
    copied: dict[str, StoredTensor]  # by key on disk
    floats: list[FloatLayer] = field(default_factory=list)
    skipped: list[SkippedLayer] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def plan_packing(
    checkpoint: Checkpoint,
    skip: str | Iterable[str] = (),
    include: str | Iterable[str] = (),
    transposed: Iterable[str] | None = None,
) -> Plan:
    """In a checkpoint that has ternary layers, the other weights were left in floats on purpose."""
    if checkpoint.layers and (skip or include or transposed):
        raise ValueError(
            f"the layers of this checkpoint ({checkpoint.format}) are ternary already: "
            "skip, include and transposed only choose among float weights"
        )
    try:
        model = build_skeleton(checkpoint)
    except (UnknownArchitecture, ImportError) as reason:
        if checkpoint.layers:
            return Plan(dict(checkpoint.tensors))
        return _plan_by_names(checkpoint, str(reason), skip, include, transposed)
    if transposed:
        raise ValueError(f"transposed is not needed: {type(model).__name__} says how it is stored")
    return _plan_by_model(checkpoint, model, skip, include)


def _plan_by_model(
    checkpoint: Checkpoint, model: Any, skip: str | Iterable[str], include: str | Iterable[str]
) -> Plan:
    found = match(model, checkpoint)
    needed = {key for name in found.tensors for key in found.origins.get(name, ())}
    needed.update(found.unused)
    plan = Plan({key: tensor for key, tensor in checkpoint.tensors.items() if key in needed})
    if found.unused:
        plan.notes.append(
            f"copied, though {type(model).__name__} has no use for them: {some_of(found.unused)}"
        )
    if checkpoint.layers:
        return plan

    selection, naming = select_layers(model, skip, include), Naming(model)
    plan.skipped = list(selection.skipped)
    packed_keys, consumed = set(), set()
    for layer in selection.layers:
        keys = [f"{name}.weight" for name in layer.names]
        origins = [origin for key in keys for origin in found.origins.get(key, ())]
        disk_name = origins and naming.disk_name(layer.name, origins[0].removesuffix(".weight"))
        if not disk_name:
            reason = "transformers rearranges or computes its weight while loading"
            plan.skipped.append(SkippedLayer(layer.name, reason))
            continue
        weight = found.tensors[keys[0]]
        plan.floats.append(FloatLayer(layer.names, disk_name, weight, layer.kind == "conv1d"))
        packed_keys.update(keys)
        consumed.update(origins)
    for key in consumed:
        del plan.copied[key]
    # One stored tensor may have held several weights, of which only some are packed.
    for key, tensor in found.tensors.items():
        if key not in packed_keys and not consumed.isdisjoint(found.origins.get(key, ())):
            plan.copied[naming.disk_key(key)] = tensor
    return plan


def _plan_by_names(
    checkpoint: Checkpoint,
    reason: str,
    skip: str | Iterable[str],
    include: str | Iterable[str],
    transposed: Iterable[str] | None,
) -> Plan:
    guess = guess_layers(checkpoint.tensors, skip, include, transposed)
    plan = Plan(dict(checkpoint.tensors), skipped=guess.skipped)
    for name in guess.layers:
        weight = plan.copied.pop(f"{name}.weight")
        plan.floats.append(
            FloatLayer((name,), name, weight, name in guess.transposed, guessed=True)
        )
    plan.notes.append(
        f"layers were chosen by their names, because {reason}. Correct the choice with --skip, "
        "--include and --transposed, and open the result with bitlinear.load_into"
    )
    if guess.transposed:
        plan.notes.append(f"taken to be stored as [in, out]: {some_of(sorted(guess.transposed))}")
    return plan
