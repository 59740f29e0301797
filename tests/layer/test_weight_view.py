import contextlib
import copy
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from layer_cases import BF16, ragged_case
from reference import random_case
from torch import nn

from bitlinear import BitLinear, PackedTensor


@pytest.fixture(params=[contextlib.nullcontext, torch.no_grad, torch.inference_mode])
def grad_mode(request):
    return request.param


def test_its_dtype_and_shape_unpack_nothing(monkeypatch):
    layer = ragged_case("cpu").layer().to(BF16)
    monkeypatch.delattr(PackedTensor, "unpack")
    assert (layer.weight.dtype, layer.weight.shape) == (BF16, (37, 201))
    assert "bases=2" in repr(layer.weight)


@pytest.mark.parametrize(
    "read",
    [
        lambda w: w + 0,
        lambda w: w.T[3:5].clone(),
        lambda w: w.reshape(-1)[::7] * 2,
        lambda w: torch.cat(w.chunk(3, dim=1)),
        lambda w: w.double().mul_(2),
        lambda w: w.T.contiguous().mul_(2),
        lambda w: w @ w.T,
        lambda w: torch.ones(2, 37) @ w,
        lambda w: F.linear(torch.ones(2, 201), w[:5]),
        lambda w: torch.zeros(37, 201).copy_(w),
        lambda w: torch.tensor(w[2].tolist()),
        lambda w: torch.tensor(w[1, 2].item()),
        lambda w: torch.tensor(w.detach().cpu().numpy()),
        lambda w: torch.tensor(np.asarray(w)),
        lambda w: copy.deepcopy(w).mul_(2),
        lambda w: pickle.loads(pickle.dumps(w)),
    ],
)
def test_reads_see_the_dense_weight(grad_mode, read):
    case = ragged_case("cpu")
    weight = case.layer().weight
    with grad_mode():
        torch.testing.assert_close(read(weight), read(case.dense.float()))


@pytest.mark.parametrize(
    "write",
    [
        lambda layer: layer.weight.zero_(),
        lambda layer: layer.weight.data.normal_(),
        lambda layer: layer.weight.detach().T.mul_(2),
        lambda layer: layer.weight.__setitem__(0, 1.0),
        lambda layer: layer.weight.data.__setitem__((slice(2), [1, 2]), 1.0),
        lambda layer: layer.weight.view(-1)[3:].zero_(),
        lambda layer: layer.weight.float().contiguous().zero_(),
        lambda layer: layer.weight.chunk(2)[1].zero_(),
        lambda layer: layer.weight.numpy().fill(0),
        lambda layer: torch.add(torch.ones(37, 201), 1, out=layer.weight),
        lambda layer: torch._foreach_zero_([layer.weight]),
        lambda layer: nn.init.xavier_uniform_(layer.weight),
        lambda layer: setattr(layer.weight, "data", torch.zeros(37, 201)),
        lambda layer: setattr(layer, "weight", nn.Parameter(torch.zeros(37, 201))),
    ],
)
def test_writes_are_refused_not_lost(grad_mode, write):
    layer = ragged_case("cpu").layer()
    with grad_mode(), pytest.raises((RuntimeError, AttributeError, ValueError), match="read-only"):
        write(layer)


def test_a_compiled_write_is_refused_too():
    layer = ragged_case("cpu").layer()
    with pytest.raises(RuntimeError, match="read-only"):
        torch.compile(lambda: layer.weight.mul_(2), backend="eager")()


def test_its_values_can_become_another_layers_weight():
    case, linear = ragged_case("cpu"), nn.Linear(201, 37)
    linear.weight.data = case.layer().weight.data
    torch.testing.assert_close(linear.weight.data, case.dense.float())


def test_it_has_no_address():
    with pytest.raises(RuntimeError, match="data pointer"):
        ragged_case("cpu").layer().weight.data_ptr()


@pytest.mark.parametrize(
    "product",
    [
        lambda x, layer: F.linear(x, layer.weight, layer.bias),
        lambda x, layer: F.linear(x, layer.weight, bias=layer.bias),
        lambda x, layer: F.linear(x, weight=layer.weight, bias=layer.bias),
        lambda x, layer: torch.addmm(layer.bias, x, layer.weight.t()),
        lambda x, layer: x @ layer.weight.T + layer.bias,
        lambda x, layer: F.linear(x, layer.weight.to(x.dtype), layer.bias),
        lambda x, layer: (x[None] @ layer.weight.transpose(-1, -2))[0] + layer.bias,
    ],
)
def test_products_run_the_layer(fake_backend, grad_mode, product):
    fake_backend()
    case = ragged_case("cpu", "int8")
    layer, x = case.layer(), case.input(3)
    with grad_mode():
        case.check(x, product(x, layer))
        if grad_mode is torch.no_grad:
            case.check(x, torch.compile(product, backend="eager", fullgraph=True)(x, layer))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_attention_parents_that_bypass_their_children(grad_mode):
    block = nn.TransformerEncoderLayer(64, 4, 64, dropout=0.0, batch_first=True)
    dense = nn.TransformerEncoder(block, 1).eval()
    packed = copy.deepcopy(dense)
    for name in ("layers.0.linear1", "layers.0.linear2", "layers.0.self_attn.out_proj"):
        case, linear = random_case(64, 64), dense.get_submodule(name)
        linear.weight.data = case.dense.float()
        packed.set_submodule(name, BitLinear(case.packed, linear.bias, backend="fallback"))
    x = torch.randn(2, 5, 64, requires_grad=True)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    with grad_mode():
        expected, actual = (m(x, src_key_padding_mask=padding)[~padding] for m in (dense, packed))
    torch.testing.assert_close(actual, expected)
    if actual.requires_grad:
        gradients = (torch.autograd.grad(y[:, 0].sum(), x) for y in (actual, expected))
        torch.testing.assert_close(*gradients)


@torch.no_grad()
def test_compiled_attention_rounds_activations_as_eager_attention_does():
    attention, x = nn.MultiheadAttention(64, 2).eval(), torch.randn(3, 1, 64)
    attention.out_proj = BitLinear.from_linear(attention.out_proj, activations="int8")
    compiled = torch.compile(lambda x: attention(x, x, x)[0], backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(x), attention(x, x, x)[0])
