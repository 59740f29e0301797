"""What `layer.weight` returns: a float tensor in name, with no dense storage behind it."""

from typing import TYPE_CHECKING, Any, Self

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

if TYPE_CHECKING:
    from bitlinear.layer import BitLinear

aten = torch.ops.aten


class WeightView(torch.Tensor):
    """Serves parents that read a child's weight instead of calling it.

    Its dtype, shape and device cost nothing to read. A product with it runs the layer's kernel,
    any other read unpacks a temporary copy, and a write is refused. Being a tensor subclass also
    turns off the fast paths of torch's attention modules, which would bypass the layer.
    """

    layer: "BitLinear"
    transposed: bool

    def __new__(cls, layer: "BitLinear", dtype: torch.dtype, transposed: bool = False) -> Self:
        shape, strides = (layer.out_features, layer.in_features), (layer.in_features, 1)
        order = -1 if transposed else 1
        view = torch.Tensor._make_wrapper_subclass(
            cls, shape[::order], strides[::order], dtype=dtype, device=layer.codes.device
        )
        view.layer, view.transposed = layer, transposed
        return view

    def dense(self) -> torch.Tensor:
        weight = self.layer.dense_weight(self.dtype)
        return weight.T if self.transposed else weight

    def __repr__(self, *, tensor_contents: object = None) -> str:
        return f"WeightView({self.layer.packed!r}, dtype={self.dtype})"

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.linear and len(args) > 1 and isinstance(args[1], cls):
            x, weight, *bias = args
            if not weight.transposed:
                return weight.layer.multiply(x, bias[0] if bias else kwargs.get("bias"))
        if func == torch.Tensor.data.__set__ and isinstance(args[0], cls):  # type: ignore[attr-defined]
            raise _read_only()
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in (aten.t.default, aten.detach.default, aten.alias.default):
            (view,) = args
            with torch.inference_mode(view.is_inference()):
                return cls(view.layer, view.dtype, view.transposed != (func is aten.t.default))
        if func in (aten.mm.default, aten.addmm.default) and not kwargs:
            *addend, x, weight = args
            if isinstance(weight, cls) and weight.transposed and not isinstance(x, cls):
                result = weight.layer.multiply(x, None)
                return result.add_(addend[0]) if addend else result
        if func is aten.linear.default and isinstance(args[1], cls) and not args[1].transposed:
            return args[1].layer.multiply(args[0], args[2] if len(args) > 2 else None)
        if func._schema.is_mutable and any(
            isinstance(target, cls) for target in tree_leaves((args[0], kwargs.get("out")))
        ):
            raise _read_only()
        args, kwargs = tree_map_only(cls, cls.dense, (args, kwargs))
        return func(*args, **kwargs)


def _read_only() -> RuntimeError:
    return RuntimeError("a BitLinear's weight is read-only: pack the new values into a new layer")
