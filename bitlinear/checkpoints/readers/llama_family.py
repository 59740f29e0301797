"""What the formats without a transformers config need in order to become a Llama-like model."""

import torch

from bitlinear.architectures import ATTENTION, MLP
from bitlinear.checkpoints.storage.stored import Checkpoint, StoredTensor

_PROJECTIONS = {
    setting: [f"{half.name}.{layer}" for layer in (*half.inputs, half.output)]
    for setting, half in (("attention_bias", ATTENTION), ("mlp_bias", MLP))
}


def complete_config(checkpoint: Checkpoint) -> None:
    """Set what only the tensors show: whether the head is tied, and which blocks have biases."""
    tensors, config = checkpoint.tensors, checkpoint.config
    shapes = {name: layer.record.shape[0] for name, layer in checkpoint.layers.items()}
    shapes |= {key.removesuffix(".weight"): t.shape[0] for key, t in tensors.items() if t.shape}
    config["tie_word_embeddings"] = "lm_head" not in shapes
    for setting, suffixes in _PROJECTIONS.items():
        names = [name for name in shapes if name.endswith(tuple(suffixes))]
        if any(f"{name}.bias" in tensors for name in names):
            # transformers gives a bias to all projections of a block, or to none.
            config[setting] = True
            for name in names:
                zeros = StoredTensor.holding(torch.zeros(shapes[name], device="cpu"))
                tensors.setdefault(f"{name}.bias", zeros)
