"""The choice of kernel, without a GPU."""

from types import SimpleNamespace

import pytest
from forced import BFLOAT, FLOAT, HALF, needs_hopper, problem
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from reference import DTYPES

from bitlinear.backends.cuda import products, self_test
from bitlinear.backends.cuda.gemm import grouped
from bitlinear.backends.cuda.interface import KNOWN_HARDWARE, Hardware
from bitlinear.backends.cuda.planner.plan import plan, plan_grouped, streams_one_row

H100 = KNOWN_HARDWARE["h100"]
HARDWARE = [
    *KNOWN_HARDWARE.values(),
    Hardware((9, 0), 16, 227 << 10),
    Hardware((12, 0), 4, 99 << 10),
]

sizes = st.integers(1, 300) | st.integers(1, 300_000) | st.integers(1, 500).map(lambda n: 64 * n)
problems = st.builds(
    problem,
    sizes,
    sizes,
    st.integers(1, 4),
    st.sampled_from(["matrix", "row", 64, 128, 192]),
    st.sampled_from(["float", "int8"]),
    st.sampled_from(DTYPES),
    st.sampled_from(DTYPES),
    st.sampled_from([None, *DTYPES]),
)


@settings(max_examples=1500)
@given(
    problems, st.integers(1, 40) | st.integers(1, 20_000), st.sampled_from(HARDWARE), st.booleans()
)
def test_every_plan_can_launch(settings, rows, hardware, may_unpack):
    variant = plan(settings, rows, hardware, may_unpack)
    assert hardware.is_hopper or not needs_hopper(variant)
    for kernel in products.kernels_of(variant, settings):
        assert 32 <= kernel.threads <= 1024 and kernel.shared_bytes <= hardware.shared_bytes
    if variant.family == "unpack":
        assert may_unpack and settings.activations == "float"
    if variant.family == "gemm_cluster":
        assert rows > 128 and (settings.dtype == BFLOAT or settings.scale_dtype == HALF)
    if variant.family == "gemv":
        assert rows == 1 and variant.features <= settings.out_features
    if variant.family in ("gemv", "gemm_small"):
        assert variant.features <= variant.block_threads()
    elif variant.family != "unpack":
        assert settings.dtype != FLOAT


@settings(max_examples=300)
@given(problems, st.integers(1, 1024), st.sampled_from(HARDWARE))
def test_every_grouped_plan_can_launch(settings, share, hardware):
    assume(grouped.can_group(settings, 64))
    variant = plan_grouped(settings, share, hardware)
    assert hardware.is_hopper or not needs_hopper(variant)
    assert variant.shared_bytes(settings) <= hardware.shared_bytes


@pytest.mark.parametrize(
    ("settings", "rows", "family"),
    [
        (problem(4096, 4096), 1, "gemv"),
        (problem(576, 1536), 1, "gemm_small"),
        (problem(576, 1536, dtype=FLOAT), 1, "gemv"),
        (problem(4096, 4096), 16, "gemm_small"),
        (problem(4096, 4096), 2048, "gemm"),
        (problem(1024, 4096, 3, 64), 32, "gemm_small"),
        (problem(14336, 4096, 3, 64), 32, "gemm"),
        (problem(4096, 4096, 3, 64), 128, "gemm"),
        (problem(4096, 4096, 3, 64), 8192, "unpack"),
        (problem(14336, 4096, 3, 64), 512, "gemm_cluster"),
        (problem(14336, 4096, 2, 64), 512, "gemm"),
        (problem(4092, 4096, 3, 64), 8192, "gemm_cluster"),
        (problem(4096, 4096, 3, 64, dtype=HALF, scale=FLOAT), 8192, "gemm"),
        (problem(4096, 4096, 3, 64, bias=FLOAT, dtype=BFLOAT), 8192, "gemm_cluster"),
        (problem(4096, 4096, dtype=FLOAT), 2048, "gemm_small"),
        (problem(4096, 4096, 2, 128, dtype=FLOAT), 128, "gemm_small"),
        (problem(640, 2560, 2, 128, dtype=FLOAT), 2048, "unpack"),
        (problem(4096, 4096, 3, 64, dtype=FLOAT), 32, "gemm_small"),
        (problem(2560, 6912, 4, 64, dtype=FLOAT), 64, "unpack"),
        (problem(4096, 4096, 3, 64, dtype=FLOAT, scale=BFLOAT), 512, "unpack"),
        (problem(4096, 4096, 3, 64, "int8", dtype=FLOAT), 512, "gemm_small"),
    ],
)
def test_families(settings, rows, family):
    assert plan(settings, rows, H100, may_unpack=True).family == family


@given(problems)
def test_a_float_token_is_never_streamed(settings):
    assert not streams_one_row(settings._replace(activations="float"))


@pytest.mark.parametrize("dtype", [BFLOAT, FLOAT], ids=str)
def test_a_small_gpu_does_not_make_unpacking_look_fast(dtype):
    small = H100._replace(num_sms=16)
    assert plan(problem(4096, 4096, dtype=dtype), 128, small, may_unpack=True).family != "unpack"


@pytest.mark.parametrize("hardware", KNOWN_HARDWARE.values(), ids=KNOWN_HARDWARE)
@pytest.mark.parametrize(
    "settings", [problem(2560, 6912), problem(1536, 576, 3, 64), problem(6912, 2560, 3, 64)]
)
def test_a_new_row_count_rarely_needs_a_new_kernel(settings, hardware):
    assert len({plan(settings, rows, hardware, True) for rows in range(1, 2049)}) <= 20


@pytest.mark.parametrize("activations", ["float", "int8"])
def test_planned_product_on_the_emulator(emulated, activations):
    settings = problem(70, 1100, activations=activations, bias=BFLOAT)
    case = emulated.case(settings)
    product = products.planned(settings, emulated.gpu, may_unpack=True)
    for rows in (1, 3, 130, 1):
        # An odd offset makes the product copy its input to an aligned place.
        x = case.input(rows + 1, dtype=BFLOAT).flatten()[1 : 1 + rows * 1100].view(rows, 1100)
        out = x.new_full((rows, 70), float("nan"))
        product(x, case.packed.data, case.packed.scales, case.bias, out, rows)
        case.check(x, out)


@pytest.mark.parametrize("hardware", KNOWN_HARDWARE.values(), ids=KNOWN_HARDWARE)
def test_the_doctors_trials_force_every_family(hardware):
    trials = self_test.of_every_family(SimpleNamespace(hardware=hardware))
    hopper = {"gemm_cluster", "gemm_async"} if hardware.is_hopper else set()
    assert {trial.family for trial in trials} >= {"gemv", "gemm_small", "gemm", "unpack", *hopper}


def test_max_exclusive_blocks_match_what_the_driver_counts_on_an_h100():
    assert [H100.max_exclusive_blocks(size) for size in (1, 2, 4, 5, 7)] == [
        132,
        132,
        120,
        110,
        105,
    ]
