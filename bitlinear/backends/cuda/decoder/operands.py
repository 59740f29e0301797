"""The decoder's records in the terms of the kernels."""

from collections.abc import Sequence

import torch

from bitlinear.backends.base import Problem
from bitlinear.backends.cuda.products import address
from bitlinear.backends.cuda.variants import Tiled
from bitlinear.backends.decoder import Linear, Norm

GATES = {None: 0, "silu": 1, "relu2": 2}  # enum Gate in kernels/decoder/math.cuh
_MOST_NARROW_FEATURES = 256


def format_of(layer: Linear, dtype: torch.dtype) -> Problem | None:
    """What packed layers must share to share a kernel; None for a float layer."""
    weight, bias = layer.weight, layer.bias
    if isinstance(weight, torch.Tensor):
        return None
    dtypes = (dtype, weight.scales.dtype, None if bias is None else bias.dtype)
    return Problem(0, weight.shape[1], weight.bases, weight.group_size, layer.activations, *dtypes)


def is_narrow(layer: Linear) -> bool:
    """A bare float layer of few features, such as a router, or a delta rule's alpha and beta."""
    weight, bare = layer.weight, layer.bias is None and layer.transform is None and layer.scale == 1
    return bare and isinstance(weight, torch.Tensor) and len(weight) <= _MOST_NARROW_FEATURES


def tensors_of(layer: Linear) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    assert not isinstance(layer.weight, torch.Tensor)
    return layer.weight.data, layer.weight.scales, layer.bias


def widths_of(layers: Sequence[Linear]) -> tuple[int, ...]:
    return tuple(layer.weight.shape[0] for layer in layers)


def norm_terms(norm: Norm | None) -> tuple[torch.Tensor | None, float, float]:
    return (norm.weight, norm.eps, norm.offset) if norm else (None, 0.0, 0.0)


def shared_launch(
    variant: Tiled,
    layers: Sequence[Linear],
    outs: Sequence[torch.Tensor],
    x_at: int,
    activation_scales_at: int = 0,
) -> list[int]:
    """The number of blocks, then struct Layers of kernels/common/layer.cuh."""
    blocks, operands = 0, []
    for layer, out in zip(layers, outs, strict=True):
        operands += [x_at, out.data_ptr(), activation_scales_at, len(out), blocks]
        operands += [*map(address, tensors_of(layer)), layer.weight.shape[0]]
        blocks += variant.blocks(layer.weight.shape[0], len(out))
    return [blocks, *operands]
