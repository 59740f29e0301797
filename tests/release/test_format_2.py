"""Checkpoints in format version 2, as first written. They must open for ever: never rewrite them.

`experts` has experts and a rotated ternary embedding tied to the head, and `int8` an int8 embedding
and a rotated int8 head. They and their float64 logits were made without this package.
"""

from pathlib import Path

import pytest
import torch
from checkpoint_fixtures import distance
from safetensors.torch import load_file

import bitlinear
from bitlinear.checkpoints.storage.files import read_json

FOLDER = Path(__file__).with_name("format-2")
EXPECTED = load_file(FOLDER / "expected.safetensors")


@pytest.mark.parametrize("name", ["experts", "int8"])
@pytest.mark.parametrize("opener", ["load", "from_pretrained"])
@torch.no_grad()
def test_it_gives_its_logits_and_is_written_back_the_same(name, opener, device, tmp_path):
    transformers = pytest.importorskip("transformers")
    load = bitlinear.load if opener == "load" else transformers.AutoModelForCausalLM.from_pretrained
    model = load(FOLDER / name).to(device)
    assert (model.lm_head.codes is model.model.embed_tokens.codes) == (name == "experts")
    logits = model(EXPECTED[f"{name}.input_ids"].to(device)).logits.cpu()
    assert distance(logits, EXPECTED[f"{name}.logits"]) < 1e-5

    bitlinear.save(model, tmp_path)
    folders = (tmp_path, FOLDER / name)
    new, old = (read_json(folder / "config.json")["quantization_config"] for folder in folders)
    assert new == old
    new, old = (load_file(folder / "model.safetensors") for folder in folders)
    torch.testing.assert_close(new, old, rtol=0, atol=0)
