"""The presets' sizes, and models that are built like them."""

import json

import pytest
import torch

import bitlinear
from bitlinear.benchmark import random_models, workloads
from bitlinear.packed_module import PackedModule

pytest.importorskip("transformers")


@pytest.mark.parametrize(
    ("name", "billions"),
    [("bonsai-8b", 8.19), ("bonsai2-2b", 1.88), ("bonsai2-27b", 26.90), ("phi3", 3.82)],
)
def test_presets_have_the_published_sizes(name, billions):
    assert round(random_models._skeleton(name).num_parameters() / 1e9, 2) == billions


@pytest.mark.parametrize(
    ("name", "floats"),
    [
        ("bonsai2-2b", {"conv1d", "in_proj_a", "in_proj_b"}),
        ("experts", {"embed_tokens", "lm_head", "gate"}),
    ],
)
def test_a_model_is_packed_as_its_preset_says(tmp_path, name, floats):
    config = json.loads((workloads.presets()[name] / "config.json").read_text())
    config |= {"num_hidden_layers": 4, "hidden_size": 64, "intermediate_size": 64, "vocab_size": 99}
    config |= {"num_experts": 8, "moe_intermediate_size": 64, "attention_bias": True}
    config |= {"hadamard_block_size": 64} if "hadamard_block_size" in config else {}
    (tmp_path / "config.json").write_text(json.dumps(config))
    layer_format = workloads.LayerFormat.parse("b1g64")
    model = random_models.packed_model(str(tmp_path), layer_format, torch.device("cpu"))
    matrices = {key.split(".")[-2] for key, value in model.named_parameters() if value.dim() > 1}
    assert matrices == floats
    packed = [module for module in model.modules() if isinstance(module, PackedModule)]
    rotated = {isinstance(module.input_transform, bitlinear.Hadamard) for module in packed}
    assert rotated == {"hadamard_block_size" in config}
    assert model(torch.tensor([[1, 2]])).logits.isfinite().all()
