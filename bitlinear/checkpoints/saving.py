"""save, and the state that it and `save_pretrained` write."""

import copy
import json
import os
import re
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn

from bitlinear.checkpoints.binding.naming import Naming, split_key
from bitlinear.checkpoints.binding.skeleton import planned_dtypes
from bitlinear.checkpoints.storage import ownership
from bitlinear.checkpoints.storage.manifest import QUANT_METHOD, Manifest
from bitlinear.checkpoints.storage.staging import recover, staged
from bitlinear.checkpoints.storage.stored import cast, dtype_name
from bitlinear.checkpoints.storage.writer import FolderWriter
from bitlinear.layer import BitLinear
from bitlinear.offloading import offloading_hooks
from bitlinear.swap.roles import is_transformers_model
from bitlinear.text import some_of

_IDENTITY = re.compile(r"model_type|\w+_size|(num|n)_\w+")


def save(model: nn.Module, folder: str | os.PathLike[str], tokenizer: Any = None) -> None:
    """Write a model with BitLinear layers, and optionally its tokenizer or processor.

    A packed model already in `folder` is replaced, but only once the new one is complete.
    """
    folder = Path(folder).expanduser()
    recover(folder)
    model = getattr(model, "_orig_mod", model)  # what torch.compile wrapped
    is_successor = folder.is_dir() and _is_successor(model, folder, tokenizer)
    with staged(folder, keep_auxiliary=is_successor) as staging:
        if tokenizer is not None:
            write_tokenizer(tokenizer, staging)
        write_model(model, staging)


def write_tokenizer(tokenizer: Any, folder: Path) -> None:
    try:
        tokenizer.save_pretrained(folder)
    except Exception as error:
        # How the tokenizers library reports a full disk.
        if type(error) is not Exception:
            raise
        raise OSError(f"cannot write the tokenizer: {error}") from error


def write_model(model: Any, folder: Path, dtype: torch.dtype | None = None) -> None:
    """`dtype`, if given, is for every float tensor but the scales."""
    tensors, manifest = stored_state(model)
    config = _config_of(model) if is_transformers_model(model) else {}
    if config and dtype:
        config["dtype"] = dtype_name(dtype)
    scales = {f"{name}.scales" for name in manifest.layers}
    if config and model.can_generate():
        model.generation_config.to_json_file(folder / "generation_config.json")
    with FolderWriter(folder) as writer:
        writer.manifest = manifest
        for key, tensor in tensors.items():
            wanted = dtype if tensor.is_floating_point() and key not in scales else None
            writer.add_tensor(key, cast(tensor, wanted or tensor.dtype, key))
        writer.finish(config)


