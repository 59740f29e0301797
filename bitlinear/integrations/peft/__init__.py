"""LoRA on packed layers, through PEFT's own calls.

PEFT has no public hook that works without an extra call, so two of its private functions are
wrapped. Models without packed layers pass through them unchanged.
"""

import functools
import importlib
import warnings
from collections.abc import Callable
from typing import Any

from torch import nn

from bitlinear.import_hooks import when_imported
from bitlinear.packed_module import PackedModule


def register_with_peft() -> None:
    when_imported("peft", _register)


def _register() -> None:
    try:
        model_class = importlib.import_module("peft.tuners.lora").LoraModel
        utils: Any = importlib.import_module("peft.tuners.tuners_utils")
        create = _creating_packed_layers(model_class._create_new_module)
        expand = _counting_packed_layers(utils._maybe_include_all_linear_layers)
    except (ImportError, AttributeError) as error:
        # This runs inside the user's `import peft`, which must not fail on our account.
        warnings.warn(
            f"this version of PEFT cannot put adapters on bitlinear layers ({error}): install "
            "peft 0.22, or call bitlinear.dequantize(model) first",
            stacklevel=2,
        )
        return
    model_class._create_new_module = staticmethod(create)
    utils._maybe_include_all_linear_layers = expand


def _creating_packed_layers(create: Callable[..., nn.Module]) -> Callable[..., nn.Module]:
    @functools.wraps(create)
    def create_new_module(config: Any, adapter_name: str, target: Any, **options: Any) -> nn.Module:
        chosen_by_user = isinstance(target, tuple(getattr(config, "_custom_modules", None) or ()))
        if not isinstance(target, PackedModule) or chosen_by_user:
            return create(config, adapter_name, target, **options)
        from bitlinear.integrations.peft.lora import lora_layer  # imports PEFT

        return lora_layer(target, adapter_name, config, **options)

    return create_new_module


def _counting_packed_layers(expand: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(expand)
    def include_all_linear_layers(config: Any, model: Any) -> Any:
        targets = getattr(config, "target_modules", None)
        config = expand(config, model)
        if isinstance(targets, str) and targets.lower() == "all-linear":
            head = (
                model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
            )
            config.target_modules |= {
                name
                for name, module in model.named_modules()
                if isinstance(module, PackedModule)
                and module.record().kind == "linear"
                and module is not head
                and not name.endswith(".base_layer")
            }
        return config

    return include_all_linear_layers
