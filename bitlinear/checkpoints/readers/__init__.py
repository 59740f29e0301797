"""One reader a format. Each turns headers into a Checkpoint, under transformers' tensor names."""

from pathlib import Path
from typing import Any

import torch

from bitlinear.checkpoints import files
from bitlinear.checkpoints.manifest import QUANT_METHOD, Manifest
from bitlinear.checkpoints.readers import bitnet, cortex, gguf_file, gguf_model, native
from bitlinear.checkpoints.sources import PICKLE_SUFFIXES, Source, choose_weights, locate, pickled
from bitlinear.checkpoints.stored import Checkpoint, StoredTensor, some_of

FLOAT_FORMAT = "float safetensors"

_QUANTIZED_DTYPES = (torch.uint8, torch.int8, torch.float8_e4m3fn, torch.float8_e5m2)


def open_checkpoint(source: Source) -> Checkpoint:
    """Read the headers of a file, a folder or a hub id. Refuses what cannot be held exactly."""
    checkpoint = read_headers(source)
    if refusals := checkpoint.refusals:
        others = f" ({len(refusals) - 1} more like this)" if len(refusals) > 1 else ""
        raise ValueError(f"cannot read {source} without loss: {refusals[0]}{others}")
    return checkpoint


def read_headers(source: Source) -> Checkpoint:
    path, weights = find_weights(source)
    if gguf_file.is_gguf(weights):
        checkpoint = gguf_model.read(gguf_file.open_gguf(weights))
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


def find_weights(source: Source) -> tuple[Path, Path]:
    """The checkpoint's folder, or its file if that stands alone, and the file to open first."""
    path = locate(source)
    if path.is_dir():
        return path, path / choose_weights((entry.name for entry in path.iterdir()), path)
    if not path.is_file():
        raise ValueError(f"{path} is neither a file nor a folder")
    if path.suffix in PICKLE_SUFFIXES and not gguf_file.is_gguf(path):
        raise pickled(path)
    if path.name == files.CONFIG_NAME:
        return find_weights(path.parent)
    is_whole_model = path.name in (files.WEIGHTS_NAME, files.INDEX_NAME)
    has_config = (path.parent / files.CONFIG_NAME).is_file()
    return path.parent if is_whole_model and has_config else path, path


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
