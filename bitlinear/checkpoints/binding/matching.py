"""Pairing a checkpoint's tensors with a model's, from the headers alone."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from bitlinear.checkpoints.binding import targets
from bitlinear.checkpoints.binding.naming import Naming, split_key
from bitlinear.checkpoints.storage.manifest import TRANSFORM, transform_tensors
from bitlinear.checkpoints.storage.stored import Checkpoint, StoredLayer, StoredTensor
from bitlinear.packed_module import PackedModule
from bitlinear.swap.roles import is_transformers_model
from bitlinear.text import some_of

# Buffers that old releases of transformers stored, and that are computed now.
_COMPUTED = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$", r"\.attn\.(masked_)?bias$")
# What pruning, weight norm and parametrizations keep in the place of a tensor that they compute.
_INGREDIENT = re.compile(r"(.+)_(?:orig|mask|[guv])|(.*)parametrizations\.(\w+)\..+")


@dataclass
class Match:
    """A checkpoint under the model's own names, with every shape checked."""

    layers: dict[str, StoredLayer]
    tensors: dict[str, StoredTensor]
    origins: dict[str, list[str]]  # the keys on disk that each tensor is made from
    unstored: list[str]  # keys that the model computes if they are absent
    unused: list[str]  # keys on disk that the model has no place for
    tied: dict[str, str]  # layers that are not on disk -> the layer whose matrix they have


def match(model: nn.Module, checkpoint: Checkpoint) -> Match:
    naming = Naming(model)
    names = {layer: naming.module_name(layer) or layer for layer in checkpoint.layers}
    layers = {names[name]: layer for name, layer in checkpoint.layers.items()}
    parts = {key: split_key(key, names) for key in checkpoint.tensors}
    others = {key: checkpoint.tensors[key] for key, (layer, _) in parts.items() if layer is None}
    tensors, origins = naming.translate(others)
    for key, (layer_name, part) in parts.items():
        if layer_name is not None:
            tensors[f"{names[layer_name]}.{part}"] = checkpoint.tensors[key]
            origins[f"{names[layer_name]}.{part}"] = [key]

    added = []
    if checkpoint.manifest is not None and is_transformers_model(model):
        added = [name for name in layers if targets.is_addition(model, name)]
        layers = {name: layer for name, layer in layers.items() if name not in added}
    tied = targets.tied_layers(model, layers, tensors)
    for name, source in tied.items():
        layers[name] = replace(
            layers[source], record=targets.tied_record(model, name, layers[source].record)
        )
        for part in transform_tensors(layers[name].record):
            _share([f"{source}.{part}", f"{name}.{part}"], tensors)
    for name, layer in layers.items():
        targets.check_target(model, name, layer.record)
    targets.check_experts(model, layers)

    wanted = _wanted_tensors(model, layers)
    for same in targets.names_by_identity(wanted.items()):
        _share(same, tensors)
    tensors |= _pruned(wanted.keys() - tensors.keys(), tensors)
    missing = [key for key in wanted if key not in tensors]
    optional = _declared(model, "_keys_to_ignore_on_load_missing", "_keys_to_ignore_on_save")
    if required := [key for key in missing if not _matches_any(optional, key)]:
        raise ValueError(f"the checkpoint lacks tensors that the model needs: {some_of(required)}")
    for key, target in wanted.items():
        if key in tensors:
            _check_tensor(key, tensors[key], target)

    # A computed tensor may be stored beside its ingredients, and a model takes either.
    covered = set(map(computed_key, wanted))
    extra = [key for key in tensors if key not in wanted and computed_key(key) not in covered]
    if stray := [key for key in extra if split_key(key, layers)[0] is not None]:
        raise ValueError(f"the model's layers have no place for {some_of(stray)}")
    ignored = _declared(model, "_keys_to_ignore_on_load_unexpected")
    ignored += _COMPUTED if is_transformers_model(model) else ()
    unused = [key for name in extra if not _matches_any(ignored, name) for key in origins[name]]
    if unused and (checkpoint.exhaustive or not is_transformers_model(model)):
        raise ValueError(f"{type(model).__name__} has no place for {some_of(unused)}")
    tensors = {key: tensor for key, tensor in tensors.items() if key in wanted}
    return Match(layers, tensors, origins, missing, unused + added, tied)


def computed_key(key: str) -> str:
    """The key of the tensor that this one is an ingredient of, or else its own."""
    found = _INGREDIENT.fullmatch(key)
    return key if found is None else "".join(filter(None, found.groups()))


def _wanted_tensors(model: nn.Module, layers: dict[str, StoredLayer]) -> dict[str, torch.Tensor]:
    """The state dict that the model will have, without codes and scales."""
    packed = (name for name, module in model.named_modules() if isinstance(module, PackedModule))
    if floats := [name for name in packed if name not in layers]:
        raise ValueError(f"{some_of(floats)}: packed in the model, but not in the checkpoint")
    wanted = {}
    for key, tensor in model.state_dict(keep_vars=True).items():
        layer, part = split_key(key, layers)
        is_replaced = part in ("weight", "scales") or part.startswith(TRANSFORM)
        if key not in layers and not (layer is not None and is_replaced):
            wanted[key] = tensor
    for name, stored in layers.items():
        wanted |= {f"{name}.{part}": t for part, t in transform_tensors(stored.record).items()}
    return wanted


def _pruned(keys: Iterable[str], tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Those of `keys` that were pruned when they were saved."""
    return {
        key: StoredTensor(whole.shape, whole.dtype, whole.nbytes, partial(_masked, whole, mask))
        for key in keys
        if (whole := tensors.get(f"{key}_orig")) and (mask := tensors.get(f"{key}_mask"))
        if whole.shape == mask.shape
    }


def _masked(whole: StoredTensor, mask: StoredTensor) -> torch.Tensor:
    return whole.read() * mask.read().to(whole.dtype)


def _check_tensor(key: str, stored: StoredTensor, target: torch.Tensor) -> None:
    if stored.shape != target.shape:
        raise ValueError(
            f"{key} is {stored.describe()} in the checkpoint, but has shape {list(target.shape)} "
            "in the model that the config or the caller gave"
        )
    if target.is_floating_point() and not stored.dtype.is_floating_point:
        raise ValueError(
            f"{key} is {stored.describe()} in the checkpoint, but {target.dtype} in the model"
        )


def _share(same: list[str], stored: dict[str, Any]) -> None:
    """What the model holds under several names need only be stored under one."""
    if present := [name for name in same if name in stored]:
        for name in same:
            stored.setdefault(name, stored[present[0]])


def _declared(model: nn.Module, *attributes: str) -> list[str]:
    return [pattern for name in attributes for pattern in getattr(model, name, None) or ()]


def _matches_any(patterns: Iterable[str], key: str) -> bool:
    return any(re.search(pattern, key) for pattern in patterns)
