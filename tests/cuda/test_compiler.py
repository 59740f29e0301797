"""Compiling and caching, which need NVRTC but no GPU."""

import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from forced import BFLOAT, FLOAT, HALF, gemm_small, gemv, problem
from tiny_decoders import engine_logits, tiny_model

from bitlinear.backends.base import BackendUnavailable
from bitlinear.backends.cuda import compiler, products
from bitlinear.backends.cuda.gemm import grouped, input_pass
from bitlinear.backends.cuda.interface import KNOWN_HARDWARE, Kernel
from bitlinear.backends.cuda.planner.plan import plan, plan_grouped
from bitlinear.backends.cuda.source import config_struct

pytest.importorskip("cuda.bindings.nvrtc")

SOURCE = gemv().source(problem(16, 512))
CALLS = [
    *((problem(4096, 4096), rows) for rows in (1, 16, 128, 2048)),
    *((problem(2560, 6912, activations="int8", dtype=HALF), rows) for rows in (1, 4, 16, 2048)),
    *((problem(4096, 4096, 1, 128, "int8"), rows) for rows in (16, 2048)),
    *((problem(4096, 4096, 3, 64, bias=FLOAT), rows) for rows in (1, 16, 128, 1024)),
    *((problem(4096, 4096, 4, 128, dtype=dtype), 8192) for dtype in (BFLOAT, FLOAT)),
    (problem(13824, 2560, 3, 64, dtype=FLOAT), 16),
    (problem(1001, 5461, 2, 192, dtype=FLOAT), 16),
]


@pytest.mark.parametrize("hardware", KNOWN_HARDWARE.values(), ids=KNOWN_HARDWARE)
def test_every_family_compiles_into_good_code(hardware):
    families, spills = set(), 0 if hardware.capability >= (10, 0) else 64
    for settings, rows in CALLS:
        variant = plan(settings, rows, hardware, may_unpack=True)
        for kernel in products.kernels_of(variant, settings):
            _, ptx, log = compiler.compile_source(
                kernel.source, compiler.architecture(hardware.capability)
            )
            families.add(kernel.name.removeprefix("bitlinear_"))
            assert "warning" not in log and "Performance Loss" not in log, (variant, log)
            assert " 0 bytes stack frame" in log or " 0 bytes spill" not in log, (variant, log)
            assert int(re.search(r"(\d+) bytes spill stores", log)[1]) <= spills, (variant, log)
            if "setmaxnreg" in ptx:
                # Warps that claim more registers than their block was launched with wait for ever.
                launched = 65536 // (kernel.threads * variant.resident_blocks) // 8 * 8
                assert f"Used {launched} registers" in log
    everywhere = {"gemv", "gemm_small", "gemm", "input_pass", "unpack"}
    assert families == everywhere | ({"gemm_cluster"} if hardware.is_hopper else set())


@pytest.mark.parametrize("hardware", KNOWN_HARDWARE.values(), ids=KNOWN_HARDWARE)
def test_the_kernels_of_rotation_and_experts_compile(hardware):
    settings = problem(1024, 2048, 1, 128, "int8")
    variant = plan_grouped(settings, 256, hardware)
    rotation = input_pass.input_pass_of(variant, settings, rotation=1024, top_k=8)
    for kernel in (
        grouped.routes_kernel(variant, settings, 64),
        input_pass.input_pass_kernel(rotation, settings),
        grouped.grouped_kernel(variant, settings),
    ):
        log = compiler.compile_source(kernel.source, compiler.architecture(hardware.capability)).log
        assert "warning" not in log and "Performance Loss" not in log, log
        assert int(re.search(r"(\d+) bytes spill stores", log)[1]) <= 64 * hardware.is_hopper, log


@pytest.mark.parametrize("hardware", KNOWN_HARDWARE.values(), ids=KNOWN_HARDWARE)
@pytest.mark.filterwarnings("ignore:.*ruin")
def test_the_kernels_of_generation_compile(hardware):
    kernels = set()
    gpu = SimpleNamespace(
        hardware=hardware, load=lambda kernel: kernels.add(kernel) or Mock(), tensor_map=Mock()
    )
    model = tiny_model("bitnet", dtype=BFLOAT)
    engine_logits(model, gpu, torch.zeros(1, 2, dtype=torch.int64), [1], steps=1)
    for kernel in kernels:
        log = compiler.compile_source(kernel.source, compiler.architecture(hardware.capability)).log
        assert "warning" not in log and " 0 bytes spill stores" in log, log
    families = {kernel.name.removeprefix("bitlinear_") for kernel in kernels}
    assert families == {
        "fused_gemv",
        *["stream_gemv"] * (hardware.capability < (10, 0)),
        "row_pass",
        "lookup",
        "gemv_narrow",
        "attention_rope",
        "attention_prefill",
        "attention_step",
    }


TWO_IN_ONE = """
#include "gemm/gemm_small.cuh"
#include "gemv/gemv.cuh"

template <class C>
DEVICE void one_token(const Operands<C>& operands) {
  using Body = Gemv<C, PlainToken<C>>;
  PlainToken<C> token{reinterpret_cast<const typename C::Value*>(operands.x)};
  Body gemv(at<typename Body::Shared>(shared_memory()), operands.weight, token, 0);
  const float result = gemv.run();
  if (gemv.owns_output()) store_output(operands.out + gemv.feature(), result);
}

template <class C>
DEVICE void few_tokens(const Operands<C>& operands) {
  GemmSmall<C>(operands, at<typename GemmSmall<C>::Shared>(shared_memory()), 0).run();
}

struct Both {
  Operands<GemvTraits<First>> first;
  Operands<GemmSmallTraits<Second>> second;
};

extern "C" __global__ void both(const Both operands) {
  one_token(operands.first);
  __syncthreads();
  few_tokens(operands.second);
}
"""


