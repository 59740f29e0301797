"""`resize_token_embeddings` for a model whose embedding or head is packed."""

import warnings
import weakref
from typing import Any

from torch import nn

from bitlinear.packed_module import PackedModule
from bitlinear.packing import ceil_div
from bitlinear.swap import roles
from bitlinear.swap.dequantizing import restore_floats


def keep_resizable(model: nn.Module) -> None:
    """Call once the packed modules are in place."""
    for owner in filter(roles.is_transformers_model, model.modules()):
        if _packed_ends(owner):
            vars(owner)["resize_token_embeddings"] = _Resize(owner)


class _Resize:
    """transformers resizes only float modules, and new rows need training, so both are unpacked."""

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)  # a cycle would keep the device's memory after `del model`

    def __call__(
        self,
        new_num_tokens: int | None = None,
        pad_to_multiple_of: int | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        model: Any = self._model()
        size = len(model.get_input_embeddings().weight)
        multiple = pad_to_multiple_of or 1
        wanted = ceil_div(size if new_num_tokens is None else new_num_tokens, multiple) * multiple
        if wanted != size and (ends := _packed_ends(model)):
            warnings.warn(
                "resize_token_embeddings leaves the embedding and the head in floats: "
                'bitlinear.convert(model, embeddings="int8") packs them again',
                stacklevel=2,
            )
            tables = [end.codes for end in ends]
            restore_floats(model, lambda layer: any(layer.codes is codes for codes in tables))
        resize = type(model).resize_token_embeddings
        return resize(model, new_num_tokens, pad_to_multiple_of, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._model(),)


def _packed_ends(model: nn.Module) -> list[PackedModule]:
    ends = roles.asked(model, "get_input_embeddings") + roles.asked(model, "get_output_embeddings")
    return [module for module in ends if isinstance(module, PackedModule)]
