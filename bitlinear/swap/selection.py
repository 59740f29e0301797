"""Which modules of a model convert, and why the others don't. Reads no weight values."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Any, Literal

import torch
from torch import nn
from torch.nn.utils import parametrize

from bitlinear.layer import BitLinear
from bitlinear.packing import FLOAT_DTYPES
from bitlinear.swap.patterns import matching
from bitlinear.swap.report import SkippedLayer

Kind = Literal["linear", "conv1d", "bitnet"]

ALREADY_PACKED = "already a BitLinear"

# transformers' classes go by name, so that telling them apart does not import it.
_TRANSFORMERS_KINDS: dict[str, Kind] = {
    "transformers.pytorch_utils.Conv1D": "conv1d",
    "transformers.integrations.bitnet.BitLinear": "bitnet",
    "transformers.integrations.bitnet.AutoBitLinear": "bitnet",
    "transformers.models.falcon.modeling_falcon.FalconLinear": "linear",
}
_HEAD_NAMES = {"lm_head", "head", "output_head", "classifier", "score", "qa_outputs"}


@dataclass(frozen=True, eq=False)
class Candidate:
    """A module to convert. A shared one has several names."""

    names: tuple[str, ...]
    module: Any
    kind: Kind

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def shape(self) -> tuple[int, int]:
        """`(out, in)`."""
        return _shape(self.module, self.kind)

    def oriented(self, stored: torch.Tensor) -> torch.Tensor:
        """A weight as this module stores it -> `[out, in]`."""
        return stored.T if self.kind == "conv1d" else stored

    @property
    def weight(self) -> torch.Tensor:
        return self.oriented(self.module.weight.detach())


@dataclass(frozen=True)
class Selection:
    layers: list[Candidate]
    skipped: list[SkippedLayer]


def select_layers(
    model: nn.Module, skip: str | Iterable[str] = (), include: str | Iterable[str] = ()
) -> Selection:
    """Sort a model's linear layers. `include` names output heads to convert all the same."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
    linears: dict[nn.Module, list[str]] = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, BitLinear) or _kind(module):
            linears[module].append(name)
    if model in linears:
        raise TypeError(
            "a lone layer cannot be swapped in place: use BitLinear.from_linear(layer), "
            "or wrap it in nn.Sequential"
        )
    if not linears:
        raise ValueError(f"{type(model).__name__} has no nn.Linear or Conv1D layer to convert")

    every_name = list(chain.from_iterable(linears.values()))
    unwanted, wanted = matching(skip, every_name, "skip"), matching(include, every_name, "include")
    heads, ties = _output_heads(model), _ties(model)
    selection = Selection([], [])
    for module, names in linears.items():
        kind = _kind(module)
        if kind is None:
            reason = ALREADY_PACKED
        elif unwanted.intersection(names):
            reason = "matches a skip pattern"
        else:
            reason = _obstacle(module, kind, ties.get(module))
            if wanted.intersection(names):
                if reason:
                    raise ValueError(f"{names[0]} cannot be included: {reason}")
            elif module in heads and kind != "bitnet":
                reason = f"output head, {reason}" if reason else "output head"
        if reason or kind is None:
            selection.skipped.append(SkippedLayer(names[0], reason))
        else:
            selection.layers.append(Candidate(tuple(names), module, kind))
    return selection


def has_bitnet_layers(model: nn.Module) -> bool:
    return any(_kind(module) == "bitnet" for module in model.modules())


def _class_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def _kind(module: nn.Module) -> Kind | None:
    for cls in type(module).__mro__:
        if kind := _TRANSFORMERS_KINDS.get(_class_name(cls)):
            return kind
    return "linear" if isinstance(module, nn.Linear) else None


def _shape(module: Any, kind: Kind) -> tuple[int, int]:
    if kind == "bitnet":
        return module.out_features, module.in_features
    rows, columns = module.weight.shape
    return (columns, rows) if kind == "conv1d" else (rows, columns)


def _obstacle(module: Any, kind: Kind, tied_to: str | None) -> str:
    """Why a BitLinear could not stand in for `module`, or "" if it can."""
    author = next(cls for cls in type(module).__mro__ if "forward" in vars(cls))
    if author is not nn.Linear and _class_name(author) not in _TRANSFORMERS_KINDS:
        return f"{author.__name__} has a forward of its own"
    if "forward" in vars(module) and not hasattr(module, "_hf_hook"):
        return "its forward has been replaced"
    stored = {**module._parameters, **module._buffers}
    if parametrize.is_parametrized(module) or "weight" not in stored:
        return "its weight is computed from other tensors"
    if nn.parameter.is_lazy(module.weight):
        return "not initialised yet"
    if type(module.weight) not in (nn.Parameter, torch.Tensor):
        return f"its weight is a {type(module.weight).__name__}"
    if tied_to:
        return f"tied to {tied_to}"
    if kind == "bitnet":
        return ""
    if module.weight.dtype not in (*FLOAT_DTYPES, torch.float64):
        return f"its weight is {module.weight.dtype}"
    if extras := sorted({*stored, *module._modules} - {"weight", "bias"}):
        return f"it also holds {', '.join(extras)}"
    return "" if module.weight.numel() else "it has no weights"


def is_transformers_model(module: object) -> bool:
    # By name, so that asking does not import transformers.
    return any(
        (cls.__module__, cls.__name__) == ("transformers.modeling_utils", "PreTrainedModel")
        for cls in type(module).__mro__
    )


def _output_heads(model: nn.Module) -> set[nn.Module]:
    """What transformers calls output embeddings, and the last layer of a child named as a head."""
    heads = set()
    for owner in model.modules():
        getter = getattr(type(owner), "get_output_embeddings", None)
        if getter is not None and isinstance(head := getter(owner), nn.Module):
            heads.add(head)
        for name, child in owner.named_children():
            is_top = owner is model or getter is not None
            if name == "lm_head" or (is_top and name in _HEAD_NAMES):
                inside = [m for m in child.modules() if isinstance(m, BitLinear) or _kind(m)]
                heads.update(inside[-1:])
    return heads


def _ties(model: nn.Module) -> dict[nn.Module, str]:
    """For each module whose weight something else holds too, the other's name."""
    holders: dict[object, list[tuple[nn.Module, str]]] = defaultdict(list)
    for prefix, module in model.named_modules():
        for name, tensor in chain(module._parameters.items(), module._buffers.items()):
            if tensor is not None:
                holders[_identity(tensor)].append((module, f"{prefix}.{name}".lstrip(".")))
    ties = {}
    for group in holders.values():
        for module, name in group:
            others = [other for holder, other in group if holder is not module]
            if others and name.endswith(".weight"):
                ties[module] = others[0]

    # On the meta device transformers may have declared a tie without making it yet.
    modules = dict(model.named_modules(remove_duplicate=False))
    for pair in (getattr(model, "all_tied_weights_keys", None) or {}).items():
        first, second = (modules.get(key.removesuffix(".weight")) for key in pair)
        if first is None or second is None or first is second:
            continue
        for module, other in ((first, pair[1]), (second, pair[0])):
            if getattr(module._parameters.get("weight"), "is_meta", False):
                ties.setdefault(module, other)
    return ties


def _identity(tensor: torch.Tensor) -> object:
    """Equal for tensors that are the same weights, also through a view or `.data`."""
    is_plain = type(tensor) in (nn.Parameter, torch.Tensor) and tensor.layout == torch.strided
    if is_plain and not tensor.is_meta and tensor.numel():
        return tensor.device, tensor.data_ptr()
    return id(tensor)
