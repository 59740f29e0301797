"""Each part of the package imports only the parts above it, and no import goes in a circle."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "bitlinear"
# The folders in order. A loose module takes the place that its own imports give it.
FOLDERS = [
    "fitting",
    "backends",
    "parallel",
    "swap",
    "checkpoints",
    "decoding",
    "training",
    "integrations",
    "benchmark",
    "evaluation",
    "cli",
]


def module_name(path):
    return ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    )


SOURCES = {module_name(path): path for path in PACKAGE.rglob("*.py")}


def imported_names(path):
    """Also those inside functions and under TYPE_CHECKING."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            for alias in node.names:
                member = f"{node.module}.{alias.name}"
                yield member if member in SOURCES else node.module


@pytest.fixture(scope="module")
def imports():
    return {name: {*imported_names(path)} & SOURCES.keys() for name, path in SOURCES.items()}


def part(module):
    return module.split(".")[:2][-1]


def test_no_modules_import_each_other(imports):
    assert len([*graphlib.TopologicalSorter(imports).static_order()]) == len(SOURCES)


def test_each_part_imports_only_those_above_it(imports):
    folders = {path.parent.name for path in PACKAGE.glob("*/__init__.py")}
    assert folders <= {*FOLDERS}
    order = graphlib.TopologicalSorter(
        {folder: FOLDERS[:index] for index, folder in enumerate(FOLDERS)}
    )
    for module, needed in imports.items():
        order.add(part(module), *({*map(part, needed)} - {part(module)}))
    parts = [*order.static_order()]  # its error lists the circle that a wrong import closes
    assert [name for name in parts if name in FOLDERS] == FOLDERS


def test_decoding_imports_nothing_of_a_device(imports):
    devices = ("bitlinear.backends.cuda", "bitlinear.backends.cpu")
    for module in (name for name in imports if part(name) == "decoding"):
        assert not [name for name in imports[module] if name.startswith(devices)], module


def test_checkpoints_has_few_files_of_its_own():
    assert len([*(PACKAGE / "checkpoints").glob("*.py")]) <= 12


def test_importing_leaves_torchs_compiler_alone():
    code = "import sys, bitlinear.cli; assert 'torch._dynamo' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
