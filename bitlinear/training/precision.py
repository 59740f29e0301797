"""The passes in bfloat16, where that is faster."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only


@contextmanager
def mixed_precision(device: torch.device) -> Iterator[None]:
    """A CPU without instructions for bfloat16 is many times slower at it, and keeps float32."""
    if device.type == "cuda":
        with torch.autocast("cuda", torch.bfloat16):
            yield
    elif torch.cpu._is_avx512_bf16_supported():
        with torch.autocast("cpu", torch.bfloat16), _Float32Attention():
            yield
    else:
        yield


class _Float32Attention(TorchFunctionMode):
    """On a CPU, the backward pass of short texts' attention is four times slower in bfloat16."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is not F.scaled_dot_product_attention or not torch.is_grad_enabled():
            return func(*args, **kwargs or {})
        args, kwargs = tree_map_only(torch.Tensor, _widened, (args, kwargs or {}))
        with torch.autocast("cpu", enabled=False):
            return func(*args, **kwargs)


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.is_floating_point() else tensor
