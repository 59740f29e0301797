"""A checkpoint as its headers describe it. Every reader makes one; values are read on demand."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch

from bitlinear.checkpoints.storage.manifest import LayerRecord, Manifest
from bitlinear.packing import PackedTensor
from bitlinear.splits import Part, Split

MODEL_DTYPES = {
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "float32": torch.float32,
    "float64": torch.float64,
}


@dataclass(frozen=True, eq=False)
class StoredTensor:
    shape: tuple[int, ...]
    dtype: torch.dtype
    nbytes: int  # in the file, where it may be quantized
    read: Callable[[], torch.Tensor]
    # The same values as consecutive pieces, so that a cast need not hold two whole copies.
    pieces: Callable[[], Iterable[torch.Tensor]] | None = None
    # Reads that part and no more, where the file's layout allows it.
    part: Callable[[Part], torch.Tensor] | None = None

    @classmethod
    def holding(cls, tensor: torch.Tensor) -> Self:
        return cls(tuple(tensor.shape), tensor.dtype, tensor.nbytes, lambda: tensor)

    def read_as(self, dtype: torch.dtype, name: str) -> torch.Tensor:
        if dtype == self.dtype or self.pieces is None:
            return cast(self.read(), dtype, name)
        return joined((cast(piece, dtype, name) for piece in self.pieces()), self.shape, dtype)

    def read_part(self, part: Part | None) -> torch.Tensor:
        if part is None:
            return self.read()
        return part.of(self.read()) if self.part is None else self.part(part)

    def describe(self) -> str:
        return f"{dtype_name(self.dtype)} {list(self.shape)}"


@dataclass(frozen=True, eq=False)
class StoredLayer:
    """A ternary weight. Its scales may turn out coarser than `record` says, once they are read."""

    record: LayerRecord
    encoding: str
    nbytes: int
    read: Callable[[], PackedTensor]
    read_share: Callable[[Split], PackedTensor] | None = None  # without reading the rest


@dataclass
class Checkpoint:
    format: str
    config: dict[str, Any]  # for transformers, less any quantization_config; empty if there is none
    tensors: dict[str, StoredTensor]  # all but the ternary weights; a shared one is one object
    layers: dict[str, StoredLayer] = field(default_factory=dict)
    # Whether every tensor must find a place in the model. For a format that we translate, one left
    # over means a part of the computation that we would leave out.
    exhaustive: bool = False
    # Why it cannot be held exactly. `inspect` prints these; for anything else they are errors.
    refusals: list[str] = field(default_factory=list)
    manifest: Manifest | None = None  # if it is in our format
    path: Path = Path()  # the folder, or the file if it stands alone

    @property
    def nbytes(self) -> int:
        stored: set[StoredTensor | StoredLayer] = {*self.tensors.values(), *self.layers.values()}
        return sum(item.nbytes for item in stored)

    @property
    def dtype(self) -> torch.dtype:
        """The model's float dtype: what its config says, or else that of its largest tensor."""
        name = self.config.get("dtype") or self.config.get("torch_dtype")
        if name is None:
            floats = [t for t in self.tensors.values() if t.dtype in MODEL_DTYPES.values()]
            return max(floats, key=lambda t: t.nbytes).dtype if floats else torch.float32
        if not isinstance(name, str) or name not in MODEL_DTYPES:
            raise ValueError(
                f"config.json: dtype must be one of {list(MODEL_DTYPES)}, not {name!r}"
            )
        return MODEL_DTYPES[name]


def cast(tensor: torch.Tensor, dtype: torch.dtype, name: str) -> torch.Tensor:
    """`tensor.to(dtype)`, refusing to turn a finite value into Inf."""
    if tensor.dtype == dtype:
        return tensor
    narrows = (
        tensor.is_floating_point()
        and dtype.is_floating_point
        and torch.finfo(dtype).max < torch.finfo(tensor.dtype).max
    )
    result = tensor.to(dtype)
    suspect = narrows and result.numel() and not torch.stack(torch.aminmax(result)).isfinite().all()
    if suspect and (result.isinf() & tensor.isfinite()).any():
        raise ValueError(f"{name} has values too large for {dtype_name(dtype)}")
    return result


def joined(
    pieces: Iterable[torch.Tensor], shape: tuple[int, ...], dtype: torch.dtype
) -> torch.Tensor:
    whole, start = torch.empty(shape, dtype=dtype, device="cpu"), 0
    for piece in pieces:
        whole.view(-1)[start : start + piece.numel()] = piece.flatten()
        start += piece.numel()
    return whole


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
