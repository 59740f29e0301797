"""Whole layers on the GPU, on whichever variants the planner picks."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from forced import BFLOAT, FLOAT, HALF, gemm_small, needs_hopper, problem, wgmma

from bitlinear import BitLinear, PackedTensor
from bitlinear.backends.cuda import products
from bitlinear.backends.cuda.planner.plan import plan

pytestmark = pytest.mark.gpu

ROWS = (1, 2, 7, 9, 16, 17, 33, 129, 257, 700, 2049)


def compile_ahead(real, settings, row_counts):
    variants = {plan(settings, rows, real.gpu.hardware, True) for rows in row_counts}
    real.gpu.load_ahead(k for each in variants for k in products.kernels_of(each, settings))


@pytest.mark.parametrize(
    "settings",
    [
        problem(1, 1, bias=BFLOAT),
        problem(5, 33, activations="int8", dtype=HALF),
        problem(576, 1536, 3, 64, dtype=HALF, bias=HALF),
        problem(640, 2560, group="matrix", activations="int8", scale=FLOAT),
        problem(3200, 8640, 2, 128, bias=BFLOAT),
        problem(2049, 5460, bias=FLOAT),
        problem(2049, 5460, 3, 64, dtype=HALF, bias=HALF),
        problem(5460, 2048, 4, 192, "int8"),
        problem(1000, 4096, 3, "matrix", dtype=FLOAT, scale=FLOAT),
    ],
    ids=lambda settings: "-".join(map(str, settings[:6])),
)
def test_any_row_count_on_one_layer(real, settings):
    compile_ahead(real, settings, ROWS)
    case = real.case(settings)
    layer = case.layer()
    for rows in ROWS:
        x = case.input(rows, dtype=settings.dtype)
        y = layer(x)
        case.check(x, y)
        assert torch.equal(layer(x), y)


@pytest.mark.parametrize("activations", ["float", "int8"])
def test_a_row_too_long_for_int32_sums(real, activations):
    width = (1 << 18) + 1 << 1
    trits = torch.ones(1, 16, width, dtype=torch.int8, device="cuda")
    packed = PackedTensor.from_ternary(trits, torch.ones(1, 1, 1, device="cuda"))
    for rows in (1, 40):
        y = BitLinear(packed, None, activations, "fused")(
            torch.ones(rows, width).to("cuda", BFLOAT)
        )
        torch.testing.assert_close(
            y.float(), torch.full_like(y, width, dtype=FLOAT), rtol=4e-3, atol=0
        )


def test_a_weight_of_more_than_2_to_the_32_bytes(real):
    if torch.cuda.mem_get_info()[0] < 8 << 30:
        pytest.skip("needs 8 GiB of free GPU memory")
    tail = real.case(problem(256, 16384, 2, 128))
    features = (1 << 19) + 256
    codes = torch.zeros(2, features, 4096, dtype=torch.uint8, device="cuda")
    scales = torch.ones(2, features, 128, dtype=HALF, device="cuda")
    codes[:, -256:], scales[:, -256:] = tail.packed.data, tail.packed.scales
    packed = PackedTensor(codes, scales, (features, 16384), 128, check_values=False)
    for rows in (1, 16, 64):
        x = tail.input(rows, dtype=BFLOAT)
        y = BitLinear(packed, backend="fused")(x)
        tail.check(x, y[:, -256:])
        assert not y[:, :-256].any()


@pytest.mark.parametrize(("dtype", "width"), [(BFLOAT, 8192), (FLOAT, 2560)], ids=str)
def test_unpacking_goes_through_bounded_scratch(real, dtype, width):
    settings = problem(20000, width, 3, 64, dtype=dtype, bias=dtype)
    case = real.case(settings)
    x = case.input(16, dtype=dtype)
    x @ x.T  # cuBLAS keeps a workspace from its first call
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    y = real.run(products.Unpack(), settings, case, x)
    assert torch.cuda.max_memory_allocated() - before < 170 << 20
    case.check(x, y)


@pytest.mark.parametrize(
    "variant", [gemm_small(split_k=4), wgmma(split_k=4), gemm_small(warps_k=4)], ids=repr
)
def test_split_k_is_deterministic_on_two_streams_at_once(real, variant):
    if needs_hopper(variant) and not real.gpu.hardware.is_hopper:
        pytest.skip("needs a Hopper GPU")
    settings = problem(512, 8192, activations="int8")
    case = real.case(settings)
    inputs = [case.input(16, dtype=BFLOAT) for _ in range(2)]
    alone = [real.run(variant, settings, case, x) for x in inputs]
    product = products.build(variant, settings, real.gpu)
    outputs = torch.empty(2, 50, 16, 512, dtype=BFLOAT, device="cuda")
    torch.cuda.synchronize()
    for x, repeats in zip(inputs, outputs, strict=True):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(20_000_000)  # so that both queues fill before either starts
            for out in repeats:
                product(x, case.packed.data, case.packed.scales, None, out, 16)
    torch.cuda.synchronize()
    for x, expected, repeats in zip(inputs, alone, outputs, strict=True):
        case.check(x, expected)
        assert (repeats == expected).all()


@pytest.mark.parametrize("rows", [1, 200])
def test_a_thread_that_has_not_used_cuda_can_launch(real, rows):
    case = real.case(problem(640, 2560))
    layer, x = case.layer("fused"), case.input(rows, dtype=BFLOAT)
    expected = layer(x).clone()
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(layer, x.clone()).result(), expected)
