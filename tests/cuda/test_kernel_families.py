"""Each kernel family, forced, against float64."""

import itertools
from dataclasses import replace

import pytest
import torch
from forced import (
    BFLOAT,
    FAMILIES,
    FLOAT,
    HALF,
    gemm_async,
    gemm_cluster,
    gemm_small,
    gemv,
    needs_hopper,
    problem,
    random_settings,
    usable,
    wgmma,
)
from reference import Case

from bitlinear import PackedTensor
from bitlinear.backends.cuda import products
from bitlinear.backends.cuda.gemm.input_pass import Stager
from bitlinear.backends.cuda.planner import tiling

SWEPT = ("gemv", "gemm_small", "wgmma", "gemm_async", "gemm_cluster", "mma", "unpack")
FUSED = [name for name in FAMILIES if name != "unpack"]
ONE_FORMAT = ("gemm_cluster", "gemm_async", "gemm_async-split")  # not two bases with wide scales


def check_settings(target, variant, settings, row_counts):
    case = target.case(settings)
    for rows in row_counts:
        x = case.input(rows, dtype=settings.dtype)
        try:
            case.check(x, target.run(variant, settings, case, x))
        except AssertionError as error:
            raise AssertionError(f"{variant}, {settings}, {rows} rows: {error}") from error


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("family", SWEPT)
def test_emulated_formats_and_tile_edges(emulated, family, seed):
    check_settings(emulated, *random_settings(family, seed))


@pytest.mark.gpu
@pytest.mark.parametrize("family", SWEPT)
def test_formats_and_tile_edges(real, family):
    drawn = [random_settings(family, seed) for seed in range(24 if family == "unpack" else 48)]
    drawn = [each for each in drawn if real.gpu.hardware.is_hopper or not needs_hopper(each[0])]
    real.gpu.load_ahead(kernel for each in drawn for kernel in products.kernels_of(*each[:2]))
    for each in drawn:
        check_settings(real, *each)


@pytest.mark.parametrize("width", [64, 384, 1024])
@pytest.mark.parametrize(
    "variant", [wgmma(features=128), gemm_cluster()], ids=["wgmma", "gemm_cluster"]
)
def test_a_block_goes_on_from_tile_to_tile(target, variant, width):
    settings = problem(64 * target.gpu.hardware.num_sms + 2, width, 3, 64, bias=BFLOAT)
    check_settings(target, usable(target, variant), settings, [9 * variant.tokens - 1])


def test_int32_sums_of_each_group_are_scaled_exactly(target):
    """A block goes from tile to tile. Rounding scales or weights to bfloat16 would show."""
    settings = problem(64 * target.gpu.hardware.num_sms + 2, 896, 1, 128, "int8", scale=FLOAT)
    case = target.case(settings)
    x = case.input(33, dtype=BFLOAT)
    out = target.run(usable(target, gemm_async()), settings, case, x)
    assert (out == case.expected(x).to(BFLOAT)).float().mean() > 0.995


@pytest.mark.gpu
@pytest.mark.parametrize("activations", ["float", "int8"])
def test_every_async_tile_that_the_planner_offers(real, activations):
    usable(real, gemm_async())
    settings = problem(200, 8192, 1, 128, activations)
    tiles = [
        (variant, rows)
        for rows in (15, 47, 127)
        for variant in tiling.async_gemms(settings, rows, real.gpu.hardware)
    ]
    assert tiles
    real.gpu.load_ahead(each for tile, _ in tiles for each in products.kernels_of(tile, settings))
    for variant, rows in tiles:
        check_settings(real, variant, settings, [rows])


def test_layers_that_share_a_launch_each_have_their_own_codes(target):
    widths, variant = (64, 70), replace(usable(target, gemm_async()), layers=2)
    settings = problem(2, 640, 1, 128, "int8")
    cases = [target.case(settings._replace(out_features=width)) for width in widths]
    x = cases[0].input(5, dtype=BFLOAT)
    outs = [x.new_full((5, width), torch.nan) for width in widths]
    staged = Stager(variant, settings, target.gpu)(x, 5)
    weights = [(case.packed.data.data_ptr(), len(case.dense)) for case in cases]
    operands = []
    for first_block, (case, out) in enumerate(zip(cases, outs, strict=True)):
        operands += [
            staged.address,
            out.data_ptr(),
            staged.activation_scales_address,
            5,
            first_block,
        ]
        operands += [case.packed.data.data_ptr(), case.packed.scales.data_ptr(), 0, out.shape[1]]
    maps = (*staged.tensor_map, *variant.code_maps(settings, target.gpu, weights))
    target.gpu.load(products.kernel_of(variant, settings))(3, *operands, *maps)
    for case, out in zip(cases, outs, strict=True):
        case.check(x, out)


