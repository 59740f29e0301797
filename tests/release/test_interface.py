"""Programs written against a release keep working, so interface.txt may only grow.

After adding to the interface, write the file anew with `python tests/release/test_interface.py`.
"""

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


def signature(function):
    """Names, order and defaults. Annotations bind no caller."""
    found = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    return str(inspect.Signature(bare))


def members(cls):
    fields = [f.name for f in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    for name in sorted({*vars(cls), *fields}):
        # `of` builds a report, which only the package does.
        if not name.startswith("_") and name != "of":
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


def test_the_interface_is_the_pinned_one():
    pytest.importorskip("transformers")
    assert interface() == PINNED.read_text().splitlines()


if __name__ == "__main__":
    PINNED.write_text("\n".join(interface()) + "\n")
