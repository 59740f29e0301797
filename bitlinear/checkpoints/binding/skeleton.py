"""The transformers model that a checkpoint's config describes, with no values in it."""

import copy
import gc
import inspect
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from bitlinear.checkpoints.storage.extras import require
from bitlinear.checkpoints.storage.files import CONFIG_NAME, GENERATION_NAME
from bitlinear.checkpoints.storage.stored import Checkpoint
from bitlinear.swap.roles import is_transformers_model
from bitlinear.text import some_of

# Each of these can name code to fetch and run.
_CODE_SETTING = re.compile(r"auto_map|custom_pipelines|_?(attn|experts)_implementation\w*")
_LAYER_COUNT = re.compile(r"(num|n)_(\w+_)?layers?|(en|de)coder_layers")
_FEW_LAYERS = 256


class UnknownArchitecture(ValueError):
    """The checkpoint does not name a model that transformers has."""


@contextmanager
def _without_collections() -> Iterator[None]:
    """Importing a model's code makes so many objects that collecting is a quarter of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_collections()
def build_skeleton(checkpoint: Checkpoint, dtype: torch.dtype | None = None) -> Any:
    """The model on the meta device. Only classes that this process already has are used."""
    model_class, config_class = _classes(checkpoint)
    from transformers.initialization import meta_device_safe_creation_ops

    dtype = dtype or checkpoint.dtype
    most_layers = max(_FEW_LAYERS, len(checkpoint.tensors) + len(checkpoint.layers))
    fields = _vetted(checkpoint.config, most_layers)
    try:
        config = config_class.from_dict(config_class._decode_special_floats(fields))
        with torch.device("meta"), meta_device_safe_creation_ops():
            model = model_class._from_config(config, dtype=dtype)
            if _lacks_pooler(checkpoint, model):
                model = model_class._from_config(config, dtype=dtype, add_pooling_layer=False)
    except ImportError:
        raise
    except Exception as error:
        # A bad value shows up as whatever the model's constructor happens to trip on.
        reason = " ".join(str(error).split())
        raise ValueError(
            f"the config does not describe a valid {model_class.__name__} "
            f"({type(error).__name__}: {reason})"
        ) from error
    for name, wide in planned_dtypes(model, dtype).items():
        parameter = model.get_parameter(name)
        parameter.data = parameter.data.to(wide)
    if model.can_generate():
        model.generation_config = _generation_config(model, checkpoint)
    return model


def planned_dtypes(model: Any, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """The parameters that a model keeps in float32, because they overflow in `dtype`."""
    plan = model._get_dtype_plan(dtype)
    return {
        name: wide
        for name, parameter in model.named_parameters()
        for pattern, wide in plan.items()
        if parameter.is_floating_point() and re.search(pattern.replace("*", ".*"), name)
    }


def compute_unstored(model: nn.Module, names: list[str], device: torch.device) -> None:
    """Give values to meta tensors that no checkpoint holds, such as rotary frequencies."""
    if not names:
        return
    slots = [(model.get_submodule(n.rpartition(".")[0]), n.rpartition(".")[2]) for n in names]
    originals = [getattr(owner, attribute) for owner, attribute in slots]
    # transformers' initialisers pass over what carries this mark.
    for tensor in (*model.parameters(), *model.buffers()):
        tensor._is_hf_initialized = True  # type: ignore[attr-defined]
    for (owner, attribute), original in zip(slots, originals, strict=True):
        blank = torch.full_like(original, _blank_value(original.dtype), device=device)
        if isinstance(original, nn.Parameter):
            blank = nn.Parameter(blank, original.requires_grad)
        setattr(owner, attribute, blank)
    owners = {owner for owner, _ in slots}
    with torch.no_grad():
        for author, module in _with_authors(model, None):
            if not owners.isdisjoint(module.modules()):
                author._init_weights(module)

    authored = {module for _, module in _with_authors(model, None)}
    unset = [
        name
        for name, (owner, attribute) in zip(names, slots, strict=True)
        if owner not in authored or _is_blank(getattr(owner, attribute))
    ]
    if unset:
        for (owner, attribute), original in zip(slots, originals, strict=True):
            setattr(owner, attribute, original)
        raise ValueError(
            f"{some_of(unset)}: on the meta device and not in the state dict, so no checkpoint "
            "has the values. Create such buffers on a real device, or make them persistent"
        )


def _lacks_pooler(checkpoint: Checkpoint, model: Any) -> bool:
    """Whether the model was built without the pooler that it has by default."""
    return (
        "add_pooling_layer" in inspect.signature(type(model).__init__).parameters
        and any("pooler" in name for name, _ in model.named_parameters())
        and not any("pooler" in name for name in (*checkpoint.tensors, *checkpoint.layers))
    )


def _generation_config(model: Any, checkpoint: Checkpoint) -> Any:
    """Older models have their settings in config.json, and the model's config drops those."""
    kind = type(model.generation_config)
    try:
        if checkpoint.generation is not None:
            return kind.from_dict(checkpoint.generation)
        known = kind().to_dict()
        legacy = {k: v for k, v in checkpoint.config.items() if k in known and v is not None}
        return kind.from_model_config(model.config.to_dict() | legacy)
    except (TypeError, ValueError) as error:
        name = CONFIG_NAME if checkpoint.generation is None else GENERATION_NAME
        raise ValueError(f"the generation settings in {name} are not valid: {error}") from error


