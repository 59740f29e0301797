"""Our format as one of diffusers' quantizers."""

from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import Any, Self

import torch
from diffusers.configuration_utils import FrozenDict
from diffusers.models.modeling_utils import ModelMixin
from diffusers.quantizers import DiffusersQuantizer, auto
from diffusers.quantizers.quantization_config import QuantizationConfigMixin

from bitlinear.checkpoints.binding.filling import fill
from bitlinear.checkpoints.binding.matching import match
from bitlinear.checkpoints.binding.naming import split_key
from bitlinear.checkpoints.binding.stored_state import apart, packed_layers
from bitlinear.checkpoints.readers import native
from bitlinear.checkpoints.saving import checked_state
from bitlinear.checkpoints.storage.manifest import QUANT_METHOD, Manifest
from bitlinear.import_hooks import wrap_method


class Method(StrEnum):
    BITLINEAR = QUANT_METHOD


class Config(QuantizationConfigMixin):
    quant_method = Method.BITLINEAR  # type: ignore[assignment]

    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], *args: Any, **kwargs: Any) -> Self:
        return cls(Manifest.from_json(config_dict))

    def to_dict(self) -> dict[str, Any]:
        return self.manifest.to_json()

    to_diff_dict = to_dict


class Quantizer(DiffusersQuantizer):
    """It fills and checks the whole model. diffusers then reads the plain floats again."""

    quantization_config: Config
    is_serializable = is_trainable = is_compileable = True
    use_keep_in_fp32_modules = True

    _files: list[Path]
    to_save: dict[str, torch.Tensor]

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        if isinstance(device_map, dict) and "disk" in device_map.values():
            raise ValueError(
                "load a packed model without 'disk', then call accelerate.disk_offload"
            )

    def maybe_update_loaded_keys(
        self, loaded_keys: list[str], checkpoint_files: list[str]
    ) -> list[str]:
        self._files = [Path(file) for file in checkpoint_files]
        return loaded_keys

    def maybe_update_state_dict(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        manifest = self.quantization_config.manifest
        shared = set(manifest.shared.values())
        return {
            key: tensor
            for key, tensor in state_dict.items()
            if key not in shared and split_key(key, manifest.layers)[0] is None
        }

    def update_missing_keys(self, model: Any, missing_keys: list[str], prefix: str) -> list[str]:
        return []  # `match` has refused any

    def get_state_dict_and_metadata(self, *args: Any, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        return vars(self).pop("to_save"), {}

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        for name, parameter in model.named_parameters():
            if not set(kwargs.get("keep_in_fp32_modules") or ()).isdisjoint(name.split(".")):
                parameter.data = parameter.data.float()
        stored = native.open_files(self._files)
        fill(
            model,
            match(model, native.read({}, self.quantization_config.manifest, stored)),
            None,
            None,
        )

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        # While this is set, diffusers refuses casts, which BitLinear takes in its stride.
        model.is_quantized = False


def register() -> None:
    auto.AUTO_QUANTIZATION_CONFIG_MAPPING[QUANT_METHOD] = Config  # type: ignore[assignment]
    auto.AUTO_QUANTIZER_MAPPING[QUANT_METHOD] = Quantizer  # type: ignore[assignment]
    wrap_method(ModelMixin, save_pretrained)


def save_pretrained(model: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Nothing has told the model that it was converted, or that it is in floats again."""
    if packed_layers(model):
        if not kwargs.get("safe_serialization", True):
            raise ValueError("a packed model is saved as safetensors only")
        tensors, manifest = checked_state(model)
        model.hf_quantizer = Quantizer(Config(manifest))
        model.hf_quantizer.to_save = apart(tensors)
        model.register_to_config(quantization_config=model.hf_quantizer.quantization_config)
    elif isinstance(model.config.get("quantization_config"), Config):
        model.hf_quantizer = None
        settings = {k: v for k, v in model.config.items() if k != "quantization_config"}
        model._internal_dict = FrozenDict(settings)
    return original(model, *args, **kwargs)
