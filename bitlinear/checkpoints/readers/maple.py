"""deepgrove's Maple, a mixture of ternary experts for which transformers has no class."""

import importlib
from contextlib import suppress
from typing import Any

from bitlinear.checkpoints.readers.rotation import choice
from bitlinear.checkpoints.storage.manifest import about
from bitlinear.checkpoints.storage.stored import StoredTensor

MODEL_TYPE = "maple"

# The value that each of these has in the one architecture that we build.
_FIXED = {
    "nope_on_global_attention": True,
    "norm_topk_prob": True,
    "use_qk_norm": True,
    "use_rmsnorm": True,
    "use_bias": False,
    "use_qkv_bias": False,
    "preaffine": False,
    "moe_router_enable_expert_bias": False,
    "num_shared_experts": 0,
    "rope_scaling": None,
}


def provide_class() -> None:
    with suppress(ImportError):  # building the model reports a missing transformers
        importlib.import_module("bitlinear.checkpoints.readers.maple_model")


def rope_by_layer_type(rope: dict[str, Any]) -> dict[str, Any]:
    """The layers that see the whole context have no RoPE."""
    unturned = {"rope_type": "default", "rope_theta": 1.0, "partial_rotary_factor": 0.0}
    return {"sliding_attention": rope, "full_attention": unturned}


def from_published(
    config: dict[str, Any], tensors: dict[str, StoredTensor]
) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
    """The config and the tensor names of its own code, as ours has them."""
    with about("config.json"):
        for key, value in _FIXED.items():
            choice(config, key, (value,), value)
    if "sliding_attention" in (config.get("rope_parameters") or ()):
        return config, tensors  # saved from our class
    rope = {"rope_type": "default", "rope_theta": 10000.0, "partial_rotary_factor": 0.5}
    replaced = {*rope, "auto_map", "rope_scaling"}
    rope |= {key: config[key] for key in rope if key in config}
    rope |= config.get("rope_parameters") or {}
    kept = {key: value for key, value in config.items() if key not in replaced}
    kept["rope_parameters"] = rope_by_layer_type(rope)
    renamed = {k.replace(".word_embeddings.", ".embed_tokens."): t for k, t in tensors.items()}
    return kept, renamed
