"""Models pickled by the first release load and run. pickled.pt is never rewritten."""

from pathlib import Path

import torch

import bitlinear


def test_a_pickled_model_runs_moves_and_unpacks():
    model, x, expected = torch.load(Path(__file__).with_name("pickled.pt"), weights_only=False)
    torch.testing.assert_close(model(x), expected)
    model.load_state_dict(model.double().float().state_dict())
    torch.testing.assert_close(bitlinear.dequantize(model)(x), expected)
