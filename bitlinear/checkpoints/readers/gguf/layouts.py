"""Undoing what llama.cpp's converter does to a tensor."""

from dataclasses import replace

import torch

from bitlinear.checkpoints.readers.gguf.architectures import Architecture, Config
from bitlinear.checkpoints.readers.rearranging import (
    Stored,
    as_floats,
    mapped,
    minus_one,
    reshaped,
    shape_of,
    with_columns_reordered,
    with_rows_reordered,
)
from bitlinear.checkpoints.storage.manifest import about
from bitlinear.checkpoints.storage.stored import StoredTensor
from bitlinear.packing import PackedTensor

_ROPE_HEADS = {"q_proj": "num_attention_heads", "k_proj": "num_key_value_heads"}


def restored(
    name: str, key: str, item: Stored, architecture: Architecture, config: Config, rotated: bool
) -> Stored:
    """The tensor `name` of the file, as transformers holds it under `key`."""
    owner, _, role = key.removesuffix(".weight").removesuffix(".bias").rpartition(".")
    if architecture.interleaves_rope and role in _ROPE_HEADS:
        return _without_interleaving(name, item, config[_ROPE_HEADS[role]], config["head_dim"])
    if owner.endswith(".linear_attn"):
        return _linear_attention(name, role, item, config, rotated)
    # The norm inside a projection is a plain one in every architecture.
    if architecture.norms_plus_one and role.endswith("norm") and not owner.endswith("_proj"):
        return minus_one(item)
    return item


def scaled(name: str, item: Stored, scale: StoredTensor) -> Stored:
    """Apply `X.scale`, a factor on the layer's product."""
    if scale.shape != (1,):
        raise ValueError(f"the scale of {name} must be one value, got {scale.describe()}")
    if isinstance(item, StoredTensor):
        return mapped(item, lambda weight: weight * scale.read().float())

    def read(device: torch.device) -> PackedTensor:
        packed = item.read(device)
        scales = packed.scales.float() * scale.read().float().to(device)
        with about(name):
            return PackedTensor(packed.data, scales, packed.shape, packed.group_size)

    return replace(item, read=read)


def _without_interleaving(name: str, item: Stored, heads: int, head_dim: int) -> Stored:
    """llama.cpp's RoPE pairs neighbouring rows of a head; transformers', its two halves."""
    _check_length(name, item, 0, heads * (head_dim - head_dim % 2), f"{heads} heads of {head_dim}")

    def reorder(tensor: torch.Tensor, dim: int) -> torch.Tensor:
        pairs = tensor.unflatten(dim, (heads, head_dim // 2, 2))
        return pairs.transpose(dim + 1, dim + 2).flatten(dim, dim + 2)

    return with_rows_reordered(item, reorder)


def _linear_attention(name: str, role: str, item: Stored, config: Config, rotated: bool) -> Stored:
    """transformers keeps the value heads of one key head together; GGUF deals them out in turn.

    `role` is the tensor's name in transformers. A rotated out_proj is never reordered.
    """
    if role == "norm" or (role == "out_proj" and rotated):
        return item
    key_heads, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    head_dim = 1
    if role in ("in_proj_qkv", "conv1d", "in_proj_z", "out_proj"):
        head_dim = config["linear_value_head_dim"]
    # The queries and keys come first, and stay.
    start = 2 * key_heads * config["linear_key_head_dim"] * (role in ("in_proj_qkv", "conv1d"))
    axis = int(role == "out_proj")
    _check_length(name, item, axis, start + heads * head_dim, f"{start + heads * head_dim}")

    def reorder(tensor: torch.Tensor, dim: int) -> torch.Tensor:
        kept, values = tensor.tensor_split([start], dim)
        tiled = values.unflatten(dim, (heads // key_heads, key_heads, -1))
        return torch.cat([kept, tiled.transpose(dim, dim + 1).flatten(dim, dim + 2)], dim)

    if heads != key_heads and axis:
        item = with_columns_reordered(item, reorder, head_dim)
    elif heads != key_heads:
        item = with_rows_reordered(item, reorder)
    if role == "conv1d" and len(shape := shape_of(item)) == 2:
        return reshaped(as_floats(item), (shape[0], 1, shape[1]))
    return mapped(item, lambda a: _log_of_rate(name, a)) if role == "A_log" else item


def _log_of_rate(name: str, negated: torch.Tensor) -> torch.Tensor:
    if not (negated <= 0).all():
        raise ValueError(f"{name} holds -exp(A_log), so it must not be positive or NaN")
    return negated.neg().log()


def _check_length(name: str, item: Stored, axis: int, length: int, reason: str) -> None:
    shape = shape_of(item)
    if shape[axis : axis + 1] != (length,):
        raise ValueError(
            f"{name} has shape {list(shape)}, but by the metadata its "
            f"{('rows', 'columns')[axis]} are {reason}"
        )
