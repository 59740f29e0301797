"""GroupedLinear: one projection of all the experts of a mixture, packed as one matrix."""

from typing import TYPE_CHECKING, Any

import torch

from bitlinear import operators
from bitlinear.backends import fallback, optional
from bitlinear.backends.base import Activations, BackendChoice
from bitlinear.int8 import Matrix, packed_matrix
from bitlinear.packed_module import PackedModule
from bitlinear.packing import PackedTensor
from bitlinear.transforms import InputTransform


class GroupedLinear(PackedModule):
    """The experts' `[out, in]` matrices are stacked along the rows, which `out_features` counts."""

    kind = "experts"

    if TYPE_CHECKING:

        @property
        def packed(self) -> PackedTensor: ...

    def __init__(
        self,
        packed: PackedTensor,
        num_experts: int,
        activations: Activations = "float",
        backend: BackendChoice = "auto",
        *,
        input_transform: InputTransform | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if not isinstance(packed, PackedTensor):
            raise TypeError(f"experts take a PackedTensor, got {type(packed).__name__}")
        if num_experts < 1 or packed.shape[0] % num_experts:
            raise ValueError(f"{packed.shape[0]} rows are not those of {num_experts} experts")
        super().__init__(
            with_row_scales(packed), None, activations, backend, input_transform, dtype
        )
        self.num_experts = num_experts

    def forward(self, input: torch.Tensor, choices: torch.Tensor) -> torch.Tensor:
        """`[tokens, in]` and their experts `[tokens, top_k]` -> `[tokens, top_k, out]`.

        A choice that is no expert's gives zeros.
        """
        x = operators.autocast(input)
        if self.input_transform is not None:
            x = self.input_transform(x)
        operands = (x, choices, self.codes, self.scales, self.num_experts)
        if operators.is_watched(x) or (x.requires_grad and torch.is_grad_enabled()):
            in_features, group_size, *rest = self._settings
            return torch.ops.bitlinear.grouped_linear(
                *operands, in_features, str(group_size), *rest
            )
        return optional.grouped_linear(*operands, self._settings)

    def extra_repr(self) -> str:
        return f"{self.num_experts} experts, {self.packed}, activations={self.activations!r}"


def with_row_scales(packed: PackedTensor) -> PackedTensor:
    """The grouped kernels take no scale for the whole matrix."""
    if packed.group_size != "matrix":
        return packed
    scales = packed.scales.expand(-1, packed.shape[0], 1)
    return PackedTensor(packed.data, scales, packed.shape, "row", check_values=False)


@torch.library.custom_op("bitlinear::grouped_linear", mutates_args=())
def _operator(
    x: torch.Tensor,
    choices: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    experts: int,
    in_features: int,
    group_size: str,
    activations: str,
    backend: str,
) -> torch.Tensor:
    settings = operators.parse_settings(in_features, group_size, activations, backend)
    return optional.grouped_linear(x, choices, codes, scales, experts, settings)


@_operator.register_fake
def _operator_shape(
    x: torch.Tensor,
    choices: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    experts: int,
    *settings: Any,
) -> torch.Tensor:
    return x.new_empty((*choices.shape, codes.shape[1] // experts))


@torch.library.custom_op("bitlinear::grouped_linear_input_grad", mutates_args=())
def _input_grad(
    grad: torch.Tensor,
    choices: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    experts: int,
    in_features: int,
    group_size: str,
    activations: str,
    backend: str,
) -> torch.Tensor:
    settings = operators.parse_settings(in_features, group_size, activations, backend)

    plain = settings._replace(activations="float")

    def product(rows: torch.Tensor, weight: Matrix) -> torch.Tensor:
        return optional.transposed_linear(rows, weight.data, weight.scales, plain)

    packed = packed_matrix(codes, scales, in_features, settings.group_size)
    parts = grad.new_empty(choices.numel(), in_features)
    rows, flat = grad.flatten(0, 1), choices.flatten().long()
    fallback.multiply_grouped(rows, flat, packed, experts, 1, product, parts)
    return parts.view(*choices.shape, in_features).sum(dim=1)


@_input_grad.register_fake
def _input_grad_shape(grad: torch.Tensor, *inputs: Any) -> torch.Tensor:
    in_features = inputs[4]
    return grad.new_empty(grad.shape[0], in_features)


def _save_weight(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.save_for_backward(*inputs[1:4])
    ctx.settings = inputs[4:]


def _gradients(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    return _input_grad(grad, *ctx.saved_tensors, *ctx.settings), *[None] * 8


_operator.register_autograd(_gradients, setup_context=_save_weight)
