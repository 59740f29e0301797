import copy
import pickle

import pytest
import torch
from reference import TOLERANCE, random_case, random_signs, relative_error, rotation_matrix

import bitlinear
from bitlinear import BitLinear, Hadamard
from bitlinear.backends import fallback
from bitlinear.transforms import transform_from_description


def rotated_case(device="cpu", backend="auto", activations="float"):
    """A layer, its case, and the rotation as a matrix."""
    case = random_case(24, 192, 1, 64, activations, bias_dtype=torch.float32, device=device)
    signs = random_signs(192, device)
    transform = Hadamard(192, 64, signs)
    layer = BitLinear(case.packed, case.bias, activations, backend, input_transform=transform)
    return layer, case, rotation_matrix(signs, 64)


@pytest.mark.parametrize(("width", "block"), [(3, 1), (6, 2), (96, 32), (512, 512)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_it_is_the_signed_sylvester_matrix(device, width, block, dtype):
    signs = random_signs(width, device)
    transform, matrix = Hadamard(width, block, signs), rotation_matrix(signs, block)
    x = torch.randn(width, 2, 3, device=device).to(dtype).permute(1, 2, 0)
    for inverse, expected in ((False, x.double() @ matrix.T), (True, x.double() @ matrix)):
        own = transform.inverse(x) if inverse else transform(x)
        for y in (own, fallback.rotate(x, transform.signs, block, inverse)):
            assert y.dtype == dtype and relative_error(y, expected) < TOLERANCE[dtype]
    assert transform(x[:0]).shape == (0, 3, width)


def test_float16_does_not_overflow_on_the_way():
    x = torch.full((1, 64), 6e3, dtype=torch.float16)
    assert Hadamard(64, 64)(x)[0].tolist() == [48000] + [0] * 63


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((96, 48), "power of two"),
        ((96, 64), "divides the 96"),
        ((64, 0), "power of two"),
        ((64, 2.0), "power of two"),
        ((0, 1), "in_features"),
        ((4, 2, [1, -1]), r"shape \[4\]"),
        ((2, 2, [1, 0.5]), r"\+1 or -1"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        Hadamard(*arguments)


def test_a_wrong_width_is_refused():
    with pytest.raises(ValueError, match="in_features=64"):
        Hadamard(64, 32)(torch.ones(2, 128))
    with pytest.raises(ValueError, match="in_features=64"):
        BitLinear(random_case(4, 128).packed, input_transform=Hadamard(64, 64))(torch.ones(128))
    with pytest.raises(ValueError, match="wrong fields"):
        transform_from_description({"kind": "hadamard", "block_size": 1, "signs": [1]}, 1)


@pytest.mark.parametrize("backend", ["auto", "fallback"])
@pytest.mark.parametrize("rows", [1, 9])
def test_a_rotated_layer_and_its_weight(device, backend, rows):
    layer, case, matrix = rotated_case(device, backend)
    x = case.input(rows)
    expected = case.expected(x.double() @ matrix.T)
    with bitlinear.debug(raise_on_mismatch=True):
        assert relative_error(layer(x), expected) < 3e-6
    assert relative_error(layer.weight + 0, case.dense @ matrix) < 1e-6


def test_activations_are_quantized_after_the_rotation():
    layer, case, _ = rotated_case(backend="fallback", activations="int8")
    x = case.input(3)
    case.check(layer.input_transform(x), layer(x))


def test_the_backend_gets_rotation_and_product_in_one_call(fake_backend):
    backend, calls = fake_backend(), []

    def prepare_rotated(problem, block_size, device, may_unpack):
        def product(x, signs, *rest):
            calls.append(block_size)
            fallback.prepare(problem)(fallback.rotate(x, signs, block_size, False), *rest)

        return product

    backend.prepare_rotated = prepare_rotated
    layer, case, matrix = rotated_case()
    x = case.input(2)
    assert relative_error(layer(x), case.expected(x.double() @ matrix.T)) < 3e-6
    assert calls == [64]
    layer.input_transform.register_forward_hook(lambda module, args, out: 0 * out)
    assert torch.equal(layer(x), case.bias.expand(2, -1))


@pytest.mark.parametrize("mode", ["eager", "compiled", "func"])
def test_gradients(device, mode):
    layer, case, matrix = rotated_case(device)
    x, grad = case.input(3).requires_grad_(), torch.randn(3, 24, device=device)
    if mode == "func":
        (actual,) = torch.func.vjp(layer, x)[1](grad)
    else:
        run = (
            layer if mode == "eager" else torch.compile(layer, backend="aot_eager", fullgraph=True)
        )
        (actual,) = torch.autograd.grad(run(x), x, grad)
    assert relative_error(actual, grad.double() @ case.dense @ matrix) < 3e-6


def test_tracers_and_autocast():
    layer, case, _ = rotated_case()
    x = case.input(3)
    for traced in (torch.fx.symbolic_trace(layer), torch.export.export(layer, (x,)).module()):
        torch.testing.assert_close(traced(x), layer(x))
    with torch.autocast("cpu"):
        assert torch.equal(layer(x), layer(x.bfloat16()))


def test_higher_and_forward_derivatives():
    transform = Hadamard(8, 4, random_signs(8))
    x = torch.randn(2, 8, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(transform, x, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(transform.fold_into, x)
    torch.library.opcheck(torch.ops.bitlinear.hadamard, (x, transform.signs, 4, False, "auto"))


def test_the_signs_are_its_own_and_survive_casts_and_copies():
    signs = random_signs(8).to(torch.int8)
    transform, other = Hadamard(8, 4, signs), Hadamard(8, 4, signs)
    other.load_state_dict({"signs": -signs.float()}, assign=True)
    assert torch.equal(other.signs, -signs) and other.signs.dtype == torch.int8
    for twin in (copy.deepcopy(transform).type(torch.half), pickle.loads(pickle.dumps(transform))):
        assert torch.equal(twin.signs, signs) and twin.signs.dtype == torch.int8
    with pytest.raises(RuntimeError, match=r"\+1 or -1"):
        transform.load_state_dict({"signs": torch.zeros(8)})
