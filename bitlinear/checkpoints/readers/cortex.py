"""cortex_rust (Bit-TTT-Engine): several bases, each with one scale."""

import math
import re
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from bitlinear.checkpoints.readers.llama_family import complete_config
from bitlinear.checkpoints.storage.manifest import about
from bitlinear.checkpoints.storage.stored import Checkpoint, StoredLayer, StoredTensor
from bitlinear.packing import (
    MAX_BASES,
    TRITS_PER_BYTE,
    PackedTensor,
    codes_shape,
    from_offset_codes,
)
from bitlinear.record import LayerRecord
from bitlinear.text import some_of

_SCALES_OF = {"weight_packed": "scales", "weight_4bit": "scales_4bit"}
_LOW_BITS = 0b01010101
_CONFIG_KEYS = {
    "vocab_size": "vocab_size",
    "hidden_size": "hidden_dim",
    "num_hidden_layers": "num_layers",
    "num_attention_heads": "n_heads",
    "num_key_value_heads": "n_kv_heads",
    "intermediate_size": "intermediate_dim",
}
_SHORT_NAMES = {
    r"^(model\.)?embed\.": "model.embed_tokens.",
    r"^(model\.)?norm_f\.": "model.norm.",
    r"^layers\.": "model.layers.",
    r"\.norm1\.": ".input_layernorm.",
    r"\.norm2\.": ".post_attention_layernorm.",
}


def from_cortex(
    buffer: torch.Tensor | bytes, scales: torch.Tensor | Sequence[float], shape: Sequence[int]
) -> PackedTensor:
    """cortex_rust's flat `[base0][base1][base2]` bytes of an `(out, in)` matrix, a scale a base."""
    if not isinstance(buffer, torch.Tensor):
        buffer = torch.from_numpy(np.array(memoryview(buffer)))
    scales = torch.as_tensor(scales, dtype=torch.float32, device=buffer.device).reshape(-1, 1, 1)
    if len(shape) != 2 or shape[1] % TRITS_PER_BYTE:
        raise ValueError(f"shape must be (out, in) with `in` a multiple of 4, got {tuple(shape)}")
    layout = codes_shape(len(scales), tuple(shape))
    is_laid_out = buffer.shape in (layout, (math.prod(layout),))
    if buffer.dtype != torch.uint8 or not is_laid_out:
        raise ValueError(
            f"{len(scales)} bases of a {tuple(shape)} matrix are a flat buffer of "
            f"{math.prod(layout)} bytes, got {buffer.dtype} {list(buffer.shape)}"
        )
    # The codes are ours, except that 11 is a second way to write zero.
    both_bits = buffer & buffer >> 1 & _LOW_BITS
    data = (buffer ^ both_bits * 3).reshape(layout)
    return PackedTensor(data, scales.clone(), tuple(shape), "matrix")


def recognises(tensors: dict[str, StoredTensor]) -> bool:
    return any(key.rpartition(".")[2] in _SCALES_OF for key in tensors)


def read(config: dict[str, Any], tensors: dict[str, StoredTensor]) -> Checkpoint:
    is_cortex_config = bool(config) and ("arch" in config or "model_type" not in config)
    checkpoint = Checkpoint("cortex_rust", config, dict(tensors), exhaustive=True)
    if is_cortex_config:
        checkpoint.config = _llama_config(config)
        checkpoint.tensors = {_full_name(key): tensor for key, tensor in tensors.items()}
    for key in list(checkpoint.tensors):
        name, _, part = key.rpartition(".")
        if part in _SCALES_OF:
            _take_layer(checkpoint, name, part)
    if biased := [name for name in checkpoint.layers if f"{name}.bias" in checkpoint.tensors]:
        warnings.warn(
            f"applying the biases of {some_of(biased)}, which cortex_rust itself ignores",
            stacklevel=2,
        )
    if checkpoint.config.get("model_type") == "llama":
        complete_config(checkpoint)
    return checkpoint


