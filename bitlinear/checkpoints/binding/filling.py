"""Putting a checkpoint's values into a model."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from bitlinear.backends.base import Activations
from bitlinear.checkpoints.binding.matching import Match
from bitlinear.checkpoints.binding.naming import split_key
from bitlinear.checkpoints.binding.skeleton import compute_unstored
from bitlinear.checkpoints.binding.targets import replaced_module, weight_of
from bitlinear.checkpoints.storage.heap import trimming
from bitlinear.checkpoints.storage.manifest import TRANSFORM
from bitlinear.checkpoints.storage.progress import progress_bar
from bitlinear.checkpoints.storage.stored import CPU, StoredLayer, StoredTensor, same_matrix
from bitlinear.int8 import Matrix
from bitlinear.packed_module import PackedModule
from bitlinear.swap import keep_resizable, module_for, replace_module
from bitlinear.transforms import InputTransform


def fill(
    model: nn.Module, found: Match, device: torch.device | None, activations: Activations | None
) -> None:
    """Everything is read before the model is touched, so that a damaged file leaves it as it was.

    Tensors keep the model's dtypes and devices. Those on the meta device go to `device`.
    """
    home = device or CPU
    targets = model.state_dict(keep_vars=True)
    plain = {key: stored for key, stored in found.tensors.items() if not _in_transform(key, found)}
    sizes = {layer.read: layer.nbytes for layer in found.layers.values()}
    with progress_bar(
        "Loading", sum(t.nbytes for t in set(plain.values())) + sum(sizes.values())
    ) as bar:
        values = _read_tensors(plain, targets, home, bar)
        _keep_ties(model, values, targets)
        weights = _read_layers(model, found.layers, home, bar)
    transforms = {
        name: _read_transform(model, name, found, weights[name].device) for name in weights
    }
    compute_unstored(model, _unstored_on_meta(model, found, targets), home)

    _set_tensors(model, values, targets)
    _swap_layers(model, found, weights, transforms, activations)
    keep_resizable(model)
    if device is not None:
        model.to(device)


def _in_transform(key: str, found: Match) -> bool:
    layer, part = split_key(key, found.layers)
    return layer is not None and part.startswith(TRANSFORM)


def _read_tensors(
    tensors: dict[str, StoredTensor], targets: dict[str, torch.Tensor], home: torch.device, bar: Any
) -> dict[str, torch.Tensor]:
    values = {}
    read: dict[tuple[StoredTensor, torch.dtype], torch.Tensor] = {}
    for key, stored in tensors.items():
        dtype = targets[key].dtype
        if (stored, dtype) not in read:
            read[stored, dtype] = stored.read_as(dtype, key, home if targets[key].is_meta else CPU)
            bar.update(stored.nbytes)
        values[key] = read[stored, dtype]
    return values


def _read_transform(
    model: nn.Module, name: str, found: Match, device: torch.device
) -> InputTransform | None:
    if (transform := found.layers[name].record.new_transform()) is None:
        return None
    state = {}
    for part, like in transform.state_dict().items():
        key = f"{name}.{TRANSFORM}{part}"
        stored = found.tensors[key]
        dtype = weight_of(model, name).dtype if like.is_floating_point() else stored.dtype
        state[part] = stored.read_as(dtype, key)
    load_transform(name, transform, state)
    return transform.to(device)


def load_transform(name: str, transform: InputTransform, state: dict[str, torch.Tensor]) -> None:
    try:
        transform.load_state_dict(state, assign=True)
    except RuntimeError as error:
        raise ValueError(f"layer {name}: {' '.join(str(error).split())}") from None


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
        if buffer.is_meta and key not in targets and not _is_replaced(key, found)
    ]
    return non_persistent + [key for key in found.unstored if targets[key].is_meta]


def _is_replaced(key: str, found: Match) -> bool:
    layer, part = split_key(key, found.layers)
    return layer is not None and (part in ("codes", "scales") or part.startswith(TRANSFORM))


def _read_layers(
    model: nn.Module, layers: dict[str, StoredLayer], home: torch.device, bar: Any
) -> dict[str, Matrix]:
    """Matrices that the model ties, and that were stored apart, become one if they are equal."""
    weights: dict[str, Matrix] = {}
    read: dict[object, Matrix] = {}
    first_names: dict[object, str] = {}
    for name, layer in trimming(layers.items()):
        module, old = replaced_module(model, name, layer.record), weight_of(model, name)
        device = home if old.is_meta else old.device
        if (layer.read, device) not in read:
            read[layer.read, device] = layer.read(device).to(device)
            bar.update(layer.nbytes)
        weights[name] = read[layer.read, device]
        is_packed = isinstance(module, PackedModule)
        first = first_names.setdefault(module.codes if is_packed else old, name)
        if same_matrix(weights[first], weights[name]):
            weights[name] = weights[first]
        elif module is replaced_module(model, first, layer.record):
            raise ValueError(f"{first} and {name} are one layer in the model, but differ on disk")
    return weights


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
    found: Match,
    weights: dict[str, Matrix],
    transforms: dict[str, InputTransform | None],
    activations: Activations | None,
) -> None:
    records = {name: layer.record for name, layer in found.layers.items()}
    originals = {name: replaced_module(model, name, record) for name, record in records.items()}
    built: dict[object, PackedModule] = {}
    owners: dict[int, str] = {}  # of each matrix, the first layer
    layers: dict[str, PackedModule] = {}
    for name, old in originals.items():
        record = records[name]
        if activations is not None and record.kind != "embedding" and record.weights == "ternary":
            record = replace(record, activations=activations)
        owner = owners.setdefault(id(weights[name]), name)
        if not _same_transform(transforms[owner], transforms[name]):
            owner = name
        # Embeddings that share a table may each do something of their own around the lookup.
        rest = old if record.kind == "embedding" else getattr(old, "bias", None)
        identity = (owner, record.kind, record.activations, id(rest))
        if identity not in built:
            built[identity] = module_for(record, weights[name], old, transforms[name])
            if owner != name:
                built[identity].tie_to(layers[owner])
        layers[name] = built[identity]
        # Inside a shared parent it has been swapped already.
        if replaced_module(model, name, record) is old:
            replace_module(model, [name], layers[name])


def _same_transform(first: InputTransform | None, second: InputTransform | None) -> bool:
    if first is None or second is None or first is second:
        return first is second
    pairs = zip(first.state_dict().values(), second.state_dict().values(), strict=False)
    return first.describe() == second.describe() and all(torch.equal(*pair) for pair in pairs)


def _slot(model: nn.Module, key: str) -> tuple[nn.Module, str]:
    owner, _, attribute = key.rpartition(".")
    return model.get_submodule(owner), attribute
