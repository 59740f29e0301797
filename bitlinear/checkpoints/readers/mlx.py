"""MLX's affine quantization at 2 bits, `w = code * scale + bias`, where that is exactly ternary."""

import math
import re
from functools import partial
from typing import Any

import torch

from bitlinear.checkpoints.readers.bonsai import recommended_sampling
from bitlinear.checkpoints.readers.experts import add_experts
from bitlinear.checkpoints.readers.rearranging import Stored, minus_one, reshaped
from bitlinear.checkpoints.readers.rotation import choice
from bitlinear.checkpoints.storage.manifest import about
from bitlinear.checkpoints.storage.stored import Checkpoint, StoredLayer, StoredTensor, dtype_name
from bitlinear.fitting import coarsen
from bitlinear.packing import FLOAT_DTYPES, GROUP_MULTIPLE, PackedTensor, from_offset_codes
from bitlinear.record import LayerRecord

ROTATED_TYPE = "prism_hadamard_qwen35"

_CODES_PER_WORD = 16
_QWEN35_TYPES = ("qwen3_5", "qwen3_5_text", ROTATED_TYPE)
_ROTATION_KEYS = (
    "modules",
    "schema_version",
    "tensor_namespace",
    "gdn_activation_layout",
    "hadamard_config",
)
_NAMESPACES = ("mlx-lm-text", "mlx-vlm-qwen3_5")
_OUTSIDE_THE_DECODER = re.compile(r"vision_tower\.|model\.visual\.|(.*\.)?mtp\.")
_EMBEDDING = re.compile(r"(.*\.)?(embed_tokens|tok_embeddings|word_embeddings|wte)")


def settings_in(config: dict[str, Any], quantization: dict[str, Any]) -> dict[str, Any] | None:
    """MLX writes its settings as `quantization`, and may repeat them with no quant_method."""
    found = config.get("quantization") or ({} if "quant_method" in quantization else quantization)
    return found if isinstance(found, dict) and {"bits", "group_size"} <= found.keys() else None


def read(
    config: dict[str, Any], settings: dict[str, Any], tensors: dict[str, StoredTensor]
) -> Checkpoint:
    kept = {key: value for key, value in config.items() if key != "quantization"}
    checkpoint = Checkpoint("MLX affine", kept, dict(tensors), exhaustive=True)
    if config.get("model_type") in _QWEN35_TYPES:
        _keep_qwen35_decoder(checkpoint)
        settings = {_decoder_name(name): value for name, value in settings.items()}
    own_settings = {name: own for name, own in settings.items() if isinstance(own, dict)}
    stacks: dict[str, Stored] = {}
    experts = 0
    for key, codes in list(checkpoint.tensors.items()):
        if codes.dtype != torch.uint32 or not key.endswith(".weight"):
            continue
        name = key.removesuffix(".weight")
        layer = _take_layer(checkpoint, name, settings | own_settings.get(name, {}))
        if layer is not None and len(codes.shape) == 3:
            stacks[name.replace(".switch_mlp.", ".experts.")], experts = layer, codes.shape[0]
        elif layer is not None:
            checkpoint.layers[name] = layer
    add_experts(checkpoint, stacks, experts)
    if config.get("model_type") == ROTATED_TYPE and not checkpoint.refusals:
        with about("config.json"):
            _rotate(checkpoint, config)
        checkpoint.config |= recommended_sampling(checkpoint.config, rotated=True)
    return checkpoint


