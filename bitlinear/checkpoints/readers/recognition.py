"""Telling which format a set of safetensors is in, from its config and the files beside it."""

from pathlib import Path
from typing import Any

import torch

from bitlinear.checkpoints.readers import bitnet, cortex, maple, minicpm, mlx, native, rotation
from bitlinear.checkpoints.storage.hub import MLX_ROTATION_NAME, PACKING_NAME
from bitlinear.checkpoints.storage.manifest import QUANT_METHOD, Manifest
from bitlinear.checkpoints.storage.stored import Checkpoint, StoredTensor
from bitlinear.text import some_of

FLOAT_FORMAT = "float safetensors"

_FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_QUANTIZATION_KEYS = ("quantization_config", "quantization", "compression_config")
_QUANTIZATION_FILES = ("quantize_config.json", "quant_config.json", "hf_quant_config.json")


def read_safetensors(
    config: dict[str, Any], tensors: dict[str, StoredTensor], folder: Path
) -> Checkpoint:
    checkpoint = _read_weights(dict(config), tensors)
    is_rotated = any(key.endswith(".input_transform.signs") for key in checkpoint.tensors)
    if checkpoint.refusals or is_rotated:
        return checkpoint
    # Our own format too: the first release packed rotated weights as they were, and kept this file.
    if (folder / PACKING_NAME).is_file():
        rotation.apply_packing(checkpoint, folder / PACKING_NAME)
    elif config.get("model_type") != mlx.ROTATED_TYPE:
        marks = [key for key, value in config.items() if "hadamard" in key and value]
        marks += [MLX_ROTATION_NAME] * (folder / MLX_ROTATION_NAME).is_file()
        checkpoint.refusals += [f"{mark} describes a rotation that we don't know" for mark in marks]
    if checkpoint.format == FLOAT_FORMAT:
        checkpoint.refusals += [
            f"{name} describes a quantization that we don't know"
            for name in _QUANTIZATION_FILES
            if (folder / name).is_file()
        ]
    return checkpoint


def _read_weights(config: dict[str, Any], tensors: dict[str, StoredTensor]) -> Checkpoint:
    quantization = config.pop("quantization_config", None) or {}
    if not isinstance(quantization, dict):
        raise ValueError(f"quantization_config must be a JSON object, got {quantization!r}")
    method = quantization.get("quant_method")
    if method == QUANT_METHOD:
        return native.read(config, Manifest.from_json(quantization), tensors)
    if minicpm.recognises(config):
        config = minicpm.as_granite(config)
    if config.get("model_type") == maple.MODEL_TYPE:
        config, tensors = maple.from_published(config, tensors)
    if method == "bitnet":
        return bitnet.read(config, quantization, tensors)
    if (settings := mlx.settings_in(config, quantization)) is not None:
        return mlx.read(config, settings, tensors)
    if quantization:
        reason = f"its quant_method is {method!r}, which is not a ternary format that we know"
        return Checkpoint(f"{method} safetensors", config, tensors, refusals=[reason])
    if keys := _quantization_keys(config):
        reason = f"its config.json sets {keys[0]}, a quantization that we don't know"
        return Checkpoint("quantized safetensors", config, tensors, refusals=[reason])
    if cortex.recognises(tensors):
        return cortex.read(config, tensors)
    if bitnet.is_1bitllm(config, tensors):
        return bitnet.read_1bitllm(config, tensors)
    if bitnet.has_input_norms(config, tensors):
        checkpoint = Checkpoint("bitnet-embedding", config, tensors, exhaustive=True)
        bitnet.take_input_norms(checkpoint)
        return checkpoint
    return Checkpoint(FLOAT_FORMAT, config, tensors, refusals=_unexplained_codes(tensors))


def _quantization_keys(config: dict[str, Any]) -> list[str]:
    nested = [
        f"{name}.{key}"
        for name, part in config.items()
        if name.endswith("_config") and isinstance(part, dict)
        for key in _quantization_keys(part)
    ]
    return [key for key in _QUANTIZATION_KEYS if config.get(key)] + nested


def _unexplained_codes(tensors: dict[str, StoredTensor]) -> list[str]:
    def holds_codes(dtype: torch.dtype) -> bool:
        is_integer = not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)
        return is_integer or dtype in _FLOAT8

    names = [
        name
        for name, tensor in tensors.items()
        if name.endswith(".weight_scale") or (name.endswith("weight") and holds_codes(tensor.dtype))
    ]
    if not names:
        return []
    return [
        f"{some_of(names)}: quantized, but there is no config.json with a quantization_config to "
        "say how the codes are laid out and whether the scales multiply or divide"
    ]
