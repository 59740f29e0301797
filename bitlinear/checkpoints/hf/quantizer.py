"""The transformers quantizer: `from_pretrained` and `save_pretrained` for our format."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import torch
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from bitlinear.backends.base import Activations
from bitlinear.checkpoints.hf.pretrained import LoadPacked, PackOnLoad
from bitlinear.checkpoints.saving import stored_state
from bitlinear.checkpoints.storage.manifest import QUANT_METHOD, Manifest
from bitlinear.fitting import BasesChoice, GroupSizeChoice, check_format
from bitlinear.layer import BitLinear
from bitlinear.record import check_choice
from bitlinear.swap import Format, Overrides


@register_quantization_config(QUANT_METHOD)
class BitLinearConfig(QuantizationConfigMixin):
    """Makes `from_pretrained` pack a float model while it loads. The options are `convert`'s."""

    def __init__(
        self,
        bases: BasesChoice = "auto",
        group_size: GroupSizeChoice = "auto",
        activations: Activations | None = None,
        skip: str | Iterable[str] = (),
        *,
        include: str | Iterable[str] = (),
        overrides: Overrides | None = None,
    ) -> None:
        check_format(bases, group_size)
        if activations is not None:
            check_choice("activations", activations, Activations)
        self.quant_method = QUANT_METHOD  # type: ignore[assignment]
        self.bases, self.group_size, self.activations = bases, group_size, activations
        self.skip, self.include = _as_list(skip), _as_list(include)
        self.overrides = {pattern: dict(fields) for pattern, fields in (overrides or {}).items()}
        self._manifest: Manifest | None = None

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
        return {key: value for key, value in super().to_dict().items() if key != "_manifest"}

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
        if not self.pre_quantized:
            self._loading = PackOnLoad(
                model,
                Format(config.bases, config.group_size),
                config.activations or "float",
                config.skip,
                config.include,
                config.overrides,
            )
        elif config._manifest is None:
            raise ValueError("the checkpoint's quantization_config has no format_version or layers")
        else:
            files = [Path(file) for file in kwargs.get("checkpoint_files") or ()]
            self._loading = LoadPacked(model, config._manifest, files)

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return isinstance(self._loading, PackOnLoad) and self._loading.packs(param_name)

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        if isinstance(self._loading, PackOnLoad) and self._loading.packs(param_name):
            return self._loading.bytes_per_weight(param_name)
        return param.element_size()

    def get_quantize_ops(self) -> Any:
        return self._loading

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        loading, self._loading = self._loading, None
        if loading is not None:
            loading.finish()
        attach_quantizer(model)
        if not self.pre_quantized:
            model.config.quantization_config = model.hf_quantizer.quantization_config
        # While this is set, transformers refuses casts, which BitLinear takes in its stride.
        model.is_quantized = False
        return model

    def get_state_dict_and_metadata(self, model: Any) -> tuple[Mapping[str, Any], dict[str, str]]:
        tensors, manifest = stored_state(model)
        self.quantization_config = BitLinearConfig._describing(manifest)
        model.config.quantization_config = self.quantization_config
        # The tensors have their names on disk already, and transformers must not rearrange codes.
        model._weight_conversions = []
        return tensors, {}


def attach_quantizer(model: Any) -> None:
    """Leaves `model.config` alone until saving: float models may be sharing that object."""
    modules = model.named_modules(remove_duplicate=False)
    layers = {name: m.record() for name, m in modules if isinstance(m, BitLinear)}
    if layers and isinstance(getattr(model, "hf_quantizer", None), BitLinearQuantizer | None):
        config = BitLinearConfig._describing(Manifest(layers))
        model.hf_quantizer = BitLinearQuantizer(config)


def _as_list(patterns: str | Iterable[str]) -> list[str]:
    return [patterns] if isinstance(patterns, str) else list(patterns)
