"""Finding the layers whose weight the model itself uses as it runs, as when RWKV rescales it.

A packed weight refuses writes, so such a model would fail at its first call. This reads the
bytecode of each `forward` and of the methods that it names, and needs no values.
"""

import dis
import inspect
from collections.abc import Iterator
from functools import cache
from types import CodeType
from typing import Literal

from torch import nn

Use = Literal["read", "write"]

_HARMLESS = {"dtype", "device", "is_cuda", "requires_grad", "requires_grad_", "detach_"}


def weight_users(model: nn.Module) -> dict[Use, set[nn.Module]]:
    """The modules whose weight an ancestor reads, and those whose weight one writes to."""
    found: dict[Use, set[nn.Module]] = {"read": set(), "write": set()}
    for owner in model.modules():
        for path, use in _uses_by(type(owner)):  # type: ignore[arg-type]
            inside = owner.named_modules(remove_duplicate=False)
            found[use].update(module for name, module in inside if f".{name}".endswith(f".{path}"))
    return found


@cache
def _uses_by(cls: type) -> frozenset[tuple[str, Use]]:
    """Such as `("attention.output", "write")`, for `block.attention.output.weight.div_(2)`."""
    uses = set()
    waiting, seen = ["forward"], {"forward", "__init__"}
    while waiting:
        method = inspect.getattr_static(cls, waiting.pop(), None)
        if not inspect.isfunction(method):
            continue
        code = getattr(inspect.unwrap(method), "__code__", method.__code__)
        for names, is_assigned in _attribute_chains(code) if "weight" in code.co_names else ():
            if "weight" in names[1:]:
                at = names.index("weight", 1)
                after = next((name for name in names[at + 1 :] if name != "data"), "")
                writes = after.endswith("_") and not after.endswith("__") if after else is_assigned
                use: Use = "write" if writes else "read"
                if after not in _HARMLESS:
                    uses.add((".".join(names[:at]), use))
        waiting += set(code.co_names) - seen
        seen.update(code.co_names)
    return frozenset(uses)


def _attribute_chains(code: CodeType) -> Iterator[tuple[list[str], bool]]:
    """The names after each variable, as in `a.b.c`, and whether the last is assigned to."""
    names: list[str] = []
    is_assigned = False
    for step in dis.get_instructions(code):
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR"):
            names.append(step.argval)
        # `a.b *= c` copies `a` before it reads `b`.
        if step.opname in ("STORE_ATTR", "COPY"):
            is_assigned = True
        elif step.opname not in ("LOAD_ATTR", "LOAD_METHOD", "EXTENDED_ARG"):
            yield names, is_assigned
            names, is_assigned = [], False
