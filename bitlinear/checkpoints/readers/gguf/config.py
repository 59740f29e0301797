"""GGUF metadata as a transformers config."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from bitlinear.checkpoints.storage.gguf_file import GgufFile


class Architecture(NamedTuple):
    model_type: str
    class_name: str
    activation: str
    interleaves_rotary: bool = False


ARCHITECTURES = {
    "llama": Architecture("llama", "LlamaForCausalLM", "silu", interleaves_rotary=True),
    "qwen3": Architecture("qwen3", "Qwen3ForCausalLM", "silu"),
    "bitnet": Architecture("bitnet", "BitNetForCausalLM", "silu"),
    "bitnet-b1.58": Architecture("bitnet", "BitNetForCausalLM", "relu2"),
    "bitnet-25": Architecture("bitnet", "BitNetForCausalLM", "relu2"),
}

_SIZES = {
    "hidden_size": "embedding_length",
    "num_hidden_layers": "block_count",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
}
_SPECIAL_TOKENS = {"bos_token_id": "bos", "eos_token_id": "eos", "pad_token_id": "padding"}
# Settings that change the arithmetic in ways that these models have no switch for.
_UNSUPPORTED = (
    "expert_count",
    "attention.scale",
    "attention.sliding_window",
    "embedding_scale",
    "residual_scale",
    "logit_scale",
    "rope.scaling.yarn_log_multiplier",
)
_DEFAULT_CONTEXT = 2048
_LLAMA3_BANDS = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}


def build_config(file: GgufFile, name: str, rope_factors: torch.Tensor | None) -> dict[str, Any]:
    architecture = ARCHITECTURES[name]
    for key in _UNSUPPORTED:
        if file.metadata.get(f"{name}.{key}"):
            raise ValueError(f"{file.path} sets {name}.{key}, which is not supported")
    sizes = {setting: _count(file, f"{name}.{key}") for setting, key in _SIZES.items()}
    sizes["max_position_embeddings"] = _count(file, f"{name}.context_length", _DEFAULT_CONTEXT)
    heads = sizes["num_attention_heads"]
    head_dim = _count(file, f"{name}.attention.key_length", sizes["hidden_size"] // heads)
    for key in ("attention.value_length", "rope.dimension_count"):
        if file.get(f"{name}.{key}", int, head_dim) != head_dim:
            raise ValueError(f"{file.path}: {name}.{key} differs from the head size of {head_dim}")
    epsilon = _number(file, f"{name}.attention.layer_norm_rms_epsilon")
    if "token_embd.weight" not in file.tensors:
        raise ValueError(f"{file.path}: the tensor token_embd.weight is missing")
    vocab_size = file.tensors["token_embd.weight"].shape[0]
    if _count(file, f"{name}.vocab_size", vocab_size) != vocab_size:
        raise ValueError(
            f"{file.path}: token_embd.weight has {vocab_size} rows, not {name}.vocab_size"
        )
    return {
        "architectures": [architecture.class_name],
        "model_type": architecture.model_type,
        # The one dtype that holds any mixture of ggml types exactly. llama.cpp computes in it too.
        "dtype": "float32",
        "vocab_size": vocab_size,
        **sizes,
        "num_key_value_heads": _count(file, f"{name}.attention.head_count_kv", heads),
        "head_dim": head_dim,
        "hidden_act": architecture.activation,
        "rms_norm_eps": epsilon,
        "rope_parameters": _rope(
            file, name, head_dim, sizes["max_position_embeddings"], rope_factors
        ),
        **_token_ids(file, vocab_size),
    }


def _count(file: GgufFile, key: str, default: int | None = None) -> int:
    value = file.metadata.get(key, default)
    if isinstance(value, list) and value and value.count(value[0]) == len(value):
        value = value[0]  # given for each block
    if type(value) is not int or not 0 < value < 2**31:
        raise ValueError(f"{file.path}: {key} must be a positive count, got {value!r:.60}")
    return value


def _number(file: GgufFile, key: str, default: float | None = None) -> float:
    value = file.get(key, float, default)
    if value is None or not 0 < value < np.finfo(np.float32).max:
        raise ValueError(f"{file.path}: {key} must be a positive number, got {value!r}")
    # The shortest decimal for the stored float32: 1e-05, not 9.999999747e-06.
    return float(str(np.float32(value)))


def _token_ids(file: GgufFile, vocab_size: int) -> dict[str, Any]:
    def token(kind: str) -> int | None:
        index = file.get(f"tokenizer.ggml.{kind}_token_id", int)
        return index if index is not None and 0 <= index < vocab_size else None

    ids: dict[str, Any] = {setting: token(kind) for setting, kind in _SPECIAL_TOKENS.items()}
    ends = [
        index for index in dict.fromkeys(map(token, ("eos", "eot", "eom"))) if index is not None
    ]
    return ids | {"eos_token_id": ends} if len(ends) > 1 else ids


def _rope(
    file: GgufFile, name: str, head_dim: int, context: int, factors: torch.Tensor | None
) -> dict[str, Any]:
    theta = _number(file, f"{name}.rope.freq_base", 10000.0)
    scaling = f"{name}.rope.scaling"
    kind = file.get(f"{scaling}.type", str, "linear")
    factor = file.get(f"{scaling}.factor", float) or file.get(f"{name}.rope.scale_linear", float)
    is_scaled = kind != "none" and factor not in (None, 0, 1)
    if kind not in ("none", "linear", "yarn") or (
        is_scaled and (factors is not None or factor < 0)
    ):
        raise ValueError(f"{file.path}: this kind of {scaling} ({kind}, {factor}) is not supported")
    for key in ("attn_factor", "yarn_attn_factor", "yarn_ext_factor"):
        if file.get(f"{scaling}.{key}", float, 1.0) != 1:
            raise ValueError(f"{file.path} sets {scaling}.{key}, which is not supported")
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": theta}
    if factors is not None:
        return rope | _rope_from_factors(factors.double(), theta, head_dim, context)
    if is_scaled:
        rope |= {"rope_type": kind, "factor": factor}
    if is_scaled and kind == "yarn":
        original = _count(file, f"{scaling}.original_context_length", context)
        rope["original_max_position_embeddings"] = original
        for beta in ("beta_fast", "beta_slow"):
            if f"{scaling}.yarn_{beta}" in file.metadata:
                rope[beta] = _number(file, f"{scaling}.yarn_{beta}")
    return rope


def _rope_from_factors(
    factors: torch.Tensor, theta: float, head_dim: int, context: int
) -> dict[str, Any]:
    """The file stores what each frequency is divided by; transformers wants the rule behind it."""
    if factors.shape != (head_dim // 2,) or not (factors.isfinite() & (factors > 0)).all():
        raise ValueError(f"rope_freqs.weight must be {head_dim // 2} positive numbers")
    if (factors == 1).all():
        return {}
    low, high = _LLAMA3_BANDS.values()
    largest = float(factors.max())
    wavelengths = (
        2 * math.pi * theta ** (torch.arange(len(factors), device="cpu").double() / len(factors))
    )
    for original in (8192, *(2**power for power in range(4, 21))):
        unscaled_share = ((original / wavelengths - low) / (high - low)).clamp(0, 1)
        expected = 1 / ((1 - unscaled_share) / largest + unscaled_share)
        if torch.allclose(expected, factors, rtol=1e-5, atol=0):
            return {
                "rope_type": "llama3",
                "factor": largest,
                "original_max_position_embeddings": original,
                **_LLAMA3_BANDS,
            }
    # This type takes any list of factors.
    return {
        "rope_type": "longrope",
        "short_factor": factors.tolist(),
        "long_factor": factors.tolist(),
        "factor": 1.0,
        "attention_factor": 1.0,
        "original_max_position_embeddings": context,
    }
