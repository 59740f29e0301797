"""BitLinear and Int8Linear: drop-ins for nn.Linear that keep their weight packed."""

from collections import OrderedDict
from typing import TYPE_CHECKING, Any, Literal, Self

import torch
from torch import nn

from bitlinear.backends.base import Activations, BackendChoice
from bitlinear.fitting import pack
from bitlinear.int8 import Int8Tensor
from bitlinear.packed_module import PackedModule
from bitlinear.packing import GroupSize, PackedTensor
from bitlinear.transforms import Hadamard, InputTransform


class PackedLinear(PackedModule):
    # The class of the module that this one replaced, and whether that held its weight [in, out].
    _float_class: type[nn.Module] = nn.Linear
    _float_is_transposed = False

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if "bias" in self._parameters:  # quicker than Module.__getattr__
            return self.multiply(input, self._parameters["bias"])
        return self.multiply(input, self.bias)

    def to_float(self) -> nn.Module:
        """A transform that no matrix can absorb stays, in a Sequential with the float layer."""
        transform = self.input_transform
        folds = transform is None or isinstance(transform, Hadamard)
        weight = self.dense_weight(self._dtype) if folds else self.packed.unpack(self._dtype)
        # Not by its constructor, whose arguments only the model knows.
        layer: Any = object.__new__(self._float_class)
        nn.Module.__init__(layer)
        if self._float_is_transposed:
            layer.nf, layer.nx = weight.shape
            weight = weight.T.contiguous()
        else:
            layer.out_features, layer.in_features = weight.shape
        layer.weight = nn.Parameter(weight)
        layer.register_parameter("bias", self.bias)
        if not folds:
            layer = nn.Sequential(OrderedDict[str, Any](input_transform=transform, linear=layer))
        return layer.train(self.training)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}"
        )


class BitLinear(PackedLinear):
    """`y = x @ W.T + bias`, with `W` held as ternary bases and scales.

    activations: "float" uses the input as it comes; "int8" rounds each row by BitNet's rule.
    backend: "auto" takes the fastest path that works, "fused" raises if the fused kernel cannot
        run, and "fallback" always unpacks and calls torch's matmul.
    dtype: what `weight` reports, by default that of the bias. The output follows the input.
    """

    if TYPE_CHECKING:

        @property
        def packed(self) -> PackedTensor: ...

    def __init__(
        self,
        packed: PackedTensor,
        bias: torch.Tensor | None = None,
        activations: Activations = "float",
        backend: BackendChoice = "auto",
        *,
        input_transform: InputTransform | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if not isinstance(packed, PackedTensor):
            raise TypeError(
                f"BitLinear takes a PackedTensor, got {type(packed).__name__}: "
                "use bitlinear.pack(weight) or BitLinear.from_linear(linear)"
            )
        super().__init__(packed, bias, activations, backend, input_transform, dtype)

    @classmethod
    def from_linear(
        cls,
        linear: nn.Linear,
        bases: int | Literal["auto"] = "auto",
        group_size: GroupSize | Literal["auto"] = "auto",
        activations: Activations = "float",
        backend: BackendChoice = "auto",
    ) -> Self:
        """Pack a copy of `linear`: without loss if its weight is ternary, else by fitting."""
        if not isinstance(linear, nn.Linear):
            raise TypeError(
                f"from_linear takes an nn.Linear, got {type(linear).__name__}; "
                "bitlinear.convert also handles transformers' transposed Conv1D"
            )
        bias = linear.bias
        if bias is not None:
            bias = nn.Parameter(bias.detach().clone(), bias.requires_grad)
        packed = pack(linear.weight, bases, group_size)
        layer = cls(packed, bias, activations, backend, dtype=linear.weight.dtype)
        return layer.train(linear.training)

    def extra_repr(self) -> str:
        return (
            f"{super().extra_repr()}, bases={len(self.codes)}, "
            f"group_size={self._settings.group_size!r}, activations={self.activations!r}"
        )


class Int8Linear(PackedLinear):
    """`y = x @ W.T + bias`, with `W` held as int8 with a scale for every 32 inputs."""

    if TYPE_CHECKING:

        @property
        def packed(self) -> Int8Tensor: ...

    def __init__(
        self,
        packed: Int8Tensor,
        bias: torch.Tensor | None = None,
        backend: BackendChoice = "auto",
        *,
        input_transform: InputTransform | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if not isinstance(packed, Int8Tensor):
            raise TypeError(f"Int8Linear takes an Int8Tensor, got {type(packed).__name__}")
        super().__init__(packed, bias, "float", backend, input_transform, dtype)
