"""Compiling, at start-up, the kernels that requests will need. Needs no vLLM."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch import nn

from bitlinear.packed_module import PackedModule

# The planner's choice changes at the edges of tiles, which lie further apart at more rows.
_GPU_STRIDES = ((32, 1), (1024, 16), (1 << 31, 64))
_CPU_ROWS = (1, 2, 3, 4, 64)


def compile_kernels(model: nn.Module, dtype: torch.dtype, most_rows: int) -> None:
    """Run one layer of each shape and format at each row count that has a kernel of its own."""
    layers = {
        repr((layer.record(), layer.scales.dtype)): layer
        for layer in model.modules()
        if isinstance(layer, PackedModule) and layer.kind == "linear"
    }
    on_gpu = any(layer.codes.is_cuda for layer in layers.values())
    with ThreadPoolExecutor(8 if on_gpu else 1) as pool:  # NVRTC releases the GIL
        [*pool.map(partial(_run, dtype=dtype, most_rows=most_rows), layers.values())]


def row_counts(most: int) -> list[int]:
    counts = [1]
    while counts[-1] < most:
        stride = next(stride for limit, stride in _GPU_STRIDES if counts[-1] < limit)
        counts.append(min(counts[-1] + stride, most))
    return counts


@torch.no_grad()
def _run(layer: PackedModule, dtype: torch.dtype, most_rows: int) -> None:
    # No batch has so many tokens at a head, and their logits would take gigabytes.
    most_rows = min(most_rows, max((1 << 28) // layer.out_features, 1024))
    counts = row_counts(most_rows) if layer.codes.is_cuda else _CPU_ROWS
    x = layer.codes.new_zeros(max(counts), layer.in_features, dtype=dtype)
    for rows in counts:
        layer(x[:rows])
