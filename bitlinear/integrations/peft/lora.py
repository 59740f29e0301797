"""PEFT's LoRA layers around packed ones. The adapter sees the input before any rotation."""

import warnings
from typing import Any

from peft.tuners import lora
from peft.tuners.tuners_utils import check_adapters_to_merge
from torch import nn

from bitlinear.packed_module import PackedModule


class _MergesIntoFloats(lora.LoraLayer):
    """Packed weights cannot take a small change, so a float layer stands in while merged."""

    base_layer: Any
    _packed: tuple[PackedModule, ...] = ()  # in a tuple, to stay out of the state dict

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        adapter_names = check_adapters_to_merge(self, adapter_names)
        if not any(name in self.r for name in adapter_names):
            return
        if isinstance(self.base_layer, PackedModule):
            self._packed = (self.base_layer,)
            self._install(self.base_layer.to_float().requires_grad_(False))
        try:
            super().merge(safe_merge, adapter_names)
        finally:
            self._restore_if_unmerged()

    def unmerge(self) -> None:
        super().unmerge()
        self._restore_if_unmerged()

    def _restore_if_unmerged(self) -> None:
        if self._packed and not self.merged:
            weight = self.base_layer.weight
            self._install(self._packed[0].to(weight.device, weight.dtype))
            self._packed = ()

    def _install(self, layer: nn.Module) -> None:
        self.base_layer = layer


class LoraBitLinear(_MergesIntoFloats, lora.Linear):
    def _install(self, layer: nn.Module) -> None:
        self.base_layer = layer
        self.fan_in_fan_out = type(layer).__name__ == "Conv1D"


class LoraBitEmbedding(_MergesIntoFloats, lora.Embedding):
    def update_layer(self, *args: Any, **options: Any) -> None:
        self.in_features, self.out_features = self.base_layer.weight.shape
        super().update_layer(*args, **options)


def lora_layer(target: PackedModule, adapter_name: str, config: Any, **options: Any) -> nn.Module:
    kind = target.record().kind
    if kind == "experts":
        raise ValueError(
            "packed experts take no LoRA adapter: leave them out of target_modules, or call "
            "bitlinear.dequantize(model) first"
        )
    start = config.init_lora_weights
    if isinstance(start, str) and start.lower().startswith(("pissa", "olora", "corda", "loftq")):
        raise ValueError(
            f"init_lora_weights={start!r} rewrites the base weights, which are packed and frozen: "
            "use the default, or call bitlinear.dequantize(model) first"
        )
    layer_class = LoraBitEmbedding if kind == "embedding" else LoraBitLinear
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Unsupported layer type")
        layer = layer_class(target, adapter_name, config=config, **options)
    layer.fan_in_fan_out = False  # a packed weight is [out, in], whatever it replaced
    return layer