def test_two_configs_compile_into_one_kernel(target):
    problems = problem(16, 512, group=128), problem(16, 1024, 2, activations="int8", dtype=HALF)
    variants = gemv(), gemm_small(16, 4, quantize_here=True)
    configs = [
        config_struct(name, variant.settings(settings))
        for name, variant, settings in zip(("First", "Second"), variants, problems, strict=True)
    ]
    source = "\n".join(['#include "common/types.cuh"', *configs, TWO_IN_ONE])
    launch = target.gpu.load(Kernel("both", source, 64, 32 << 10, 2 * products.OPERANDS))
    calls, arguments = [], []
    for settings, rows in zip(problems, (1, 3), strict=True):
        case = target.case(settings)
        x = case.input(rows, dtype=settings.dtype)
        out = x.new_full((rows, 16), torch.nan)
        weight = (case.packed.data.data_ptr(), case.packed.scales.data_ptr(), 0, 16)
        arguments += [x.data_ptr(), out.data_ptr(), 0, rows, 0, *weight]
        calls.append((case, x, out))
    launch(1, *arguments)
    for case, x, out in calls:
        case.check(x, out)


def test_kernels_include_only_their_own_files():
    files = list(compiler.KERNELS.glob("*/*.cu*"))
    included = {name for path in files for name in re.findall(r"#include (\S+)", path.read_text())}
    assert included and included <= {f'"{path.parent.name}/{path.name}"' for path in files}


@pytest.fixture
def compiles(monkeypatch, tmp_path):
    """The sources that reached NVRTC, with the cache in a fresh folder."""
    monkeypatch.setenv("BITLINEAR_CACHE", str(tmp_path / "cache"))
    seen, compile_source = [], compiler.compile_source
    monkeypatch.setattr(
        compiler, "compile_source", lambda *args: seen.append(args) or compile_source(*args)
    )
    return seen


def cached(arch="sm_80"):
    with compiler.cubin_file(SOURCE, arch) as path:
        assert path.read_bytes().startswith(b"\x7fELF")
        return path


def test_cache_key_covers_the_target_and_included_files(compiles, monkeypatch):
    assert cached() == cached() and len(compiles) == 1
    cached("sm_89")
    edited = dict(compiler._kernel_files())
    edited[b"gemm/gemm.cu"] += b"\n// edited\n"
    monkeypatch.setattr(compiler, "_kernel_files", lambda: edited)
    cached()
    assert len(compiles) == 2
    edited[b"common/codes.cuh"] += b"\n// edited\n"
    cached()
    assert len(compiles) == 3


@pytest.mark.parametrize("spoil", [lambda data: b"", lambda data: data[:500] + b"?" + data[501:]])
def test_a_corrupt_entry_is_compiled_again(compiles, spoil):
    path = cached()
    intact = path.read_bytes()
    path.write_bytes(spoil(intact))
    assert cached().read_bytes() == intact and len(compiles) == 2


def test_what_a_killed_writer_left_is_never_read_and_goes_once_it_is_old(compiles):
    path = cached()
    intact = path.read_bytes()
    old, recent = (path.with_name(f"{name}.partial") for name in ("old", "recent"))
    for cut_short in (old, recent, path):
        cut_short.write_bytes(intact[:700])
    os.utime(old, (0, 0))
    assert cached().read_bytes() == intact
    assert set(path.parent.iterdir()) == {path, recent}


@pytest.mark.filterwarnings("error")
def test_an_entry_that_another_process_has_just_written_and_holds_open(compiles, monkeypatch):
    def refuse_as_windows_does(partial, path):
        path.write_bytes(partial.read_bytes())
        raise PermissionError(13, "Access is denied")

    monkeypatch.setattr(Path, "replace", refuse_as_windows_does)
    assert cached().parent == compiler.cache_folder()


def test_an_unwritable_cache_warns_and_still_works(compiles, tmp_path):
    (tmp_path / "cache").write_text("a file where the folder should be")
    with pytest.warns(RuntimeWarning, match="set BITLINEAR_CACHE"):
        cached()


def test_a_compile_error_carries_the_log():
    with pytest.raises(BackendUnavailable, match="nonsense"):
        compiler.compile_source("int x = nonsense;", "sm_80")


def test_an_empty_log_overwrites_no_shared_object(monkeypatch):
    """Python keeps one object for each single byte, such as the space that pads our headers."""
    monkeypatch.setattr(compiler, "_OPTIONS", ())
    assert compiler.compile_source('extern "C" __global__ void empty() {}', "sm_80").log == ""
    every_byte = bytes(range(256))
    assert all(every_byte[value : value + 1][0] == value for value in range(256))


def test_show_kernel_prints_registers_and_ptx():
    script = Path(__file__).parents[2] / "scripts" / "show_kernel.py"
    command = [sys.executable, script, "2560x2560", "--rows", "128", "--ptx"]
    output = subprocess.check_output(command, text=True)
    assert "registers" in output and "spill" in output and "wgmma.mma_async" in output
