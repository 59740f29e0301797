"""Which modules could be packed, and what stands in their way. Reads no weight values."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import chain
from typing import Any, Literal

import torch
from torch import nn
from torch.nn.utils import parametrize

from bitlinear import experts
from bitlinear.packing import FLOAT_DTYPES

Kind = Literal["linear", "conv1d", "bitnet", "embedding", "experts"]

# transformers' classes go by name, so that telling them apart does not import it.
_TRANSFORMERS_KINDS: dict[str, Kind] = {
    "transformers.pytorch_utils.Conv1D": "conv1d",
    "transformers.integrations.bitnet.BitLinear": "bitnet",
    "transformers.integrations.bitnet.AutoBitLinear": "bitnet",
    "transformers.models.falcon.modeling_falcon.FalconLinear": "linear",
}


@dataclass(frozen=True, eq=False)
class Candidate:
    """A weight to pack. A shared module has several names.

    The names of experts are those of a 3-D parameter, and `module` is what holds it.
    """

    names: tuple[str, ...]
    module: Any
    kind: Kind
    only_if_exact: bool = False
    tied: tuple["Candidate", ...] = ()  # other modules with this very weight

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def keys(self) -> list[str]:
        """Of its weight, in the model's state dict."""
        return [name if self.kind == "experts" else f"{name}.weight" for name in self.names]

    @property
    def shape(self) -> tuple[int, int]:
        """`(out, in)`."""
        if self.kind == "bitnet":
            return self.module.out_features, self.module.in_features
        if self.kind == "experts":
            return experts.stacked_shape(self.module, self._attribute)
        rows, columns = self.module.weight.shape
        return (columns, rows) if self.kind == "conv1d" else (rows, columns)

    def oriented(self, stored: torch.Tensor) -> torch.Tensor:
        """A weight as this module stores it -> `[out, in]`."""
        if self.kind == "experts":
            return experts.stacked(stored, self.module)
        return stored.T if self.kind == "conv1d" else stored

    @property
    def stored(self) -> Any:
        return getattr(self.module, self._attribute)

    @property
    def weight(self) -> torch.Tensor:
        return self.oriented(self.stored.detach())

    @property
    def _attribute(self) -> str:
        return self.keys[0].rpartition(".")[2]


def linear_kind(module: nn.Module) -> Kind | None:
    for cls in type(module).__mro__:
        if kind := _TRANSFORMERS_KINDS.get(_class_name(cls)):
            return kind
    return "linear" if isinstance(module, nn.Linear) else None


def obstacle(module: Any, kind: Kind, tied_to: str | None = None) -> str:
    """Why a packed module could not stand in for `module`, or "" if it can."""
    author = next(cls for cls in type(module).__mro__ if "forward" in vars(cls))
    if kind == "experts":
        if reason := experts.unknown_layout(module):
            return reason
    elif kind == "embedding":
        if module.max_norm is not None:
            return "max_norm rewrites its weight"
    elif author is not nn.Linear and _class_name(author) not in _TRANSFORMERS_KINDS:
        return f"{author.__name__} has a forward of its own"
    if "forward" in vars(module) and not hasattr(module, "_hf_hook"):
        return "its forward has been replaced"
    stored = {**module._parameters, **module._buffers}
    for name in experts.projections(module) if kind == "experts" else ("weight",):
        if parametrize.is_parametrized(module) or name not in stored:
            return "its weight is computed from other tensors"
        if reason := _unfit_weight(stored[name], kind):
            return reason
    if tied_to:
        return f"tied to {tied_to}"
    held = {name for name, part in (stored | module._modules).items() if part is not None}
    if kind == "embedding":
        extras = held & {"bias", "codes", "scales", "input_transform"}
    else:
        extras = set() if kind in ("bitnet", "experts") else held - {"weight", "bias"}
    return f"it also holds {', '.join(sorted(extras))}" if extras else ""


def _unfit_weight(weight: Any, kind: Kind) -> str:
    if nn.parameter.is_lazy(weight):
        return "not initialised yet"
    if type(weight) not in (nn.Parameter, torch.Tensor):
        return f"its weight is a {type(weight).__name__}"
    if kind == "bitnet":
        return ""
    if weight.dtype not in (*FLOAT_DTYPES, torch.float64):
        return f"its weight is {weight.dtype}"
    return "" if weight.numel() else "it has no weights"


def _class_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def sharing_weights(model: nn.Module) -> dict[nn.Module, list[str]]:
    """For each module whose weight something else holds too, the keys under which others do."""
    holders: dict[object, list[tuple[nn.Module, str]]] = defaultdict(list)
    for prefix, module in model.named_modules():
        for name, tensor in chain(module._parameters.items(), module._buffers.items()):
            if tensor is not None:
                holders[_identity(tensor)].append((module, f"{prefix}.{name}".lstrip(".")))
    ties = {}
    for group in holders.values():
        for module, name in group:
            others = [other for holder, other in group if holder is not module]
            if others and name.endswith((".weight", "_proj")):
                ties[module] = others

    # On the meta device transformers may have declared a tie without making it yet.
    modules = dict(model.named_modules(remove_duplicate=False))
    declared = defaultdict(list)
    for target, source in (getattr(model, "all_tied_weights_keys", None) or {}).items():
        declared[source].append(target)
    for source, targets in declared.items():
        names = {key: key.removesuffix(".weight") for key in (source, *targets)}
        owners = {key: modules[name] for key, name in names.items() if name in modules}
        for owner in owners.values():
            others = [key for key, other in owners.items() if other is not owner]
            if others and getattr(owner._parameters.get("weight"), "is_meta", False):
                ties.setdefault(owner, others)
    return ties


def _identity(tensor: torch.Tensor) -> object:
    """Equal for tensors that are the same weights, also through a view or `.data`."""
    is_plain = type(tensor) in (nn.Parameter, torch.Tensor) and tensor.layout == torch.strided
    if is_plain and not tensor.is_meta and tensor.numel():
        return tensor.device, tensor.data_ptr()
    return id(tensor)
