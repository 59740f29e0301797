"""The fast path's logits against transformers' own forward pass."""

import warnings
from types import SimpleNamespace

import pytest
import torch
import transformers
from tiny_decoders import ARCHITECTURES, engine_logits, in_float32, model_logits, tiny_model

import bitlinear
from bitlinear.backends import registry
from bitlinear.embedding import BitEmbedding
from bitlinear.transforms import InputRMSNorm

pytestmark = [pytest.mark.filterwarnings("ignore:.*ruin"), pytest.mark.usefixtures("small_chunks")]
PLAIN_TORCH = SimpleNamespace(gpu=None, device=torch.device("cpu"))


def errors(logits, reference):
    """Relative error at each step."""
    return (logits - reference).norm(dim=(0, 2)) / reference.norm(dim=(0, 2))


def check_float32(target, model, lengths, steps=3, split=None):
    ids = torch.randint(200, (len(lengths), max(lengths) + steps), device=target.device)
    reference = model_logits(in_float32(model), ids, lengths, steps)
    # One int8 value that rounds the other way moves the logits by a step of the grid.
    tolerance = 2e-2 if model.config.model_type == "bitnet" else 2e-5
    logits = engine_logits(model, target.gpu, ids, lengths, steps, split)
    assert errors(logits, reference).max() < tolerance


def check_bfloat16(target, architecture, lengths, steps):
    model = tiny_model(architecture, target.device, torch.bfloat16)
    ids = torch.randint(200, (len(lengths), max(lengths) + steps), device=target.device)
    reference = model_logits(in_float32(model), ids, lengths, steps)
    ours = errors(engine_logits(model, target.gpu, ids, lengths, steps), reference)
    theirs = errors(model_logits(model, ids, lengths, steps), reference)
    print(f"{architecture}: mean {ours.mean() / theirs.mean():.2f}, worst {max(ours / theirs):.2f}")
    assert (ours < 1.5 * theirs).all()


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_plain_torch_matches_with_unequal_prompts_in_two_chunks(architecture):
    check_float32(PLAIN_TORCH, tiny_model(architecture), [9, 1, 5, 6], split=5)


@pytest.mark.parametrize(
    ("architecture", "lengths"), [("llama", [5]), ("mistral", [31]), ("qwen3", [3, 7])]
)
def test_emulated_float32_matches(emulated, architecture, lengths):
    check_float32(emulated, tiny_model(architecture), lengths)


def test_emulated_bfloat16_is_as_close_as_transformers(emulated):
    check_bfloat16(emulated, "bitnet", [6], 4)


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [[700], [60, 1, 130]], ids=["one", "batch"])
# A router's near tie would decide a single step. test_long_sequences.py has the experts.
@pytest.mark.parametrize("architecture", sorted(ARCHITECTURES.keys() - {"qwen3_moe", "mixtral"}))
def test_bfloat16_is_as_close_as_transformers(real, architecture, lengths):
    check_bfloat16(real, architecture, lengths, 12)


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", ["llama", "qwen3", "qwen3_moe"])
def test_float32_matches(real, architecture):
    model = tiny_model(architecture, real.device)
    check_float32(real, model, [1000], steps=20)
    check_float32(real, model, [3, 62, 300] * 6)


def test_layers_with_an_input_transform(target):
    model = tiny_model("llama")
    for layer in (model.model.layers[0].self_attn.v_proj, model.model.layers[1].mlp.down_proj):
        layer.input_transform = InputRMSNorm(layer.in_features, 1e-6)
        layer.input_transform.weight.data.uniform_(0.5, 1.5)
    check_float32(PLAIN_TORCH, model, [9])
    check_float32(target, model.to(target.device), [9])


@pytest.mark.parametrize(
    ("architecture", "embeddings"),
    [("qwen3", "int8"), ("qwen3_5_text", "ternary"), ("qwen3_moe", "int8"), ("granite", "ternary")],
)
def test_rotated_layers_with_a_packed_embedding_and_head(device, architecture, embeddings):
    packing = {"rotate": True, "embeddings": "int8" if embeddings == "int8" else None}
    model = tiny_model(architecture, packing=packing, intermediate_size=256)
    if embeddings == "ternary":
        rotation = bitlinear.Hadamard(128, 64, torch.randint(2, (128,)) * 2 - 1)
        table, head = (bitlinear.pack(torch.randn(200, 128) * 0.1, 1, 64) for _ in range(2))
        model.model.embed_tokens = BitEmbedding(table, input_transform=rotation)
        model.lm_head = bitlinear.BitLinear(head, input_transform=rotation)
    ops = registry.fused_backend(device).decoder_ops
    check_float32(SimpleNamespace(gpu=ops, device=device), model.to(device), [7, 2])
    check_float32(SimpleNamespace(gpu=ops, device=device), model, [5])


def test_qwen3_5_with_its_vision_tower_runs_its_text_decoder():
    text = tiny_model("qwen3_5_text")
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1}
    config = transformers.Qwen3_5Config(text_config=text.config.to_dict(), vision_config=vision)
    model = transformers.Qwen3_5ForConditionalGeneration(config).eval()
    model.model.language_model, model.lm_head = text.model, text.lm_head
    ids = torch.tensor([[5, 17, 3]])
    with warnings.catch_warnings():
        warnings.simplefilter("error", bitlinear.SlowGenerationWarning)
        ours = [bitlinear.generate(model, ids, 5), model.generate(ids, max_new_tokens=5)]
    model.fast_generate = False
    assert ours[0].tolist() == ours[1].tolist() == model.generate(ids, max_new_tokens=5).tolist()
