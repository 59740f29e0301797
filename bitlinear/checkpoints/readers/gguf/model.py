"""GGUF files of the llama, qwen3 and BitNet architectures, as transformers models."""

import re
import warnings
from dataclasses import replace

import torch

from bitlinear.checkpoints.readers.gguf.config import ARCHITECTURES, build_config
from bitlinear.checkpoints.readers.gguf.tensors import TensorReader, UnsupportedType
from bitlinear.checkpoints.readers.llama_family import complete_config
from bitlinear.checkpoints.storage.gguf_file import GgufFile
from bitlinear.checkpoints.storage.manifest import about
from bitlinear.checkpoints.storage.stored import CPU, Checkpoint, StoredLayer, StoredTensor
from bitlinear.packing import PackedTensor
from bitlinear.text import some_of

Stored = StoredTensor | StoredLayer

_TOP_NAMES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_BLOCK_NAMES = {
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_sub_norm": "self_attn.attn_sub_norm",
    "attn_norm": "input_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_sub_norm": "mlp.ffn_sub_norm",
    "ffn_norm": "post_attention_layernorm",
}
_ROTATED_HEADS = {"q_proj": "num_attention_heads", "k_proj": "num_key_value_heads"}
_NAME = re.compile(r"(?:blk\.([0-9]{1,6})\.)?(\w+)\.(weight|bias)")


def read(file: GgufFile, headers_only: bool) -> Checkpoint:
    architecture = file.get("general.architecture", str)
    checkpoint = Checkpoint(f"GGUF ({architecture})", {}, {}, exhaustive=True)
    checkpoint.refusals = _refusals(file, architecture)
    reader = TensorReader(file)
    stored: dict[str, Stored] = {}
    for name, info in file.tensors.items():
        try:
            stored[name] = reader.open(info)
        except UnsupportedType as error:
            checkpoint.refusals.append(str(error))
    if not checkpoint.refusals:
        factors = stored.pop("rope_freqs.weight", None)
        rope_factors = None if factors is None or headers_only else _as_floats(factors).read()
        checkpoint.config = build_config(file, architecture, rope_factors)
        stored = _translated(stored, checkpoint, ARCHITECTURES[architecture].interleaves_rotary)
    for key, item in stored.items():
        if isinstance(item, StoredLayer):
            checkpoint.layers[key.removesuffix(".weight")] = item
        else:
            checkpoint.tensors[key] = item
    if not checkpoint.refusals:
        complete_config(checkpoint)
    dense = [key for key in checkpoint.tensors if key.endswith("_proj.weight")]
    if dense and checkpoint.layers:
        warnings.warn(f"not of a ternary type, so left in floats: {some_of(dense)}", stacklevel=2)
    return checkpoint


def _refusals(file: GgufFile, architecture: str | None) -> list[str]:
    reasons = []
    if rotation := [key for key in file.metadata if key.startswith("prism.hadamard.")]:
        first = next(
            (
                name
                for name in file.tensors
                if name.startswith("blk.") and len(file.tensors[name].shape) == 2
            ),
            "its weights",
        )
        reasons.append(
            f"{rotation[0]} says that {first} and the others are stored in a rotated basis, "
            "and are wrong unless their inputs are rotated too"
        )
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


def _translated(
    stored: dict[str, Stored], checkpoint: Checkpoint, interleaved: bool
) -> dict[str, Stored]:
    translated = {}
    for name, item in stored.items():
        if name.endswith(".scale") and name.removesuffix("scale") + "weight" in stored:
            continue
        key = _transformers_key(name)
        if key is None or key in translated:
            checkpoint.refusals.append(f"{name} is a tensor whose role we don't know")
            continue
        if scale := stored.get(name.removesuffix("weight") + "scale"):
            item = _scaled(name, item, _as_floats(scale))
        module = key.split(".")[-2]
        if interleaved and module in _ROTATED_HEADS:
            heads, head_dim = (checkpoint.config[k] for k in (_ROTATED_HEADS[module], "head_dim"))
            item = _without_interleaving(name, item, heads, head_dim)
        is_linear = key.endswith(("_proj.weight", "lm_head.weight"))
        translated[key] = item if is_linear else _as_floats(item)
    return translated


def _transformers_key(name: str) -> str | None:
    if (parts := _NAME.fullmatch(name)) is None:
        return None
    block, role, part = parts.groups()
    if block is None:
        return f"{_TOP_NAMES[role]}.{part}" if role in _TOP_NAMES else None
    return f"model.layers.{block}.{_BLOCK_NAMES[role]}.{part}" if role in _BLOCK_NAMES else None


def _as_floats(item: Stored) -> StoredTensor:
    if isinstance(item, StoredTensor):
        return item
    # Each value is a scale or zero, so the scales' dtype holds it exactly.
    dtype = torch.float32 if item.record.group_size == "matrix" else torch.float16
    return StoredTensor(item.record.shape, dtype, item.nbytes, lambda: item.read(CPU).unpack(dtype))


def _scaled(name: str, item: Stored, scale: StoredTensor) -> Stored:
    """Apply `X.scale`, a factor on the layer's product."""
    if scale.shape != (1,):
        raise ValueError(f"the scale of {name} must be one value, got {scale.describe()}")
    if isinstance(item, StoredTensor):
        return StoredTensor(
            item.shape,
            torch.float32,
            item.nbytes,
            lambda: item.read().float() * scale.read().float(),
        )

    def read(device: torch.device) -> PackedTensor:
        packed = item.read(device)
        scales = packed.scales.float() * scale.read().float()
        with about(name):
            return PackedTensor(packed.data, scales, packed.shape, packed.group_size)

    return replace(item, read=read)


def _without_interleaving(name: str, item: Stored, heads: int, head_dim: int) -> Stored:
    """llama.cpp rotates neighbouring rows of a head together; transformers, its two halves."""
    rows = item.shape[0] if isinstance(item, StoredTensor) else item.record.shape[0]
    if rows != heads * head_dim or head_dim % 2:
        raise ValueError(
            f"{name} has {rows} rows, but the metadata gives {heads} heads of {head_dim}"
        )

    def reorder(tensor: torch.Tensor, dim: int) -> torch.Tensor:
        pairs = tensor.unflatten(dim, (heads, head_dim // 2, 2))
        return pairs.transpose(dim + 1, dim + 2).flatten(dim, dim + 2)

    if isinstance(item, StoredTensor):
        return StoredTensor(item.shape, item.dtype, item.nbytes, lambda: reorder(item.read(), 0))

    def read(device: torch.device) -> PackedTensor:
        packed = item.read(device)
        scales = packed.scales if packed.group_size == "matrix" else reorder(packed.scales, 1)
        return PackedTensor(reorder(packed.data, 1), scales, packed.shape, packed.group_size)

    return replace(item, read=read)
