"""BitExperts: transformers' experts, with a GroupedLinear in the place of each 3-D parameter."""

import inspect
import sys
from functools import cache
from typing import Any

import torch
from torch import nn

from bitlinear.grouped import GroupedLinear
from bitlinear.packing import PackedTensor

_INTERFACE = "transformers.integrations.moe"
# It has no routing: its input holds an equal run of rows for every expert.
_LLAMA4 = "transformers.models.llama4.modeling_llama4"
_KNOWN_OPTIONS = {
    "experts_class",
    "experts_interface",
    "is_concatenated",
    "is_transposed",
    "has_bias",
    "has_gate",
    "has_post_expert_norm",
}


class BitExperts(nn.Module):
    """What transformers' experts become once their weights are packed.

    It stays an instance of its own class, whose activation, biases and norms it goes on using.
    Each expert's rows keep their order: as a rule the gate's, then the up projection's.
    """

    _float_class: type[nn.Module]

    @property
    def gate_up(self) -> PackedTensor:
        """`[experts * 2 * intermediate, hidden]`, or half as many rows where there is no gate."""
        return getattr(self, projections(self)[0]).packed

    @property
    def down(self) -> PackedTensor:
        """`[experts * hidden, intermediate]`."""
        return getattr(self, projections(self)[1]).packed

    def forward(
        self: Any,
        hidden_states: torch.Tensor,
        top_k_index: torch.Tensor,
        top_k_weights: torch.Tensor,
    ) -> torch.Tensor:
        first, second = projections(self)
        # Routers mark a dropped choice by an index past the last expert.
        known = top_k_index.clamp(max=getattr(self, first).num_experts - 1).flatten()
        x = self._project(first, hidden_states, top_k_index, known)
        x = self._apply_gate(x) if first == "gate_up_proj" else self.act_fn(x)
        x = self._project(second, x, top_k_index.reshape(-1, 1), known)
        if getattr(self, "has_post_expert_norm", False):
            x = self._apply_post_expert_norm(x, known)
        weights = top_k_weights * (top_k_index == known.view_as(top_k_index))
        x = x.unflatten(0, top_k_index.shape) * weights.unsqueeze(-1)
        return x.sum(dim=1).to(hidden_states.dtype)

    def _project(
        self, name: str, x: torch.Tensor, choices: torch.Tensor, known: torch.Tensor
    ) -> torch.Tensor:
        y = getattr(self, name)(x, choices).flatten(0, 1)
        if getattr(self, "has_bias", False):
            y = y + getattr(self, f"{name}_bias")[known].to(y.dtype)
        return y

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank, (self._float_class,), self.__getstate__()


class _Llama4Experts(BitExperts):
    def forward(self: Any, hidden_states: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        x = hidden_states.reshape(-1, self.hidden_size)
        experts = torch.arange(self.num_experts, device=x.device)
        choices = experts.repeat_interleave(len(x) // self.num_experts).unsqueeze(1)
        gate, up = self.gate_up_proj(x, choices).squeeze(1).chunk(2, dim=-1)
        return self.down_proj(up * self.act_fn(gate), choices).squeeze(1)


def projections(experts: nn.Module) -> tuple[str, str]:
    return "gate_up_proj" if getattr(experts, "has_gate", True) else "up_proj", "down_proj"


def holds_experts(module: nn.Module) -> bool:
    """Whether `module` has the weights of several experts in one tensor, in whatever layout."""
    if isinstance(module, BitExperts):
        return True
    own = [p for p in module._parameters.values() if p is not None]
    is_named = "expert" in type(module).__name__.lower()
    if not is_named and not hasattr(module, "num_experts"):
        return False
    return any(not nn.parameter.is_lazy(p) and p.dim() == 3 for p in own)


def unknown_layout(experts: nn.Module) -> str:
    """Why BitExperts could not compute what `experts` does, or "" if it can."""
    cls = getattr(experts, "_float_class", type(experts))
    interface = sys.modules.get(_INTERFACE)
    if _is_llama4(cls):
        return ""
    if interface is None or getattr(cls.forward, "__globals__", None) is not vars(interface):
        return f"{cls.__name__} has a forward of its own"
    shapes: list[Any] = [
        getattr(getattr(experts, name, None), "shape", ()) for name in projections(experts)
    ]
    if any(len(shape) != 3 or shape[0] != getattr(experts, "num_experts", 0) for shape in shapes):
        return "it does not hold one matrix for each expert"
    options = inspect.signature(interface.use_experts_implementation).parameters
    for name in options.keys() - _KNOWN_OPTIONS:
        if getattr(experts, name, options[name].default) != options[name].default:
            return f"{cls.__name__} has the unknown option {name}"
    if getattr(experts, "_is_expert_parallel", False):
        return "its experts are split over ranks"
    return ""


def stacked(weight: torch.Tensor, experts: nn.Module) -> torch.Tensor:
    """One of the 3-D weights of `experts`, as `[experts * out, in]`."""
    return (weight.mT if is_transposed(experts) else weight).flatten(0, 1)


def stacked_shape(experts: nn.Module, name: str) -> tuple[int, int]:
    weight = getattr(experts, name)
    if isinstance(weight, GroupedLinear):
        return weight.out_features, weight.in_features
    count, rows, columns = weight.shape
    if is_transposed(experts):
        rows, columns = columns, rows
    return count * rows, columns


def unstacked(layer: GroupedLinear, experts: nn.Module) -> nn.Parameter:
    """The 3-D float weight that `layer` stands for in `experts`."""
    weight = layer.dense_weight(layer.weight.dtype).unflatten(0, (layer.num_experts, -1))
    return nn.Parameter(weight.mT.contiguous() if is_transposed(experts) else weight)


def set_projection(experts: Any, name: str, weight: nn.Module | nn.Parameter) -> None:
    """Give `experts` a packed or a float weight. It is a BitExperts while it has a packed one."""
    for table in (experts._parameters, experts._modules, vars(experts)):
        table.pop(name, None)
    setattr(experts, name, weight)
    cls: Any = getattr(experts, "_float_class", type(experts))
    is_packed = any(name in experts._modules for name in projections(experts))
    experts.__class__ = _packed_class(cls) if is_packed else cls
    if "_old_forward" in vars(experts):  # what accelerate's hook calls
        experts._old_forward = type(experts).forward.__get__(experts)


def _is_llama4(cls: type[nn.Module]) -> bool:
    return (cls.forward.__module__, cls.forward.__qualname__) == (
        _LLAMA4,
        "Llama4TextExperts.forward",
    )


def is_transposed(experts: nn.Module) -> bool:
    cls = getattr(experts, "_float_class", type(experts))
    return getattr(experts, "is_transposed", False) or _is_llama4(cls)


def _blank(float_class: Any) -> BitExperts:
    return object.__new__(_packed_class(float_class))


@cache
def _packed_class(float_class: type[nn.Module]) -> type[BitExperts]:
    members = {"_float_class": float_class, "__module__": __name__}
    base = _Llama4Experts if _is_llama4(float_class) else BitExperts
    return type(f"Bit{float_class.__name__}", (base, float_class), members)
