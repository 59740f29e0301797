"""Telling a model's heads, routers and embeddings from its ordinary layers."""

import re
from contextlib import suppress
from typing import Any

from torch import nn

from bitlinear.layer import PackedLinear
from bitlinear.swap.candidates import linear_kind

_HEAD_NAMES = {"lm_head", "head", "output_head", "classifier", "score", "qa_outputs"}
_ROUTER = re.compile(r"routers?($|_)|gating_?net(work)?$|(top_?[k\d]|moe\w*?)_?gat(e|ing)$", re.I)
_GATE = re.compile(r"(^|_)(gate|gating|switch|rout(e|ing))($|_(?!proj|up))|^w_?g$", re.I)
_LISTS = (nn.ModuleList, nn.ModuleDict)
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "n_experts")


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside torch.compile, DataParallel and DistributedDataParallel."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
    is_parallel = isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel)
    if is_parallel or is_compiled_module(model):
        return unwrapped(next(model.children()))
    return model


def is_compiled_module(module: nn.Module) -> bool:
    # By name, so that asking does not import the compiler.
    return any(cls.__module__ == "torch._dynamo.eval_frame" for cls in type(module).__mro__)


def is_transformers_model(module: object) -> bool:
    # By name, so that asking does not import transformers.
    return any(
        (cls.__module__, cls.__name__) == ("transformers.modeling_utils", "PreTrainedModel")
        for cls in type(module).__mro__
    )


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, PackedLinear) or linear_kind(module) is not None


def output_heads(model: nn.Module) -> set[nn.Module]:
    """What transformers calls output embeddings, and the last layer of a child named as a head."""
    heads = set(asked(model, "get_output_embeddings"))
    for owner in model.modules():
        is_top = owner is unwrapped(model) or hasattr(type(owner), "get_output_embeddings")
        for name, child in owner.named_children():
            if name == "lm_head" or (is_top and name in _HEAD_NAMES):
                heads.update([module for module in child.modules() if is_linear(module)][-1:])
    return heads


def token_embeddings(model: nn.Module) -> set[nn.Module]:
    """What transformers calls input embeddings, and in other models every nn.Embedding."""
    if any(map(is_transformers_model, model.modules())):
        found = asked(model, "get_input_embeddings")
    else:
        found = list(model.modules())
    return {module for module in found if isinstance(module, nn.Embedding)}


def routers(model: nn.Module) -> set[nn.Module]:
    """The linear layers that choose among experts, where a small error picks another expert.

    One is named as a router, or is inside a module that is, or has one output for each of the
    experts beside it.
    """
    found = set()
    for owner in model.modules():
        counts, holders = _expert_counts(owner), _expert_holders(owner)
        for name, child in owner.named_children():
            is_named = _ROUTER.search(name) or _ROUTER.search(type(child).__name__)
            if not (is_named or counts or holders) or child in holders or _has_experts(child):
                continue
            inside: list[Any] = [module for module in child.modules() if is_linear(module)]
            scores = bool(inside) and getattr(inside[-1], "out_features", None) in counts
            is_gate = _GATE.search(name) and (holders or scores)
            if is_named or is_gate or (holders and scores and "expert" not in name):
                found.update(inside)
    return found


def _expert_holders(owner: nn.Module) -> list[nn.Module]:
    return [
        child
        for name, child in owner.named_children()
        if name.lower().endswith("experts") or ("expert" in name and isinstance(child, _LISTS))
    ]


def _has_experts(module: nn.Module) -> bool:
    return any(map(_expert_holders, module.modules()))


def _expert_counts(owner: nn.Module) -> set[int]:
    """What `owner` says, and the lengths of its lists and of its stacks of matrices."""
    modules = (owner, *_expert_holders(owner))
    stated = [getattr(module, name, None) for module in modules for name in _EXPERT_COUNTS]
    weights = [p for module in modules for p in module.parameters(recurse=False)]
    stacks = [p for p in weights if not nn.parameter.is_lazy(p) and p.dim() == 3 and len(p) > 1]
    lists = [child for child in owner.children() if isinstance(child, _LISTS)]
    return {count for count in stated if isinstance(count, int)} | set(map(len, lists + stacks))


def asked(model: nn.Module, getter: str) -> list[nn.Module]:
    """What the modules that have this method of transformers' answer."""
    found = []
    for owner in model.modules():
        if hasattr(type(owner), getter):
            with suppress(NotImplementedError, AttributeError):
                found.append(getattr(owner, getter)())
    return [module for module in found if isinstance(module, nn.Module)]
