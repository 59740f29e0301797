"""Small packed models of each supported architecture, with no weight left at its default."""

import copy

import torch
import transformers

import bitlinear
from bitlinear.decoding.description import describe
from bitlinear.decoding.engine import Engine

_SMALL = {
    "vocab_size": 200,
    "hidden_size": 128,
    "intermediate_size": 296,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "bos_token_id": 1,
    "eos_token_id": None,
    "pad_token_id": None,
}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
_YARN_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 500.0,
    "factor": 4.0,
    "original_max_position_embeddings": 256,
}
# name: (config, convert's arguments)
ARCHITECTURES = {
    "llama": ({"rope_parameters": _LLAMA3_ROPE, "attention_bias": True, "mlp_bias": True}, {}),
    "mistral": (
        {"head_dim": 80, "num_key_value_heads": 1, "sliding_window": 1000},
        {
            "overrides": {"k_proj": {"bases": 2, "group_size": "row"}},
            "skip": ["layers.0.mlp.down_proj"],
        },
    ),
    "qwen2": ({"rope_parameters": _YARN_ROPE, "num_key_value_heads": 4}, {"bases": 2}),
    "qwen3": ({"head_dim": 128, "tie_word_embeddings": True}, {"bases": 1, "group_size": 128}),
    "bitnet": ({}, {"bases": 1, "group_size": "matrix", "activations": "int8"}),
}


def tiny_model(architecture="llama", device="cpu", dtype=torch.float32, **changes):
    settings, packing = ARCHITECTURES[architecture]
    config = transformers.AutoConfig.for_model(
        architecture, **copy.deepcopy(_SMALL | settings | changes)
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "norm" in name:
                parameter.uniform_(0.5, 1.5)
            else:
                parameter.normal_(std=0.09)
    bitlinear.convert(model, **packing)
    return model.to(device)


@torch.no_grad()
def engine_logits(model, gpu, ids, lengths, steps):
    """Logits `[sequences, steps + 1, vocabulary]`, fed `ids` from each prompt length on."""
    engine = Engine(describe(model, ids.shape[1]), gpu, len(ids), ids.shape[1])
    engine.attention.cache.fill_(torch.nan)
    lengths = torch.tensor(lengths, device=ids.device)
    logits = [engine.prefill(ids[:, : int(lengths.max())], lengths)]
    logits += [engine.step(ids.gather(1, lengths[:, None] + step)[:, 0]) for step in range(steps)]
    return torch.stack(logits, dim=1).float()


@torch.no_grad()
def model_logits(model, ids, lengths, steps):
    """The same from transformers' forward pass."""
    logits = model(ids).logits.float()
    return torch.stack(
        [row[start - 1 : start + steps] for row, start in zip(logits, lengths, strict=True)]
    )


def in_float32(model):
    """A copy on the fallback backend, which shares no kernel with the fast path."""
    wide = copy.deepcopy(model).float()
    for module in wide.modules():
        if isinstance(module, bitlinear.BitLinear):
            module.backend = "fallback"
    return wide
