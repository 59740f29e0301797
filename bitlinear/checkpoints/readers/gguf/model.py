"""A GGUF file as a Checkpoint."""

import re
import warnings
from dataclasses import replace

import torch

from bitlinear.checkpoints.readers import bitnet
from bitlinear.checkpoints.readers.experts import add_experts
from bitlinear.checkpoints.readers.gguf import layouts, rope
from bitlinear.checkpoints.readers.gguf.architectures import ARCHITECTURES, TOP_NAMES, Architecture
from bitlinear.checkpoints.readers.gguf.config import build_config, model_blocks
from bitlinear.checkpoints.readers.gguf.rotation import PREFIX, Rotation, is_rotated, read_rotation
from bitlinear.checkpoints.readers.gguf.settings import Settings
from bitlinear.checkpoints.readers.gguf.tensors import TensorReader, UnsupportedType, is_ternary
from bitlinear.checkpoints.readers.llama_family import complete_config
from bitlinear.checkpoints.readers.rearranging import (
    Stored,
    as_floats,
    is_int8,
    minus_one,
)
from bitlinear.checkpoints.readers.rotation import rotate_by_width
from bitlinear.checkpoints.storage.gguf_file import GgufFile
from bitlinear.checkpoints.storage.manifest import about
from bitlinear.checkpoints.storage.stored import Checkpoint, StoredTensor
from bitlinear.text import some_of

_NAME = re.compile(r"(?:blk\.([0-9]{1,6})\.)?(.+)", re.DOTALL)
_ROPE_HEADS = {"q_proj": "num_attention_heads", "k_proj": "num_key_value_heads"}
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_UNSUPPORTED = ("prism.", "adapter.", "tokenizer.ggml.suppress_tokens")
_PROJECTION = re.compile(r".*(_proj|in_proj_\w+)\.weight")


def read(file: GgufFile, headers_only: bool) -> Checkpoint:
    name = file.get("general.architecture", str)
    checkpoint = Checkpoint(f"GGUF ({name})", {}, {}, exhaustive=True)
    checkpoint.refusals = _refusals(file, name)
    settings, drafts = Settings(file, name), range(0)
    if not checkpoint.refusals:
        drafts = range(len(model_blocks(settings)), settings.count("block_count"))
    reader = TensorReader(file)
    stored: dict[str, Stored] = {}
    for info in file.tensors.values():
        try:
            item = reader.open(info)
        except UnsupportedType as error:
            checkpoint.refusals += [str(error)] * (_block_of(info.name) not in drafts)
        else:
            stored[info.name] = item
    rotation = None
    try:
        rotation = read_rotation(file) if is_rotated(file) else None
    except ValueError as error:
        checkpoint.refusals.append(f"its weights are stored in a rotated basis, and {error}")
    if checkpoint.refusals:
        _add(checkpoint, stored)
        return checkpoint

    stored = {key: item for key, item in stored.items() if _block_of(key) not in drafts}
    architecture = ARCHITECTURES[name]
    checkpoint.config = build_config(settings, architecture, _rope_factors(stored, headers_only))
    checkpoint.refusals += [f"it sets {key}, which is not supported" for key in settings.unread()]
    rotated = [key for key in rotation.names if _block_of(key) not in drafts] if rotation else []
    _add(checkpoint, _translated(file, stored, checkpoint, architecture, rotated))
    complete_config(checkpoint)
    bitnet.take_input_norms(checkpoint)
    if rotation is not None:
        with about(f"{file.path}: {PREFIX}weight_names"):
            _rotate(checkpoint, architecture, rotation, rotated)
    dense = [key for key in checkpoint.tensors if key.endswith(("_proj", "_proj.weight"))]
    if dense and checkpoint.layers:
        warnings.warn(f"not of a ternary type, so left in floats: {some_of(dense)}", stacklevel=2)
    return checkpoint


def _refusals(file: GgufFile, architecture: str | None) -> list[str]:
    reasons = [
        f"it sets {key}, which is not supported"
        for key in file.metadata
        if key.startswith(_UNSUPPORTED) and not key.startswith(PREFIX)
    ]
    layout = file.get(f"{architecture}.tensor_data_layout", str, "")
    if layout.lower().startswith("i2_s"):
        reasons.append(
            f"its tensor_data_layout is {layout!r}, a variant of I2_S that we cannot read"
        )
    if file.get("split.count", int, 1) > 1:
        reasons.append("it is one part of a split file: join them with `llama-gguf-split --merge`")
    if architecture not in ARCHITECTURES:
        reasons.append(f"its architecture is {architecture!r}, not one of {list(ARCHITECTURES)}")
    return reasons


