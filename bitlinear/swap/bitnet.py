"""The weights of transformers' BitNet layers, as exact PackedTensors."""

from typing import Any

import torch
from torch import nn

from bitlinear.fitting.measure import check_weight
from bitlinear.layer import BitLinear
from bitlinear.packing import (
    PackedTensor,
    codes_shape,
    from_offset_codes,
    pack_trits,
    row_slices,
    separate_codes,
)
from bitlinear.transforms import InputRMSNorm

_ROWS_PER_BYTE = 4
_SMALLEST_MEAN = 1e-5
_SLICE_ELEMENTS = 1 << 22


def from_bitnet_layer(module: Any, name: str) -> BitLinear:
    """A BitLinear that computes what transformers' `BitLinear` or `AutoBitLinear` does."""
    weight, bias = module.weight.detach(), module.bias
    if weight.is_meta:
        raise ValueError(f"{name}.weight is on the meta device and has no values to pack")
    if not isinstance(module, nn.Linear):
        packed = from_packed_rows(weight, 1 / _scale(module, name), name)
    elif module.online_quant:
        packed = from_master_weight(weight, name)
    else:
        packed = from_unpacked_trits(weight, _scale(module, name), name)
        if bias is not None:
            # This class scales its bias too.
            bias = (bias.detach().float() * packed.scales.view(())).to(bias.dtype)
    if packed.shape != (module.out_features, module.in_features):
        raise ValueError(
            f"{name}.weight holds a {tuple(packed.shape)} matrix, "
            f"but the layer is {(module.out_features, module.in_features)}"
        )
    norm = None
    if module.rms_norm is not None:
        norm = InputRMSNorm(module.in_features, module.rms_norm.variance_epsilon)
        norm.weight = module.rms_norm.weight
    dtype = weight.dtype if weight.is_floating_point() else module.weight_scale.dtype
    return BitLinear(packed, bias, "int8", input_transform=norm, dtype=dtype)


def from_packed_rows(stored: torch.Tensor, scale: torch.Tensor, name: str) -> PackedTensor:
    """uint8 `[out / 4, in]`, whose i-th bit pair holds `t + 1` for the i-th quarter of the rows."""
    if stored.dtype != torch.uint8 or stored.dim() != 2:
        raise ValueError(
            f"{name}.weight must be uint8 [out / 4, in], got {stored.dtype} {list(stored.shape)}"
        )
    quarter, in_features = stored.shape
    shape = (_ROWS_PER_BYTE * quarter, in_features)
    try:
        data = separate_codes(from_offset_codes(stored)).reshape(codes_shape(1, shape))
    except ValueError as error:
        raise ValueError(f"{name}.weight: {error}") from None
    return _with_scale(data, scale, shape, name)


def from_unpacked_trits(trits: torch.Tensor, scale: torch.Tensor, name: str) -> PackedTensor:
    """`[out, in]` values of any dtype, each -1, 0 or +1."""
    data = trits.new_empty(codes_shape(1, trits.shape), dtype=torch.uint8)
    for rows in row_slices(len(trits), trits.shape[1], _SLICE_ELEMENTS):
        signs = trits[rows].sign()
        if not torch.equal(signs, trits[rows]):
            raise ValueError(f"{name}.weight holds values other than -1, 0 and +1")
        data[:, rows] = pack_trits(signs.to(torch.int8)[None])
    return _with_scale(data, scale, trits.shape, name)


def from_master_weight(weight: torch.Tensor, name: str) -> PackedTensor:
    """The ternary matrix that an online layer makes from its float weight on every call."""
    check_weight(weight, f"{name}.weight")
    # One mean over the whole matrix: summed in another order, it could round a weight differently.
    factor = 1 / weight.abs().float().mean().clamp(min=_SMALLEST_MEAN)
    data = weight.new_empty(codes_shape(1, weight.shape), dtype=torch.uint8)
    for rows in row_slices(len(weight), weight.shape[1], _SLICE_ELEMENTS):
        trits = (weight[rows].float() * factor).round_().clamp_(-1, 1)
        data[:, rows] = pack_trits(trits.to(torch.int8)[None])
    return _with_scale(data, 1 / factor, weight.shape, name)


def forget_bitnet_config(model: Any) -> None:
    """Stop transformers from treating, and saving, the model as one made of its BitNet layers."""
    quantizer = getattr(model, "hf_quantizer", None)
    if quantizer is not None and quantizer.quantization_config.quant_method == "bitnet":
        quantizer.remove_quantization_config(model)


def _scale(module: Any, name: str) -> torch.Tensor:
    scale = module.weight_scale.detach()
    if scale.numel() != 1:
        raise ValueError(f"{name}.weight_scale must hold one value, got {list(scale.shape)}")
    return scale.float()


def _with_scale(
    data: torch.Tensor, scale: torch.Tensor, shape: tuple[int, ...], name: str
) -> PackedTensor:
    if not scale.isfinite().all():
        raise ValueError(f"{name}.weight_scale makes the weights NaN or Inf")
    scales = scale.to(data.device, torch.float32, copy=True).view(1, 1, 1)
    return PackedTensor(data, scales, shape, "matrix", check_values=False)