def stored_state(model: nn.Module) -> tuple[dict[str, torch.Tensor], Manifest]:
    """The model's tensors under their names on disk, each once, and the record of its layers."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
    if isinstance(model, BitLinear):
        raise TypeError("a lone layer has no name to be stored under: wrap it in nn.Sequential")
    modules = model.named_modules(remove_duplicate=False)
    layers = {name: module for name, module in modules if isinstance(module, BitLinear)}
    if not layers:
        raise ValueError(f"{type(model).__name__} has no BitLinear: call bitlinear.convert first")
    if sharded := [name for name, layer in layers.items() if hasattr(layer, "mesh")]:
        raise ValueError(
            f"this rank holds only a share of {some_of(sharded)}: save the model before it is "
            "split, or give its state dict to torch.distributed.checkpoint"
        )
    if (quantizer := getattr(model, "hf_quantizer", None)) is not None:
        method = quantizer.quantization_config.quant_method
        if method != QUANT_METHOD:
            raise ValueError(
                f"the model still has layers quantized by {getattr(method, 'value', method)!r}, "
                "and a checkpoint has one quant_method: convert them too"
            )
    naming = Naming(model)
    names = {name: naming.disk_name(name) for name in layers}
    if rearranged := [name for name, stored in names.items() if stored is None]:
        raise ValueError(
            f"transformers rearranges the weights of {some_of(rearranged)} when it loads them, "
            "which would scramble packed codes: convert the model with these layers in `skip`"
        )

    def disk_key(key: str) -> str:
        layer, part = split_key(key)
        return f"{names[layer]}.{part}" if layer in layers else naming.disk_key(key)

    manifest = Manifest({str(names[name]): layer.record() for name, layer in layers.items()})
    state = model.state_dict(keep_vars=True)
    declared_ties = getattr(model, "all_tied_weights_keys", None) or {}
    first_keys: dict[object, str] = {}
    tensors, floats = {}, {}
    for key in sorted(state, key=declared_ties.__contains__):
        if not isinstance(state[key], torch.Tensor):
            raise ValueError(f"{key} is a {type(state[key]).__name__}, and only tensors are stored")
        layer, part = split_key(key)
        identity = (id(layers[layer]), part) if layer in layers else _identity(state[key])
        first = first_keys.setdefault(identity, key)
        if first != key and layer not in layers and naming.module_key(disk_key(key)) is None:
            first = key  # rearranged on loading, so there is no stored tensor to share
        if first != key:
            manifest.shared[disk_key(key)] = disk_key(first)
        elif layer in layers:
            tensors[disk_key(key)] = _values(model, key, state[key])
        else:
            floats[key] = _values(model, key, state[key])
    sources = set(manifest.shared.values())
    tensors |= {disk_key(key): floats.pop(key) for key in list(floats) if disk_key(key) in sources}
    return naming.restore(floats) | tensors, manifest


def _identity(tensor: torch.Tensor) -> object:
    if tensor.is_meta or not tensor.numel() or tensor.layout != torch.strided:
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _values(model: nn.Module, key: str, tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_meta:
        return tensor.detach()
    owner, _, attribute = key.rpartition(".")
    for hook in offloading_hooks(getattr(model.get_submodule(owner), "_hf_hook", None)):
        return hook.weights_map[attribute].to("cpu", tensor.dtype)
    raise ValueError(f"{key} is on the meta device and has no values to save")


def _config_of(model: Any) -> dict[str, Any]:
    config = copy.deepcopy(model.config)
    vars(config).pop("quantization_config", None)
    config.architectures = [type(model).__name__]
    fields = json.loads(config.to_json_string())
    layers = [module for module in model.modules() if isinstance(module, BitLinear)]
    floats = {n: p.dtype for n, p in model.named_parameters() if p.is_floating_point()}
    dtype = next(iter(floats.values()), layers[0].weight.dtype)
    planned = planned_dtypes(model, dtype)
    if others := [n for n, own in floats.items() if own not in (dtype, planned.get(n))]:
        warnings.warn(
            f"{some_of(others)}: stored as they are, but transformers models load in one dtype, "
            f"here {dtype_name(dtype)}; load_into keeps a mixture",
            stacklevel=4,
        )
    return fields | {"dtype": dtype_name(dtype)}


def _is_successor(model: Any, folder: Path, tokenizer: Any) -> bool:
    """Whether the tokenizer and settings in `folder` are `model`'s too. Refuses others' models."""
    old = ownership.config_in(folder)
    is_same_kind = all(old.get(key) == value for key, value in _identity_of(model).items())
    has_weights = bool(ownership.weight_files(folder))
    if not ownership.holds_our_model(folder) and (has_weights or (old and not is_same_kind)):
        raise FileExistsError(
            f"{folder} holds a checkpoint that bitlinear did not write: save to another folder"
        )
    origin = getattr(model, "name_or_path", None)
    came_from_there = bool(origin) and Path(origin).resolve() == folder.resolve()
    return is_same_kind and (tokenizer is None or came_from_there or not has_weights)


def _identity_of(model: Any) -> dict[str, Any]:
    """The fields of a config that tell one architecture and size from another."""
    if not is_transformers_model(model):
        return {"model_type": None}
    fields = model.config.to_diff_dict()
    return {key: value for key, value in fields.items() if _IDENTITY.fullmatch(key)}
