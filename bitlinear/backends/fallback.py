"""Unpack + matmul in plain torch, on any device, a slice at a time."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import pairwise

import torch

from bitlinear.backends.base import INT8_FLOOR, INT8_LIMIT, Problem, Product
from bitlinear.int8 import Matrix
from bitlinear.packing import row_slices

# Values in a slice of the weight, and in a slice of the input or output. Scratch memory is a small
# multiple of these, whatever the size of the layer.
_WEIGHT_ELEMENTS = 1 << 21
_ACTIVATION_ELEMENTS = 1 << 23


def prepare(problem: Problem) -> Product:
    return partial(_product, problem)


def _product(
    problem: Problem,
    x: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    bias: torch.Tensor | None,
    out: torch.Tensor,
    rows: int,
) -> None:
    packed = problem.packed(codes, scales)
    multiply(x.view(rows, -1), packed, bias, problem.activations == "int8", out.view(rows, -1))


def multiply(
    x: torch.Tensor, packed: Matrix, bias: torch.Tensor | None, int8: bool, out: torch.Tensor
) -> None:
    """`out = x @ W.T + bias` for 2-D `x`, computed in float32, or float64 if `out` is."""
    wide = torch.promote_types(out.dtype, torch.float32)
    out_features, in_features = packed.shape
    widest = max(in_features, min(out_features, _WEIGHT_ELEMENTS // in_features))
    with without_autocast(x.device):
        for tokens in row_slices(len(x), widest, _ACTIVATION_ELEMENTS):
            values, factor = quantize(x[tokens]) if int8 else (x[tokens], None)
            values = values.to(wide)
            for features in row_slices(packed.shape[0], packed.shape[1], _WEIGHT_ELEMENTS):
                result = values @ packed.rows(features).unpack(wide).T
                if factor is not None:
                    result /= factor
                if bias is not None:
                    result += bias[features]
                out[tokens, features] = result


def multiply_transposed(grad: torch.Tensor, packed: Matrix) -> torch.Tensor:
    """`grad @ W` for 2-D `grad`: the input's gradient, itself open to autograd and vmap."""
    wide = torch.promote_types(grad.dtype, torch.float32)
    total = grad.new_zeros((len(grad), packed.shape[1]), dtype=wide)
    with without_autocast(grad.device):
        for features in row_slices(packed.shape[0], packed.shape[1], _WEIGHT_ELEMENTS):
            columns = grad.narrow(1, features.start, features.stop - features.start)
            total = total.addmm(columns.to(wide), packed.rows(features).unpack(wide))
    return total.to(grad.dtype)


def multiply_grouped(
    x: torch.Tensor,
    choices: torch.Tensor,
    packed: Matrix,
    experts: int,
    top_k: int,
    product: Callable[[torch.Tensor, Matrix], torch.Tensor],
    out: torch.Tensor,
) -> None:
    """`out[r] = product(x[r // top_k], W[choices[r]])`, by expert. It waits for the device."""
    height = packed.shape[0] // experts
    ordered, order = choices.sort()
    starts = torch.searchsorted(ordered, torch.arange(experts + 1, device=x.device)).tolist()
    out.zero_()
    for expert, (start, stop) in enumerate(pairwise(starts)):
        if start < stop:
            rows = order[start:stop]
            weight = packed.rows(slice(expert * height, (expert + 1) * height))
            out[rows] = product(x[rows // top_k], weight)


def look_up(ids: torch.Tensor, packed: Matrix, out: torch.Tensor) -> None:
    """`out[r] = W[ids[r]]`, or NaN where W has no such row."""
    inside = ids.clamp(0, packed.shape[0] - 1)
    out.copy_(packed.rows(inside).unpack(out.dtype))
    out.masked_fill_((inside != ids).unsqueeze(1), torch.nan)


def rotate(x: torch.Tensor, signs: torch.Tensor, block_size: int, inverse: bool) -> torch.Tensor:
    """`H(signs * x)` or `signs * H(x)`, itself open to autograd and vmap.

    By butterflies, since torch's matmul may be set to round float32.
    """
    y = x.to(torch.promote_types(x.dtype, torch.float32)) * block_size**-0.5
    y = y if inverse else y * signs
    plus_minus = torch.arange(1, -2, -2, dtype=y.dtype, device=y.device).unsqueeze(1)
    for stage in range(block_size.bit_length() - 1):
        pairs = y.reshape(*x.shape[:-1], x.shape[-1] >> stage + 1, 2, 1 << stage)
        y = torch.addcmul(pairs[..., :1, :], pairs[..., 1:, :], plus_minus).reshape(x.shape)
    return (y * signs if inverse else y).to(x.dtype).contiguous()


def quantize(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's int8 values, held as float32, and the factor that produced them."""
    x = x.float()
    factor = int8_factor(x.abs().amax(dim=-1, keepdim=True))
    return (x * factor).round_(), factor


def int8_factor(largest: torch.Tensor) -> torch.Tensor:
    return largest.clamp(min=INT8_FLOOR).reciprocal() * INT8_LIMIT


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    if not torch.amp.is_autocast_available(device.type):
        return nullcontext()
    return torch.autocast(device.type, enabled=False)
