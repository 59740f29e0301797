"""What vLLM asks of a quantization method before it builds a model."""

import importlib
from typing import Any, Self

import torch
import vllm
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from bitlinear.checkpoints.storage.manifest import QUANT_METHOD as METHOD
from bitlinear.integrations.vllm.limits import check_version

_LOADER = "bitlinear.integrations.vllm.loader"


class VllmBitLinearConfig(QuantizationConfig):
    def __init__(self) -> None:
        super().__init__()
        # The loader sets this for as long as it builds a model.
        self.method_for: Any = None
        _install_loader()

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        _install_loader()  # in a worker's process

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls()

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        """transformers' BitNet form, which vLLM has no method for."""
        is_bitnet = hf_quant_cfg.get("quant_method") == "bitnet"
        return METHOD if is_bitnet and user_quant in (None, METHOD) else None

    def get_name(self) -> str:
        return METHOD

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        if self.method_for is None:
            raise ValueError(
                "bitlinear models load only with --load-format auto or safetensors, and take no "
                "draft model that shares their quantization"
            )
        return self.method_for(layer, prefix)


def _install_loader() -> None:
    """Only a process that meets one of our models gets the loader and its imports."""
    check_version(vllm.__version__)
    importlib.import_module(_LOADER)
