"""What about a model rules out every fast path, and whether a model has changed."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from bitlinear.backends.decoder import Unsupported
from bitlinear.packed_module import PackedModule

CHANGING_ROPE_TYPES = ("dynamic", "longrope")
_PLAIN_TENSORS = (torch.Tensor, nn.Parameter)
# What transformers' loop calls around each forward pass, and ours does not.
_STEP_METHODS = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation")

# Attributes of modules that a description or a captured graph has baked in.
_WATCHED = (
    *("_settings", "training", "variance_epsilon", "eps", "scaling", "attention_scaling"),
    *("top_k", "norm_topk_prob", "residual_multiplier", "embedding_multiplier", "rope_type"),
    *("_disable_adapters", "_active_adapter"),
)
_WATCHED_IN_CONFIG = ("num_hidden_layers", "logits_scaling", "is_causal")


def text_config(model: Any) -> Any:
    config = model.config
    return config.get_text_config(decoder=True) if config.sub_configs else config


def packed_modules(model: nn.Module) -> Iterator[PackedModule]:
    return (module for module in model.modules() if isinstance(module, PackedModule))


def is_packed(model: nn.Module) -> bool:
    return next(packed_modules(model), None) is not None


def check_modules(model: nn.Module) -> None:
    """Refuse a model whose forward pass has to run in Python for every token."""
    for name, module in model.named_modules():
        hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
        # transformers leaves hooks of its own behind once it has been asked for hidden states.
        homes = [getattr(hook, "__module__", None) or "" for hook in hooks]
        if "forward" in vars(module) or not all(home.startswith("transformers.") for home in homes):
            raise Unsupported(f"{name or 'the model'} has hooks, such as those of offloading")
        if type(module).__module__.startswith("peft."):
            raise Unsupported("the model has PEFT adapters")
        if type(module).__module__.startswith("bitlinear.parallel."):
            raise Unsupported("the model is split over ranks")
        for key, tensor in (module._parameters | module._buffers).items():
            if tensor is not None and type(tensor) not in _PLAIN_TENSORS:
                raise Unsupported(f"{name}.{key} is a {type(tensor).__name__}")
        if isinstance(module, PackedModule) and module.backend == "fallback":
            raise Unsupported(f'{name} has backend="fallback"')
        if module.training and any(
            map(vars(module).get, ("attention_dropout", "p", "jitter_noise"))
        ):
            raise Unsupported("the model is in training mode, with dropout")


def check_methods(model: Any) -> None:
    """PEFT's prompt tuning, for one, adds no module and replaces these for the time of a call."""
    for name in _STEP_METHODS:
        method = getattr(model, name)
        owner, home = getattr(method, "__self__", None), getattr(method, "__module__", None) or ""
        if "peft" in (home.partition(".")[0], type(model).__module__.partition(".")[0]):
            raise Unsupported("the model has PEFT adapters")
        if owner is not model or not home.startswith("transformers."):
            raise Unsupported(f"the model has a {name} of its own")


def check_ropes(model: nn.Module, positions: int) -> None:
    """Some types of RoPE change their angles once the sequence passes a length."""
    for module in model.modules():
        kinds = vars(module).get("rope_type")
        for kind in kinds.values() if isinstance(kinds, dict) else [kinds]:
            if kind in CHANGING_ROPE_TYPES and positions > _fixed_length(module.config, kind):
                raise Unsupported(f"rope type {kind!r} changes with the length")


def _fixed_length(config: Any, kind: str) -> int:
    if kind == "dynamic":
        return int(config.max_position_embeddings)
    return int(config.rope_parameters.get("original_max_position_embeddings", 0))


def fingerprint(model: nn.Module) -> list[object]:
    """Differs once the model computes something else, unless only its values changed in place."""
    config = text_config(model)
    marks: list[object] = [getattr(config, name, None) for name in _WATCHED_IN_CONFIG]
    modules: list[Any] = [model]
    for module in modules:  # a third of the time that named_modules and named_parameters take
        if module is None:
            continue
        own = module.__dict__
        modules += own["_modules"].values()
        hooks = len(own["_forward_hooks"]) + len(own["_forward_pre_hooks"]) + ("forward" in own)
        marks += (type(module), hooks, *map(own.get, _WATCHED))
        for tensor in (*own["_parameters"].values(), *own["_buffers"].values()):
            if type(tensor) in _PLAIN_TENSORS:
                marks += (tensor.data_ptr(), tensor.shape, tensor.dtype)
        # Layers whose signs were equal share one record of them.
        if (signs := own["_buffers"].get("signs")) is not None and not signs.is_inference():
            marks.append(signs._version)
        if "inv_freq" in own["_buffers"]:  # the decoder keeps a table of the angles
            marks += map(_contents, own["_buffers"].values())
    return marks


def _contents(tensor: torch.Tensor | None) -> object:
    """A GPU is not waited for, so there the count of edits stands for the values."""
    if tensor is None or tensor.is_cpu:
        return tensor if tensor is None else tensor.tolist()
    return None if tensor.is_inference() else tensor._version
