"""dequantize(): back from packed modules to the model's own float layers."""

import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from bitlinear.experts import unstacked
from bitlinear.grouped import GroupedLinear
from bitlinear.packed_module import PackedModule
from bitlinear.swap.replace import install, replace_module
from bitlinear.swap.roles import unwrapped
from bitlinear.text import some_of


def dequantize(model: nn.Module) -> nn.Module:
    """Swap every packed module for the float one that it replaced, in place. Returns `model`.

    Rotations are folded into the weights, and tied weights stay tied. Float layers do not round
    their input, so a warning names any layer that had int8 activations.
    """
    inner = unwrapped(model)
    if isinstance(inner, PackedModule):
        raise TypeError("a lone layer cannot be swapped in place: wrap it in nn.Sequential")
    restore_floats(inner, lambda _: True)
    for module in inner.modules():
        _forget_quantization(module)
    return model


def restore_floats(model: nn.Module, is_wanted: Callable[[PackedModule], bool]) -> None:
    """A layer at a time, so that each packed one can be freed. The model works at every step."""
    names_of = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, PackedModule) and is_wanted(module):
            names_of[module].append(name)
    _check(names_of)
    tied: dict[torch.Tensor, nn.Parameter] = {}
    while names_of:
        layer, names = names_of.popitem()
        if isinstance(layer, GroupedLinear):
            experts = model.get_submodule(names[0].rpartition(".")[0])
            install(model, names, unstacked(layer, experts))
            continue
        restored: Any = layer.to_float()
        if layer._tied:
            restored.weight = tied.setdefault(layer.codes, restored.weight)
        replace_module(model, names, restored)


def _check(names_of: dict[PackedModule, list[str]]) -> None:
    if sharded := [names[0] for layer, names in names_of.items() if hasattr(layer, "mesh")]:
        raise ValueError(f"this rank holds only a share of {some_of(sharded)}")
    offloaded = [names[0] for layer, names in names_of.items() if layer.codes.is_meta]
    if offloaded:
        raise ValueError(f"offloaded or on the meta device, with no values: {some_of(offloaded)}")
    if rounding := [names[0] for layer, names in names_of.items() if layer.activations == "int8"]:
        warnings.warn(
            "these layers rounded their input to int8 and float layers do not, so the output "
            f"changes a little: {some_of(rounding)}",
            stacklevel=4,
        )


def _forget_quantization(module: Any) -> None:
    """So that transformers saves it as a float model."""
    vars(module).pop("resize_token_embeddings", None)
    quantizer = vars(module).get("hf_quantizer")
    if quantizer is not None and quantizer.quantization_config.quant_method == "bitlinear":
        for name in ("hf_quantizer", "is_quantized", "quantization_method"):
            vars(module).pop(name, None)
        vars(module.config).pop("quantization_config", None)
