"""The transformers quantizer: `from_pretrained` and `save_pretrained` for our format."""

from collections.abc import Iterable, Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any, Self

import torch
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from bitlinear.backends.base import Activations
from bitlinear.checkpoints.binding.stored_state import apart, packed_layers
from bitlinear.checkpoints.hf.pack_on_load import PackOnLoad
from bitlinear.checkpoints.hf.pretrained import LoadPacked
from bitlinear.checkpoints.saving import checked_state
from bitlinear.checkpoints.storage.folders import ROTATION_NAMES
from bitlinear.checkpoints.storage.manifest import QUANT_METHOD, Manifest
from bitlinear.fitting import BasesChoice, GroupSizeChoice
from bitlinear.swap import Overrides, Recipe, dequantize
from bitlinear.swap.recipe import Embeddings


@register_quantization_config(QUANT_METHOD)
class BitLinearConfig(QuantizationConfigMixin):
    """Makes `from_pretrained` pack a float model while it loads. The options are `convert`'s."""

    # Older pickles lack these.
    rotate = False
    embeddings: Embeddings | None = None

    def __init__(
        self,
        bases: BasesChoice = "auto",
        group_size: GroupSizeChoice = "auto",
        activations: Activations | None = None,
        skip: str | Iterable[str] = (),
        *,
        include: str | Iterable[str] = (),
        overrides: Overrides | None = None,
        rotate: bool = False,
        embeddings: Embeddings | None = None,
    ) -> None:
        self.quant_method = QUANT_METHOD  # type: ignore[assignment]
        self.bases, self.group_size, self.activations = bases, group_size, activations
        self.skip, self.include = _as_list(skip), _as_list(include)
        self.overrides = {
            pattern: dict(format) for pattern, format in dict(overrides or {}).items()
        }
        self.rotate, self.embeddings = rotate, embeddings
        self._manifest: Manifest | None = None
        self._recipe()

    def _recipe(self) -> Recipe:
        return Recipe(**{option.name: getattr(self, option.name) for option in fields(Recipe)})

    @classmethod
    def from_dict(
        cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any
    ) -> Any:
        if "format_version" in config_dict or "layers" in config_dict:
            config = cls._describing(Manifest.from_json(config_dict))
        else:
            config = cls(**{k: v for k, v in config_dict.items() if k != "quant_method"})
        return (config, kwargs) if return_unused_kwargs else config

    @classmethod
    def _describing(cls, manifest: Manifest) -> Self:
        config = cls()
        config._manifest = manifest
        return config

    def to_dict(self) -> dict[str, Any]:
        if self._manifest is not None:
            return self._manifest.to_json()
        unset = {
            "_manifest",
            *(name for name in ("rotate", "embeddings") if not getattr(self, name)),
        }
        return {key: value for key, value in super().to_dict().items() if key not in unset}

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return iter(self.to_dict().items())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BitLinearConfig) and self.to_dict() == other.to_dict()


@register_quantizer(QUANT_METHOD)
class BitLinearQuantizer(HfQuantizer):
    quantization_config: BitLinearConfig
    _loading: LoadPacked | PackOnLoad | None = None

    @property
    def is_trainable(self) -> bool:
        return True  # adapters and the float parameters

    @property
    def is_compileable(self) -> bool:
        return True

    def is_serializable(self) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        config = self.quantization_config
        files = [Path(file) for file in kwargs.get("checkpoint_files") or ()]
        if not self.pre_quantized:
            _check_is_plain(files)
            self._loading = PackOnLoad(model, config._recipe())
        elif config._manifest is None:
            raise ValueError("the checkpoint's quantization_config has no format_version or layers")
        else:
            self._loading = LoadPacked(model, config._manifest, files)

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return isinstance(self._loading, PackOnLoad) and self._loading.packs(param_name)

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        if isinstance(self._loading, PackOnLoad) and self._loading.packs(param_name):
            return self._loading.bytes_per_weight(param_name, param.element_size())
        return param.element_size()

    def get_quantize_ops(self) -> Any:
        return self._loading

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        loading, self._loading = self._loading, None
        if loading is not None:
            loading.finish()
        if not self.pre_quantized:
            model.config.quantization_config = self.quantization_config = describe(model)
        # While this is set, transformers refuses casts, which BitLinear takes in its stride.
        model.is_quantized = False
        return model

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        return dequantize(model)

    def get_state_dict_and_metadata(self, model: Any) -> tuple[Any, dict[str, str]]:
        if getattr(model, "_hf_peft_config_loaded", False):
            return None, {}  # only the adapter is saved
        tensors, manifest = checked_state(model)
        self.quantization_config = BitLinearConfig._describing(manifest)
        model.config.quantization_config = self.quantization_config
        # The tensors have their names on disk already, and transformers must not rearrange codes.
        model._weight_conversions = []
        return apart(tensors), {}


def describe(model: Any, manifest: Manifest | None = None) -> BitLinearConfig:
    records = {name: layer.record() for name, layer in packed_layers(model).items()}
    return BitLinearConfig._describing(manifest or Manifest(records))


def _check_is_plain(files: list[Path]) -> None:
    """transformers would take weights in a rotated basis for the model's own."""
    for name in ROTATION_NAMES:
        if files and (files[0].parent / name).exists():
            raise ValueError(
                f"{name} says that these weights are rotated, which from_pretrained ignores: "
                "open them with bitlinear.load, or `bitlinear pack` them first"
            )


def _as_list(patterns: str | Iterable[str]) -> list[str]:
    return [patterns] if isinstance(patterns, str) else list(patterns)
