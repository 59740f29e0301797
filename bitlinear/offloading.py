"""Making accelerate's hooks offload a module's packed weight.

Left alone they would keep it on the GPU, as they do any buffer, or else look for the codes under
their attribute name, which is not their name in a state dict.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn


def offloading_hooks(hook: Any) -> list[Any]:
    """Those of a module's `_hf_hook`, which may be a chain of several, that offload weights."""
    if hasattr(hook, "hooks"):
        return [found for part in hook.hooks for found in offloading_hooks(part)]
    return [hook] if getattr(hook, "offload", False) is True else []


def offload_packed_weight(layer: nn.Module, hook: Any) -> None:
    """Call when `hook` has been put on `layer`."""
    for part in offloading_hooks(hook):
        if not isinstance(part.weights_map, _PackedWeights):
            part.weights_map = _PackedWeights(part.weights_map, layer)
        part.offload_buffers = True
        for name, buffer in layer.named_buffers(recurse=False):
            if name not in layer._non_persistent_buffers_set:  # such as an embedding's scale
                setattr(layer, name, buffer.to("meta"))


class _PackedWeights(Mapping[str, torch.Tensor]):
    """A hook's store of one layer's tensors, with the codes as both `codes` and `weight`."""

    def __init__(self, weights: Mapping[str, torch.Tensor], layer: nn.Module) -> None:
        if isinstance(weights, dict):
            # A hook that made its own store left the buffers out.
            buffers = layer.named_buffers(recurse=False)
            weights = {name: b.cpu() for name, b in buffers if not b.is_meta} | weights
        self._weights = weights
        self._codes_name = "codes" if "codes" in weights else "weight"

    def __getitem__(self, name: str) -> torch.Tensor:
        return self._weights[self._codes_name if name in ("codes", "weight") else name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._weights)

    def __len__(self) -> int:
        return len(self._weights)
