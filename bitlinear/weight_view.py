"""What `layer.weight` returns: a float tensor in name, with no dense storage behind it."""

from typing import Any, Protocol, Self

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten

READ_ONLY = "a packed weight is read-only: pack the new values, or call bitlinear.dequantize first"

_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.matmul.default)
_MATMULS = (torch.matmul, torch.mm, torch.Tensor.matmul, torch.Tensor.__matmul__, torch.Tensor.mm)
_ADDMMS = (torch.addmm, torch.Tensor.addmm)
_CASTS = tuple(
    getattr(torch.Tensor, name) for name in ("to", "type_as", "float", "half", "bfloat16", "detach")
)
_WRITES = tuple(
    getattr(torch.Tensor, f"{name}_")
    for name in (
        "add",
        "sub",
        "mul",
        "div",
        "clamp",
        "copy",
        "fill",
        "zero",
        "masked_fill",
        "renorm",
    )
)
_TRANSPOSES = (torch.t, torch.Tensor.t, *(getattr(torch.Tensor, n).__get__ for n in ("T", "mT")))
# These bypass the dispatcher and read a tensor's memory.
_NEEDS_STORAGE = (torch.Tensor.numpy, torch.Tensor.tolist, torch.Tensor.__array__)


class Viewable(Protocol):
    """What a WeightView needs of the layer behind it."""

    in_features: int
    out_features: int
    codes: torch.Tensor

    def multiply(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor: ...

    def dense_weight(self, dtype: torch.dtype) -> torch.Tensor: ...


class _ReadOnly(torch.Tensor):
    """Reads see `dense()`. A write would reach only that copy and be lost, so it is refused."""

    def dense(self) -> torch.Tensor:
        raise NotImplementedError

    def __deepcopy__(self, memo: object) -> torch.Tensor:
        return self.dense().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.dense().__reduce_ex__(protocol)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.linear and len(args) > 1 and _is_weight(args[1], transposed=False):
            x, weight, *bias = args
            return weight.layer.multiply(x, bias[0] if bias else kwargs.get("bias"))
        if func is F.embedding and _is_plain_lookup(args, kwargs):
            return args[1].layer.look_up(args[0])
        if func == torch.Tensor.data.__set__:  # type: ignore[attr-defined]
            raise RuntimeError(READ_ONLY)
        if func == torch.Tensor.data.__get__:  # type: ignore[attr-defined]
            # With real memory, which `linear.weight.data = layer.weight.data` takes over unasked.
            return _WeightPart(args[0].dense())
        if func in _NEEDS_STORAGE:
            result = func(args[0].dense(), *args[1:], **kwargs)
            if func is not torch.Tensor.tolist:
                result.flags.writeable = False
            return result
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if _writes_to_read_only(func, args, kwargs):
            raise RuntimeError(READ_ONLY)
        product = None if kwargs else _as_layer_call(func, args)
        if product is not None:
            return product
        if func.is_view and isinstance(args[0], _ReadOnly):
            with torch.inference_mode(args[0].is_inference()):  # a view must match its base
                return _view(func, args[0], args[1:], kwargs)
        args, kwargs = tree_map_only(_ReadOnly, lambda tensor: tensor.dense(), (args, kwargs))
        return func(*args, **kwargs)


class WeightView(_ReadOnly):
    """Serves parents that read a child's weight instead of calling it.

    Its dtype, shape and device cost nothing to read. A product with it runs the layer's kernel,
    any other read unpacks a temporary copy, and a write is refused. Being a tensor subclass also
    turns off the fast paths of torch's attention modules, which would bypass the layer.
    """

    layer: Viewable
    transposed: bool

    def __new__(cls, layer: Viewable, dtype: torch.dtype, transposed: bool = False) -> Self:
        shape, strides = (layer.out_features, layer.in_features), (layer.in_features, 1)
        order = -1 if transposed else 1
        view = torch.Tensor._make_wrapper_subclass(
            cls, shape[::order], strides[::order], dtype=dtype, device=layer.codes.device
        )
        torch._C._set_throw_on_mutable_data_ptr(view)  # or its address would be null
        view.layer, view.transposed = layer, transposed
        return view

    def dense(self) -> torch.Tensor:
        weight = self.layer.dense_weight(self.dtype)
        return weight.T if self.transposed else weight

    def __repr__(self) -> str:  # type: ignore[override]
        return f"WeightView({getattr(self.layer, 'packed', self.shape)!r}, dtype={self.dtype})"


class _WeightPart(_ReadOnly):
    """The unpacked weight, or a slice or reshape of it."""

    unpacked: torch.Tensor

    def __new__(cls, part: torch.Tensor) -> Self:
        view = torch.Tensor._make_subclass(cls, part)
        view.unpacked = part
        return view

    def dense(self) -> torch.Tensor:
        return self.unpacked

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.unpacked)


