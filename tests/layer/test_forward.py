from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from layer_cases import BF16, ragged_case, square_case
from reference import DTYPES

from bitlinear import BitLinear, PackedTensor

pytestmark = pytest.mark.filterwarnings("error::bitlinear.backends.dispatch.FallbackWarning")


@pytest.fixture(params=["auto", "fallback"])
def backend(request):
    return request.param


@pytest.mark.parametrize("activations", ["float", "int8"])
def test_one_layer_takes_any_rows_and_rank(device, backend, activations):
    case = ragged_case(device, activations)
    layer = case.layer(backend)
    batches = [(rows,) for rows in (0, 1, 2, 3, 7, 8, 9, 16, 17, 33, 257)]
    for batch in (*batches, (), (2, 3), (2, 1, 4), (2, 0)):
        x = case.input(*batch, dtype=BF16)
        # The allocator hands this block to the layer next, so unwritten cells show.
        torch.full((*batch, 37), torch.nan, dtype=BF16, device=device)
        case.check(x, layer(x))


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_output_follows_the_input_dtype(device, backend, dtype):
    case = ragged_case(device)
    x = case.input(3, dtype=dtype)
    case.check(x, case.layer(backend)(x))


def test_identity_gives_back_the_weight(device, backend):
    case = square_case(device)
    case.packed.scales.copy_(case.packed.scales.to(BF16))
    weight = case.layer(backend)(torch.eye(512, dtype=BF16, device=device)).T
    assert torch.equal(weight, case.packed.trits()[0] * case.packed.scales[0].to(BF16))


@pytest.mark.parametrize("make_case", [ragged_case, square_case])
def test_views_equal_their_copies(device, backend, make_case):
    case = make_case(device)
    layer, width = case.layer(backend), case.packed.shape[1]
    pool = torch.randn(6 * width + 1, device=device).to(BF16)
    for view in (
        pool[1:].view(6, width)[:3],
        pool[1:].view(width, 6).T[:3],
        pool[:-1].view(3, 2 * width)[:, ::2],
        pool[:-1].view(6, width)[::2],
        pool[:width].expand(3, width),
    ):
        case.check(view, layer(view))
        assert torch.equal(layer(view), layer(view.clone(memory_format=torch.contiguous_format)))


@pytest.mark.parametrize("make_case", [ragged_case, square_case])
def test_weights_at_odd_offsets(device, backend, make_case):
    def shifted(tensor):
        return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)

    case = make_case(device)
    packed, x = case.packed, case.input(3, dtype=BF16)
    moved = PackedTensor(
        shifted(packed.data), shifted(packed.scales), packed.shape, packed.group_size
    )
    bias = None if case.bias is None else shifted(case.bias)
    case.check(x, BitLinear(moved, bias, backend=backend)(x))


@pytest.mark.parametrize("activations", ["float", "int8"])
def test_rows_are_independent_and_zero_gives_the_bias(device, backend, activations):
    case = ragged_case(device, activations)
    layer, x = case.layer(backend), case.input(5, dtype=BF16)
    before = layer(x)
    x[1], x[2], x[3, 7] = 0, x[2] * 1e6, torch.nan
    after = layer(x)
    assert torch.equal(after[[0, 4]], before[[0, 4]])
    assert torch.equal(after[1], case.bias.to(BF16))
    assert after[3].isnan().any()


def test_float16_sums_do_not_overflow(device, backend):
    trits = torch.ones(2, 37, 201, dtype=torch.int8, device=device)
    scales = torch.full((2, 37, 4), 2.0**-12, dtype=torch.float16, device=device)
    bias = torch.zeros(37, device=device)
    layer = BitLinear(PackedTensor.from_ternary(trits, scales, 64), bias, backend=backend)
    y = layer(torch.full((3, 201), 60000.0, dtype=torch.float16, device=device))
    torch.testing.assert_close(y, torch.full_like(y, 60000 * 201 * 2.0**-11))


def test_eight_threads_share_a_layer(device):
    case = ragged_case(device, "int8")
    layer, inputs = case.layer(), [case.input(3, dtype=BF16) for _ in range(8)]
    runtime = torch.get_device_module(device)
    runtime.synchronize()

    def work(x):
        with runtime.stream(runtime.Stream()):
            return torch.stack([layer(x) for _ in range(50)])

    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(work, inputs))
    runtime.synchronize()
    for x, y in zip(inputs, results, strict=True):
        case.check(x.expand(50, -1, -1), y)


def test_autocast(device, backend):
    case = ragged_case(device)
    layer, x = case.layer(backend), case.input(3)
    for dtype in (torch.float16, BF16):
        with torch.autocast(device.type, dtype):
            y = layer(x)
        case.check(x.to(dtype), y)


def test_inference_mode(device, backend):
    outside = ragged_case(device)
    with torch.inference_mode():
        inside = ragged_case(device)
        layer, x = inside.layer(backend), inside.input(3, dtype=BF16)
        inside.check(x, layer(x))
        outside.check(x, outside.layer(backend)(x))
    inside.check(x, layer(x))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_nested_input_can_be_added_to_its_output(device, layout):
    case = square_case(device)
    parts = [case.input(rows, dtype=BF16) for rows in (1, 2)]
    x = torch.nested.as_nested_tensor(parts, layout=layout)
    y = case.layer()(x)
    for part, result, total in zip(parts, y.unbind(), (x + y).unbind(), strict=True):
        case.check(part, result)
        assert torch.equal(total, part + result)


def test_layers_without_inputs_or_outputs():
    def empty(*shape):
        return PackedTensor.from_ternary(torch.zeros(1, *shape).to(torch.int8), torch.ones(1, 1, 1))

    assert BitLinear(empty(2, 0), torch.ones(2))(torch.ones(3, 0)).tolist() == [[1, 1]] * 3
    assert BitLinear(empty(0, 2))(torch.ones(3, 2)).shape == (3, 0)


@pytest.mark.parametrize("shape", [(), (37,), (3, 200), (3, 202), (201, 3), (0, 5)])
def test_a_wrong_width_raises(device, backend, shape):
    with pytest.raises(ValueError, match="in_features=201"):
        ragged_case(device).layer(backend)(torch.zeros(shape, dtype=BF16, device=device))


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.bool, torch.complex64])
def test_other_dtypes_raise(device, dtype):
    with pytest.raises(TypeError, match="input must be float"):
        ragged_case(device).layer()(torch.zeros(3, 201, dtype=dtype, device=device))


def test_tensors_swapped_behind_the_layers_back_never_reach_a_kernel():
    case = ragged_case("cpu")
    for name, change in (
        ("codes", lambda codes: codes[..., :-1]),
        ("codes", torch.Tensor.float),
        ("scales", lambda scales: scales[:1]),
        ("bias", lambda bias: bias[:-1]),
    ):
        layer, x = case.layer(), case.input(3)
        layer(x)
        getattr(layer, name).data = change(getattr(layer, name).data)
        with pytest.raises((ValueError, RuntimeError), match=name):
            layer(x)
