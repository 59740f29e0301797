"""Both kernels, built for every instruction set that this CPU has."""

import sys

import pytest
import torch
from cpu_cases import GuardedMemory, guarded
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from reference import DTYPES, Case, random_case

from bitlinear import BitLinear, PackedTensor
from bitlinear.backends import cpu
from bitlinear.backends.base import Problem

pytest.importorskip("numba")
from bitlinear.backends.cpu.linear import blocked, product, streaming

ACTIVATIONS = ["float", "int8"]


@pytest.fixture(params=["streaming", "blocked"])
def kernel(request, isa, monkeypatch):
    """Forces the kernel for up to 12 rows, whichever the dispatcher would have picked."""
    limit = streaming.MAX_ROWS if request.param == "streaming" else 0
    monkeypatch.setattr(streaming, "max_rows", lambda math, bases: limit)


def unit_layer(trits, bias=None, activations="float"):
    packed = PackedTensor.from_ternary(trits.to(torch.int8)[None], torch.ones(1, 1, 1))
    return BitLinear(packed, bias, activations, "fused")


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=60)
@given(
    out_features=st.sampled_from([1, 3, 4, 5, 15, 16, 17, 47, 48, 49, 96, 101]),
    in_features=st.sampled_from([1, 3, 5, 16, 31, 63, 64, 65, 127, 129, 257, 513, 576, 3200]),
    rows=st.integers(1, 12),
    bases=st.integers(1, 4),
    group_size=st.sampled_from(["matrix", "row", 64, 128, 192, 576, 1024]),
    activations=st.sampled_from(ACTIVATIONS),
    dtypes=st.tuples(*[st.sampled_from(DTYPES)] * 2, st.sampled_from([None, *DTYPES])),
)
def test_matches_float64(
    kernel, out_features, in_features, rows, bases, group_size, activations, dtypes
):
    torch.manual_seed(0)
    case = random_case(out_features, in_features, bases, group_size, activations, *dtypes[1:])
    x = case.input(rows, dtype=dtypes[0])
    case.check(x, case.layer("fused")(x))


