"""The Hadamard rotation as torch sees it: under autograd, torch.func, tracing and torch.compile."""

from typing import Any, cast

import torch
from torch.autograd import forward_ad

from bitlinear.backends import dispatch, fallback, optional
from bitlinear.backends.base import BackendChoice
from bitlinear.operators import is_watched, needs_torch


def rotate(
    x: torch.Tensor,
    signs: torch.Tensor,
    block_size: int,
    inverse: bool = False,
    backend: BackendChoice = "auto",
) -> torch.Tensor:
    """`H(signs * x)`, or `signs * H(x)` if `inverse`. Each is the other's transpose."""
    if is_watched(x):
        if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
            return fallback.rotate(x, signs, block_size, inverse)
        return torch.ops.bitlinear.hadamard(x, signs, block_size, inverse, backend)
    if x.requires_grad and torch.is_grad_enabled():
        return _Differentiable.apply(x, signs, block_size, inverse, backend)
    return optional.rotate(x, signs, block_size, inverse, backend)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> torch.Tensor:
        _save_rotation(ctx, inputs)
        return optional.rotate(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if needs_torch(grad):
            block_size, inverse, _ = ctx.options
            x_grad = fallback.rotate(grad, ctx.saved_tensors[0], block_size, not inverse)
            return x_grad, None, None, None, None
        return _gradients(ctx, grad)


def _save_rotation(ctx: Any, inputs: tuple[Any, ...], output: object = None) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.options = inputs[2:]


def _gradients(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    block_size, inverse, backend = ctx.options
    x_grad = rotate(grad, ctx.saved_tensors[0], block_size, not inverse, backend)
    return x_grad, None, None, None, None


@torch.library.custom_op("bitlinear::hadamard", mutates_args=())
def _operator(
    x: torch.Tensor, signs: torch.Tensor, block_size: int, inverse: bool, backend: str
) -> torch.Tensor:
    return optional.rotate(x, signs, block_size, inverse, cast(BackendChoice, backend))


@_operator.register_fake
def _operator_shape(x: torch.Tensor, signs: torch.Tensor, *options: Any) -> torch.Tensor:
    dispatch.check_input(x, signs)
    if not x.dim() or x.shape[-1] != signs.shape[0]:
        raise dispatch.wrong_width(x, len(signs))
    return x.new_empty(x.shape)


_operator.register_autograd(_gradients, setup_context=_save_rotation)
