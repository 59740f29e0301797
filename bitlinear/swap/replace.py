"""Putting one module in another's place."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from bitlinear.embedding import BitEmbedding
from bitlinear.experts import holds_experts, projections, set_projection
from bitlinear.grouped import GroupedLinear
from bitlinear.int8 import Int8Tensor, Matrix
from bitlinear.layer import BitLinear, Int8Linear, PackedLinear
from bitlinear.packed_module import PackedModule
from bitlinear.record import LayerRecord
from bitlinear.swap.candidates import Candidate, linear_kind
from bitlinear.swap.roles import is_compiled_module
from bitlinear.transforms import InputTransform

# Their subclasses of nn.Linear need no attributes of their own, and can be pickled.
_LIBRARIES = ("torch.", "transformers.")

_HOOK_TABLES = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_backward_pre_hooks",
    "_backward_hooks",
    "_is_full_backward_hook",
)


def module_for(
    record: LayerRecord,
    packed: Matrix,
    replaces: Any,
    input_transform: InputTransform | None = None,
    dtype: torch.dtype | None = None,
) -> PackedModule:
    """The module to stand in for `replaces`, whose bias it takes over, and by default its dtype.

    For experts, `replaces` is the module that holds them.
    """
    options: dict[str, Any] = {"input_transform": input_transform}
    if record.kind == "experts":
        old = getattr(replaces, projections(replaces)[1])
        is_packed = isinstance(old, GroupedLinear)
        count = old.num_experts if is_packed else getattr(replaces, "num_experts", None) or len(old)
        options["dtype"] = dtype or (old.weight if is_packed else old).dtype
        return GroupedLinear(packed, count, record.activations, **options)  # type: ignore[arg-type]
    options["dtype"] = dtype or replaces.weight.dtype
    options["backend"] = replaces.backend if isinstance(replaces, PackedModule) else "auto"
    if record.kind == "embedding":
        return BitEmbedding.replacing(replaces, packed, **options)
    layer: PackedLinear
    if isinstance(packed, Int8Tensor):
        layer = Int8Linear(packed, replaces.bias, **options)
    else:
        layer = BitLinear(packed, replaces.bias, record.activations, **options)
    if isinstance(replaces, PackedLinear):
        layer._float_class = replaces._float_class
        layer._float_is_transposed = replaces._float_is_transposed
    elif linear_kind(replaces) == "conv1d":
        layer._float_class, layer._float_is_transposed = type(replaces), True
    elif linear_kind(replaces) == "linear" and type(replaces).__module__.startswith(_LIBRARIES):
        layer._float_class = type(replaces)
    return layer


def replace_module(model: nn.Module, names: Iterable[str], new: nn.Module) -> None:
    """Put `new` under every name of one module. It takes over that module's mode and hooks.

    The names may also be those of a 3-D parameter of experts.
    """
    names = list(names)
    parent, _, child = names[0].rpartition(".")
    owner = model.get_submodule(parent)
    old = getattr(owner, child)
    if isinstance(old, nn.Module):
        _take_over(old, new)
    else:
        new.train(owner.training)
    install(model, names, new)


def install(model: nn.Module, names: Iterable[str], new: nn.Module | nn.Parameter) -> None:
    for name in names:
        parent, _, child = name.rpartition(".")
        owner: Any = model.get_submodule(parent)
        if holds_experts(owner) and child in projections(owner):
            set_projection(owner, child, new)
        else:
            setattr(owner, child, new)
        if is_compiled_module(owner):
            owner._initialize()  # or it would go on calling the module that it was made with


@contextmanager
def standing_in(model: nn.Module, modules: Mapping[Candidate, nn.Module]) -> Iterator[None]:
    """Swap modules in for a while."""
    try:
        for candidate, module in modules.items():
            replace_module(model, candidate.names, module)
        yield
    finally:
        restore(model, modules)


def restore(model: nn.Module, candidates: Iterable[Candidate]) -> None:
    for candidate in candidates:
        install(model, candidate.names, candidate.module)


def _take_over(old: nn.Module, new: nn.Module) -> None:
    new.train(old.training)
    for table in _HOOK_TABLES if any(getattr(old, name) for name in _HOOK_TABLES) else ():
        # The same tables, not copies, so that the user's handles still remove their hooks.
        setattr(new, table, getattr(old, table))
    if getattr(old, "_is_hf_initialized", False):  # or transformers may give it random weights
        vars(new)["_is_hf_initialized"] = True
    if hasattr(old, "_hf_hook"):
        from accelerate.hooks import add_hook_to_module

        add_hook_to_module(new, old._hf_hook)
