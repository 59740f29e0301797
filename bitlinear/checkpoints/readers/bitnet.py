"""transformers' `quant_method: "bitnet"`, the 1bitLLM models before it, and bitnet-embedding."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from bitlinear.checkpoints.binding.guessing import guess_layers
from bitlinear.checkpoints.binding.naming import Naming
from bitlinear.checkpoints.binding.skeleton import UnknownArchitecture, build_skeleton
from bitlinear.checkpoints.storage.stored import MODEL_DTYPES, Checkpoint, StoredLayer, StoredTensor
from bitlinear.fitting import pack_exact
from bitlinear.fitting.measure import check_weight
from bitlinear.packing import PackedTensor
from bitlinear.record import LayerRecord
from bitlinear.swap.bitnet import from_master_weight, from_packed_rows, from_unpacked_trits
from bitlinear.transforms import InputRMSNorm

_CHOICES = {
    "linear_class": ("bitlinear", "autobitlinear"),
    "quantization_mode": ("offline", "online"),
    "use_rms_norm": (False, True),
}
_OTHER_KEYS = {"quant_method", "modules_to_not_convert", "rms_norm_eps"}
_INPUT_NORM = ".norm.weight"
_EMBEDDING_CLASSES = {"qwen3": "Qwen3Model", "gemma3_text": "Gemma3TextModel"}
_1BITLLM_NORMS = {
    ".self_attn.inner_attn_ln.": ".self_attn.attn_sub_norm.",
    ".mlp.ffn_layernorm.": ".mlp.ffn_sub_norm.",
}


def read(
    config: dict[str, Any], quantization: dict[str, Any], tensors: dict[str, StoredTensor]
) -> Checkpoint:
    settings = {key: quantization.get(key, choices[0]) for key, choices in _CHOICES.items()}
    for key, value in settings.items():
        if value not in _CHOICES[key]:
            raise ValueError(
                f"quantization_config: {key} must be one of {_CHOICES[key]}, got {value!r}"
            )
    for key in quantization.keys() - _CHOICES.keys() - _OTHER_KEYS:
        if quantization[key] is not None:
            raise ValueError(f"quantization_config sets {key}, which transformers' bitnet lacks")
    # The class `bitlinear` ignores the mode.
    divides = settings["linear_class"] == "bitlinear"
    online = not divides and settings["quantization_mode"] == "online"
    kind = "bitlinear" if divides else f"autobitlinear, {settings['quantization_mode']}"
    checkpoint = Checkpoint(f"transformers bitnet ({kind})", config, dict(tensors), exhaustive=True)
    norm = None
    if settings["use_rms_norm"]:
        norm = InputRMSNorm(0, quantization.get("rms_norm_eps", 1e-6)).describe()

    names = _converted_layers(checkpoint, quantization.get("modules_to_not_convert"), online)
    if not online:
        names += [
            key.removesuffix(".weight_scale") for key in tensors if key.endswith(".weight_scale")
        ]
    for name in dict.fromkeys(names):
        _take_layer(checkpoint, name, norm, online, divides)
    return checkpoint


def is_1bitllm(config: dict[str, Any], tensors: dict[str, StoredTensor]) -> bool:
    return config.get("architectures") == ["BitnetForCausalLM"] and any(
        ".inner_attn_ln." in key for key in tensors
    )


def read_1bitllm(config: dict[str, Any], tensors: dict[str, StoredTensor]) -> Checkpoint:
    """Master weights for the online rule, in a model that is BitNet but for names and defaults."""
    for key, expected in (("weight_bits", 1), ("input_bits", 8)):
        if config.get(key, expected) != expected:
            raise ValueError(f"config.json: {key} is {config[key]!r}, and BitNet has {expected}")
    defaults = {
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000.0,
        "num_key_value_heads": None,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    config = defaults | config | {"architectures": ["BitNetForCausalLM"], "model_type": "bitnet"}
    config.pop("auto_map", None)
    for old, new in _1BITLLM_NORMS.items():
        tensors = {key.replace(old, new): tensor for key, tensor in tensors.items()}
    quantization = {"linear_class": "autobitlinear", "quantization_mode": "online"}
    checkpoint = read(config, quantization, tensors)
    checkpoint.format = "1bitLLM bitnet (online)"
    return checkpoint


def has_input_norms(config: dict[str, Any], tensors: dict[str, StoredTensor]) -> bool:
    return str(config.get("model_type")) in _EMBEDDING_CLASSES and any(
        key.endswith(f"_proj{_INPUT_NORM}") for key in tensors
    )


def take_input_norms(checkpoint: Checkpoint) -> None:
    """bitnet-embedding: each projection normalises its input, which is then rounded to int8."""
    config, tensors = checkpoint.config, checkpoint.tensors
    if not has_input_norms(config, tensors):
        return
    norm = InputRMSNorm(0, config.get("rms_norm_eps", 1e-6)).describe()
    for key in [key for key in tensors if key.endswith(f"_proj{_INPUT_NORM}")]:
        name = key.removesuffix(_INPUT_NORM)
        layer = checkpoint.layers.get(name) or _master_layer(name, _take(tensors, f"{name}.weight"))
        record = replace(layer.record, activations="int8", input_transform=norm)
        checkpoint.layers[name] = replace(layer, record=record)
        tensors[f"{name}.input_transform.weight"] = tensors.pop(key)
    if "lm_head.weight" not in tensors and "lm_head" not in checkpoint.layers:
        config["architectures"] = [_EMBEDDING_CLASSES[config["model_type"]]]
    config.pop("auto_map", None)


def _master_layer(name: str, weight: StoredTensor) -> StoredLayer:
    if len(weight.shape) != 2 or weight.dtype not in MODEL_DTYPES.values():
        raise ValueError(f"{name}.weight is {weight.describe()}, but must be float [out, in]")

    def read(device: torch.device) -> PackedTensor:
        values = weight.read().to(device)
        check_weight(values, f"{name}.weight")
        # The rule would shrink a matrix that has been through it already.
        return pack_exact(values, range(1, 2), "matrix") or from_master_weight(values, name)

    record = LayerRecord((weight.shape[0], weight.shape[1]), 1, "matrix")
    return StoredLayer(record, "master weights", weight.nbytes, read)


def _converted_layers(checkpoint: Checkpoint, patterns: Any, online: bool) -> list[str]:
    """The layers that transformers would make ternary, by their names on disk."""
    if patterns is not None and not (
        isinstance(patterns, list) and all(isinstance(pattern, str) for pattern in patterns)
    ):
        raise ValueError(f"modules_to_not_convert must be a list of names, got {patterns!r}")
    try:
        model = build_skeleton(checkpoint)
    except (UnknownArchitecture, ImportError):
        packed = [key for key, t in checkpoint.tensors.items() if t.dtype == torch.uint8]
        names = guess_layers(checkpoint.tensors).layers if online else []
        names += [key.removesuffix(".weight") for key in packed if key.endswith(".weight")]
        return [name for name in names if not _is_excluded(name, patterns or [])]
    from transformers.quantizers.base import get_keys_to_not_convert

    patterns = get_keys_to_not_convert(model) if patterns is None else patterns
    patterns = [*patterns, *(model._keep_in_fp32_modules or ())]
    naming = Naming(model)
    stored = {naming.module_key(key): key for key in checkpoint.tensors}
    names = []
    for name, module in model.named_modules():
        if not isinstance(module, nn.Linear) or _is_excluded(name, patterns):
            continue
        key = stored.get(f"{name}.weight")
        tied_to = stored.get(model.all_tied_weights_keys.get(f"{name}.weight", ""))
        if online and tied_to:
            # A ternary head over a float embedding: the two no longer hold the same values.
            key = key or f"{name}.weight"
            checkpoint.tensors.setdefault(key, checkpoint.tensors[tied_to])
            checkpoint.config["tie_word_embeddings"] = False
        is_head = module is model.get_output_embeddings()
        if key and (online or not is_head or checkpoint.tensors[key].dtype == torch.uint8):
            names.append(key.removesuffix(".weight"))
    return names


def _is_excluded(name: str, patterns: list[str]) -> bool:
    """An entry is a suffix, or a regular expression for the name up to a dot."""
    ends = [index for index, character in enumerate(f"{name}.") if character == "."]
    starts = [name[: end + with_dot] for end in ends for with_dot in (0, 1)]
    try:
        return any(
            name.endswith(pattern) or any(re.fullmatch(pattern, start) for start in starts)
            for pattern in patterns
        )
    except re.error as error:
        raise ValueError(
            f"modules_to_not_convert: {error.pattern!r} is not valid: {error}"
        ) from error


def _take_layer(
    checkpoint: Checkpoint, name: str, norm: dict[str, Any] | None, online: bool, divides: bool
) -> None:
    tensors = checkpoint.tensors
    weight = _take(tensors, f"{name}.weight")
    is_packed = weight.dtype == torch.uint8
    needed = "float [out, in]" if online else "uint8 [out / 4, in]"
    is_float = weight.dtype in MODEL_DTYPES.values()
    if len(weight.shape) != 2 or (online and not is_float) or (divides and not is_packed):
        raise ValueError(
            f"{name}.weight is {weight.describe()}, but {checkpoint.format} needs {needed}"
        )
    shape = (weight.shape[0] * (4 if is_packed else 1), weight.shape[1])

    read: Callable[[torch.device], PackedTensor]
    nbytes = weight.nbytes
    if online:
        encoding, read = "master weights", lambda _: from_master_weight(weight.read(), name)
    else:
        scale = _take(tensors, f"{name}.weight_scale")
        if scale.shape not in ((), (1,), (1, 1)) or scale.dtype not in MODEL_DTYPES.values():
            raise ValueError(f"{name}.weight_scale must be one float, got {scale.describe()}")
        nbytes += scale.nbytes
        encoding = "4 rows a byte" if is_packed else "unpacked trits"
        read = partial(_read_offline, name, weight, scale, divides)
        bias = tensors.get(f"{name}.bias")
        if bias is not None and not divides:
            # This class scales its bias too.
            scaled = partial(_read_scaled, bias, scale)
            tensors[f"{name}.bias"] = StoredTensor(bias.shape, torch.float32, bias.nbytes, scaled)
    if norm is not None:
        tensors[f"{name}.input_transform.weight"] = _take(tensors, f"{name}.rms_norm.weight")
    record = LayerRecord(shape, 1, "matrix", "int8", norm)
    checkpoint.layers[name] = StoredLayer(record, encoding, nbytes, read)


def _take(tensors: dict[str, StoredTensor], key: str) -> StoredTensor:
    if key not in tensors:
        raise ValueError(f"the tensor {key} is missing")
    return tensors.pop(key)


def _read_offline(
    name: str, weight: StoredTensor, scale: StoredTensor, divides: bool, device: torch.device
) -> PackedTensor:
    factor = scale.read().float()
    if not factor.isfinite().all():
        raise ValueError(f"{name}.weight_scale is NaN or Inf")
    decode = from_packed_rows if weight.dtype == torch.uint8 else from_unpacked_trits
    return decode(weight.read(), 1 / factor if divides else factor, name)


def _read_scaled(bias: StoredTensor, scale: StoredTensor) -> torch.Tensor:
    return bias.read().float() * scale.read().float().view(())
