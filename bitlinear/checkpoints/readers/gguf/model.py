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
from bitlinear.checkpoints.readers.rearranging import Stored, as_floats, is_int8
from bitlinear.checkpoints.readers.rotation import rotate_by_width
from bitlinear.checkpoints.storage.gguf_file import GgufFile
from bitlinear.checkpoints.storage.manifest import about
from bitlinear.checkpoints.storage.stored import Checkpoint, StoredTensor
from bitlinear.text import some_of

_NAME = re.compile(r"(?:blk\.([0-9]{1,6})\.)?(.+)", re.DOTALL)
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_UNSUPPORTED = ("prism.", "adapter.", "tokenizer.ggml.suppress_tokens")
_PROJECTION = re.compile(r".*(_proj|in_proj_\w+)\.weight")
_USUALLY_TERNARY = re.compile(r".*(_proj|in_proj_qkv|in_proj_z)(\.weight)?")


def read(file: GgufFile, headers_only: bool) -> Checkpoint:
    name = file.get("general.architecture", str)
    checkpoint = Checkpoint(f"GGUF ({name})", {}, {}, exhaustive=True)
    checkpoint.refusals = _refusals(file, name)
    settings, drafts = Settings(file, name), range(0)
    if not checkpoint.refusals:
        drafts = range(len(model_blocks(settings)), settings.count("block_count"))
    stored = _open_tensors(file, drafts, checkpoint.refusals)
    rotation = None
    try:
        rotation = read_rotation(file) if is_rotated(file) else None
    except ValueError as error:
        checkpoint.refusals.append(f"its weights are stored in a rotated basis, and {error}")
    if checkpoint.refusals:
        _add(checkpoint, stored)
        return checkpoint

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
    dense = [key for key in checkpoint.tensors if _USUALLY_TERNARY.fullmatch(key)]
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


def _open_tensors(file: GgufFile, drafts: range, refusals: list[str]) -> dict[str, Stored]:
    reader, stored = TensorReader(file), {}
    for name, info in file.tensors.items():
        try:
            if _block_of(name) not in drafts:
                stored[name] = reader.open(info)
        except UnsupportedType as error:
            refusals.append(str(error))
    return stored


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
    # With no ternary type in its blocks it is read as floats, whose values say if it is ternary.
    is_packed = any(is_ternary(file.tensors[name]) for name in stored if _block_of(name) >= 0)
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
        if ".experts." in key and file.tensors[name].shape[:-2] != (config["num_experts"],):
            raise ValueError(f"{name} does not hold the {config['num_experts']} experts declared")
        translated[key] = layouts.restored(name, key, item, architecture, config, name in rotated)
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
