"""Finding Numba, choosing an instruction set, compiling and caching."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from reference import random_case

import bitlinear
from bitlinear.backends import cpu, dispatch, registry
from bitlinear.backends.base import BackendUnavailable, Problem
from bitlinear.backends.cpu import instruction_sets

numba = pytest.importorskip("numba")
from bitlinear.backends.cpu.codegen import jit  # noqa: E402
from bitlinear.backends.cpu.linear import compiler, product  # noqa: E402
from bitlinear.backends.cpu.program import Runner  # noqa: E402

CPU = torch.device("cpu")


@pytest.fixture
def first_use(monkeypatch):
    monkeypatch.setattr(registry, "_verdicts", {})
    monkeypatch.setattr(dispatch, "_routes", {})
    monkeypatch.setattr(dispatch, "_warned", set())
    monkeypatch.delenv("BITLINEAR_CPU_ISA", raising=False)


def assert_unavailable(message, rows=1):
    case = random_case(20, 70)
    x = case.input(rows)
    with pytest.raises(BackendUnavailable, match=message):
        case.layer("fused")(x)
    with pytest.warns(dispatch.FallbackWarning, match=message):
        case.check(x, case.layer("auto")(x))


def test_missing_numba_names_the_install_command(first_use, monkeypatch):
    monkeypatch.setitem(sys.modules, "numba", None)
    assert_unavailable("pip install numba")


def test_disabled_jit_is_named(first_use, monkeypatch):
    monkeypatch.setattr(numba.core.config, "DISABLE_JIT", 1)
    assert_unavailable("unset NUMBA_DISABLE_JIT")


@pytest.mark.parametrize("name", ["avx512", "sse9"])
def test_an_instruction_set_that_the_cpu_lacks_is_refused(first_use, monkeypatch, name):
    monkeypatch.setattr(instruction_sets, "host_features", lambda: frozenset({"avx2", "fma"}))
    monkeypatch.setenv("BITLINEAR_CPU_ISA", name)
    assert_unavailable(f"BITLINEAR_CPU_ISA={name} .* choose from avx2, portable")


def test_a_kernel_that_fails_to_compile_late_is_reported(first_use, monkeypatch):
    def broken(job):
        job.no_such_field = 1

    monkeypatch.setattr(product.blocked, "make_panel_worker", lambda variant: broken)
    assert_unavailable("cannot compile the CPU kernel", rows=40)


@pytest.mark.parametrize(
    ("features", "name"),
    [
        ("neon", "portable"),
        ("avx2", "portable"),
        ("avx2 fma avx512f", "avx2"),
        ("avx2 fma avxvnni", "avx2-vnni"),
        ("avx2 fma avx512f avx512bw avx512dq avx512vl avx512vnni avxvnni", "avx512-vnni"),
    ],
)
def test_the_fastest_instruction_set_is_chosen(first_use, monkeypatch, features, name):
    monkeypatch.setattr(instruction_sets, "host_features", lambda: frozenset(features.split()))
    assert cpu.describe(CPU)["instruction set"] == name


def test_new_shapes_and_formats_compile_nothing():
    def run(case):
        for rows in (1, 40):
            case.layer("fused")(case.input(rows))

    run(random_case(8, 64))
    compiled = compiler.compile_kernel.cache_info().misses
    run(random_case(77, 333, 3, 128, scale_dtype=torch.bfloat16, bias_dtype=torch.float16))
    assert compiler.compile_kernel.cache_info().misses == compiled


def test_debug_mode_and_torch_compile_use_the_kernel():
    case = random_case(60, 200, 3, 64)
    layer, x = case.layer("fused"), case.input(20)
    with bitlinear.debug() as checks:
        y = layer(x)
    assert [check.ok for check in checks] == [True]
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), y)


def test_with_nowhere_to_cache_it_warns_and_works(monkeypatch):
    monkeypatch.setattr(numba.core.caching.CacheImpl, "_locator_classes", [])
    monkeypatch.setattr(product, "compile_kernel", compiler.compile_kernel.__wrapped__)
    registry.fused_backend(CPU)
    case = random_case(20, 70, activations="int8")
    x = case.input(1)
    with pytest.warns(RuntimeWarning, match="set NUMBA_CACHE_DIR"):
        case.check(x, case.layer("fused")(x))
    with pytest.warns(RuntimeWarning, match="set NUMBA_CACHE_DIR"):
        assert jit._load(Runner(), instruction_sets.chosen()).address


def test_a_cache_whose_path_is_not_ascii_is_used_and_repaired(tmp_path, monkeypatch):
    folder, isa = tmp_path / "Zoë 日本", instruction_sets.chosen()
    monkeypatch.setattr(numba.core.config, "CACHE_DIR", str(folder))
    monkeypatch.setattr(product, "compile_kernel", compiler.compile_kernel.__wrapped__)
    problem = Problem(4, 64, 1, "row", "int8", torch.float32, torch.float32, None)
    variant = product._choose_variant(problem, isa)

    def cache_hits():
        return product.compile_kernel(product.streaming.make_worker, variant).compiled.cache_hits

    code = jit._cached_object_code(Runner(), isa)
    assert [cache_hits(), cache_hits()] == [0, 1]
    (stored,) = folder.rglob("*.o")
    whole = stored.read_bytes()
    stored.write_bytes(whole[:100])  # as after a crash of the machine
    assert jit._cached_object_code(Runner(), isa) == code and stored.read_bytes() == whole
    monkeypatch.setattr(jit, "_object_code", None)
    assert jit._cached_object_code(Runner(), isa) == code


COUNT_CACHE_HITS = """
import sys
from bitlinear.backends import cpu
assert "numba" not in sys.modules
from bitlinear.backends.cpu.linear import compiler, streaming
kernel = compiler.compile_kernel(streaming.make_worker, len(compiler.VARIANTS) - 1)
print(kernel.compiled.cache_hits)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="moves the user's cache by XDG_CACHE_HOME")
def test_a_read_only_package_caches_elsewhere_until_a_source_changes(tmp_path):
    ignored = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(bitlinear.__file__).parent, tmp_path / "bitlinear", ignore=ignored)
    package = tmp_path / "bitlinear/backends/cpu/linear"
    (package / "__pycache__").touch()  # unlike permissions, a file in the way also stops root
    environment = {**os.environ, "XDG_CACHE_HOME": str(tmp_path / "cache")}
    environment.pop("NUMBA_CACHE_DIR", None)

    def cache_hits():
        command = [sys.executable, "-c", COUNT_CACHE_HITS]
        return int(subprocess.check_output(command, cwd=tmp_path, env=environment))

    assert [cache_hits(), cache_hits()] == [0, 1]
    assert list((tmp_path / "cache").rglob("*.nbc"))
    with (package / "arithmetic.py").open("a") as source:
        source.write("# changed\n")
    assert cache_hits() == 0
