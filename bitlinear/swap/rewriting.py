"""Finding the layers whose weight the model itself changes as it runs, as RWKV does.

A packed weight refuses writes, so such a model would fail at its first call. This reads the
bytecode of each `forward` and of the methods that it names, and needs no values.
"""

import dis
import inspect
from collections.abc import Iterator
from functools import cache
from types import CodeType

from torch import nn

_HARMLESS = {"requires_grad_", "detach_", "share_memory_"}


def rewritten(model: nn.Module) -> set[nn.Module]:
    found = set()
    for owner in model.modules():
        if paths := _written_paths(type(owner)):
            for name, module in owner.named_modules(remove_duplicate=False):
                if any(f".{name}".endswith(f".{path}") for path in paths):
                    found.add(module)
    return found


@cache
def _written_paths(cls: type) -> frozenset[str]:
    """Such as "attention.output", for `block.attention.output.weight.div_(2)`."""
    paths: set[str] = set()
    waiting, seen = ["forward"], {"forward", "__init__"}
    while waiting:
        method = inspect.getattr_static(cls, waiting.pop(), None)
        if not inspect.isfunction(method):
            continue
        code = getattr(inspect.unwrap(method), "__code__", method.__code__)
        if "weight" in code.co_names:
            paths.update(_writes(code))
        waiting += set(code.co_names) - seen
        seen.update(code.co_names)
    return frozenset(paths)


def _writes(code: CodeType) -> Iterator[str]:
    chain: list[str] = []
    is_augmented = False
    for step in dis.get_instructions(code):
        if step.opname == "COPY":  # `a.b *= c` copies `a` before it reads `b`
            is_augmented = True
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR"):
            name = step.argval
            is_in_place = name.endswith("_") and not name.endswith("__") and name not in _HARMLESS
            is_assigned = is_augmented or step.opname == "STORE_ATTR"
            written = chain if is_in_place else [*chain, name] if is_assigned else []
            parts = [part for part in written if part != "data"]
            if len(parts) > 1 and parts[-1] == "weight":
                yield ".".join(parts[:-1])
            chain.append(name)
        elif step.opname != "EXTENDED_ARG":
            chain, is_augmented = [], False
