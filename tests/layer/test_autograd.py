import copy

import pytest
import torch
from layer_cases import BF16, ragged_case
from reference import random_case
from torch import func, nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script.* is deprecated")


@pytest.fixture(params=["float", "int8"])
def case(request, fake_backend):
    fake_backend()
    return random_case(6, 70, 2, 64, request.param, bias_dtype=torch.float32)


@pytest.mark.parametrize("activations", ["float", "int8"])
@pytest.mark.parametrize("batch", [(), (0,), (1, 3)])
def test_gradients_reach_the_input_and_the_bias(device, activations, batch):
    case = ragged_case(device, activations)
    layer, x = case.layer().requires_grad_(), case.input(*batch, dtype=BF16).requires_grad_()
    y = layer(x)
    case.check(x.detach(), y.detach())
    grad = torch.randn_like(y)
    y.mul_(2).backward(grad)
    torch.testing.assert_close(x.grad, (2 * grad.double() @ case.dense).to(BF16))
    torch.testing.assert_close(layer.bias.grad, 2 * grad.view(-1, 37).float().sum(0).float())


def test_the_bias_alone_can_train(case):
    layer = case.layer().requires_grad_()
    layer(case.input(3)).sum().backward()
    assert layer.bias.grad.tolist() == [3] * 6


def test_gradients_under_autocast_and_checkpointing(case):
    layer, x = case.layer(), case.input(3).requires_grad_()
    with torch.autocast("cpu"):
        y = checkpoint(layer, x, use_reentrant=False)
    y.sum().backward()
    assert (y.dtype, x.grad.dtype) == (BF16, torch.float32)
    torch.testing.assert_close(x.grad.to(BF16), case.dense.sum(0).expand(3, 70).to(BF16))


def test_second_derivatives():
    case = random_case(3, 5, 2, bias_dtype=torch.float64)
    layer, x = case.layer("fallback"), case.input(2, dtype=torch.float64).requires_grad_()
    assert torch.autograd.gradcheck(layer, x, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(layer, x, check_fwd_over_rev=True)


def test_forward_mode_keeps_the_tangent(case):
    x, tangent = case.input(3), case.input(3)
    with forward_ad.dual_level():
        y, y_tangent = forward_ad.unpack_dual(case.layer()(forward_ad.make_dual(x, tangent)))
    case.check(x, y)
    torch.testing.assert_close(y_tangent, tangent @ case.dense.T.float())


@pytest.mark.parametrize("jacobian", [func.jacrev, func.jacfwd])
def test_the_jacobian_is_the_weight(case, jacobian):
    layer, x = case.layer(), case.input()
    torch.testing.assert_close(jacobian(layer)(x), case.dense.float())
    by_bias = jacobian(lambda bias: func.functional_call(layer, {"bias": bias}, x))(case.bias)
    torch.testing.assert_close(by_bias, torch.eye(6))


def test_hessian(case):
    layer, weight = case.layer(), case.dense.float()
    hessian = func.hessian(lambda x: layer(x).square().sum())(case.input())
    torch.testing.assert_close(hessian, 2 * weight.T @ weight)


def test_vmap_is_one_launch(fake_backend):
    backend, case = fake_backend(), ragged_case("cpu", "int8")
    layer, x = case.layer(), case.input(5)
    layer(x)
    before = backend.launches
    case.check(x, func.vmap(layer, in_dims=1)(x.T))
    assert backend.launches == before + 1


def test_vmap_over_an_ensemble():
    cases = [ragged_case("cpu") for _ in range(3)]
    layers, x = [case.layer() for case in cases], cases[0].input(2)
    template = copy.deepcopy(layers[0]).to("meta")
    results = func.vmap(lambda *state: func.functional_call(template, state, x))(
        *func.stack_module_state(layers)
    )
    for case, y in zip(cases, results, strict=True):
        case.check(x, y)


def test_a_parameter_as_input(case):
    x = nn.Parameter(case.input(3))
    case.layer()(x).sum().backward()
    torch.testing.assert_close(x.grad, case.dense.sum(0).expand(3, 70).float())
