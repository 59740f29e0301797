"""Choosing layers by name."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from bitlinear.fitting import BasesChoice, GroupSizeChoice, check_format

# What DataParallel and torch.compile put before the names of the model that they wrap.
_WRAPPERS = re.compile(r"^((module|_orig_mod)\.)+")

# As pairs, a pattern may come more than once.
Overrides = Mapping[str, Mapping[str, Any]] | list[tuple[str, Mapping[str, Any]]]


class Format(NamedTuple):
    bases: BasesChoice = "auto"
    group_size: GroupSizeChoice = "auto"


def matching(patterns: str | Iterable[str], names: Collection[str], option: str) -> set[str]:
    """The names that any pattern matches. A pattern that matches nothing is an error.

    A module's full name stands for it and what is inside it. Any other pattern matches whole
    dotted parts anywhere in a name, with shell wildcards: "q_proj", "layers.0", "layers.*.mlp".
    """
    matched: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"{option} takes name patterns, got {type(pattern).__name__}")
        found = _matches(pattern, names) or _matches(_WRAPPERS.sub("", pattern), names)
        if not found:
            parts = {part for name in names for part in (name, *name.split("."))}
            close = get_close_matches(pattern, sorted(parts), n=1)
            hint = f"; did you mean {close[0]!r}?" if close else ""
            raise ValueError(f"{option} pattern {pattern!r} matches no linear layer{hint}")
        matched |= found
    return matched


def _matches(pattern: str, names: Collection[str]) -> set[str]:
    plain = {name: name.replace("._orig_mod", "") for name in names}
    return {name for name in names if f"{plain[name]}.".startswith(f"{pattern}.")} or {
        name
        for name in names
        if any(fnmatchcase(f".{form}.", f"*.{pattern}.*") for form in (name, plain[name]))
    }


def resolve_formats(
    layers: Iterable[Sequence[str]], default: Format, overrides: Overrides | None
) -> list[Format]:
    """The format of each layer, given by all its names. Later overrides win over earlier ones."""
    check_format(*default)
    layers = list(layers)
    formats = [default] * len(layers)
    for pattern, fields in overrides if isinstance(overrides, list) else (overrides or {}).items():
        if not isinstance(fields, Mapping) or not fields or set(fields) - set(Format._fields):
            raise ValueError(
                f'the override for {pattern!r} must be a dict of "bases", "group_size" or both, '
                f"got {fields!r}"
            )
        check_format(*default._replace(**fields))
        matched = matching(pattern, [name for names in layers for name in names], "override")
        for index, names in enumerate(layers):
            if matched.intersection(names):
                formats[index] = formats[index]._replace(**fields)
    return formats
