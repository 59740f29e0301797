"""Our format on disk, the ternary formats of others, and transformers' loading and saving."""

from bitlinear.checkpoints.loading import load, load_into
from bitlinear.checkpoints.packer import pack_checkpoint
from bitlinear.checkpoints.readers import open_checkpoint
from bitlinear.checkpoints.readers.cortex import from_cortex
from bitlinear.checkpoints.readers.tokenizer import load_tokenizer
from bitlinear.checkpoints.saving import save
from bitlinear.checkpoints.storage.sources import locate

__all__ = [
    "from_cortex",
    "load",
    "load_into",
    "load_tokenizer",
    "locate",
    "open_checkpoint",
    "pack_checkpoint",
    "save",
]
