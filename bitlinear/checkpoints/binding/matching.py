"""Pairing a checkpoint's tensors with a model's, from the headers alone."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from bitlinear.checkpoints.binding.naming import Naming, split_key
from bitlinear.checkpoints.storage.stored import Checkpoint, StoredLayer, StoredTensor
from bitlinear.layer import BitLinear
from bitlinear.record import LayerRecord
from bitlinear.swap import select_layers
from bitlinear.swap.roles import is_transformers_model
from bitlinear.text import some_of

# Buffers that old releases of transformers stored, and that are computed now.
_COMPUTED = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$", r"\.attn\.(masked_)?bias$")


@dataclass
class Match:
    """A checkpoint under the model's own names, with every shape checked."""

    layers: dict[str, StoredLayer]
    tensors: dict[str, StoredTensor]
    origins: dict[str, list[str]]  # the keys on disk that each tensor is made from
    unstored: list[str]  # keys that the model computes if they are absent
    unused: list[str]  # keys on disk that the model has no place for


def match(model: nn.Module, checkpoint: Checkpoint) -> Match:
    naming = Naming(model)
    names = {layer: naming.module_name(layer) or layer for layer in checkpoint.layers}
    layers = {names[name]: layer for name, layer in checkpoint.layers.items()}
    for name, layer in layers.items():
        check_target(model, name, layer.record)
    for same in _names_by_identity(model.named_modules(remove_duplicate=False)):
        _share(same, layers)

    own = {key: split_key(key) for key in checkpoint.tensors if split_key(key)[0] in names}
    others = {key: tensor for key, tensor in checkpoint.tensors.items() if key not in own}
    tensors, origins = naming.translate(others)
    for key, (layer_name, part) in own.items():
        tensors[f"{names[layer_name]}.{part}"] = checkpoint.tensors[key]
        origins[f"{names[layer_name]}.{part}"] = [key]

    wanted = _wanted_tensors(model, layers)
    for same in _names_by_identity(wanted.items()):
        _share(same, tensors)
    missing = [key for key in wanted if key not in tensors]
    optional = _declared(model, "_keys_to_ignore_on_load_missing", "_keys_to_ignore_on_save")
    if required := [key for key in missing if not _matches_any(optional, key)]:
        raise ValueError(f"the checkpoint lacks tensors that the model needs: {some_of(required)}")
    for key, target in wanted.items():
        if key in tensors:
            _check_tensor(key, tensors[key], target)

    extra = [key for key in tensors if key not in wanted]
    if stray := [key for key in extra if split_key(key)[0] in layers]:
        raise ValueError(f"the model's layers have no place for {some_of(stray)}")
    ignored = _declared(model, "_keys_to_ignore_on_load_unexpected")
    ignored += _COMPUTED if is_transformers_model(model) else ()
    unused = [key for name in extra if not _matches_any(ignored, name) for key in origins[name]]
    if unused and (checkpoint.exhaustive or not is_transformers_model(model)):
        raise ValueError(f"{type(model).__name__} has no place for {some_of(unused)}")
    return Match(
        layers, {k: t for k, t in tensors.items() if k in wanted}, origins, missing, unused
    )


def check_target(model: nn.Module, name: str, record: LayerRecord) -> None:
    """Refuse a packed layer that cannot take the place of the model's module of that name."""
    try:
        module = model.get_submodule(name)
    except AttributeError:
        raise ValueError(f"the checkpoint has a layer {name}, but the model has none") from None
    if isinstance(module, BitLinear):
        shape = (module.out_features, module.in_features)
    else:
        is_transposed, shape = _describe_float_layer(name, module)
        if record.assumed_layout and is_transposed != (record.assumed_layout == "in_out"):
            raise ValueError(
                f"{name} was packed with its axes the wrong way round for a "
                f"{type(module).__name__}: pack again, and name the layers that are stored as "
                "[in, out] with --transposed"
            )
    if shape != record.shape:
        raise ValueError(
            f"{name} has shape {list(record.shape)} in the checkpoint, "
            f"but {list(shape)} in the model that the config or the caller gave"
        )


def _describe_float_layer(name: str, module: nn.Module) -> tuple[bool, tuple[int, int]]:
    reason = f"it is a {type(module).__name__}"
    if isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D":
        # On its own, so that being a head or tied is no objection.
        selection = select_layers(nn.ModuleList([module]))
        for candidate in selection.layers:
            if candidate.kind != "bitnet":
                return candidate.kind == "conv1d", candidate.shape
        reason = selection.skipped[0].reason if selection.skipped else reason
    raise ValueError(
        f"{name} is packed in the checkpoint, but a BitLinear cannot stand in for it ({reason}): "
        "pack again with --skip"
    )


def _wanted_tensors(model: nn.Module, layers: dict[str, StoredLayer]) -> dict[str, torch.Tensor]:
    """The state dict that the model will have, without codes and scales."""
    floats = [n for n, m in model.named_modules() if isinstance(m, BitLinear) and n not in layers]
    if floats:
        raise ValueError(f"{some_of(floats)}: packed in the model, but not in the checkpoint")
    wanted = {
        key: tensor
        for key, tensor in model.state_dict(keep_vars=True).items()
        if split_key(key)[0] not in layers or split_key(key)[1] == "bias"
    }
    for name, layer in layers.items():
        if (transform := layer.record.new_transform()) is not None:
            wanted |= transform.state_dict(prefix=f"{name}.input_transform.", keep_vars=True)
    return wanted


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


def _names_by_identity(named: Iterable[tuple[str, object]]) -> list[list[str]]:
    names = defaultdict(list)
    for name, item in named:
        names[id(item)].append(name)
    return [same for same in names.values() if len(same) > 1]


def _share(same: list[str], stored: dict[str, Any]) -> None:
    """What the model holds under several names need only be stored under one."""
    if present := [name for name in same if name in stored]:
        for name in same:
            stored.setdefault(name, stored[present[0]])


def _declared(model: nn.Module, *attributes: str) -> list[str]:
    return [pattern for name in attributes for pattern in getattr(model, name, None) or ()]


def _matches_any(patterns: Iterable[str], key: str) -> bool:
    return any(re.search(pattern, key) for pattern in patterns)