@pytest.mark.parametrize("activations", ACTIVATIONS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_row_counts_around_panels_tiles_and_slices(isa, activations, dtype, monkeypatch):
    case = random_case(50, 200, 2, 128, activations, bias_dtype=dtype)
    layer = case.layer("fused")
    for rows in (*range(1, 19), 31, 32, 33, 49, blocked.TILE_M, blocked.TILE_M + 1, 1100):
        x = case.input(rows, dtype=dtype)
        case.check(x, layer(x))
    whole = layer(x)
    monkeypatch.setattr(product, "_MAX_PANEL_BYTES", 50_000)
    assert_same(layer(x), whole)


@pytest.mark.parametrize("dtype", DTYPES)
def test_one_hot_inputs_give_back_the_weight(kernel, dtype):
    case = random_case(20, 150, 1, 64, scale_dtype=dtype)
    layer = case.layer("fused")
    columns = torch.cat([layer(rows) for rows in torch.eye(150, dtype=dtype).split(7)])
    assert_same(columns.T, case.dense.to(dtype))


@pytest.mark.parametrize("activations", ACTIVATIONS)
@pytest.mark.parametrize(("bases", "group_size"), [(1, "row"), (4, 64)])
def test_long_rows_with_a_large_mean_keep_float32_accuracy(kernel, activations, bases, group_size):
    case = random_case(16, 28672, bases, group_size, activations, torch.float32)
    x = case.input(3) + 50
    case.check(x, case.layer("fused")(x))


@pytest.mark.parametrize("trit", [-1, 1])
def test_int8_sums_do_not_overflow(kernel, trit):
    x = torch.tensor([[127.0], [-127.0]]).expand(2, 20_000)
    layer = unit_layer(torch.full((4, 20_000), trit), activations="int8")
    assert_same(layer(x), (x.sum(1, keepdim=True) * trit).expand(2, 4))


def test_int8_rounds_by_the_published_rule(kernel):
    ties = torch.arange(-254, 255) / 2
    rows = [ties, ties * 0.3, ties * 1e-8, ties * 0, ties * 1e30, *torch.randn(4, len(ties))]
    x = torch.stack(rows)
    factor = (1 / x.abs().amax(-1, keepdim=True).clamp(min=1e-5)) * 127
    layer = unit_layer(torch.eye(len(ties)), activations="int8")
    assert_same(layer(x), (x * factor).round() / factor)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_value_converts_as_in_torch(isa, dtype):
    """Zero weights leave the bias, which is widened from its dtype and rounded to the input's."""
    narrow = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    layer = unit_layer(torch.zeros(len(narrow), 1), narrow)
    assert_same(layer(torch.zeros(1)), narrow.float())

    midpoints = (narrow.double() + narrow.roll(1).double()).div(2).float()
    neighbours = [midpoints.nextafter(torch.tensor(side * torch.inf)) for side in (-1, 1)]
    extremes = torch.tensor([65519.9, 65520.0, 1e9, torch.finfo(torch.float32).max, 1e-42])
    wide = torch.cat([narrow.float(), midpoints, *neighbours, extremes])
    layer = unit_layer(torch.zeros(len(wide), 1), wide)
    assert_same(layer(torch.zeros(1, dtype=dtype)), wide.to(dtype))


@pytest.mark.parametrize("activations", ACTIVATIONS)
def test_float16_input_does_not_overflow_on_the_way(kernel, activations):
    scales = torch.full((1, 1, 1), 1e-5)
    packed = PackedTensor.from_ternary(torch.ones(1, 16, 4096, dtype=torch.int8), scales)
    case = Case(packed, scales[0].double().expand(16, 4096), None, activations)
    x = torch.full((2, 4096), 60_000.0, dtype=torch.float16)
    case.check(x, case.layer("fused")(x))


@pytest.mark.parametrize("activations", ACTIVATIONS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("poison", [torch.nan, torch.inf, -torch.inf])
def test_nan_and_inf_reach_their_own_row_only(kernel, activations, dtype, poison):
    case = random_case(50, 70, 2, 64, activations)
    layer, x = case.layer("fused"), case.input(7, dtype=dtype)
    clean, spoiled = layer(x), x.clone()
    spoiled[1, 0] = spoiled[6, -1] = poison
    y = layer(spoiled)
    assert not y[[1, 6]].isfinite().any()
    assert_same(y[[0, 2, 3, 4, 5]], clean[[0, 2, 3, 4, 5]])
    assert_same(layer(x), clean)  # nothing lingers in the scratch memory


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("activations", ACTIVATIONS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_nothing_is_touched_past_the_end_of_a_tensor(kernel, activations, dtype, monkeypatch):
    """A failure here is a segmentation fault. The scratch memory is guarded too, and holds NaN."""
    monkeypatch.setattr(product, "Memory", GuardedMemory)
    monkeypatch.setattr(product, "kept_memory", GuardedMemory)
    layouts = [(1, 1, 1, "matrix"), (48, 64, 1, "row"), (49, 3, 4, "row"), (96, 130, 3, 64)]
    for layout in layouts:
        case = random_case(*layout, activations, bias_dtype=dtype)
        problem = Problem(*layout, activations, dtype, torch.float16, dtype)
        for rows in (1, 12):
            x, out = case.input(rows, dtype=dtype), torch.full((rows, layout[0]), torch.nan)
            tensors = (x, case.packed.data, case.packed.scales, case.bias, out.to(dtype))
            tensors = [guarded(tensor) for tensor in tensors]
            cpu.prepare(problem, x.device, False)(*tensors, rows)
            case.check(x, tensors[-1])


def test_a_forced_instruction_set_is_all_that_the_code_uses(isa):
    from bitlinear.backends.cpu.linear import compiler

    problem = Problem(4, 64, 1, "row", "int8", torch.float32, torch.float32, None)
    worker = streaming.make_worker(product._choose_variant(problem, isa))
    assembly = compiler._compile(worker, cached=False).compiled._library.get_asm_str()
    assert ("%zmm" in assembly) == isa.name.startswith("avx512")
    assert ("sdot" in assembly) == (isa.name == "neon-dotprod")
    assert ("%ymm" in assembly or "%zmm" in assembly) == isa.name.startswith("avx")
    assert ("vpdpbusd" in assembly) == isa.name.endswith(("vnni", "bf16", "gfni"))