def test_the_small_gemm_scales_the_sums_of_half_a_k_tile(target):
    check_settings(target, gemm_small(64, tiles=2), problem(65, 1376, 1, 128, "int8"), [15])


def plainest_group(family):
    """The cluster kernel has no use for one scale a row, which needs no weights to be summed."""
    return 128 if family == "gemm_cluster" else "row"


def rows_of(target, variant, settings, case, x):
    """The GEMV takes one row at a time."""
    if variant.family != "gemv":
        return target.run(variant, settings, case, x)
    return torch.cat([target.run(variant, settings, case, row.clone()) for row in x.split(1)])


@pytest.mark.parametrize("family", FAMILIES)
def test_identity_input_gives_back_every_valid_byte(target, family):
    quads = torch.tensor(list(itertools.product((0, 1, -1), repeat=4)), device=target.device)
    codes = ((quads % 3) << torch.arange(0, 8, 2, device=target.device)).sum(1).to(torch.uint8)
    order = (torch.arange(81)[:, None] + 7 * torch.arange(128)) % 81
    scales = torch.arange(1, 82, device=target.device).half().view(1, 81, 1) / 8
    settings = problem(81, 512, group=plainest_group(family))
    by_group = scales.repeat(1, 1, settings.groups)
    packed = PackedTensor(codes[order][None], by_group, (81, 512), settings.group_size)
    case = Case(packed, None, None, "float")
    inputs = torch.arange(0, 512, 13 if family == "gemv" else 1)
    x = torch.eye(512, device=target.device, dtype=BFLOAT)[inputs]
    out = rows_of(target, usable(target, FAMILIES[family]), settings, case, x)
    assert torch.equal(out.T.float(), (quads[order].flatten(1) * scales[0].float())[:, inputs])


@pytest.mark.parametrize("activations", ["float", "int8"])
@pytest.mark.parametrize("family", FUSED)
def test_extreme_rows_stay_apart(target, family, activations):
    settings = problem(81, 512, group=plainest_group(family), activations=activations)
    case = target.case(settings)
    x = case.input(7, dtype=BFLOAT)
    x[1], x[2], x[3] = 0, x[2] * 1e30, x[3] * 1e-20
    x[4, 300], x[5, 17] = torch.nan, torch.inf
    out = rows_of(target, usable(target, FAMILIES[family]), settings, case, x)
    assert out[4].isnan().all() and not out[5].isfinite().any() and not out[1].any()
    finite = [0, 2, 6] if activations == "int8" else [0, 2, 3, 6]
    case.check(x[finite], out[finite])


@pytest.mark.parametrize(
    "family", [name for name in FUSED if name.split("-")[0] not in ("gemm_cluster", "gemm_async")]
)
def test_float16_holds_large_sums_and_tiny_scales(target, family):
    settings = problem(40, 1024, bases=2, group=128, dtype=HALF, scale=FLOAT)
    case = target.case(settings, scale=1e-8)
    x = (case.input(2).abs() * 1e4).clamp(max=6e4).half()
    case.check(x, rows_of(target, usable(target, FAMILIES[family]), settings, case, x))


@pytest.mark.parametrize(
    "variant", [gemv(), gemm_small(), gemm_small(quantize_here=True)], ids=repr
)
def test_int8_rounds_ties_to_even_and_sums_exactly(target, variant):
    settings = problem(16, 512, group="matrix", activations="int8", dtype=FLOAT)
    trits = torch.randint(-1, 2, (1, 16, 512), device=target.device, dtype=torch.int8)
    packed = PackedTensor.from_ternary(trits, torch.ones(1, 1, 1, device=target.device).half())
    x = torch.randint(-127, 127, (1, 512), device=target.device) + 0.5
    x[0, 0] = 127
    assert (1 / x.max()) * 127 == 1
    out = target.run(variant, settings, Case(packed, None, None, "int8"), x)
    torch.testing.assert_close(
        out.double(), x.round().double() @ trits[0].double().T, rtol=2e-7, atol=0
    )


def test_one_token_keeps_small_values_beside_an_outlier(target):
    settings = problem(81, 512)
    case = target.case(settings)
    x = case.input(1, dtype=BFLOAT)
    x[0, 5] = 1e6
    out = target.run(gemv(), settings, case, x)
    unaffected = case.dense[:, 5] == 0
    error = (out - case.expected(x))[0, unaffected].norm() / case.expected(x)[0, unaffected].norm()
    assert error < 4e-3
