"""The places in a model that a checkpoint's packed layers go to."""

from collections import defaultdict
from collections.abc import Container, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from bitlinear.experts import holds_experts, projections
from bitlinear.packed_module import PackedModule
from bitlinear.record import LayerRecord
from bitlinear.swap.candidates import Candidate, Kind, linear_kind, obstacle
from bitlinear.swap.roles import is_linear

_KIND_NAMES = {"linear": "linear layer", "embedding": "embedding", "experts": "set of experts"}
CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


def names_by_identity(named: Iterable[tuple[str, object]]) -> list[list[str]]:
    names = defaultdict(list)
    for name, item in named:
        names[id(item)].append(name)
    return [same for same in names.values() if len(same) > 1]


def tied_layers(model: nn.Module, layers: Container[str], stored: Container[str]) -> dict[str, str]:
    """Modules with no weight on disk that the model ties to a packed layer -> that layer."""
    groups = names_by_identity(model.state_dict(keep_vars=True).items())
    # Inside `from_pretrained`, ties are declared but not made yet.
    declared = defaultdict(list)
    for target, source in (getattr(model, "all_tied_weights_keys", None) or {}).items():
        declared[source].append(target)
    groups += [[source, *targets] for source, targets in declared.items()]
    tied: dict[str, str] = {}
    for keys in groups:
        names = {key: key.removesuffix(".weight") for key in keys}
        source = next((name for name in names.values() if name in layers), None)
        if source is not None and not any(key in stored for key in keys):
            tied |= {name: source for name in names.values() if name not in layers}
    return tied


def tied_record(model: nn.Module, name: str, source: LayerRecord) -> LayerRecord:
    if source.kind == "experts":
        return source
    is_table = isinstance(find(model, name), nn.Embedding)
    return replace(source, kind="embedding" if is_table else "linear")


def check_target(model: nn.Module, name: str, record: LayerRecord) -> None:
    """Refuse a packed layer that cannot take the place of the model's module of that name."""
    target = find(model, name)
    if target is None:
        raise ValueError(f"the checkpoint has a layer {name}, but the model has none")
    if isinstance(target, PackedModule) and target.kind == record.kind:
        if "bias" not in target._parameters:
            raise ValueError(f"the bias of {name} is computed: load before pruning or the like")
        shape = (target.out_features, target.in_features)
    else:
        candidate = _candidate(model, name, record)
        shape = candidate.shape
        is_transposed = candidate.kind == "conv1d"
        if record.assumed_layout and is_transposed != (record.assumed_layout == "in_out"):
            raise ValueError(
                f"{name} was packed with its axes the wrong way round for a "
                f"{type(target).__name__}: pack again, and name the layers that are stored as "
                "[in, out] with --transposed"
            )
    if shape != record.shape:
        raise ValueError(
            f"{name} has shape {list(record.shape)} in the checkpoint, "
            f"but {list(shape)} in the model that the config or the caller gave"
        )


def check_experts(model: nn.Module, layers: Container[str]) -> None:
    for name, module in model.named_modules():
        if holds_experts(module):
            first, second = (f"{name}.{part}".lstrip(".") for part in projections(module))
            if (first in layers) != (second in layers):
                raise ValueError(f"{first} and {second} must both be packed, or neither")


def replaced_module(model: nn.Module, name: str, record: LayerRecord) -> Any:
    """The module that a layer stands in for. For experts, it is the one that holds them."""
    return model.get_submodule(name.rpartition(".")[0] if record.kind == "experts" else name)


def weight_of(model: nn.Module, name: str) -> Any:
    """The weight that a packed layer of this name would replace."""
    target = find(model, name)
    return target if isinstance(target, torch.Tensor) else target.weight


def find(model: nn.Module, name: str) -> Any:
    """A module, or the 3-D parameter of some experts."""
    parent, _, child = name.rpartition(".")
    try:
        return getattr(model.get_submodule(parent), child)
    except AttributeError:
        return None


def is_addition(model: nn.Module, name: str) -> bool:
    """Whether a layer is inside a module that the user hung on a model, which never calls it."""
    owner = model
    for part in name.split("."):
        if not hasattr(owner, part):
            return not isinstance(owner, CONTAINERS) and not is_linear(owner)
        owner = getattr(owner, part)
        if not isinstance(owner, nn.Module):
            break
    return False


def _candidate(model: nn.Module, name: str, record: LayerRecord) -> Candidate:
    module = find(model, name)
    kind: Kind | None = None
    if isinstance(module, torch.Tensor):
        module = model.get_submodule(name.rpartition(".")[0])
        if record.kind == "experts" and holds_experts(module):
            kind = "experts" if name.rpartition(".")[2] in projections(module) else None
    elif record.kind == "linear":
        kind = linear_kind(module)
    elif record.kind == "embedding" and isinstance(module, nn.Embedding):
        kind = "embedding"
    reason = f"it is a {type(module).__name__}"
    if kind is not None and kind != "bitnet" and not (reason := obstacle(module, kind)):
        return Candidate((name,), module, kind)
    raise ValueError(
        f"{name} is packed in the checkpoint, but a packed {_KIND_NAMES[record.kind]} cannot stand "
        f"in for it ({reason}): pack again with --skip"
    )
