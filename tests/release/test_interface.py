"""Programs written against a release keep working, so all that interface.txt lists must hold.

For a release, write the file anew with `python tests/release/test_interface.py`.
"""

import ast
import dataclasses
import inspect
import re
from pathlib import Path

import pytest
import torch

import bitlinear
from bitlinear import parallel
from bitlinear.cli import build_parser
from bitlinear.crosscheck import Check
from bitlinear.swap import DenseTensor, LayerReport, Report, SkippedLayer

PINNED = Path(__file__).with_name("interface.txt")
# What the package's own parts call to build a report, and to save or tie a layer.
INTERNAL = {"of", "kind", "record", "tie_to"}


def signature(function):
    """Names, order and defaults. Annotations bind no caller."""
    found = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    return str(inspect.Signature(bare))


def members(cls):
    fields = [f.name for f in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    ours = [base for base in cls.__mro__ if base.__module__.startswith("bitlinear.")]
    for name in sorted({*(name for base in ours for name in vars(base)), *fields}):
        if not name.startswith("_") and name not in INTERNAL:
            member = getattr(cls, name, None)
            yield f"{cls.__name__}.{name}{signature(member) if callable(member) else ''}"


def python_interface():
    modules = {bitlinear: [*bitlinear.__all__, "BitLinearConfig"], parallel: parallel.__all__}
    for module, names in modules.items():
        for name in sorted(names):
            item = getattr(module, name)
            is_warning = isinstance(item, type) and issubclass(item, Warning)
            yield f"{module.__name__}.{name}{'' if is_warning else signature(item)}"
    for cls in (bitlinear.BitLinear, bitlinear.PackedTensor):
        yield from members(cls)
    layer = bitlinear.BitLinear.from_linear(torch.nn.Linear(4, 4))
    for name in ("in_features", "out_features", "bias", "input_transform"):
        assert hasattr(layer, name)
        yield f"BitLinear.{name}"
    yield f"BitLinear.state_dict() has {sorted(layer.state_dict())}"
    for cls in (Report, LayerReport, SkippedLayer, DenseTensor, Check):
        yield from members(cls)


def command_interface():
    (commands,) = build_parser()._subparsers._group_actions
    for command, parser in commands.choices.items():
        for action in parser._actions:
            if action.dest != "help":
                name = " ".join(action.option_strings) or action.dest.upper()
                choices = f" choices={list(action.choices)}" if action.choices else ""
                values = f"nargs={action.nargs} default={action.default!r}{choices}"
                yield f"bitlinear {command} {name}: {values}"


def environment_interface():
    sources = Path(bitlinear.__file__).parent.rglob("*.py")
    return sorted({n for s in sources for n in re.findall(r"BITLINEAR_\w+", s.read_text("utf-8"))})


def interface():
    return [*python_interface(), *command_interface(), *environment_interface()]


def name_of(line):
    return re.split(r"[(:]", line)[0]


def parameters(line):
    """The positional ones in order, and the others, each with its default or None."""
    found = ast.parse(f"def f{line[line.index('(') :]}: pass").body[0].args
    defaults = [None] * (len(found.args) - len(found.defaults)) + found.defaults
    positional, keywords = (
        [(name.arg, value and ast.unparse(value)) for name, value in zip(*pair, strict=True)]
        for pair in ((found.args, defaults), (found.kwonlyargs, found.kw_defaults))
    )
    return positional, {*keywords, *([("**", None)] if found.kwarg else [])}


def honours(line, released):
    """A line may gain choices, and parameters with defaults after those that it had."""
    if " choices=" in released:
        (start, choices), (old_start, old) = line.split(" choices="), released.split(" choices=")
        return start == old_start and {*ast.literal_eval(old)} <= {*ast.literal_eval(choices)}
    if line == released or not released.endswith(")"):
        return line == released
    (positional, keywords), (old_positional, old_keywords) = map(parameters, (line, released))
    added = [*positional[len(old_positional) :], *(keywords - old_keywords)]
    kept = positional[: len(old_positional)] == old_positional and old_keywords <= keywords
    return kept and all(default is not None for _, default in added)


def test_the_released_interface_holds():
    pytest.importorskip("transformers")
    current = {name_of(line): line for line in interface()}
    for released in PINNED.read_text().splitlines():
        assert honours(current[name_of(released)], released), released


def test_the_reference_has_every_name_as_it_is():
    pytest.importorskip("transformers")
    reference = (PINNED.parents[2] / "docs/api.md").read_text("utf-8")
    names = [line.split(" has ")[0] for line in python_interface()]
    names += [" ".join(line.split()[:2]) for line in command_interface()]
    assert [
        name for name in (*names, *environment_interface()) if f"`{name}`" not in reference
    ] == []


@pytest.mark.parametrize(
    ("line", "holds"),
    [
        ("f(a, b=1, d=2, *, c=None, e=3)", True),
        ("f(a, b=2, *, c=None)", False),
        ("f(a, d=2, b=1, *, c=None)", False),
        ("f(a, b=1, *, c=None, e)", False),
        ("f(a, b=1)", False),
    ],
)
def test_only_additions_are_allowed(line, holds):
    assert honours(line, "f(a, b=1, *, c=None)") == holds


if __name__ == "__main__":
    PINNED.write_text("\n".join(interface()) + "\n")
