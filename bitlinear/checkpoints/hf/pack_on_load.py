"""Packing a float model inside `from_pretrained`, one weight at a time."""

import warnings
from dataclasses import replace
from typing import Any

from torch import nn

from bitlinear.checkpoints.hf.pretrained import Loading, expect
from bitlinear.checkpoints.storage.stored import same_matrix
from bitlinear.experts import unstacked
from bitlinear.fitting import DEFAULT_BASES, DEFAULT_GROUP_SIZE
from bitlinear.int8 import Int8Tensor
from bitlinear.swap import (
    Candidate,
    LayerReport,
    PackedLayer,
    Recipe,
    Report,
    SkippedLayer,
    pack_layer,
)
from bitlinear.swap.replace import install
from bitlinear.swap.selection import FLOAT_EXPERTS
from bitlinear.text import some_of


class PackOnLoad(Loading):
    """transformers calls `convert` with each weight that this `packs`."""

    # Not `weight`: disk offload would look for that in the float checkpoint.
    codes_name = "codes"

    def __init__(self, model: Any, recipe: Recipe) -> None:
        super().__init__(model)
        self.selection = recipe.select(model)
        self.recipes = recipe.assign(self.selection)
        # Each weight's key -> its module, and the one that it was selected with.
        self.waiting = {
            member.keys[0]: (member, first)
            for first in self.recipes
            for member in (first, *first.tied)
        }
        self.shapes = {member: member.shape for member, _ in self.waiting.values()}
        self.reports: dict[Candidate, LayerReport] = {}
        self.tables: dict[Candidate, tuple[PackedLayer, str]] = {}

    def packs(self, key: str) -> bool:
        return key in self.waiting

    def bytes_per_weight(self, key: str, as_floats: float) -> float:
        """For planning a device map, before it is known whether the weight is ternary."""
        recipe = self.recipes[self.waiting[key][1]]
        if recipe.only_if_exact:
            return as_floats
        if recipe.weights == "int8":
            return 1 + 2 / Int8Tensor.group_size
        bases, group_size = recipe.format
        group_size = DEFAULT_GROUP_SIZE if group_size == "auto" else group_size
        bits = 2 + (16 / group_size if isinstance(group_size, int) else 0)
        return (DEFAULT_BASES if bases == "auto" else bases) * bits / 8

    def convert(
        self, tensors: dict[str, Any], missing_keys: set[str], **context: Any
    ) -> dict[str, Any]:
        results: dict[str, Any] = {}
        for key, value in tensors.items():
            weight = value[0] if isinstance(value, list) else value
            packed = self._pack(key, weight, missing_keys) if self.packs(key) else None
            results |= {key: value} if packed is None else packed
        return results

    def finish(self) -> None:
        super().finish()
        skipped, experts = list(self.selection.skipped), self.selection.experts
        for pair in zip(experts[::2], experts[1::2], strict=True):
            if not all(projection in self.reports for projection in pair):
                skipped.append(SkippedLayer(pair[0].name.rpartition(".")[0], FLOAT_EXPERTS))
                for lone in filter(self.reports.__contains__, pair):
                    install(self.model, lone.names, unstacked(lone.stored, lone.module))
                    del self.reports[lone]
        absent = [
            c.name
            for c, own in self.recipes.items()
            if c not in self.reports and not own.only_if_exact
        ]
        notes = [f"not in the checkpoint, so left in floats: {some_of(absent)}"] if absent else []
        layers = [report for c, report in self.reports.items() if c not in self.tables]
        tables = [self.reports[candidate] for candidate in self.tables]
        for message in Report.of(self.model, layers, skipped, notes, tables).warnings:
            warnings.warn(message, stacklevel=6)

    def _pack(self, key: str, stored: Any, missing_keys: set[str]) -> dict[str, Any] | None:
        member, first = self.waiting[key]
        weight, shape = member.oriented(stored), self.shapes[member]
        if tuple(weight.shape) != shape:
            raise ValueError(f"{key} has shape {list(weight.shape)}, not {list(shape)}")
        if (layer := pack_layer(member.name, weight, self.recipes[first])) is None:
            return None
        # The first of some tied weights to arrive stands for all, unless another differs.
        members = [member] if first in self.reports else [member, *{first, *first.tied} - {member}]
        self.reports.setdefault(first, layer.report)
        if first in self.selection.embeddings:
            earlier, owner = self.tables.setdefault(first, (layer, member.name))
            if owner != member.name and same_matrix(earlier.packed, layer.packed):
                return {}
        parts = {"codes": layer.packed.data, "scales": layer.packed.scales}
        parameters = {part: nn.Parameter(tensor, False) for part, tensor in parts.items()}
        results = {}
        for other in members:
            kind = other.kind if other.kind in ("embedding", "experts") else "linear"
            record = replace(layer.record, kind=kind)  # type: ignore[arg-type]
            if other.name in self.pending:
                pending = self.pending[other.name]
                pending.record, pending.scale_dtype = record, layer.packed.scales.dtype
            else:
                pending = self.hold(other.name, record, layer.packed.scales.dtype)
            pending.transform = layer.input_transform
            pending.tied_to = None if other is member else member.name
            self.forget_ties_of(other.name)
            self.same_as |= dict.fromkeys(other.names[1:], other.name)
            missing_keys.difference_update(other.keys)
            for part, parameter in parameters.items():
                expect(pending.holder, part, parameter)
                results[f"{other.name}.{part}"] = parameter
        return results
