"""Gradients in mixed precision, against float64."""

import copy

import pytest
import torch

from bitlinear.training.precision import mixed_precision

tiny_models = pytest.importorskip("tiny_models")


def gradient(model, states):
    weights = torch.randn(states.shape, generator=torch.Generator().manual_seed(0))
    (states * weights).sum().backward()
    return torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None])


@pytest.mark.parametrize("family", ["llama", "gpt2", "bert"])
@pytest.mark.parametrize("has_bfloat16", [False, True])
def test_a_cpu_uses_bfloat16_only_if_it_has_the_instructions(family, has_bfloat16, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bfloat16)
    model = tiny_models.tiny_model(family)
    exact = copy.deepcopy(model).double()
    ids, mask = torch.randint(3, 256, (4, 16)), (torch.arange(16) < torch.tensor([[16], [3]] * 2))
    with mixed_precision(torch.device("cpu")):
        states = model(ids, attention_mask=mask.long())[0]
    wanted = gradient(exact, exact(ids, attention_mask=mask.long())[0])
    error = (gradient(model, states) - wanted).norm() / wanted.norm()
    assert 1e-4 < error < 0.03 if has_bfloat16 else error < 1e-4
