"""BitLinear: a drop-in for nn.Linear that keeps its weight packed."""

from collections.abc import Callable
from typing import Any, Literal, Self, get_args

import torch
from torch import nn

from bitlinear import crosscheck, operators
from bitlinear.backends.base import Activations, BackendChoice
from bitlinear.backends.dispatch import Settings
from bitlinear.fitting import pack
from bitlinear.offloading import offload_packed_weight
from bitlinear.packing import GroupSize, PackedTensor
from bitlinear.transforms import InputTransform
from bitlinear.weight_view import READ_ONLY, WeightView


class BitLinear(nn.Module):
    """`y = x @ W.T + bias`, with `W` held as ternary bases and scales.

    activations: "float" uses the input as it comes; "int8" rounds each row by BitNet's rule.
    backend: "auto" takes the fastest path that works, "fused" raises if the fused kernel cannot
        run, and "fallback" always unpacks and calls torch's matmul.
    dtype: what `weight` reports, by default that of the bias. The output follows the input.
    """

    codes: torch.Tensor
    scales: torch.Tensor
    bias: nn.Parameter | None
    input_transform: InputTransform | None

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
        super().__init__()
        if not isinstance(packed, PackedTensor):
            raise TypeError(
                f"BitLinear takes a PackedTensor, got {type(packed).__name__}: "
                "use bitlinear.pack(weight) or BitLinear.from_linear(linear)"
            )
        if dtype is not None and not dtype.is_floating_point:
            raise TypeError(f"dtype must be a floating-point dtype, got {dtype}")
        self.out_features, self.in_features = packed.shape
        self._settings = Settings(self.in_features, packed.group_size, "float", "auto")
        self.activations, self.backend = activations, backend
        # Tensor objects of its own, by which debug mode tells apart layers that share a weight.
        self.register_buffer("codes", packed.data.detach())
        self.register_buffer("scales", packed.scales.detach())
        self.register_parameter("bias", None if bias is None else _as_bias(bias, packed))
        self.input_transform = input_transform
        self._dtype = dtype or (torch.get_default_dtype() if bias is None else bias.dtype)
        crosscheck.follow_environment()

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

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        # Module.__getattr__ costs about a microsecond a name, a tenth of a small layer's call.
        if "bias" in self._parameters:
            return self.multiply(input, self._parameters["bias"])
        return self.multiply(input, self.bias)

    def multiply(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        """The forward pass with another bias, as `F.linear(x, layer.weight, bias)` asks for."""
        if x.is_nested is True:  # under torch.fx it is a proxy, which has no truth value
            return self._multiply_nested(x, bias)
        if self.input_transform is not None:
            x = self.input_transform(x)
        buffers: dict[str, Any] = self._buffers
        return operators.linear(x, buffers["codes"], buffers["scales"], bias, self._settings)

    def _multiply_nested(self, x: Any, bias: torch.Tensor | None) -> torch.Tensor:
        if x.layout != torch.jagged:
            parts = [self.multiply(part, bias) for part in x.unbind()]
            return torch.nested.as_nested_tensor(parts)
        if x._ragged_idx == x.dim() - 1:
            raise ValueError("the last dimension of a nested input must not be the ragged one")
        # With the input's own offsets, so that the result can be added to it.
        return torch.nested.nested_tensor_from_jagged(
            self.multiply(x.values(), bias),
            x.offsets(),
            x.lengths(),
            x._ragged_idx,
            x._maybe_min_seqlen,
            x._maybe_max_seqlen,
        )

    @property
    def packed(self) -> PackedTensor:
        """The weight, sharing this layer's memory."""
        shape = (self.out_features, self.in_features)
        group_size = self._settings.group_size
        return PackedTensor(self.codes, self.scales, shape, group_size, check_values=False)

    @property
    def weight(self) -> torch.Tensor:
        """A read-only float `[out, in]` view for parents that inspect or use a child's weight."""
        if torch.compiler.is_compiling():
            # The compiler drops the unpacking when only the dtype or shape is read.
            return self.dense_weight(self._dtype)
        return WeightView(self, self._dtype)

    def dense_weight(self, dtype: torch.dtype) -> torch.Tensor:
        """A new dense `[out, in]` matrix with the input transform folded in."""
        if self.input_transform is None:
            return self.packed.unpack(dtype)
        return self.input_transform.fold_into(self.packed.unpack()).to(dtype)

    @property
    def activations(self) -> Activations:
        return self._settings.activations

    @activations.setter
    def activations(self, activations: Activations) -> None:
        check_choice("activations", activations, Activations)
        self._settings = self._settings._replace(activations=activations)

    @property
    def backend(self) -> BackendChoice:
        return self._settings.backend

    @backend.setter
    def backend(self, backend: BackendChoice) -> None:
        check_choice("backend", backend, BackendChoice)
        self._settings = self._settings._replace(backend=backend)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise AttributeError(READ_ONLY)
        super().__setattr__(name, value)
        if name == "_hf_hook":
            offload_packed_weight(self, value)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, bases={len(self.codes)}, "
            f"group_size={self._settings.group_size!r}, activations={self.activations!r}"
        )

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """Moves apply to everything, but a cast must not touch the codes or round the scales."""
        self._dtype = fn(torch.empty(0, dtype=self._dtype, device=self.codes.device)).dtype
        kept = (self.codes, self.scales)

        def keep_packed_dtypes(tensor: torch.Tensor) -> torch.Tensor:
            result = fn(tensor)
            if result.dtype != tensor.dtype and any(tensor is buffer for buffer in kept):
                return tensor.to(result.device)
            return result

        return super()._apply(keep_packed_dtypes, recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # Under this name the codes make a reader that expects a float weight fail loudly.
        destination[prefix + "weight"] = destination.pop(prefix + "codes")
        metadata = getattr(destination, "_metadata", None)
        if metadata is not None and prefix[:-1] in metadata:
            metadata[prefix[:-1]].update(
                in_features=self.in_features,
                group_size=self._settings.group_size,
                activations=self.activations,
            )

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        stored = {name: state_dict.pop(prefix + name, None) for name in ("weight", "scales")}
        absent = [prefix + name for name, tensor in stored.items() if tensor is None]
        if stored["weight"] is not None and stored["weight"].is_floating_point():
            error_msgs.append(f"{prefix}weight is not packed: load it before converting the model")
        elif len(absent) == 1:
            error_msgs.append(f"{absent[0]} is missing: codes and scales only load together")
        elif not absent:
            try:
                self._load_packed(stored["weight"], stored["scales"], local_metadata)
            except ValueError as error:
                error_msgs.append(f"cannot load {prefix}weight: {error}")
        missing: list[str] = []
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing, unexpected_keys, error_msgs
        )
        buffers = (prefix + "codes", prefix + "scales")
        missing_keys += absent + [key for key in missing if key not in buffers]

    def _load_packed(
        self, codes: torch.Tensor, scales: torch.Tensor, metadata: dict[str, Any]
    ) -> None:
        """Take on the stored bases and scale dtype, and the settings if they were kept too."""
        if metadata.get("in_features", self.in_features) != self.in_features:
            raise ValueError(f"it has {metadata['in_features']} inputs, not {self.in_features}")
        group_size = metadata.get("group_size", self._settings.group_size)
        packed = PackedTensor(codes, scales, (self.out_features, self.in_features), group_size)
        self.activations = metadata.get("activations", self.activations)
        self._settings = self._settings._replace(group_size=group_size)
        for name, new in (("codes", packed.data), ("scales", packed.scales)):
            old = getattr(self, name)
            if metadata.get("assign_to_params_buffers"):
                setattr(self, name, new)
            elif old.is_meta and not new.is_meta:
                raise ValueError("the layer is on the meta device; pass assign=True")
            elif old.shape == new.shape and old.dtype == new.dtype:
                old.copy_(new)  # in place, so that captured CUDA graphs see the new values
            else:
                setattr(self, name, new.to(old.device, copy=True))


def check_choice(name: str, value: object, choices: Any) -> None:
    """Refuse a value that is not one of a Literal type's."""
    if value not in get_args(choices):
        raise ValueError(f"{name} must be one of {get_args(choices)}, got {value!r}")


def _as_bias(bias: torch.Tensor, packed: PackedTensor) -> nn.Parameter:
    if bias.shape != packed.shape[:1] or not bias.is_floating_point():
        raise ValueError(
            f"bias must be a float tensor of shape ({packed.shape[0]},), "
            f"got {bias.dtype} {tuple(bias.shape)}"
        )
    if bias.device != packed.device:
        raise ValueError(f"bias is on {bias.device} but the weight is on {packed.device}")
    if isinstance(bias, nn.Parameter):
        return bias
    return nn.Parameter(bias.detach(), bias.requires_grad)
