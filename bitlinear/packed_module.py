"""PackedModule: a module that holds one packed matrix, through casts, moves and state dicts."""

from collections.abc import Callable
from typing import Any, ClassVar, Self
from weakref import WeakSet

import torch
from torch import nn

from bitlinear import crosscheck, operators
from bitlinear.backends.base import Activations, BackendChoice
from bitlinear.backends.dispatch import Settings
from bitlinear.int8 import Int8Tensor, Matrix, packed_matrix
from bitlinear.offloading import offload_packed_weight
from bitlinear.record import Kind, LayerRecord, check_choice
from bitlinear.transforms import Hadamard, InputTransform
from bitlinear.weight_view import READ_ONLY, WeightView, compiled_view

_alive: "WeakSet[PackedModule]" = WeakSet()


class PackedModule(nn.Module):
    """The base of BitLinear, Int8Linear, BitEmbedding and GroupedLinear.

    The matrix is in the buffers `codes` and `scales`; a state dict calls the codes `weight`.
    """

    kind: ClassVar[Kind] = "linear"

    codes: torch.Tensor
    scales: torch.Tensor
    bias: nn.Parameter | None
    input_transform: InputTransform | None

    # Whether other modules hold these very tensor objects. Older pickles lack the attribute.
    _tied = False

    def __init__(
        self,
        packed: Matrix,
        bias: torch.Tensor | None,
        activations: Activations,
        backend: BackendChoice,
        input_transform: InputTransform | None,
        dtype: torch.dtype | None,
    ) -> None:
        nn.Module.__init__(self)  # not nn.Embedding's, which would make a float weight
        if dtype is not None and not dtype.is_floating_point:
            raise TypeError(f"dtype must be a floating-point dtype, got {dtype}")
        self.out_features, self.in_features = packed.shape
        self._settings = Settings(self.in_features, packed.group_size, "float", "auto")
        self.activations, self.backend = activations, backend
        # Tensor objects of its own: sharing memory is not yet a tie.
        self.register_buffer("codes", packed.data.detach())
        self.register_buffer("scales", packed.scales.detach())
        self.register_parameter("bias", None if bias is None else _as_bias(bias, packed))
        if isinstance(input_transform, Hadamard) and not input_transform.signs.is_meta:
            input_transform.to(packed.device)
        self.input_transform = input_transform
        self._dtype = dtype or (torch.get_default_dtype() if bias is None else bias.dtype)
        _alive.add(self)
        crosscheck.follow_environment()

    def record(self) -> LayerRecord:
        return LayerRecord.of(self.packed, self.activations, self.input_transform, self.kind)

    def to_float(self) -> nn.Module:
        """A float module that computes the same, but for any rounding of activations."""
        raise NotImplementedError

    def tie_to(self, source: "PackedModule") -> None:
        """Hold `source`'s very tensors, as one copy through moves, copies and state dicts."""
        if (source.packed.shape, source.codes.dtype) != (self.packed.shape, self.codes.dtype):
            raise ValueError(f"cannot tie {self.packed} to {source.packed}")
        self.codes, self.scales = source.codes, source.scales
        self.input_transform = source.input_transform
        self._settings = self._settings._replace(group_size=source._settings.group_size)
        self._tied = source._tied = True

    def multiply(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        """The forward pass with another bias, as `F.linear(x, layer.weight, bias)` asks for."""
        if x.is_nested is True:  # under torch.fx it is a proxy, which has no truth value
            return self._multiply_nested(x, bias)
        # Module.__getattr__ costs about a microsecond a name, a tenth of a small layer's call.
        buffers: dict[str, Any] = self._buffers
        codes, scales = buffers["codes"], buffers["scales"]
        transform = self._modules.get("input_transform") or self.input_transform
        if type(transform) is Hadamard:
            return transform.then_linear(x, codes, scales, bias, self._settings)
        if transform is not None:
            x = transform(x)
        return operators.linear(x, codes, scales, bias, self._settings)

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
    def packed(self) -> Matrix:
        """The weight, sharing this layer's memory."""
        return packed_matrix(self.codes, self.scales, self.in_features, self._settings.group_size)

    @property
    def weight(self) -> torch.Tensor:
        """A read-only float `[out, in]` view for parents that inspect or use a child's weight."""
        if torch.compiler.is_compiling():
            return compiled_view(self, self._dtype)
        view = WeightView(self, self._dtype)
        if self._tied or self.kind == "embedding":
            # transformers' `tie_weights` takes nothing but a Parameter.
            view._is_param = True  # type: ignore[attr-defined]
        return view

    def dense_weight(self, dtype: torch.dtype) -> torch.Tensor:
        """A new dense `[out, in]` matrix with the input transform folded in."""
        if self.input_transform is None:
            return self.packed.unpack(dtype)
        wide = torch.promote_types(dtype, torch.float32)
        return self.input_transform.fold_into(self.packed.unpack(wide)).to(dtype)

    @property
    def activations(self) -> Activations:
        return self._settings.activations

    @activations.setter
    def activations(self, activations: Activations) -> None:
        check_choice("activations", activations, Activations)
        if activations != "float" and self._settings.group_size == Int8Tensor.group_size:
            raise ValueError("an int8 matrix takes only float activations")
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
            self._take_weight(value)
            return
        super().__setattr__(name, value)
        if name == "_hf_hook":
            offload_packed_weight(self, value)

    def _take_weight(self, value: object) -> None:
        """`head.weight = embedding.weight` ties the two."""
        source = value.layer if isinstance(value, WeightView) and not value.transposed else None
        if source is self:
            return
        if not isinstance(source, PackedModule) or not (source._tied or source.kind == "embedding"):
            raise AttributeError(READ_ONLY)
        self.tie_to(source)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _alive.add(self)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """Moves apply to everything, but a cast must not touch the codes or round the scales."""
        self._dtype = fn(torch.empty(0, dtype=self._dtype, device=self.codes.device)).dtype
        kept = (self.codes, self.scales)

        def keep_packed_dtypes(tensor: torch.Tensor) -> torch.Tensor:
            result = fn(tensor)
            if not any(tensor is buffer for buffer in kept):
                return result
            moved = result if result.dtype == tensor.dtype else tensor.to(result.device)
            return self._replacing(tensor, moved)

        return super()._apply(keep_packed_dtypes, recurse)

    def _replacing(self, old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
        """What to hold in the place of `old`. A tied tensor stays one object, as Parameters do."""
        if self._tied and new is not old and torch._has_compatible_shallow_copy_type(old, new):
            old.data = new
            return old
        return new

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
        if codes.dtype != self.codes.dtype:
            raise ValueError(f"codes must be {self.codes.dtype}, got {codes.dtype}")
        group_size = metadata.get("group_size", self._settings.group_size)
        packed = packed_matrix(codes, scales, self.in_features, group_size, check_values=True)
        if packed.shape[0] != self.out_features:
            raise ValueError(f"it must have shape {self.packed.shape}, got {packed.shape}")
        assign = metadata.get("assign_to_params_buffers")
        if self.codes.is_meta and not codes.is_meta and not assign:
            raise ValueError("the layer is on the meta device; pass assign=True")
        self.activations = metadata.get("activations", self.activations)
        self._settings = self._settings._replace(group_size=group_size)
        for name, new in (("codes", packed.data), ("scales", packed.scales)):
            old = getattr(self, name)
            if assign:
                setattr(self, name, self._replacing(old, new))
            elif (old.shape, old.dtype) == (new.shape, new.dtype) and _may_overwrite(old):
                old.copy_(new)  # in place, so that captured CUDA graphs see the new values
            else:
                setattr(self, name, self._replacing(old, new.to(old.device, copy=True)))


def _may_overwrite(tensor: torch.Tensor) -> bool:
    """Not if a twin, or the PackedTensor that the layer was made from, would change with it."""
    memory = tensor.untyped_storage()
    if torch._C._storage_Use_Count(memory._cdata) <= 2:  # `tensor` and `memory`
        return True
    # A CUDA graph may hold the address, so there only another layer is a reason to move.
    return tensor.is_cuda and not any(
        other is not tensor and other.untyped_storage() is memory
        for module in _alive
        for other in (module.codes, module.scales)
    )


def _as_bias(bias: torch.Tensor, packed: Matrix) -> nn.Parameter:
    if bias.shape != packed.shape[:1] or not bias.is_floating_point():
        raise ValueError(
            f"bias must be a float tensor of shape ({packed.shape[0]},), "
            f"got {bias.dtype} {tuple(bias.shape)}"
        )
    if bias.device != packed.device:
        raise ValueError(f"bias is on {bias.device} but the weight is on {packed.device}")
    if isinstance(bias, nn.Parameter):
        return bias
    return nn.Parameter(bias.detach().clone(), bias.requires_grad)
