"""One reader a format. Each turns headers into a Checkpoint, under transformers' tensor names."""

from pathlib import Path
from typing import Any

import torch

from bitlinear.checkpoints.readers import bitnet, cortex, native
from bitlinear.checkpoints.readers.gguf import model as gguf_model
from bitlinear.checkpoints.storage import files, gguf_file
from bitlinear.checkpoints.storage.manifest import QUANT_METHOD, Manifest
from bitlinear.checkpoints.storage.sources import Source, find_weights, locate
from bitlinear.checkpoints.storage.staging import read_whole
from bitlinear.checkpoints.storage.stored import Checkpoint, StoredTensor
from bitlinear.text import some_of

FLOAT_FORMAT = "float safetensors"

_QUANTIZED_DTYPES = (torch.uint8, torch.int8, torch.float8_e4m3fn, torch.float8_e5m2)


def open_checkpoint(source: Source) -> Checkpoint:
    """Read the headers of a file, a folder or a hub id. Refuses what cannot be held exactly."""
    checkpoint = _open(source, headers_only=False)
    if refusals := checkpoint.refusals:
        others = f" ({len(refusals) - 1} more like this)" if len(refusals) > 1 else ""
        raise ValueError(f"cannot read {source} without loss: {refusals[0]}{others}")
    return checkpoint


def read_headers(source: Source) -> Checkpoint:
    """For describing a checkpoint: this reads no tensor, and leaves `refusals` to the caller."""
    return _open(source, headers_only=True)


def _open(source: Source, headers_only: bool) -> Checkpoint:
    place = locate(source)

    def read() -> Checkpoint:
        checkpoint = _read_files(place, headers_only)
        settings = (place if place.is_dir() else checkpoint.path) / files.GENERATION_NAME
        checkpoint.generation = files.read_json(settings) if settings.is_file() else None
        return checkpoint

    return read_whole(place, read)


def _read_files(place: Path, headers_only: bool) -> Checkpoint:
    path, weights = find_weights(place)
    if gguf_file.is_gguf(weights):
        checkpoint = gguf_model.read(gguf_file.open_gguf(weights), headers_only)
        checkpoint.path = weights
        return checkpoint
    config = path / files.CONFIG_NAME
    is_index = weights.name.endswith(".index.json")
    checkpoint = _read_safetensors(
        files.read_json(config) if config.is_file() else {},
        files.open_shards(weights) if is_index else files.open_safetensors(weights),
    )
    checkpoint.path = path
    return checkpoint


def _read_safetensors(config: dict[str, Any], tensors: dict[str, StoredTensor]) -> Checkpoint:
    quantization = config.pop("quantization_config", None) or {}
    if not isinstance(quantization, dict):
        raise ValueError(f"quantization_config must be a JSON object, got {quantization!r}")
    method = quantization.get("quant_method")
    if method == QUANT_METHOD:
        return native.read(config, Manifest.from_json(quantization), tensors)
    if method == "bitnet":
        return bitnet.read(config, quantization, tensors)
    if quantization:
        reason = f"its quant_method is {method!r}, which is not a ternary format that we know"
        return Checkpoint(f"{method} safetensors", config, tensors, refusals=[reason])
    if cortex.recognises(tensors):
        return cortex.read(config, tensors)
    if bitnet.is_1bitllm(config, tensors):
        return bitnet.read_1bitllm(config, tensors)
    return Checkpoint(FLOAT_FORMAT, config, tensors, refusals=_unexplained_codes(tensors))


def _unexplained_codes(tensors: dict[str, StoredTensor]) -> list[str]:
    names = [
        name
        for name, tensor in tensors.items()
        if name.endswith(".weight_scale")
        or (name.endswith("weight") and tensor.dtype in _QUANTIZED_DTYPES)
    ]
    if not names:
        return []
    return [
        f"{some_of(names)}: quantized, but there is no config.json with a quantization_config to "
        "say how the codes are laid out and whether the scales multiply or divide"
    ]
