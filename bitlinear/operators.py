"""The product as a registered torch operator, for autograd, tracing and torch.compile."""

from typing import Any, cast

import torch

from bitlinear.backends import dispatch, fallback
from bitlinear.backends.base import Activations, BackendChoice
from bitlinear.backends.dispatch import Settings
from bitlinear.packing import GroupSize, PackedTensor


def linear(
    x: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    bias: torch.Tensor | None,
    settings: Settings,
) -> torch.Tensor:
    """`x @ W.T + bias`. The operator triples the host time, so it is used only when watched."""
    if torch._C._is_any_autocast_enabled():
        x = _autocast(x)
    if (
        torch.compiler.is_compiling()
        or type(x) is not torch.Tensor
        or _is_traced()
        or (torch.is_grad_enabled() and (x.requires_grad or getattr(bias, "requires_grad", False)))
    ):
        in_features, group_size, activations, backend = settings
        return _linear(x, codes, scales, bias, in_features, str(group_size), activations, backend)
    return dispatch.linear(x, codes, scales, bias, settings)


def _is_traced() -> bool:
    """Whether a raw launch would go unseen by a dispatch mode, a transform or forward AD."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def _autocast(x: torch.Tensor) -> torch.Tensor:
    device_type = x.device.type
    if x.is_meta or not torch.is_autocast_enabled(device_type):
        return x
    eligible = x.is_floating_point() and x.dtype != torch.float64
    return x.to(torch.get_autocast_dtype(device_type)) if eligible else x


def _parse_group_size(text: str) -> GroupSize:
    """An operator's schema has no union types, so the group size travels as text."""
    return int(text) if text.isdigit() else cast(GroupSize, text)


@torch.library.custom_op("bitlinear::ternary_linear", mutates_args=())
def _linear(
    x: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    bias: torch.Tensor | None,
    in_features: int,
    group_size: str,
    activations: str,
    backend: str,
) -> torch.Tensor:
    settings = Settings(
        in_features,
        _parse_group_size(group_size),
        cast(Activations, activations),
        cast(BackendChoice, backend),
    )
    return dispatch.linear(x, codes, scales, bias, settings)


@_linear.register_fake
def _linear_shape(
    x: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    bias: torch.Tensor | None,
    in_features: int,
    *settings: str,
) -> torch.Tensor:
    if codes.is_meta and not x.is_meta:
        raise RuntimeError(f"input is on {x.device} but the layer is on meta")
    if not x.dim() or x.shape[-1] != in_features:
        raise dispatch.wrong_width(x, in_features)
    return x.new_empty((*x.shape[:-1], codes.shape[1]))


@torch.library.custom_op("bitlinear::ternary_linear_input_grad", mutates_args=())
def _input_grad(
    grad: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, in_features: int, group_size: str
) -> torch.Tensor:
    shape = (codes.shape[1], in_features)
    packed = PackedTensor(codes, scales, shape, _parse_group_size(group_size), check_values=False)
    batch = grad.shape[:-1]
    result = fallback.multiply_transposed(grad.reshape(batch.numel(), shape[0]), packed)
    return result.view(*batch, in_features)


@_input_grad.register_fake
def _input_grad_shape(
    grad: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, in_features: int, group_size: str
) -> torch.Tensor:
    return grad.new_empty((*grad.shape[:-1], in_features))


def _save_weight(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    _, codes, scales, _, ctx.in_features, ctx.group_size, *_ = inputs
    ctx.save_for_backward(codes, scales)


def _backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    """The weight is frozen, and int8 rounding passes the gradient straight through."""
    x_grad = bias_grad = None
    if ctx.needs_input_grad[0]:
        x_grad = _input_grad(grad, *ctx.saved_tensors, ctx.in_features, ctx.group_size)
    if len(ctx.needs_input_grad) > 3 and ctx.needs_input_grad[3]:
        bias_grad = grad.sum_to_size(grad.shape[-1])
    return x_grad, None, None, bias_grad, None, None, None, None


_linear.register_autograd(_backward, setup_context=_save_weight)
