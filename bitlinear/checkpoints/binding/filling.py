"""Putting a checkpoint's values into a model."""

from collections import defaultdict
from typing import Any

import torch
from torch import nn

from bitlinear.backends.base import Activations
from bitlinear.checkpoints.binding.matching import Match
from bitlinear.checkpoints.binding.naming import split_key
from bitlinear.checkpoints.binding.skeleton import compute_unstored
from bitlinear.checkpoints.storage.heap import trimming
from bitlinear.checkpoints.storage.stored import StoredLayer, StoredTensor
from bitlinear.layer import BitLinear
from bitlinear.packing import PackedTensor
from bitlinear.swap import replace_module

_CPU = torch.device("cpu")


def fill(
    model: nn.Module, found: Match, device: torch.device | None, activations: Activations | None
) -> None:
    """Everything is read before the model is touched, so that a damaged file leaves it as it was.

    Tensors keep the model's dtypes and devices. Those on the meta device go to `device`.
    """
    home = device or _CPU
    targets = model.state_dict(keep_vars=True)
    values = _read_tensors(model, found, targets, home)
    _keep_ties(model, values, targets)
    weights = _read_layers(model, found.layers, home)
    compute_unstored(model, _unstored_on_meta(model, found, targets), home)

    _set_tensors(
        model, {key: values[key] for key in values if not _in_transform(key, found)}, targets
    )
    _swap_layers(model, found.layers, weights, values, activations)
    if device is not None:
        model.to(device)


def _in_transform(key: str, found: Match) -> bool:
    layer, part = split_key(key)
    return layer in found.layers and part != "bias"


def _read_tensors(
    model: nn.Module, found: Match, targets: dict[str, torch.Tensor], home: torch.device
) -> dict[str, torch.Tensor]:
    values = {}
    read: dict[tuple[StoredTensor, torch.dtype], torch.Tensor] = {}
    for key, stored in found.tensors.items():
        is_transform = _in_transform(key, found)
        like: Any = model.get_submodule(split_key(key)[0]).weight if is_transform else targets[key]
        dtype = stored.dtype if is_transform and not stored.dtype.is_floating_point else like.dtype
        if (stored, dtype) not in read:
            read[stored, dtype] = stored.read_as(dtype, key)
        if like.is_meta or is_transform:
            read[stored, dtype] = read[stored, dtype].to(home if like.is_meta else like.device)
        values[key] = read[stored, dtype]
    return values


def _keep_ties(
    model: nn.Module, values: dict[str, torch.Tensor], targets: dict[str, torch.Tensor]
) -> None:
    """Tensors that the model ties, and that were stored apart, become one if they are equal."""
    first_keys: dict[int, str] = {}
    for key in filter(targets.__contains__, values):
        first = first_keys.setdefault(id(targets[key]), key)
        if values[first] is values[key] or torch.equal(values[first], values[key]):
            values[key] = values[first]
        elif _slot(model, first) == _slot(model, key):
            raise ValueError(f"{first} and {key} are one tensor in the model, but differ on disk")


def _unstored_on_meta(
    model: nn.Module, found: Match, targets: dict[str, torch.Tensor]
) -> list[str]:
    non_persistent = [
        key
        for key, buffer in model.named_buffers(remove_duplicate=False)
        if buffer.is_meta and key not in targets and split_key(key)[0] not in found.layers
    ]
    return non_persistent + [key for key in found.unstored if targets[key].is_meta]


def _read_layers(
    model: nn.Module, layers: dict[str, StoredLayer], home: torch.device
) -> dict[str, PackedTensor]:
    weights: dict[str, PackedTensor] = {}
    read: dict[StoredLayer, PackedTensor] = {}
    first_names: dict[nn.Module, str] = {}
    for name, layer in trimming(layers.items()):
        module: Any = model.get_submodule(name)
        if layer not in read:
            device = home if module.weight.is_meta else module.weight.device
            read[layer] = layer.read(device).to(device)
        first = first_names.setdefault(module, name)
        weights[name] = weights.get(first, read[layer])
        if not _same_weight(weights[name], read[layer]):
            raise ValueError(f"{first} and {name} are one layer in the model, but differ on disk")
    return weights


def _same_weight(first: PackedTensor, second: PackedTensor) -> bool:
    return first is second or (
        torch.equal(first.data, second.data) and torch.equal(first.scales, second.scales)
    )


def _set_tensors(
    model: nn.Module, values: dict[str, torch.Tensor], targets: dict[str, torch.Tensor]
) -> None:
    """Copy in place where possible, which keeps what refers to the model's tensors valid."""
    sources = defaultdict(set)
    for key, value in values.items():
        sources[id(targets[key])].add(id(value))
    copies = {}
    parameters: dict[int, nn.Parameter] = {}
    for key, value in values.items():
        target = targets[key]
        is_untied_on_disk = len(sources[id(target)]) > 1
        if not target.is_meta and not is_untied_on_disk:
            copies[key] = value
            continue
        placed = value if target.is_meta else value.to(target.device)
        if isinstance(target, nn.Parameter):
            placed = parameters.setdefault(id(value), nn.Parameter(placed, target.requires_grad))
        setattr(*_slot(model, key), placed)
    if copies:
        model.load_state_dict(copies, strict=False)


def _swap_layers(
    model: nn.Module,
    layers: dict[str, StoredLayer],
    weights: dict[str, PackedTensor],
    values: dict[str, torch.Tensor],
    activations: Activations | None,
) -> None:
    originals: dict[str, Any] = {name: model.get_submodule(name) for name in layers}
    built: dict[tuple[int, int], BitLinear] = {}
    for name, old in originals.items():
        record, identity = layers[name].record, (id(weights[name]), id(old.bias))
        if identity not in built:
            if (transform := record.new_transform()) is not None:
                state = {
                    part: values[f"{name}.input_transform.{part}"]
                    for part in transform.state_dict()
                }
                transform.load_state_dict(state, assign=True)
            built[identity] = BitLinear(
                weights[name],
                old.bias,
                activations or record.activations,
                old.backend if isinstance(old, BitLinear) else "auto",
                input_transform=transform,
                dtype=old.weight.dtype,
            )
        # Inside a shared parent it has been swapped already.
        if model.get_submodule(name) is old:
            replace_module(model, [name], built[identity])


def _slot(model: nn.Module, key: str) -> tuple[nn.Module, str]:
    owner, _, attribute = key.rpartition(".")
    return model.get_submodule(owner), attribute
