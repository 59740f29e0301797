"""Small packed models of each supported architecture, with no weight left at its default."""

import copy
from functools import partial

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import bitlinear
from bitlinear.backends.cuda.decoder import CudaOps
from bitlinear.backends.torch_decoder import TorchOps
from bitlinear.decoding.description import describe
from bitlinear.decoding.engine import Engine
from bitlinear.packed_module import PackedModule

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
_GRANITE = {
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.7,
    "logits_scaling": 4.0,
    "attention_multiplier": 0.1,
}
_QWEN3_5 = {
    "intermediate_size": 256,
    "head_dim": 64,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 64,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 500.0,
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2],
    },
}
_QWEN3_MOE = {
    "num_experts": 6,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
    "mlp_only_layers": [0],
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
    "granite": (_GRANITE, {"bases": 1}),
    "qwen3_5_text": (_QWEN3_5, {"bases": 1, "group_size": 128, "skip": ["in_proj_[ab]"]}),
    "qwen3_moe": (
        _QWEN3_MOE,
        {"bases": 1, "group_size": "row", "include": ["*experts*", "*_proj"]},
    ),
    # Its experts stay floats, for which a GPU has no fused step.
    "mixtral": ({"num_local_experts": 4, "intermediate_size": 64}, {"bases": 1}),
}


def tiny_model(architecture="llama", device="cpu", dtype=torch.float32, packing=None, **changes):
    """`packing` adds to the arguments of `convert`."""
    settings, usual_packing = ARCHITECTURES[architecture]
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
    bitlinear.convert(model, **usual_packing | (packing or {}))
    return model.to(device)


def make_engine(model, gpu, batch):
    """On the kernels of a real or emulated `gpu`, or with None in plain torch.

    `gpu` may also be any backend's `decoder_ops`.
    """
    decoder = describe(model)
    decoder_ops = gpu if callable(gpu) else partial(CudaOps, gpu) if gpu else TorchOps
    return Engine(decoder, decoder_ops(decoder.device, decoder.dtype, decoder.stages()), batch)


@torch.no_grad()
def engine_logits(model, gpu, ids, lengths, steps, split=None):
    """Logits `[sequences, steps + 1, vocabulary]`, fed `ids` from each prompt length on.

    split: read the prompts in two calls, the first up to this position.
    """
    engine, lengths = make_engine(model, gpu, len(ids)), torch.tensor(lengths)
    with engine.ops.running():
        engine.reserve(ids.shape[1])
        if split:
            engine.prefill(ids.cpu(), lengths.clamp(max=split))
        engine.prefill(ids.cpu(), lengths, split or 0)
        logits = [engine.logits(engine.after_prompts()).clone()]
        for _ in range(steps):
            positions = engine.sequences.positions.add_(1)
            engine.sequences.tokens.copy_(ids.gather(1, positions[:, None])[:, 0])
            logits.append(engine.logits(engine.step()).clone())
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
        if isinstance(module, PackedModule):
            module.backend = "fallback"
    return wide


def tiny_tokenizer():
    # transformers matches stop strings only with a tokenizer that knows "abcdef".
    vocabulary = {f"w{index}": index for index in range(200)} | {"abcdef": 200}
    words = Tokenizer(models.WordLevel(vocabulary, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words)
