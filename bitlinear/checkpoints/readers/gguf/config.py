"""GGUF metadata as a transformers config."""

import torch

from bitlinear.checkpoints.readers.gguf.architectures import Architecture, Config
from bitlinear.checkpoints.readers.gguf.generation import sampling_settings, token_ids
from bitlinear.checkpoints.readers.gguf.rope import rope_parameters
from bitlinear.checkpoints.readers.gguf.settings import Settings

_SIZES = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
}
# llama.cpp's names and transformers', which converters copy as they find them.
_ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish", "swiglu"), "silu"),
    **dict.fromkeys(("relu2", "relu_sqr", "squared_relu"), "relu2"),
    **dict.fromkeys(("relu", "reglu"), "relu"),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new", "geglu"), "gelu_pytorch_tanh"),
    "gelu": "gelu",
}
_DEFAULT_CONTEXT = 2048


def model_blocks(settings: Settings) -> range:
    """The blocks that plain decoding runs. Draft (MTP) blocks follow them."""
    count, drafts = settings.count("block_count"), settings.get("nextn_predict_layers", int, 0)
    if not 0 <= drafts < count:
        raise settings.error("nextn_predict_layers", f"is {drafts}, of {count} blocks in all")
    if count - drafts > len(settings.file.tensors):
        raise settings.error("block_count", f"is {count:,}, more than the checkpoint can hold")
    return range(count - drafts)


def build_config(
    settings: Settings, architecture: Architecture, rope_factors: dict[str, torch.Tensor]
) -> Config:
    file = settings.file
    sizes = {setting: settings.count(key) for setting, key in _SIZES.items()}
    context = settings.count("context_length", _DEFAULT_CONTEXT)
    heads = sizes["num_attention_heads"]
    head_dim = settings.count("attention.key_length", sizes["hidden_size"] // heads)
    if settings.count("attention.value_length", head_dim) != head_dim:
        raise settings.error("attention.value_length", f"differs from the head size of {head_dim}")
    rotary = settings.count("rope.dimension_count", head_dim)
    is_part = architecture.partial_rope and rotary < head_dim and rotary % 2 == 0
    if rotary != head_dim and not is_part:
        raise settings.error("rope.dimension_count", f"differs from the head size of {head_dim}")
    rope = rope_parameters(settings, rotary, context, rope_factors)
    if architecture.partial_rope:
        rope["partial_rotary_factor"] = rotary / head_dim
    if "token_embd.weight" not in file.tensors:
        raise ValueError(f"{file.path}: the tensor token_embd.weight is missing")
    vocab_size = file.tensors["token_embd.weight"].shape[0]
    if settings.count("vocab_size", vocab_size) != vocab_size:
        raise settings.error("vocab_size", f"is not the {vocab_size} rows of token_embd.weight")
    activation = settings.get("hidden_activation", str, architecture.activation)
    if activation not in _ACTIVATIONS:
        raise settings.error(
            "hidden_activation", f"is {activation!r}, not one of {sorted(_ACTIVATIONS)}"
        )
    config = {
        "architectures": [architecture.class_name],
        "model_type": architecture.model_type,
        # The one dtype that holds any mixture of ggml types exactly. llama.cpp computes in it too.
        "dtype": "float32",
        "vocab_size": vocab_size,
        **sizes,
        "num_hidden_layers": len(model_blocks(settings)),
        "max_position_embeddings": context,
        "num_key_value_heads": settings.count("attention.head_count_kv", heads),
        "head_dim": head_dim,
        "hidden_act": _ACTIVATIONS[activation],
        "rms_norm_eps": settings.number("attention.layer_norm_rms_epsilon"),
        "rope_parameters": rope,
        **token_ids(file, vocab_size),
    }
    if architecture.own_settings is not None:
        config |= architecture.own_settings(settings, config)
    return config | sampling_settings(file, config)
