"""What training will take, worked out before any of it is allocated."""

import math
import os
from typing import Any, NamedTuple

import torch
from torch import nn

from bitlinear.swap import Candidate
from bitlinear.swap.calibrate.sampling import WINDOW
from bitlinear.training.ranks import Ranks

# The teacher, and the student's float32 value, gradient, two moments and rounded copy.
_BYTES_PER_PARAMETER = 26
# Logits of both models, their softmaxes and their gradient, in float32.
_BYTES_PER_LOGIT = 24
# Each input and output of a layer is kept in about two forms for the backward pass.
_COPIES_OF_ACTIVATIONS = 2
_COMPILED_SHARE = 0.5  # of both, since fused kernels keep no intermediate values
_USABLE_SHARE = 0.8


class Room(NamedTuple):
    tokens: int  # in one rank's batch
    sampled_tokens: int  # in the teacher's KV cache while it writes text


def plan_memory(
    model: Any,
    layers: list[Candidate],
    device: torch.device,
    fewest: int,
    ranks: Ranks,
    compiled: bool,
) -> Room:
    """Raises MemoryError unless a batch of `fewest` tokens fits."""
    width = 4 if device.type == "cpu" else 2
    fixed = _BYTES_PER_PARAMETER * sum(parameter.numel() for parameter in model.parameters())
    features = sum(sum(layer.weight.shape) for layer in layers)
    per_token = _COPIES_OF_ACTIVATIONS * width * features + _BYTES_PER_LOGIT * _classes(model)
    per_token = math.ceil(per_token * (_COMPILED_SHARE if compiled else 1))
    sharers = int(os.environ.get("LOCAL_WORLD_SIZE", "1")) if device.type == "cpu" else 1
    free = _USABLE_SHARE * min(ranks.gather(free_bytes(device))) / sharers
    if (needed := fixed + fewest * per_token) > free:
        raise MemoryError(
            f"distilling this model needs about {needed / _USABLE_SHARE / 1e9:.3g} GB on {device}, "
            f"which has {free / _USABLE_SHARE / 1e9:.3g} GB free. Every rank holds the whole "
            "model, so more devices do not help: use a larger one, or pack with calibration"
        )
    room = free - fixed
    return Room(math.floor(room / per_token), math.floor(room / _sampling_bytes(model, width)))


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    import psutil

    return psutil.virtual_memory().available


def _classes(model: Any) -> int:
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    return head.out_features if isinstance(head, nn.Linear) else 0


def _sampling_bytes(model: Any, width: int) -> float:
    """For each token: its keys and values, half as much again while they grow, and its logits."""
    config = model.config.get_text_config() if hasattr(model, "can_generate") else None
    heads = getattr(config, "num_attention_heads", 1)
    size = getattr(config, "head_dim", None) or getattr(config, "hidden_size", 1) // heads
    cached = getattr(config, "num_hidden_layers", 1) * size
    cached *= getattr(config, "num_key_value_heads", None) or heads
    return 3 * width * cached + _BYTES_PER_LOGIT * _classes(model) / (WINDOW // 2)
