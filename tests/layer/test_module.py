import copy
import io
import pickle

import pytest
import safetensors.torch
import torch
from layer_cases import BF16, ragged_case
from reference import random_case
from torch import nn

from bitlinear import BitLinear
from bitlinear.transforms import InputRMSNorm


@pytest.mark.parametrize(
    ("cast", "dtype"),
    [
        (nn.Module.half, torch.float16),
        (nn.Module.bfloat16, BF16),
        (nn.Module.double, torch.float64),
        (lambda model: model.to(BF16), BF16),
        (lambda model: model.type(torch.float16), torch.float16),
    ],
)
def test_casts_leave_the_packed_weight_alone(device, cast, dtype):
    case = random_case(8, 70, 2, 64, scale_dtype=torch.float32, bias_dtype=torch.float32)
    (layer,) = cast(nn.Sequential(case.layer("fallback")).to(device))
    assert layer.weight.dtype == layer.bias.dtype == dtype
    assert layer.weight.device == layer.packed.device == device
    assert layer.packed.data.dtype == torch.uint8 and layer.packed.scales.dtype == torch.float32
    assert torch.equal(layer.packed.unpack(torch.float64).cpu(), case.dense)
    x, case.bias = case.input(3, dtype=dtype), layer.bias.cpu()
    case.check(x, layer(x.to(device)).cpu())


def test_a_called_layer_can_move(device):
    case = ragged_case("cpu")
    layer, x = case.layer(), case.input(3, dtype=BF16)
    for place in ("cpu", device, "cpu"):
        case.check(x, layer.to(place)(x.to(place)).cpu())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_called_model_can_be_copied(device, duplicate):
    case = ragged_case(device, "int8")
    model, x = nn.Sequential(case.layer()), case.input(3, dtype=BF16)
    y = model(x)
    twin = duplicate(model)
    model[0].packed.scales.zero_()
    assert torch.equal(twin(x), y)


def test_only_the_packed_tensors_are_kept():
    case = ragged_case("cpu")
    layer = case.layer()
    layer(case.input(3)), layer.weight.sum()
    assert {key: type(value) for key, value in layer.state_dict().items()} == dict.fromkeys(
        ("weight", "scales", "bias"), torch.Tensor
    )
    assert layer.state_dict()["weight"].dtype == torch.uint8
    assert len(pickle.dumps(layer)) < case.packed.nbytes + case.bias.nbytes + 3000


def test_the_state_dict_alone_restores_the_layer(device):
    case, file = ragged_case(device, "int8"), io.BytesIO()
    torch.save(nn.Sequential(case.layer()).state_dict(), file)
    file.seek(0)
    other = random_case(37, 201, scale_dtype=BF16, bias_dtype=torch.float32, device=device)
    model = nn.Sequential(other.layer())
    model.load_state_dict(torch.load(file, weights_only=True))
    x = case.input(3, dtype=BF16)
    case.check(x, model(x))


def test_safetensors_round_trip_loads_in_place():
    case, layer = ragged_case("cpu"), ragged_case("cpu").layer()
    state = safetensors.torch.load(safetensors.torch.save(case.layer().state_dict()))
    address = layer.packed.data.data_ptr()
    layer.load_state_dict(state)
    x = case.input(3)
    case.check(x, layer(x))
    assert layer.packed.data.data_ptr() == address and len(state) == 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("scales"), "scales is missing"),
        (lambda state: state.pop("weight"), "weight is missing"),
        (lambda state: state["weight"].fill_(3), "invalid bit pair"),
        (lambda state: state["scales"].fill_(torch.inf), "NaN or Inf"),
        (lambda state: state.update(weight=torch.randn(37, 201)), "weight is not packed"),
        (lambda state: state.update(weight=state["weight"][:, 1:]), "must have shape"),
        (lambda state: state.update(scales=state["scales"][..., :2]), "must have shape"),
        (lambda state: state._metadata[""].update(in_features=202), "202 inputs"),
    ],
)
def test_a_bad_state_dict_is_refused_and_the_weight_kept(change, message):
    case, state = ragged_case("cpu"), ragged_case("cpu").layer().state_dict()
    layer = case.layer()
    change(state)
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(state, strict=False)
    assert torch.equal(layer.packed.unpack(torch.float64), case.dense)


def test_missing_and_unexpected_keys_use_the_stored_names():
    result = ragged_case("cpu").layer().load_state_dict({"other": torch.ones(1)}, strict=False)
    assert sorted(result.missing_keys) == ["bias", "scales", "weight"]
    assert result.unexpected_keys == ["other"]


def test_a_float_layer_refuses_packed_state():
    with pytest.raises(RuntimeError, match="size mismatch"):
        nn.Linear(201, 37).load_state_dict(ragged_case("cpu").layer().state_dict(), strict=False)


def test_meta_device(device):
    case = ragged_case(device)
    x = case.input(3, dtype=BF16)
    layer = ragged_case("cpu").layer().to("meta")
    y = layer(x.to("meta"))
    assert y.is_meta and (y.shape, y.dtype) == ((3, 37), BF16) and layer.weight.is_meta
    for real in (x, x.clone().requires_grad_(), nn.Parameter(x)):
        with pytest.raises(RuntimeError, match="layer is on meta"):
            layer(real)
    with pytest.raises(RuntimeError, match="assign=True"), pytest.warns(UserWarning):
        layer.load_state_dict(case.layer().state_dict())
    emptied = copy.deepcopy(layer).to_empty(device=device)
    emptied.load_state_dict(case.layer().state_dict())
    layer.load_state_dict(case.layer().state_dict(), assign=True)
    case.check(x, layer(x))
    case.check(x, emptied(x))


def test_from_linear_copies_a_ternary_layer_exactly():
    linear = nn.Linear(70, 9).eval()
    linear.weight.data = torch.randint(-1, 2, (9, 70)) * 0.37
    layer = BitLinear.from_linear(linear)
    assert (layer.in_features, layer.out_features, layer.training) == (70, 9, False)
    assert torch.equal(layer.packed.unpack(), linear.weight)
    assert torch.equal(layer.bias, linear.bias) and layer.bias.data_ptr() != linear.bias.data_ptr()


def test_the_input_transform_runs_first_and_is_saved():
    case, x = ragged_case("cpu"), torch.randn(3, 201) * 50
    layer = BitLinear(case.packed, case.bias, input_transform=InputRMSNorm(201, 0.0))
    case.check(x / x.square().mean(1, keepdim=True).sqrt(), layer(x))
    assert "input_transform.weight" in layer.state_dict()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"packed": torch.ones(37, 201)}, "bitlinear.pack"),
        ({"bias": torch.ones(201)}, r"shape \(37,\)"),
        ({"bias": torch.ones(37, dtype=torch.int32)}, "float tensor"),
        ({"bias": torch.ones(37, device="meta")}, "bias is on meta"),
        ({"activations": "int4"}, "activations must be one of"),
        ({"backend": "cuda"}, "backend must be one of"),
        ({"dtype": torch.uint8}, "floating-point"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        BitLinear(**{"packed": ragged_case("cpu").packed} | arguments)
