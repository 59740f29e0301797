"""Unpack + matmul in plain torch, on any device, a slice at a time."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F

from bitlinear.backends.base import INT8_FLOOR, INT8_LIMIT, Problem, Product
from bitlinear.int8 import Matrix
from bitlinear.packing import (
    TRITS_PER_BYTE,
    PackedTensor,
    byte_table,
    in_whole_groups,
    row_slices,
    trit_planes,
)

# Scratch memory is a small multiple of these, whatever the size of the layer. A slice of the weight
# should stay in a CPU's cache, and keep a GPU busy for longer than its launches take.
_CPU_SLICE_BYTES = 1 << 22
_SLICE_BYTES = 1 << 25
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
    """`out = x @ W.T + bias` for 2-D `x`, summed in float32, or float64 if `out` is."""
    wide = torch.promote_types(out.dtype, torch.float32)
    by_table = len(x) == 1 and isinstance(packed, PackedTensor)
    dtype = wide if by_table else _operand_dtype(out, packed)
    out_features, in_features = packed.shape
    # A table lookup has one temporary value for every four weights.
    elements = _weight_elements(x.device, dtype) * (TRITS_PER_BYTE if by_table else 1)
    widest = max(in_features, min(out_features, elements // in_features))
    with without_autocast(x.device):
        for tokens in row_slices(len(x), widest, _ACTIVATION_ELEMENTS):
            values, gain = x[tokens], None
            if int8:
                values, gain = on_exact_steps(*quantize(values))
            product = (_by_table if by_table else _by_matmul)(values.to(dtype), packed)
            for features in row_slices(out_features, in_features, elements):
                result = product(packed.rows(features))
                if gain is not None:
                    result = result / gain
                out[tokens, features] = result if bias is None else result + bias[features]


def _operand_dtype(out: torch.Tensor, packed: Matrix) -> torch.dtype:
    """16 bits where they are quicker, which is off the CPU, and have the range of the scales."""
    has_range = out.dtype in (torch.bfloat16, packed.scales.dtype)
    if has_range and not out.is_cpu:
        return out.dtype
    return torch.promote_types(out.dtype, torch.float32)


def _weight_elements(device: torch.device, dtype: torch.dtype) -> int:
    return (_CPU_SLICE_BYTES if device.type == "cpu" else _SLICE_BYTES) // dtype.itemsize


def _by_matmul(x: torch.Tensor, whole: Matrix) -> Callable[[Any], torch.Tensor]:
    """The product of `x` with any rows of `whole`."""
    if not isinstance(whole, PackedTensor):
        return lambda part: x @ part.unpack(x.dtype).T
    planes = _by_byte(x, whole).mT.flatten(1)

    def product(part: PackedTensor) -> torch.Tensor:
        trits = trit_planes(in_whole_groups(part)).unflatten(3, (part.scales.shape[2], -1))
        # Several bases are summed wide, and rounded once.
        dtype = x.dtype if part.bases == 1 else torch.promote_types(x.dtype, torch.float32)
        scales = part.scales.to(dtype)[:, :, None, :, None]
        weight = trits[0] * scales[0]
        for base in range(1, part.bases):
            weight.addcmul_(trits[base], scales[base])
        return planes @ weight.flatten(1).to(x.dtype).T

    return product


def _by_table(x: torch.Tensor, whole: Any) -> Callable[[Any], torch.Tensor]:
    """For one row: each byte of codes looks up what its four trits make of their inputs."""
    sums = (_by_byte(x, whole)[0] @ byte_table(x.device, x.dtype).T).flatten()
    starts = torch.arange(0, len(sums), 256, dtype=torch.int32, device=x.device)

    def product(part: PackedTensor) -> torch.Tensor:
        total = x.new_zeros(1, part.shape[0])
        for codes, scales in zip(in_whole_groups(part), part.scales, strict=True):
            terms = sums.index_select(0, (codes + starts).flatten())
            total += (terms.view(len(codes), scales.shape[1], -1).sum(2) * scales).sum(1)
        return total

    return product


def _by_byte(x: torch.Tensor, packed: PackedTensor) -> torch.Tensor:
    """`[rows, in]` -> `[rows, bytes, 4]`, padded as `in_whole_groups` pads the codes."""
    unit = int(packed.group_size) if packed.scales.shape[2] > 1 else TRITS_PER_BYTE
    short = -x.shape[1] % unit
    return (F.pad(x, (0, short)) if short else x).unflatten(1, (-1, TRITS_PER_BYTE))


def multiply_transposed(grad: torch.Tensor, packed: Matrix) -> torch.Tensor:
    """`grad @ W` for 2-D `grad`: the input's gradient, itself open to autograd and vmap."""
    wide = torch.promote_types(grad.dtype, torch.float32)
    total = grad.new_zeros((len(grad), packed.shape[1]), dtype=wide)
    with without_autocast(grad.device):
        for features in row_slices(
            packed.shape[0], packed.shape[1], _weight_elements(grad.device, wide)
        ):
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


def on_exact_steps(values: torch.Tensor, factor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """What `quantize` gave, as the rounded input times a gain, and that gain.

    The gain makes the step a power of two, which every dtype holds exactly, and is below 1, so that
    float16 cannot overflow.
    """
    gain = (factor.view(torch.int32) & 0x007FFFFF | 0x3F000000).view(torch.float32)  # the mantissa
    return values * (gain / factor), gain


def int8_factor(largest: torch.Tensor) -> torch.Tensor:
    return largest.clamp(min=INT8_FLOOR).reciprocal() * INT8_LIMIT


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    if not torch.amp.is_autocast_available(device.type):
        return nullcontext()
    return torch.autocast(device.type, enabled=False)