class _CompiledView(torch.Tensor):
    """WeightView for torch.compile, which cannot trace a tensor that has no storage.

    It holds the dense weight, whose unpacking the compiler drops unless something reads values.
    """

    layer: Any
    transposed: bool

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        first: Any = args[0] if args else None
        second: Any = args[1] if len(args) > 1 else None
        if isinstance(first, cls) and func in _WRITES:
            raise RuntimeError(READ_ONLY)
        if func is F.linear:
            weight = kwargs.get("weight", second)
            if _is_compiled(weight, transposed=False) and not isinstance(first, cls):
                return weight.layer.multiply(
                    first, args[2] if len(args) > 2 else kwargs.get("bias")
                )
        elif func is F.embedding and _is_compiled(second, transposed=False):
            if hasattr(second.layer, "look_up") and kwargs.get("max_norm") is None:
                return second.layer.look_up(first)
        elif func in _MATMULS and not kwargs:
            if _is_compiled(second, transposed=True) and not isinstance(first, cls):
                return second.layer.multiply(first, None)
        elif func in _ADDMMS and not kwargs and _is_compiled(args[2], transposed=True):
            return args[2].layer.multiply(second, None) + first
        elif func is F.multi_head_attention_forward and _is_compiled(args[11], transposed=False):
            # The compiler does not look inside, so the output projection is done out here.
            identity = torch.eye(first.shape[-1], dtype=first.dtype, device=first.device)
            inputs: Any = (*args[:11], identity, None, *args[13:])
            heads, attention = func(*inputs, **kwargs)
            return args[11].layer.multiply(heads, args[12]), attention
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs)
            if isinstance(first, cls) and _transposes(func, args[1:]):
                return _as_compiled(result, first.layer, not first.transposed)
            if isinstance(first, cls) and func in _CASTS and result.dtype == first.dtype:
                return first if result.device == first.device else result
        return result


def compiled_view(layer: Viewable, dtype: torch.dtype) -> torch.Tensor:
    dense = layer.dense_weight(dtype)
    # Non-strict export runs on fake tensors, which take no subclass.
    return _as_compiled(dense, layer, False) if torch.compiler.is_dynamo_compiling() else dense


def _as_compiled(dense: torch.Tensor, layer: Viewable, transposed: bool) -> torch.Tensor:
    view = dense.as_subclass(_CompiledView)
    view.layer, view.transposed = layer, transposed
    return view


def _is_compiled(value: Any, transposed: bool) -> bool:
    return isinstance(value, _CompiledView) and value.transposed == transposed


def _transposes(func: Any, args: Any) -> bool:
    if func in (torch.transpose, torch.Tensor.transpose):
        return len(args) == 2 and args[0] % 2 != args[1] % 2
    return func in _TRANSPOSES


def _view(func: Any, source: _ReadOnly, args: Any, kwargs: dict[str, Any]) -> Any:
    if isinstance(source, WeightView):
        is_idle_cast = func is aten.to.dtype and (*args, *kwargs.values()) == (source.dtype,)
        if is_idle_cast or func in (aten.detach.default, aten.alias.default):
            return WeightView(source.layer, source.dtype, source.transposed)
        if (
            func in (aten.t.default, aten.numpy_T.default, aten.mT.default)
            or (func is aten.permute.default and [dim % 2 for dim in args[0]] == [1, 0])
            or (func is aten.transpose.int and args[0] % 2 != args[1] % 2)
        ):
            return WeightView(source.layer, source.dtype, not source.transposed)
    dense = source.dense()
    memory = dense.untyped_storage()
    # Some operations, such as `to`, return either a view or a copy that may be written.
    return tree_map_only(
        torch.Tensor,
        lambda part: _WeightPart(part) if part.untyped_storage() is memory else part,
        func(dense, *args, **kwargs),
    )


def _is_weight(value: object, transposed: bool) -> bool:
    return isinstance(value, WeightView) and value.transposed == transposed


def _is_plain_lookup(args: Any, kwargs: dict[str, Any]) -> bool:
    is_table = _is_weight(args[1], transposed=False) and hasattr(args[1].layer, "look_up")
    return is_table and kwargs.get("max_norm") is None


def _as_layer_call(func: Any, args: Any) -> torch.Tensor | None:
    """The layer's own product, if that is what `func` asks for."""
    if func is aten.linear.default and _is_weight(args[1], transposed=False):
        x, weight, *bias = args
    elif func in _PRODUCTS and _is_weight(args[-1], transposed=True):
        *bias, x, weight = args
    else:
        return None
    addend = bias[0] if bias else None
    if isinstance(x, _ReadOnly) or isinstance(addend, _ReadOnly):
        return None
    if addend is None or addend.shape == (weight.layer.out_features,):
        return weight.layer.multiply(x, addend)
    return weight.layer.multiply(x, None).add_(addend)


def _writes_to_read_only(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    parameters = func._schema.arguments
    given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    written = [given.get(p.name) for p in parameters if p.alias_info and p.alias_info.is_write]
    return any(isinstance(target, _ReadOnly) for target in tree_leaves(written))
