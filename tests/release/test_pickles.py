"""Models pickled by the first release load and run. The .pt files are never rewritten."""

import pickle
from pathlib import Path

import pytest
import torch

import bitlinear


def test_a_pickled_model_runs_moves_and_unpacks():
    model, x, expected = torch.load(Path(__file__).with_name("pickled.pt"), weights_only=False)
    torch.testing.assert_close(model(x), expected)
    model.load_state_dict(model.double().float().state_dict())
    torch.testing.assert_close(bitlinear.dequantize(model)(x), expected)


def test_the_parts_of_a_pickled_transformers_model(tmp_path):
    """All of ours that one holds. The rest would tie this file to one release of transformers."""
    transformers = pytest.importorskip("transformers")
    parts = torch.load(Path(__file__).with_name("pickled-parts.pt"), weights_only=False)
    model = bitlinear.load(Path(__file__).with_name("format-1") / "llama")
    ids = torch.tensor([[1, 5, 3]])
    expected = model(ids).logits
    for name, layer in parts["layers"].items():
        model.set_submodule(name, layer)
    model.hf_quantizer = parts["hf_quantizer"]
    assert parts["quantization_config"] == model.config.quantization_config
    assert parts["options"] == bitlinear.BitLinearConfig(bases=2, skip="o_proj")
    model.save_pretrained(tmp_path)
    for each in (model, transformers.AutoModelForCausalLM.from_pretrained(tmp_path)):
        assert torch.equal(each(ids).logits, expected)


def test_a_report_pickled_without_the_later_fields():
    report = bitlinear.convert(torch.nn.Sequential(torch.nn.Linear(8, 8)))
    expected = report.summary()
    del vars(report)["embeddings"]
    assert pickle.loads(pickle.dumps(report)).summary() == expected
