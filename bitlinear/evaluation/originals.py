"""A checkpoint's model as it is before packing."""

from typing import Any

import torch

from bitlinear.checkpoints import load_tokenizer
from bitlinear.checkpoints.binding.filling import fill
from bitlinear.checkpoints.binding.matching import match
from bitlinear.checkpoints.binding.skeleton import UnknownArchitecture, build_skeleton
from bitlinear.checkpoints.storage.files import read_json
from bitlinear.checkpoints.storage.sources import Source
from bitlinear.checkpoints.storage.stored import Checkpoint


def load_as_stored(checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype | None) -> Any:
    """Float weights stay floats, even if ternary. Packed ones become BitLinear layers."""
    try:
        model = build_skeleton(checkpoint, dtype)
    except UnknownArchitecture as error:
        raise ValueError(
            f"this needs to run the model in {checkpoint.path}, but cannot build it: {error}"
        ) from None
    settings = checkpoint.path / "generation_config.json"
    if model.can_generate() and settings.is_file():
        model.generation_config = type(model.generation_config).from_dict(read_json(settings))
    fill(model, match(model, checkpoint), device, None)
    return model.eval()


def tokenizer_if_any(source: Source) -> Any:
    try:
        return load_tokenizer(source)
    except ValueError as error:
        if "has no tokenizer" in str(error):
            return None
        raise