def _block_of(name: str) -> int:
    """-1 for a tensor outside the blocks."""
    parts = _NAME.fullmatch(name)
    return int(parts[1] or -1) if parts else -1


def _rope_factors(stored: dict[str, Stored], headers_only: bool) -> dict[str, torch.Tensor]:
    names = [name for name in (rope.FREQUENCIES, *rope.LONG_AND_SHORT) if name in stored]
    found = {name: as_floats(stored.pop(name)) for name in names}
    return {
        name: torch.ones(item.shape[-1:], device="cpu") if headers_only else item.read()
        for name, item in found.items()
    }


def _transformers_key(name: str, architecture: Architecture) -> str | None:
    if (parts := _NAME.fullmatch(name)) is None:
        return None
    block, rest = parts.groups()
    prefix, names = (
        ("", TOP_NAMES) if block is None else (f"model.layers.{block}.", architecture.block_names)
    )
    role, _, part = rest.partition(".")
    if rest in ("ssm_a", "ssm_dt.bias"):
        return prefix + names[rest] if rest in names else None
    if role.endswith("_norm_in") and role.removesuffix("_norm_in") in names:
        role, part = role.removesuffix("_norm_in"), f"norm.{part}"
    is_known = role in names and part in ("weight", "bias", "norm.weight")
    return f"{prefix}{names[role]}.{part}" if is_known else None


def _translated(
    file: GgufFile,
    stored: dict[str, Stored],
    checkpoint: Checkpoint,
    architecture: Architecture,
    rotated: list[str],
) -> dict[str, Stored]:
    config, translated = checkpoint.config, {}
    # Otherwise the values decide whether it is a ternary model, and it is read as floats.
    is_packed = any(is_ternary(info) for info in file.tensors.values() if info.name[:4] == "blk.")
    for name, item in stored.items():
        if name.endswith(".scale") and name.removesuffix("scale") + "weight" in stored:
            continue
        key = _transformers_key(name, architecture)
        if key is None or key in translated:
            checkpoint.refusals.append(f"{name} is a tensor whose role we don't know")
            continue
        scale = stored.get(name.removesuffix("weight") + "scale")
        if key in (_EMBEDDING, _HEAD):
            stays_packed = is_packed and not (scale and is_int8(item))
        else:
            stays_packed = bool(_PROJECTION.fullmatch(key)) and not is_int8(item)
        item = item if stays_packed else as_floats(item)
        if scale:
            item = layouts.scaled(name, item, as_floats(scale))
        module = key.removesuffix(".weight").removesuffix(".bias")
        owner, _, role = module.rpartition(".")
        if architecture.interleaves_rope and role in _ROPE_HEADS:
            heads = config[_ROPE_HEADS[role]]
            item = layouts.without_interleaving(name, item, heads, config["head_dim"])
        elif owner.endswith(".linear_attn"):
            item = layouts.linear_attention(name, role, item, config, name in rotated)
        elif architecture.norms_plus_one and role.endswith("norm") and not owner.endswith("_proj"):
            item = minus_one(item)
        elif owner.endswith(".experts") and file.tensors[name].shape[:-2] != (
            config["num_experts"],
        ):
            raise ValueError(f"{name} does not hold the {config['num_experts']} experts declared")
        translated[key] = item
    return translated


def _add(checkpoint: Checkpoint, stored: dict[str, Stored]) -> None:
    stacks = {}
    for key, item in stored.items():
        name = key.removesuffix(".weight")
        if ".mlp.experts." in key:
            stacks[name] = item
        elif isinstance(item, StoredTensor):
            checkpoint.tensors[key] = item
        elif key == _EMBEDDING:
            checkpoint.layers[name] = replace(item, record=replace(item.record, kind="embedding"))
        else:
            checkpoint.layers[name] = item
    add_experts(checkpoint, stacks, checkpoint.config.get("num_experts", 0))


def _rotate(
    checkpoint: Checkpoint, architecture: Architecture, rotation: Rotation, names: list[str]
) -> None:
    config = checkpoint.config
    is_tiled = config.get("linear_num_key_heads") != config.get("linear_num_value_heads")
    for name in names:
        key = _transformers_key(name, architecture) or ""
        with about(name):
            if not (key in (_EMBEDDING, _HEAD) or _PROJECTION.fullmatch(key)) or ".experts." in key:
                raise ValueError("it is not a linear layer that can be rotated")
            if key.endswith("out_proj.weight") and is_tiled and not rotation.grouped_value_heads:
                raise ValueError(
                    f"without {PREFIX}gdn_v_grouped its columns are in llama.cpp's order of heads, "
                    "and a rotation keeps them from being put back"
                )
            module = key.removesuffix(".weight")
            rotate_by_width(checkpoint, module, rotation.block_size, rotation.signs)
