"""Stacks of experts, as transformers holds them: two parameters, gate_up_proj and down_proj."""

from dataclasses import replace

from bitlinear.checkpoints.readers.rearranging import (
    Stored,
    as_floats,
    gate_and_up,
    reshaped,
    shape_of,
)
from bitlinear.checkpoints.storage.stored import Checkpoint, StoredLayer, StoredTensor


def add_experts(checkpoint: Checkpoint, stacks: dict[str, Stored], count: int) -> None:
    """`stacks` have names such as `X.experts.up_proj`. Packed ones are stacked by rows."""
    blocks: dict[str, dict[str, Stored]] = {}
    for name, stack in stacks.items():
        owner, _, role = name.rpartition(".")
        blocks.setdefault(owner, {})[role] = stack
    for owner, parts in blocks.items():
        if not all(isinstance(part, StoredLayer) for part in parts.values()):
            parts = {role: _stacked_floats(part, count) for role, part in parts.items()}
        if {"gate_proj", "up_proj"} <= parts.keys() and "gate_up_proj" not in parts:
            gate, up = parts.pop("gate_proj"), parts.pop("up_proj")
            if shape_of(gate) != shape_of(up):
                raise ValueError(f"the gate and up projections of {owner} differ in shape")
            parts["gate_up_proj"] = gate_and_up(gate, up, count)
        for role, part in parts.items():
            if isinstance(part, StoredLayer):
                record = replace(part.record, kind="experts")
                checkpoint.layers[f"{owner}.{role}"] = replace(part, record=record)
            else:
                checkpoint.tensors[f"{owner}.{role}"] = part


def _stacked_floats(item: Stored, count: int) -> StoredTensor:
    if isinstance(item, StoredTensor):
        return item
    rows, width = item.record.shape
    return reshaped(as_floats(item), (count, rows // count, width))
