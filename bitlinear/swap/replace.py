"""Putting one module in another's place."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

from torch import nn

from bitlinear.swap.selection import Candidate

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


def replace_module(model: nn.Module, names: Iterable[str], new: nn.Module) -> None:
    """Put `new` under every name of one module. It takes over that module's mode and hooks."""
    names = list(names)
    old = model.get_submodule(names[0])
    new.train(old.training)
    for table in _HOOK_TABLES:
        # The same tables, not copies, so that the user's handles still remove their hooks.
        setattr(new, table, getattr(old, table))
    if hasattr(old, "_hf_hook"):
        from accelerate.hooks import add_hook_to_module

        add_hook_to_module(new, old._hf_hook)
    _install(model, names, new)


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
        _install(model, candidate.names, candidate.module)


def _install(model: nn.Module, names: Iterable[str], module: nn.Module) -> None:
    for name in names:
        parent, _, child = name.rpartition(".")
        setattr(model.get_submodule(parent), child, module)
