"""Checkpoints in format version 1, as first written. They must open for ever: never rewrite them.

Between them they use every field, base count, kind of scale and scale dtype. Their weights are
random, and `expected.safetensors` was computed from those in float64, without this package.
"""

from pathlib import Path

import pytest
import torch
from checkpoint_fixtures import assert_same_state, distance, packed_layers
from safetensors.torch import load_file
from torch import nn

import bitlinear

FOLDER = Path(__file__).with_name("format-1")
EXPECTED = load_file(FOLDER / "expected.safetensors")


@pytest.mark.parametrize("opener", ["load", "from_pretrained"])
@torch.no_grad()
def test_the_llama_gives_its_logits(opener, device):
    transformers = pytest.importorskip("transformers")
    load = bitlinear.load if opener == "load" else transformers.AutoModelForCausalLM.from_pretrained
    model = load(FOLDER / "llama").to(device)
    assert len(packed_layers(model)) == 7
    assert model.lm_head.weight is model.model.embed_tokens.weight
    logits = model(EXPECTED["llama.input_ids"].to(device)).logits.cpu()
    assert distance(logits, EXPECTED["llama.logits"]) < 1e-5


def network():
    return nn.Sequential(nn.Linear(70, 9), nn.Tanh(), nn.Linear(9, 5, bias=False))


@torch.no_grad()
def test_the_plain_network_gives_its_output(device, tmp_path):
    model = bitlinear.load_into(network(), FOLDER / "network", device=device)
    output = model(EXPECTED["network.input"].to(device)).cpu()
    assert distance(output, EXPECTED["network.output"]) < 1e-5
    bitlinear.save(model, tmp_path)
    assert_same_state(bitlinear.load_into(network(), tmp_path, device=device), model)
