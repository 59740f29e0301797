"""The product as torch sees it: under autocast, autograd, torch.func, tracing and torch.compile."""

import math
from typing import Any, cast

import torch
from torch.autograd import forward_ad

from bitlinear.backends import dispatch, fallback, optional
from bitlinear.backends.base import Activations, BackendChoice
from bitlinear.backends.dispatch import Settings
from bitlinear.int8 import packed_matrix
from bitlinear.packing import GroupSize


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
    if is_watched(x):
        return _watched(x, codes, scales, bias, settings)
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        return _Differentiable.apply(x, codes, scales, bias, *settings)
    return dispatch.linear(x, codes, scales, bias, settings)


def is_watched(x: torch.Tensor) -> bool:
    """Whether a compiler, tracer or transform must see the call, as it cannot see a kernel."""
    return (
        torch.compiler.is_compiling()
        or type(x) is not torch.Tensor
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or forward_ad._current_level >= 0
    )


def needs_torch(grad: torch.Tensor) -> bool:
    """Whether a backward pass is itself differentiated, batched or traced."""
    return torch.is_grad_enabled() or is_watched(grad) or not torch._C._has_storage(grad)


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
    if not torch._C._is_any_autocast_enabled():
        return x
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
        backend = "fallback" if needs_torch(grad) else ctx.settings.backend
        return _gradients(ctx, grad, _input_grad, backend)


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


def _gradients(
    ctx: Any, grad: torch.Tensor, input_grad: Any, backend: str
) -> tuple[torch.Tensor | None, ...]:
    x_grad = bias_grad = None
    if ctx.needs_input_grad[0]:
        codes, scales = ctx.saved_tensors
        in_features, group_size, *_ = ctx.settings
        x_grad = input_grad(grad, codes, scales, in_features, str(group_size), backend)
    if len(ctx.needs_input_grad) > 3 and ctx.needs_input_grad[3]:
        # Summed wide whether or not autocast is on, so that compiled and eager calls agree.
        wide = grad.to(torch.promote_types(grad.dtype, torch.float32))
        bias_grad = wide.sum_to_size(grad.shape[-1])
    return x_grad, None, None, bias_grad, None, None, None, None


def _input_grad(
    grad: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    in_features: int,
    group_size: str,
    backend: str = "auto",
) -> torch.Tensor:
    settings = parse_settings(in_features, group_size, "float", backend)
    *batch, features = grad.shape
    rows = grad if len(batch) == 1 else grad.reshape(math.prod(batch), features)
    if backend == "fallback":
        packed = packed_matrix(codes, scales, in_features, settings.group_size)
        result = fallback.multiply_transposed(rows, packed)
    else:
        result = optional.transposed_linear(rows, codes, scales, settings)
    return result if len(batch) == 1 else result.view(*batch, in_features)


def _call_operator(*inputs: Any) -> torch.Tensor:
    """An operator's schema has no union types, so the group size travels as text."""
    *tensors, in_features, group_size, activations, backend = inputs
    return torch.ops.bitlinear.ternary_linear(
        *tensors, in_features, str(group_size), activations, backend
    )


def parse_settings(in_features: int, group_size: str, activations: str, backend: str) -> Settings:
    size = int(group_size) if group_size.isdigit() else cast(GroupSize, group_size)
    return Settings(in_features, size, cast(Activations, activations), cast(BackendChoice, backend))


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
    settings = parse_settings(in_features, group_size, activations, backend)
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
    return x.new_empty((*x.shape[:-1], codes.shape[-2]))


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
    grad: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, in_features: int, *settings: str
) -> torch.Tensor:
    return grad.new_empty((*grad.shape[:-1], in_features))


_operator.register_vmap(_operator_batched)
_operator.register_autograd(
    lambda ctx, grad: _gradients(ctx, grad, _input_grad_operator, ctx.settings.backend),
    setup_context=_save_weight,
)
