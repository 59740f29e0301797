import copy

import pytest
import torch
from reference import relative_error
from torch import nn

import bitlinear


def with_outliers():
    """A model and its data, each with a few columns far larger than the others."""
    model = nn.Sequential(nn.Linear(192, 128), nn.Tanh(), nn.Linear(128, 32))
    for layer in model[::2]:
        layer.weight.data *= torch.rand_like(layer.weight).pow(-0.4) / 3
    x = torch.randn(1024, 192) @ torch.randn(192, 192) / 30
    x[:, 5] *= 5
    return model, x


@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize("options", [{"bases": 3, "group_size": "row"}, {"activations": "int8"}])
def test_a_rotation_lowers_the_error(calibrated, options):
    original, x = with_outliers()
    errors = []
    for rotate in (False, True):
        model, calibration = copy.deepcopy(original), x[:768] if calibrated else None
        report = bitlinear.convert(model, **options, calibration=calibration, rotate=rotate)
        errors.append(relative_error(model(x[768:]), original(x[768:])))
        weight_error = relative_error(model[0].weight + 0, original[0].weight)
        assert report.converted[0].error == pytest.approx(weight_error, rel=1e-3)
    assert errors[1] < errors[0] and errors[1] < 0.1


def test_layers_of_one_width_agree_and_exact_ones_are_not_rotated():
    names = {"q": 96, "k": 96, "exact": 96, "odd": 33}
    model = nn.ModuleDict({name: nn.Linear(width, 8) for name, width in names.items()})
    model.exact.weight.data.sign_()
    bitlinear.convert(model, rotate=True)
    q, k = model.q.input_transform, model.k.input_transform
    assert q.block_size == 32 and torch.equal(q.signs, k.signs) and q.signs is not k.signs
    assert 24 < (q.signs > 0).sum() < 72
    assert model.exact.input_transform is None and model.odd.input_transform is None


def test_a_budget_holds_and_dequantize_folds_the_rotation_in():
    model, x = with_outliers()
    assert 5 < bitlinear.convert(model, bits=5.5, calibration=x, rotate=True).bits_per_weight <= 5.5
    expected = model(x)
    bitlinear.dequantize(model)
    assert [type(layer) for layer in model] == [nn.Linear, nn.Tanh, nn.Linear]
    assert relative_error(model(x), expected) < 1e-5