def _take_layer(checkpoint: Checkpoint, name: str, settings: dict[str, Any]) -> StoredLayer | None:
    bits, group, mode = settings["bits"], settings["group_size"], settings.get("mode", "affine")
    if (bits, mode) != (2, "affine"):
        checkpoint.refusals.append(
            f"{name} has MLX's {mode} quantization with bits={bits!r}, which is not ternary"
        )
        return None
    if type(group) is not int or group < 1 or group % GROUP_MULTIPLE:
        checkpoint.refusals.append(
            f"{name} has MLX's group_size={group!r}, and ours are multiples of {GROUP_MULTIPLE}"
        )
        return None
    keys = [f"{name}.{part}" for part in ("weight", "scales", "biases")]
    if missing := [key for key in keys if key not in checkpoint.tensors]:
        raise ValueError(f"the tensor {missing[0]} is missing")
    codes, scales, biases = parts = [checkpoint.tensors.pop(key) for key in keys]
    if len(codes.shape) not in (2, 3):
        raise ValueError(f"{keys[0]} is {codes.describe()}, but must be [out, in / 16]")
    width = codes.shape[-1] * _CODES_PER_WORD
    expected = (*codes.shape[:-1], width // group)
    for key, part in zip(keys[1:], parts[1:], strict=True):
        if part.shape != expected or width % group or part.dtype not in FLOAT_DTYPES:
            raise ValueError(
                f"{key} is {part.describe()}, but {keys[0]} is {codes.describe()}, which with "
                f"bits=2 and group_size={group} needs float {list(expected)}"
            )
    # MLX computes in the dtype of the scales, whatever the original's config says.
    checkpoint.config["dtype"] = dtype_name(scales.dtype)
    shape = (math.prod(codes.shape[:-1]), width)
    record = LayerRecord(
        shape, 1, group, kind="embedding" if _EMBEDDING.fullmatch(name) else "linear"
    )
    read_layer = partial(_read_layer, name, record, codes, scales, biases)
    return StoredLayer(record, "MLX 2-bit", sum(part.nbytes for part in parts), read_layer)


def _read_layer(
    name: str,
    record: LayerRecord,
    codes: StoredTensor,
    scales: StoredTensor,
    biases: StoredTensor,
    device: torch.device,
) -> PackedTensor:
    rows = record.shape[0]
    factors = scales.read().to(device).view(1, rows, -1)
    with about(f"{name} is 2-bit MLX, but not ternary"):
        if not (biases.read().to(device).view_as(factors) == -factors).all():
            raise ValueError(f"{name}.biases is not the negative of {name}.scales")
        data = from_offset_codes(codes.read().view(torch.uint8).to(device)).view(1, rows, -1)
    with about(name):
        return coarsen(PackedTensor(data, factors, record.shape, record.group_size))


def _decoder_name(name: str) -> str:
    return re.sub(r"^(model\.)?language_model\.", r"\1", name)


def _keep_qwen35_decoder(checkpoint: Checkpoint) -> None:
    """The language model alone, without the vision tower and the draft block."""
    config = checkpoint.config
    text = config.get("text_config") or {k: v for k, v in config.items() if k not in _ROTATION_KEYS}
    if not isinstance(text, dict):
        raise ValueError(f"config.json: text_config must be a JSON object, got {text!r:.60}")
    tensors = {
        _decoder_name(key): tensor
        for key, tensor in checkpoint.tensors.items()
        if not _OUTSIDE_THE_DECODER.match(key)
    }
    # MLX's converter turns the convolutions and adds 1 to the norms, in one step.
    turned = [
        key for key, t in tensors.items() if key.endswith("conv1d.weight") and t.shape[2:] == (1,)
    ]
    for key in turned:
        tensors[key] = reshaped(tensors[key], (tensors[key].shape[0], 1, tensors[key].shape[1]))
    for key in tensors if turned else ():
        if key.endswith("norm.weight") and ".linear_attn." not in key:
            tensors[key] = minus_one(tensors[key])
    checkpoint.tensors = tensors
    checkpoint.config = {
        **text,
        **{
            key: config[key]
            for key in config
            if key.endswith("os_token_id") and config[key] is not None
        },
        "architectures": ["Qwen3_5ForCausalLM"],
        "model_type": "qwen3_5_text",
        "tie_word_embeddings": "lm_head.weight" not in tensors
        and text.get("tie_word_embeddings", config.get("tie_word_embeddings", True)),
    }


def _rotate(checkpoint: Checkpoint, config: dict[str, Any]) -> None:
    choice(config, "schema_version", (1, 2), 2)
    choice(config, "tensor_namespace", _NAMESPACES, _NAMESPACES[0])
    choice(config, "gdn_activation_layout", ("grouped",), "grouped")
    modules = config.get("modules")
    if not modules or not isinstance(modules, list) or set(map(type, modules)) != {dict}:
        raise ValueError("modules must list the packed modules, as JSON objects")
    # Each module has its own copy of the signs. Equal ones become one, to rotate an input once.
    shared: dict[bytes, StoredTensor] = {}
    for module in modules:
        name, block = _decoder_name(str(module.get("path"))), module.get("block")
        if _OUTSIDE_THE_DECODER.match(name):
            continue
        if module.get("embedding", False) != bool(_EMBEDDING.fullmatch(name)):
            raise ValueError(f"modules: embedding is {module.get('embedding')!r:.60} for {name}")
        if block == 0:
            continue
        if (signs := checkpoint.tensors.pop(f"{name}.signs", None)) is None:
            raise ValueError(f"modules says that {name} is rotated, but {name}.signs is missing")
        values = signs.read().float().numpy().tobytes()
        checkpoint.rotate(name, block, shared.setdefault(values, signs))
