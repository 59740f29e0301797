"""One reader a format. Each turns headers into a Checkpoint, under transformers' tensor names."""

import warnings
from pathlib import Path

from bitlinear.checkpoints.readers import maple
from bitlinear.checkpoints.readers.gguf import model as gguf_model
from bitlinear.checkpoints.readers.recognition import read_safetensors
from bitlinear.checkpoints.storage import files, gguf_file
from bitlinear.checkpoints.storage.folders import ADAPTER_NAME
from bitlinear.checkpoints.storage.sources import Source, find_weights, locate
from bitlinear.checkpoints.storage.staging import read_whole
from bitlinear.checkpoints.storage.stored import Checkpoint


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

    checkpoint = read_whole(place, read)
    if (checkpoint.path / ADAPTER_NAME).exists():
        warnings.warn(
            f"the adapter in {place} ({ADAPTER_NAME}) is not applied: use model.load_adapter",
            stacklevel=4,
        )
    if checkpoint.config.get("model_type") == maple.MODEL_TYPE:
        maple.provide_class()
    return checkpoint


def _read_files(place: Path, headers_only: bool) -> Checkpoint:
    path, weights = find_weights(place)
    if gguf_file.is_gguf(weights):
        checkpoint = gguf_model.read(gguf_file.open_gguf(weights), headers_only)
        checkpoint.path = weights
        return checkpoint
    config = path / files.CONFIG_NAME
    is_index = weights.name.endswith(".index.json")
    checkpoint = read_safetensors(
        files.read_json(config) if config.is_file() else {},
        files.open_shards(weights) if is_index else files.open_safetensors(weights),
        weights.parent,
    )
    checkpoint.path = path
    return checkpoint
