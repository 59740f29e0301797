"""MiniCPM (BitCPM): Llama with three constant factors, which transformers has as Granite."""

import math
from typing import Any

_DEFAULTS = {"rms_norm_eps": 1e-6, "tie_word_embeddings": True}
# With the value that leaves each one off.
_UNSUPPORTED = {"sparse_config": None, "num_experts": 0}


def granite_settings(
    embedding: float, residual: float, logit_divisor: float, head_dim: int
) -> dict[str, float]:
    return {
        "embedding_multiplier": embedding,
        "residual_multiplier": residual,
        "logits_scaling": logit_divisor,
        "attention_multiplier": head_dim**-0.5,
    }


def as_granite(config: dict[str, Any]) -> dict[str, Any]:
    """The config of the GraniteForCausalLM that computes the same, from the same tensors."""

    def number(key: str, default: float | None = None) -> Any:
        value: Any = config.get(key, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise ValueError(f"config.json: {key} must be a positive number, got {value!r}")
        return value

    for key, off in _UNSUPPORTED.items():
        if config.get(key) not in (off, None):
            raise ValueError(f"config.json sets {key}, which is not supported for MiniCPM")
    width = number("hidden_size")
    factors = granite_settings(
        number("scale_emb", 1),
        number("scale_depth", 1) / number("num_hidden_layers") ** 0.5,
        width / number("dim_model_base", 1),
        number("head_dim", width // number("num_attention_heads")),
    )
    replaced = ("auto_map", "scale_emb", "scale_depth", "dim_model_base")
    kept = {key: value for key, value in config.items() if key not in replaced}
    names = {"architectures": ["GraniteForCausalLM"], "model_type": "granite"}
    return _DEFAULTS | kept | factors | names


def recognises(config: dict[str, Any]) -> bool:
    # Some releases have no model_type: their own code supplies it.
    return config.get("architectures") == ["MiniCPMForCausalLM"] or (
        config.get("model_type") == "minicpm"
    )
