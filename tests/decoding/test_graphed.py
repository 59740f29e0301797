"""Decoders without a fused description: a static cache, and a graph around transformers' step."""

import pytest
import torch
import transformers

import bitlinear
from bitlinear.backends.torch_decoder import TorchOps
from bitlinear.decoding import SlowGenerationWarning, graphed, loop
from bitlinear.decoding.runner import runner_of

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*ruin", "error::bitlinear.SlowGenerationWarning"),
    pytest.mark.usefixtures("small_chunks"),
]

_SIZES = {"vocab_size": 200, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
_SIZES |= {"bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}
_LLAMA_LIKE = {"intermediate_size": 64, "num_key_value_heads": 1}
MODELS = {
    "phi3": _LLAMA_LIKE,
    "gpt2": {},
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 64},
    "gemma2": _LLAMA_LIKE | {"head_dim": 32, "sliding_window": 4, "attn_implementation": "eager"},
    "mistral": _LLAMA_LIKE | {"sliding_window": 4},  # too short for the fused decoder
}


@pytest.fixture(autouse=True)
def as_if_launches_were_dear(monkeypatch):
    monkeypatch.setattr(TorchOps, "steps_ahead", 2)


def build(name, device, **changes):
    config = transformers.AutoConfig.for_model(name, **_SIZES | MODELS.get(name, changes))
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.parameters():
        parameter.data.normal_(mean=parameter.dim() == 1, std=0.3)
    bitlinear.convert(model, bases=1)
    model.fast_generate = False
    return model.to(device)


@pytest.mark.parametrize("name", MODELS)
def test_tokens_are_transformers_own_while_the_cache_grows(name, device, monkeypatch):
    monkeypatch.setattr(graphed, "_LEAST_CAPACITY", 8)
    monkeypatch.setattr(loop, "_FIRST_ROOM", 3)
    model = build(name, device)
    ids = torch.tensor([[0, 0, 8, 9], [4, 5, 6, 7], [0, 30, 31, 30]], device=device)
    for count in (11, 2):
        inputs = {"attention_mask": (ids > 0).long(), "max_new_tokens": count}
        assert torch.equal(bitlinear.generate(model, ids, **inputs), model.generate(ids, **inputs))
    assert list(runner_of(model).engines.by_batch) == [(graphed.GraphedModel, 4)]


def test_a_step_that_waits_for_the_device_falls_back_and_says_so_once(device):
    class Waiting(torch.nn.Module):
        def forward(self, x):
            return x.relu() if x.sum() > 0 else x.tanh()

    model, ids = build("phi3", device), torch.tensor([[4, 5]], device=device)
    model.model.layers[0].mlp.activation_fn = Waiting()
    with pytest.warns(SlowGenerationWarning, match="cannot be captured: it waits"):
        first = bitlinear.generate(model, ids, 5)
    assert torch.equal(first, bitlinear.generate(model, ids, 5))
    assert torch.equal(first, model.generate(ids, max_new_tokens=5))


@pytest.mark.parametrize(
    ("claims", "reason"), [(False, "does not run it"), (True, "something else")]
)
def test_a_model_that_a_static_cache_would_get_wrong_falls_back(device, claims, reason):
    """GPT-Neo's window ends at the cache's last position, not at the latest token."""
    windows = {"attention_types": [[["global", "local"], 1]], "window_size": 4}
    model, ids = build("gpt_neo", device, **windows), torch.tensor([[4, 5]], device=device)
    model._can_compile_fullgraph = claims
    with pytest.warns(SlowGenerationWarning, match=reason):
        assert torch.equal(bitlinear.generate(model, ids, 5), model.generate(ids, max_new_tokens=5))