def _blank_value(dtype: torch.dtype) -> float:
    if dtype.is_floating_point or dtype.is_complex:
        return torch.nan
    return False if dtype == torch.bool else torch.iinfo(dtype).max


def _is_blank(tensor: torch.Tensor) -> bool:
    if tensor.dtype == torch.bool:
        return False
    return bool((tensor.isnan() | (tensor == _blank_value(tensor.dtype))).any())


def _with_authors(module: nn.Module, author: Any) -> Iterator[tuple[Any, nn.Module]]:
    """Each module inside a transformers model, with the nearest such model around it."""
    author = module if is_transformers_model(module) else author
    for child in module.children():
        yield from _with_authors(child, author)
    if author is not None:
        yield author, module


def _classes(checkpoint: Checkpoint) -> tuple[Any, Any]:
    model_type = checkpoint.config.get("model_type")
    if not model_type or not isinstance(model_type, str):
        raise UnknownArchitecture("it has no config.json with a model_type")
    transformers = require("transformers", f"building a {model_type} model from its config")
    names = checkpoint.config.get("architectures") or _likely_classes(checkpoint, model_type)
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ValueError(f"config.json: architectures must be a list of names, got {names!r}")
    for name in names:
        if model_type in transformers.CONFIG_MAPPING:
            found = getattr(transformers, name, None)
            if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
                return found, transformers.CONFIG_MAPPING[model_type]
        for found in _subclasses(transformers.PreTrainedModel):
            own_type = getattr(found.config_class, "model_type", None)
            if (found.__name__, own_type) == (name, model_type):
                return found, found.config_class
    raise UnknownArchitecture(
        f"transformers {transformers.__version__} has no {names[0] if names else 'model'} "
        f"of type {model_type!r}, and code in a checkpoint is never run"
    )


def _likely_classes(checkpoint: Checkpoint, model_type: str) -> list[str]:
    """For a config with no `architectures`: a language model if it can be, else the base."""
    from transformers.models.auto import modeling_auto

    base = modeling_auto.MODEL_MAPPING_NAMES.get(model_type)
    causal = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type)
    has_head = any(
        key.startswith(("lm_head.", "model.", "transformer."))
        for key in (*checkpoint.tensors, *checkpoint.layers)
    )
    chosen = causal if causal and has_head else base
    return [chosen] if isinstance(chosen, str) else list(chosen or ())


def _subclasses(cls: Any) -> Iterator[Any]:
    for subclass in reversed(cls.__subclasses__()):
        yield subclass
        yield from _subclasses(subclass)


def _vetted(config: dict[str, Any], most_layers: int) -> dict[str, Any]:
    fields = {}
    for key, value in config.items():
        if _LAYER_COUNT.fullmatch(key) and isinstance(value, int) and value > most_layers:
            raise ValueError(f"the config's {key} is {value:,}, more than the checkpoint can hold")
        if not _CODE_SETTING.fullmatch(key):
            is_nested = isinstance(value, dict) and key.endswith("config")
            fields[key] = _vetted(value, most_layers) if is_nested else copy.deepcopy(value)
    return fields
