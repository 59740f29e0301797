"""Decoders whose rotations, packed embeddings, heads and experts all run on our kernels."""

import pytest
import torch
from tiny_decoders import engine_logits, in_float32, model_logits, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:.*ruin")
ROTATED = {"rotate": True, "embeddings": "int8"}
# name: (architecture, convert's arguments)
MODELS = {
    "rotated": ("qwen3_5_text", ROTATED),
    "rotated int8": ("qwen3_5_text", ROTATED | {"activations": "int8"}),
    "rotated, two bases": ("qwen2", ROTATED),
    "experts": ("qwen3_moe", {"include": ["*experts*", "*_proj"]}),
}


def packed_model(name, device, dtype):
    architecture, packing = MODELS[name]
    return tiny_model(architecture, device, dtype, packing)


def check(target, model, lengths, steps):
    """Against float32, and in 16 bits no further from it than transformers is."""
    ids = torch.randint(200, (len(lengths), max(lengths) + steps), device=target.device)
    reference = model_logits(in_float32(model), ids, lengths, steps)
    ours = (engine_logits(model, target.gpu, ids, lengths, steps) - reference).norm()
    if model.dtype == torch.float32:
        assert ours < 2e-5 * reference.norm()
    else:
        assert ours < 1.5 * (model_logits(model, ids, lengths, steps) - reference).norm()


@pytest.mark.parametrize(
    ("name", "dtype"), [("rotated", torch.bfloat16), ("experts", torch.float32)]
)
def test_emulated(emulated, name, dtype):
    check(emulated, packed_model(name, "cpu", dtype), [2], 2)


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [[150], [20, 1, 70]], ids=["one", "batch"])
@pytest.mark.parametrize("name", MODELS)
def test_on_a_gpu(real, name, lengths):
    # In 16 bits, a near tie of the router would outweigh all other errors.
    dtype = torch.float32 if name == "experts" else torch.bfloat16
    check(real, packed_model(name, real.device, dtype), lengths, 12)
