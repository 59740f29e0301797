"""The methods of transformers' models that must know of packed layers, and have no hook.

They are wrapped on the base class, since a layer can be put in by hand or by converting a part,
and then nothing tells the model around it. For a float model they do what they did.
"""

import copy
import importlib
from collections.abc import Callable
from typing import Any

from bitlinear.checkpoints.binding.stored_state import check_is_storable, packed_layers
from bitlinear.checkpoints.storage.manifest import QUANT_METHOD, Manifest
from bitlinear.import_hooks import wrap_method
from bitlinear.packed_module import PackedModule

QUANTIZER = "bitlinear.checkpoints.hf.quantizer"


def extend(base: Any) -> None:
    for method in (save_pretrained, num_parameters, get_memory_footprint):
        wrap_method(base, method)


def enable_save_pretrained(model: Any, manifest: Manifest | None = None) -> None:
    """Give the model our quantizer, and a config that says so."""
    ours = importlib.import_module(QUANTIZER)
    model.hf_quantizer = ours.BitLinearQuantizer(ours.describe(model, manifest))
    model.config.quantization_config = model.hf_quantizer.quantization_config


def save_pretrained(model: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    is_marked = _is_ours(getattr(model.config, "quantization_config", None))
    if getattr(model, "_hf_peft_config_loaded", False):
        pass  # only the adapter is saved
    elif packed_layers(model):
        check_is_storable(model)
        if not is_marked:
            _unshare_config(model)
        enable_save_pretrained(model)
    else:
        # Its layers are floats again, or it was built from a packed model's config.
        if _is_ours(getattr(getattr(model, "hf_quantizer", None), "quantization_config", None)):
            del model.hf_quantizer
        if is_marked:
            _unshare_config(model)
            del model.config.quantization_config
    conversions = vars(model).get("_weight_conversions")
    try:
        return original(model, *args, **kwargs)
    finally:
        if vars(model).get("_weight_conversions") is not conversions:
            model._weight_conversions = conversions


def num_parameters(
    model: Any,
    original: Callable[..., int],
    only_trainable: bool = False,
    exclude_embeddings: bool = False,
) -> int:
    count = original(model, only_trainable=only_trainable, exclude_embeddings=exclude_embeddings)
    if only_trainable:
        return count
    layers = _matrices(model)
    layers = [m for m in layers if not (exclude_embeddings and m.kind == "embedding")]
    return count + sum(layer.out_features * layer.in_features for layer in layers)


def get_memory_footprint(
    model: Any, original: Callable[..., int], return_buffers: bool = True
) -> int:
    """Codes and scales are buffers to torch, but they are the weights."""
    weights = [] if return_buffers else _matrices(model)
    return original(model, return_buffers) + sum(layer.packed.nbytes for layer in weights)


def _matrices(model: Any) -> list[PackedModule]:
    """One layer for each matrix: of a tied pair, the embedding."""
    layers = sorted(packed_layers(model).values(), key=lambda layer: layer.kind == "embedding")
    return list({id(layer.codes): layer for layer in layers}.values())


def _is_ours(quantization: Any) -> bool:
    fields = (
        quantization if isinstance(quantization, dict) else getattr(quantization, "__dict__", {})
    )
    return fields.get("quant_method") == QUANT_METHOD


def _unshare_config(model: Any) -> None:
    """Before a change that would be untrue of other models with the same config object."""
    shared, own = model.config, copy.copy(model.config)
    for module in model.modules():
        if vars(module).get("config") is shared:
            module.config = own
