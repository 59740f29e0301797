"""BitEmbedding: an nn.Embedding that keeps its table packed."""

from functools import cache
from typing import Any

import torch
from torch import nn

from bitlinear import operators
from bitlinear.backends import optional
from bitlinear.backends.base import BackendChoice
from bitlinear.int8 import Int8Tensor, Matrix
from bitlinear.packed_module import PackedModule
from bitlinear.packing import PackedTensor
from bitlinear.rotating import rotate
from bitlinear.transforms import Hadamard

_TABLE_PARTS = {"weight", "codes", "scales", "bias", "input_transform"}
_MODULE_ATTRIBUTES = {*vars(nn.Module()), "forward", "_old_forward", "_hf_hook"}
_PACKED_ATTRIBUTES = {"in_features", "out_features", "_settings", "_dtype", "_tied"}


class BitEmbedding(PackedModule, nn.Embedding):  # type: ignore[override]
    """A lookup in a ternary or int8 `[tokens, width]` matrix.

    input_transform: the rotation that a head with this matrix applies to its input. Its inverse
        follows the lookup.
    dtype: of the output.
    """

    kind = "embedding"

    _float_class: type[nn.Embedding] = nn.Embedding

    def __init__(
        self,
        packed: Matrix,
        padding_idx: int | None = None,
        backend: BackendChoice = "auto",
        *,
        input_transform: Hadamard | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if not isinstance(packed, PackedTensor | Int8Tensor):
            raise TypeError(f"BitEmbedding takes a packed matrix, got {type(packed).__name__}")
        if not isinstance(input_transform, Hadamard | None):
            raise TypeError(f"an embedding's transform must be a Hadamard, got {input_transform}")
        PackedModule.__init__(self, packed, None, "float", backend, input_transform, dtype)
        self.num_embeddings, self.embedding_dim = packed.shape
        self.padding_idx, self.max_norm, self.norm_type = padding_idx, None, 2.0
        self.scale_grad_by_freq = self.sparse = False

    @staticmethod
    def replacing(embedding: nn.Embedding, packed: Matrix, **options: Any) -> "BitEmbedding":
        """One that keeps whatever `embedding`'s class does around the lookup, such as a scale."""
        if embedding.max_norm is not None:
            raise ValueError("an embedding with max_norm rewrites its weight, and cannot be packed")
        layer = _blank(getattr(embedding, "_float_class", type(embedding)))
        BitEmbedding.__init__(layer, packed, embedding.padding_idx, **options)
        _copy_the_rest(embedding, layer)
        return layer

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self.look_up(input)

    def look_up(self, ids: torch.Tensor) -> torch.Tensor:
        """The table's own rows, as `F.embedding(ids, layer.weight)` asks for."""
        transform, settings = self.input_transform, self._settings
        dtype = (
            self._dtype if transform is None else torch.promote_types(self._dtype, torch.float32)
        )
        if operators.is_watched(ids):
            layout = (settings.in_features, str(settings.group_size), settings.backend)
            rows = torch.ops.bitlinear.lookup(ids, self.codes, self.scales, dtype, *layout)
        else:
            rows = optional.look_up(ids, self.codes, self.scales, dtype, settings)
        if not isinstance(transform, Hadamard):
            return rows
        rows = rotate(rows, transform.signs, transform.block_size, True, settings.backend)
        return rows.to(self._dtype)

    def to_float(self) -> nn.Module:
        embedding = object.__new__(self._float_class)
        nn.Module.__init__(embedding)
        embedding.weight = nn.Parameter(self.dense_weight(self._dtype))
        _copy_the_rest(self, embedding)
        return embedding

    def extra_repr(self) -> str:
        return str(self.packed)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank, (self._float_class,), self.__getstate__()


def _blank(float_class: Any) -> BitEmbedding:
    return object.__new__(_packed_class(float_class))


@cache
def _packed_class(float_class: type[nn.Embedding]) -> type[BitEmbedding]:
    """In this order of bases, the float class's `super().forward` is the packed lookup."""
    if float_class is nn.Embedding:
        return BitEmbedding
    members = {"_float_class": float_class, "__module__": __name__}
    return type(f"Bit{float_class.__name__}", (float_class, BitEmbedding), members)


def _copy_the_rest(source: nn.Module, target: nn.Module) -> None:
    """All but the table and the hooks."""
    skipped = _TABLE_PARTS | _MODULE_ATTRIBUTES | _PACKED_ATTRIBUTES
    vars(target).update({k: v for k, v in vars(source).items() if k not in skipped})
    for table in ("_parameters", "_buffers", "_modules"):
        members = getattr(source, table).items()
        getattr(target, table).update({k: v for k, v in members if k not in _TABLE_PARTS})
    target._non_persistent_buffers_set |= source._non_persistent_buffers_set
    target.training = source.training


@torch.library.custom_op("bitlinear::lookup", mutates_args=())
def _operator(
    ids: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    dtype: torch.dtype,
    in_features: int,
    group_size: str,
    backend: str,
) -> torch.Tensor:
    settings = operators.parse_settings(in_features, group_size, "float", backend)
    return optional.look_up(ids, codes, scales, dtype, settings)


@_operator.register_fake
def _operator_shape(
    ids: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    dtype: torch.dtype,
    in_features: int,
    *settings: str,
) -> torch.Tensor:
    return ids.new_empty((*ids.shape, in_features), dtype=dtype)