def _llama_config(config: dict[str, Any]) -> dict[str, Any]:
    if (arch := config.get("arch", "ttt")) != "llama":
        raise ValueError(
            f'config.json: arch is {arch!r} (a missing one means "ttt"), and only "llama" has a '
            "counterpart in transformers"
        )
    sizes = {name: config.get(own, config.get(name)) for name, own in _CONFIG_KEYS.items()}
    sizes["num_key_value_heads"] = sizes["num_key_value_heads"] or sizes["num_attention_heads"]
    for name, size in sizes.items():
        if type(size) is not int or size < 1:
            raise ValueError(f"config.json: {_CONFIG_KEYS[name]} must be a count, got {size!r}")
    kept = ("max_position_embeddings", "bos_token_id", "eos_token_id")
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        # cortex_rust computes in float32, with this epsilon whatever the model had.
        "dtype": "float32",
        "rms_norm_eps": 1e-5,
        "rope_parameters": {"rope_type": "default", "rope_theta": config.get("rope_theta") or 1e4},
        **sizes,
        **{key: config[key] for key in kept if config.get(key) is not None},
    }


def _full_name(key: str) -> str:
    for short, full in _SHORT_NAMES.items():
        key = re.sub(short, full, key)
    return key


def _take_layer(checkpoint: Checkpoint, name: str, part: str) -> None:
    key, scales_key = f"{name}.{part}", f"{name}.{_SCALES_OF[part]}"
    codes = checkpoint.tensors.pop(key)
    if scales_key not in checkpoint.tensors:
        raise ValueError(f"the tensor {scales_key} is missing")
    scales = checkpoint.tensors.pop(scales_key)
    checkpoint.tensors.pop(
        f"{name}.weight", None
    )  # a float copy, which the codes take priority over
    bases, rank = math.prod(scales.shape), len(codes.shape)
    if part == "weight_4bit" and rank != 3:
        checkpoint.refusals.append(f"{key} holds true 4-bit weights, which are not ternary")
        return
    if rank == 1:
        shape = _projection_shape(checkpoint.config, name)
    else:
        shape = (codes.shape[0], codes.shape[1] * TRITS_PER_BYTE) if rank else (0, 0)
    layouts = [
        (bases * math.prod(shape) // TRITS_PER_BYTE,),
        (*codes.shape[:2], bases),
        (*codes.shape[:2], bases, TRITS_PER_BYTE),
        *([codes.shape[:2]] if bases == 1 else []),
    ]
    if not rank or codes.shape not in layouts or len(scales.shape) > 1 or not bases:
        raise ValueError(
            f"{key} is {codes.describe()} and {scales_key} is {scales.describe()}, "
            "but they must be [out, in / 4, bases] and [bases]"
        )
    if bases > MAX_BASES:
        checkpoint.refusals.append(
            f"{key} has {bases} bases, and a layer holds {MAX_BASES} at most"
        )
        return
    read_layer = partial(_read_layer, key, codes, scales, shape)
    record = LayerRecord(shape, bases, "matrix")
    checkpoint.layers[name] = StoredLayer(record, part, codes.nbytes + scales.nbytes, read_layer)


def _projection_shape(config: dict[str, Any], name: str) -> tuple[int, int]:
    """A flat buffer does not show its shape."""
    try:
        hidden, inner = config["hidden_size"], config["intermediate_size"]
        keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
        shapes = {"q": (hidden, hidden), "k": (keys, hidden), "gate": (inner, hidden)}
        shapes |= {
            "o": shapes["q"],
            "v": shapes["k"],
            "up": shapes["gate"],
            "down": (hidden, inner),
        }
        shapes["lm_head"] = (config["vocab_size"], hidden)
        return shapes[name.rpartition(".")[2].removesuffix("_proj")]
    except (KeyError, TypeError, ZeroDivisionError):
        raise ValueError(
            f"{name} is a flat buffer, and no config gives its shape: use bitlinear.from_cortex"
        ) from None


def _read_layer(
    key: str,
    codes: StoredTensor,
    scales: StoredTensor,
    shape: tuple[int, int],
    device: torch.device,
) -> PackedTensor:
    with about(key):
        stored, factors = codes.read(), scales.read()
        data = stored.to(torch.uint8)
        if stored.dtype not in (torch.uint8, torch.int8) and not torch.equal(
            data.to(stored.dtype), stored
        ):
            raise ValueError(f"the codes are stored as {stored.dtype}, and not all are bytes")
        if data.dim() == 4:
            # A byte for each value, in two's complement.
            trits = data.view(torch.int8).permute(2, 0, 1, 3).flatten(2)
            return PackedTensor.from_ternary(trits, factors.float().view(-1, 1, 1))
        data = data.permute(2, 0, 1) if data.dim() == 3 else data.flatten()
        if key.endswith("weight_4bit"):
            data = from_offset_codes(data)
        return from_cortex(data, factors, shape)
