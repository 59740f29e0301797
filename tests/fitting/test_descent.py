import pytest
import torch

from bitlinear import Hadamard
from bitlinear.fitting import descent
from bitlinear.fitting.gptq import pack_calibrated
from bitlinear.fitting.statistics import InputStatistics


@pytest.mark.parametrize(
    ("bases", "group_size"), [(1, 64), (2, 64), (3, 128), (4, 64), (2, "row"), (2, "matrix")]
)
def test_it_lowers_the_error_on_other_inputs(monkeypatch, device, bases, group_size):
    mixing = torch.randn(160, 160, device=device) * torch.rand(160, 1, device=device)
    seen, unseen = torch.randn(2, 4096, 160, device=device) @ mixing
    weight, rotation = torch.randn(48, 160, device=device), Hadamard(160, 32).to(device)
    weight[0] = 0
    statistics = InputStatistics(160, device, rotation)
    statistics.add(seen)

    def error():
        fitted = rotation.fold_into(pack_calibrated(weight, statistics, bases, group_size).unpack())
        assert not fitted[0].any()
        return float((unseen.double() @ (fitted - weight).double().T).square().sum())

    refined = error()
    monkeypatch.setattr(descent, "_SWEEPS", 0)
    assert refined < 0.99 * error()
