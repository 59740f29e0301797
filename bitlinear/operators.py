"""The product as torch sees it: under autocast, autograd, torch.func, tracing and torch.compile."""

from typing import Any, cast

import torch
from torch.autograd import forward_ad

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
        x = autocast(x)
    if (
        torch.compiler.is_compiling()
        or type(x) is not torch.Tensor
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or forward_ad._current_level >= 0
    ):
        return _watched(x, codes, scales, bias, settings)
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        return _Differentiable.apply(x, codes, scales, bias, *settings)
    return dispatch.linear(x, codes, scales, bias, settings)


def _watched(
    x: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    bias: torch.Tensor | None,
    settings: Settings,
) -> torch.Tensor:
    forward_mode = forward_ad._current_level >= 0
    if torch.compiler.is_compiling():
        if forward_mode:
            # A registered operator has no forward formula, and torch would make its tangent zero.
            raise NotImplementedError("BitLinear has forward-mode AD only outside torch.compile")
    elif forward_mode or torch._C._are_functorch_transforms_active():
        return _Transformable.apply(x, codes, scales, bias, *settings)
    return _call_operator(x, codes, scales, bias, *settings)


def autocast(x: torch.Tensor) -> torch.Tensor:
    device_type = x.device.type
    if x.is_meta or not torch.is_autocast_enabled(device_type):
        return x
    eligible = x.is_floating_point() and x.dtype != torch.float64
    return x.to(torch.get_autocast_dtype(device_type)) if eligible else x


class _Differentiable(torch.autograd.Function):
    """Takes (x, codes, scales, bias, *settings).

    The weight is frozen, and int8 rounding passes derivatives straight through.
    """

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> torch.Tensor:
        _save_weight(ctx, inputs)
        x, codes, scales, bias = inputs[:4]
        return dispatch.linear(x, codes, scales, bias, ctx.settings)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return _gradients(ctx, grad, _input_grad)


class _Transformable(_Differentiable):
    """The same in the form that torch.func needs, which costs the host more."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*inputs: Any) -> torch.Tensor:
        return _call_operator(*inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        _save_weight(ctx, inputs)
        ctx.save_for_forward(*inputs[1:3])

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> torch.Tensor:
        codes, scales = ctx.saved_tensors
        settings = ctx.settings._replace(activations="float")
        return _Transformable.apply(tangents[0], codes, scales, tangents[3], *settings)


def _save_weight(ctx: Any, inputs: tuple[Any, ...], output: object = None) -> None:
    ctx.save_for_backward(*inputs[1:3])
    ctx.settings = Settings(*inputs[4:])


def _gradients(ctx: Any, grad: torch.Tensor, input_grad: Any) -> tuple[torch.Tensor | None, ...]:
    x_grad = bias_grad = None
    if ctx.needs_input_grad[0]:
        codes, scales = ctx.saved_tensors
        in_features, group_size, *_ = ctx.settings
        x_grad = input_grad(grad, codes, scales, in_features, str(group_size))
    if len(ctx.needs_input_grad) > 3 and ctx.needs_input_grad[3]:
        # Summed wide whether or not autocast is on, so that compiled and eager calls agree.
        wide = grad.to(torch.promote_types(grad.dtype, torch.float32))
        bias_grad = wide.sum_to_size(grad.shape[-1])
    return x_grad, None, None, bias_grad, None, None, None, None


def _input_grad(
    grad: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, in_features: int, group_size: str
) -> torch.Tensor:
    shape = (codes.shape[1], in_features)
    packed = PackedTensor(codes, scales, shape, _parse_group_size(group_size), check_values=False)
    batch = grad.shape[:-1]
    result = fallback.multiply_transposed(grad.reshape(batch.numel(), shape[0]), packed)
    return result.view(*batch, in_features)


def _call_operator(*inputs: Any) -> torch.Tensor:
    """An operator's schema has no union types, so the group size travels as text."""
    *tensors, in_features, group_size, activations, backend = inputs
    return torch.ops.bitlinear.ternary_linear(
        *tensors, in_features, str(group_size), activations, backend
    )


def _parse_group_size(text: str) -> GroupSize:
    return int(text) if text.isdigit() else cast(GroupSize, text)


@torch.library.custom_op("bitlinear::ternary_linear", mutates_args=())
def _operator(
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


@_operator.register_fake
def _operator_shape(
    x: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    bias: torch.Tensor | None,
    in_features: int,
    *settings: str,
) -> torch.Tensor:
    dispatch.check_input(x, codes)
    if not x.dim() or x.shape[-1] != in_features:
        raise dispatch.wrong_width(x, in_features)
    return x.new_empty((*x.shape[:-1], codes.shape[1]))


def _operator_batched(
    info: Any, batch_dims: tuple[int | None, ...], x: torch.Tensor, *rest: Any
) -> tuple[torch.Tensor, int]:
    if batch_dims[0] is not None and all(dim is None for dim in batch_dims[1:]):
        return _operator(x.movedim(batch_dims[0], 0), *rest), 0
    # An ensemble: each member has a weight or a bias of its own.
    inputs = list(zip((x, *rest), batch_dims, strict=True))
    results = [
        _operator(*(value if dim is None else value.select(dim, member) for value, dim in inputs))
        for member in range(info.batch_size)
    ]
    return torch.stack(results), 0


# An operator too, so that the compiler cannot keep the unpacked weight for the backward pass.
_input_grad_operator = torch.library.custom_op(
    "bitlinear::ternary_linear_input_grad", _input_grad, mutates_args=()
)


@_input_grad_operator.register_fake
def _input_grad_shape(
    grad: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, in_features: int, group_size: str
) -> torch.Tensor:
    return grad.new_empty((*grad.shape[:-1], in_features))


_operator.register_vmap(_operator_batched)
_operator.register_autograd(
    lambda ctx, grad: _gradients(ctx, grad, _input_grad_operator), setup_context=_save_weight
)
