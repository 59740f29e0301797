"""A trainable layer, against the packed layer that it stands for."""

import pytest
import torch
from torch import nn

import bitlinear
from bitlinear.training.latent import LatentLinear

pytestmark = pytest.mark.filterwarnings("ignore:.*ruin")


@pytest.mark.parametrize("bases", [1, 2])
@pytest.mark.parametrize(("width", "group_size"), [(128, 64), (200, 64), (96, "row")])
def test_a_latent_layer_computes_what_it_packs(bases, width, group_size):
    linear, rotation = nn.Linear(width, 24), bitlinear.Hadamard(width, 8)
    packed = bitlinear.pack(rotation(linear.weight), bases, group_size)
    fitted = bitlinear.BitLinear(packed, linear.bias, input_transform=rotation)
    layer, x = LatentLinear(fitted, linear.weight, torch.zeros(())), torch.randn(5, width)
    torch.testing.assert_close(layer(x), fitted(x), rtol=1e-4, atol=1e-4)
    for parameter in (layer.latents, layer.log_gains):
        parameter.data.add_(0.3 * torch.randn_like(parameter))
    trained = layer.packed_layer(linear.weight, linear.bias)
    wanted = x.double() @ trained.dense_weight(torch.float64).T + linear.bias
    torch.testing.assert_close(layer(x).double(), wanted, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("bases", [1, 2])
@pytest.mark.parametrize(("width", "group_size"), [(128, 64), (200, 64), (96, "row")])
def test_a_latent_layer_starts_as_a_calibrated_fit(bases, width, group_size):
    model = nn.Sequential(nn.Linear(width, 24))
    weight, x = model[0].weight, torch.randn(2048, 20) @ torch.randn(20, width)
    bitlinear.convert(model, bases, group_size, calibration=x, rotate=True)
    layer, wanted = (
        LatentLinear(model[0], weight, torch.zeros(())),
        model[0].dense_weight(torch.float32),
    )
    assert not torch.allclose(layer.weight, wanted, atol=1e-3)
    layer.keep_trits(model[0].packed)
    torch.testing.assert_close(layer.weight, wanted)


@pytest.mark.parametrize("softness", [0.0, 0.4, 1.0])
def test_softness_leads_from_the_fit_to_the_float_layer(softness, device):
    model = nn.Sequential(nn.Linear(192, 24)).to(device)
    weight = model[0].weight.detach()
    bitlinear.convert(model, 1, 64, rotate=True)
    layer = LatentLinear(model[0], weight, weight.new_tensor(softness))
    wanted = model[0].dense_weight(torch.float64).lerp(weight.double(), softness)
    torch.testing.assert_close(layer.weight.double(), wanted, rtol=1e-5, atol=1e-6)


def shaken_layer(linear, bases, group_size, mean_input=None):
    rotation = bitlinear.Hadamard(linear.in_features, 8)
    packed = bitlinear.pack(rotation(linear.weight), bases, group_size)
    fitted = bitlinear.BitLinear(packed, linear.bias, input_transform=rotation)
    layer = LatentLinear(fitted, linear.weight, torch.zeros(()))
    if mean_input is not None:
        layer.centre_on(mean_input, linear.weight)
    for parameter in (layer.latents, layer.log_gains):
        parameter.data.add_(0.3 * torch.randn_like(parameter))
    return layer


@pytest.mark.parametrize("bases", [1, 2])
def test_a_centred_layer_packs_with_the_float_output_at_its_centre(bases):
    linear, centre = nn.Linear(200, 24), torch.randint(-40, 40, (200,)) / 8
    layer, x = shaken_layer(linear, bases, 64, centre), centre + torch.randn(5, 200)
    trained = layer.packed_layer(linear.weight, nn.Parameter(layer.bias))
    wanted = x.double() @ trained.dense_weight(torch.float64).T + trained.bias
    torch.testing.assert_close(layer(x).double(), wanted, rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(trained(centre), linear(centre), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("bases", [1, 2])
@pytest.mark.parametrize(("width", "group_size"), [(128, 64), (200, 64), (96, "row")])
def test_dampening_draws_latents_to_their_levels_and_flips_no_trit(bases, width, group_size):
    layer = shaken_layer(nn.Linear(width, 24), bases, group_size)
    layer.log_gains.data.zero_()
    hard = layer.weight
    layer.softness.fill_(1)
    offsets = layer.weight - hard
    layer.dampen(0.25)
    torch.testing.assert_close(layer.weight - hard, 0.75 * offsets)
    layer.softness.zero_()
    assert torch.equal(layer.weight, hard)
