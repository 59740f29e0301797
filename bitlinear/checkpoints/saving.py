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

from bitlinear.checkpoints.binding.matching import match
from bitlinear.checkpoints.binding.skeleton import build_skeleton, planned_dtypes
from bitlinear.checkpoints.binding.stored_state import packed_layers, stored_state, without_wrappers
from bitlinear.checkpoints.binding.targets import CONTAINERS
from bitlinear.checkpoints.readers import native
from bitlinear.checkpoints.storage import ownership
from bitlinear.checkpoints.storage.files import GENERATION_NAME
from bitlinear.checkpoints.storage.manifest import Manifest
from bitlinear.checkpoints.storage.staging import read_whole, recover, staged
from bitlinear.checkpoints.storage.stored import Checkpoint, StoredTensor, cast, dtype_name
from bitlinear.checkpoints.storage.writer import FolderWriter
from bitlinear.experts import BitExperts
from bitlinear.packed_module import PackedModule
from bitlinear.swap.roles import is_transformers_model, unwrapped
from bitlinear.text import some_of

_IDENTITY = re.compile(r"model_type|\w+_size|(num|n)_\w+")


def save(model: nn.Module, folder: str | os.PathLike[str], tokenizer: Any = None) -> None:
    """Write a model with BitLinear layers, and optionally its tokenizer or processor.

    A packed model already in `folder` is replaced, but only once the new one is complete.
    """
    folder = Path(folder).expanduser()
    recover(folder)
    model = unwrapped(model)
    is_successor = folder.is_dir() and read_whole(
        folder, lambda: _is_successor(model, folder, tokenizer)
    )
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
    tensors, manifest = checked_state(model)
    config = _config_of(model) if is_transformers_model(model) else {}
    if config and dtype:
        config["dtype"] = dtype_name(dtype)
    scales = {f"{name}.scales" for name in manifest.layers}
    if config and model.can_generate():
        model.generation_config.to_json_file(folder / GENERATION_NAME)
    with FolderWriter(folder) as writer:
        writer.manifest = manifest
        for key, tensor in tensors.items():
            wanted = dtype if tensor.is_floating_point() and key not in scales else None
            writer.add_tensor(key, cast(tensor, wanted or tensor.dtype, key))
        writer.finish(config)


def checked_state(model: nn.Module) -> tuple[dict[str, torch.Tensor], Manifest]:
    """What to store. Refuses a transformers model that would not load as it is now."""
    with without_wrappers(model) as inner:
        _undo_rescaling(inner)
        rebuilt = _rebuilt(inner) if is_transformers_model(inner) else None
        tensors, manifest = stored_state(inner, rebuilt)
        checkpoint = native.read(
            {}, manifest, {k: StoredTensor.holding(t) for k, t in tensors.items()}
        )
        if rebuilt is not None:
            try:
                match(rebuilt, checkpoint)
                _check_same_modules(inner, rebuilt)
            except ValueError as error:
                raise ValueError(
                    f"this {type(inner).__name__} is not the one that its config describes, and "
                    f"would not load again: {error}. Correct the config, or save "
                    "nn.Sequential(model) and open that with bitlinear.load_into"
                ) from None
        return tensors, manifest


def _rebuilt(model: Any) -> nn.Module | None:
    """The model as a loader will build it. None for a user's class that only they can build."""
    tensors = {
        key: StoredTensor.holding(t) for key, t in model.state_dict().items() if torch.is_tensor(t)
    }
    checkpoint = Checkpoint("", _config_fields(model), tensors)
    if model.can_generate():
        checkpoint.generation = model.generation_config.to_diff_dict()
    try:
        return build_skeleton(checkpoint)
    except ValueError:
        if _is_stock(model):
            raise
        return None


def _check_same_modules(model: nn.Module, rebuilt: nn.Module) -> None:
    """Differences that the tensors' names and shapes do not show."""
    own = dict(model.named_modules(remove_duplicate=False))
    for name, fresh in rebuilt.named_modules(remove_duplicate=False):
        module, place = own.get(name), name or "the model"
        if module is None:
            raise ValueError(f"it has no {place}")
        if isinstance(module, PackedModule | BitExperts):
            continue
        if not _computes_alike(module, fresh):
            raise ValueError(f"{place} is a {type(module).__name__}, not a {type(fresh).__name__}")
        for part, value in (module._modules | module._parameters).items():
            is_used = isinstance(fresh, CONTAINERS) or hasattr(fresh, part)
            is_added = value is not None and getattr(fresh, part, None) is None
            if is_added and is_used and part != "mask_token":
                raise ValueError(f"{part} was added to {place}")


def _computes_alike(module: nn.Module, fresh: nn.Module) -> bool:
    pair = (module, fresh)
    if all(isinstance(m, nn.Dropout | nn.Identity) for m in pair):
        return True
    # Some models have a class for each implementation of attention.
    if all(_is_stock(m) and "Attention" in type(m).__name__ for m in pair):
        return True
    # By name, because a notebook may have defined the class anew.
    return len({(type(m).forward.__module__, type(m).forward.__qualname__) for m in pair}) == 1


def _is_stock(module: nn.Module) -> bool:
    return type(module).__module__.startswith("transformers.")


def _undo_rescaling(model: nn.Module) -> None:
    """RWKV divides some weights in place for inference, and would do so again after loading."""
    for module in model.modules():
        if getattr(module, "layers_are_rescaled", False):
            training, module.training = module.training, True
            module._rescale_layers()  # type: ignore[operator]
            module.training = training


def _config_fields(model: Any) -> dict[str, Any]:
    config = copy.deepcopy(model.config)
    vars(config).pop("quantization_config", None)
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    return json.loads(config.to_json_string())


def _config_of(model: Any) -> dict[str, Any]:
    layers = list(packed_layers(model).values())
    floats = {n: p.dtype for n, p in model.named_parameters() if p.is_floating_point()}
    dtype = next(iter(floats.values()), layers[0].weight.dtype)
    planned = planned_dtypes(model, dtype)
    if others := [n for n, own in floats.items() if own not in (dtype, planned.get(n))]:
        warnings.warn(
            f"{some_of(others)}: stored as they are, but transformers models load in one dtype, "
            f"here {dtype_name(dtype)}; load_into keeps a mixture",
            stacklevel=4,
        )
    return _config_fields(model) | {"dtype": dtype_name(dtype)}


def _is_successor(model: Any, folder: Path, tokenizer: Any) -> bool:
    """Whether the tokenizer and settings in `folder` are `model`'s too. Refuses others' models."""
    old = ownership.config_in(folder)
    is_same_kind = all(old.get(key) == value for key, value in _identity_of(model).items())
    has_weights = bool(ownership.weight_files(folder))
    if not ownership.holds_our_model(folder) and (has_weights or (old and not is_same_kind)):
        raise FileExistsError(
            f"{folder} holds a checkpoint that bitlinear did not write: save to another folder"
        )
    origin = getattr(model, "name_or_path", None) or ""
    came_from_there = bool(origin) and Path(origin).resolve() == folder.resolve()
    return came_from_there or (is_same_kind and (tokenizer is None or not has_weights))


def _identity_of(model: Any) -> dict[str, Any]:
    """The fields of a config that tell one architecture and size from another."""
    if not is_transformers_model(model):
        return {"model_type": None}
    fields = model.config.to_diff_dict()
    return {key: value for key, value in fields.items() if _IDENTITY.fullmatch(key)}
