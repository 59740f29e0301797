"""A checkpoint as its headers describe it. Every reader makes one; values are read on demand."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch

from bitlinear.checkpoints.storage.manifest import Manifest, about
from bitlinear.int8 import Matrix
from bitlinear.packing import PackedTensor
from bitlinear.record import LayerRecord
from bitlinear.splits import Part, Split
from bitlinear.transforms import Hadamard

CPU = torch.device("cpu")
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
    # If the file holds it in a rotated basis: that matrix and its rotation, which `read` folds in.
    rotated: "tuple[StoredTensor, StoredRotation] | None" = None

    @classmethod
    def holding(cls, tensor: torch.Tensor) -> Self:
        return cls(
            tuple(tensor.shape),
            tensor.dtype,
            tensor.numel() * tensor.element_size(),
            lambda: tensor,
        )

    def read_as(self, dtype: torch.dtype, name: str, device: torch.device = CPU) -> torch.Tensor:
        """Where the file allows it, host memory holds one piece at a time."""
        if self.pieces is None or (dtype == self.dtype and device == CPU):
            return cast(self.read(), dtype, name).to(device)
        pieces = (cast(piece.to(device), dtype, name) for piece in self.pieces())
        return joined(pieces, self.shape, dtype, device)

    def row_blocks(self) -> Iterator[torch.Tensor]:
        """A matrix as consecutive runs of whole rows."""
        width, rest = self.shape[-1], torch.empty(0, dtype=self.dtype, device=CPU)
        for piece in [self.read()] if self.pieces is None else self.pieces():
            values = torch.cat([rest, piece.flatten()]) if len(rest) else piece.flatten()
            whole = len(values) // width * width
            rest = values[whole:]
            if whole:
                yield values[:whole].view(-1, width)

    def read_part(self, part: Part | None) -> torch.Tensor:
        if part is None:
            return self.read()
        return part.of(self.read()) if self.part is None else self.part(part)

    def describe(self) -> str:
        return f"{dtype_name(self.dtype)} {list(self.shape)}"


@dataclass(frozen=True, eq=False)
class StoredRotation:
    block_size: int
    signs: StoredTensor  # int8 [in]

    def describe(self) -> dict[str, Any]:
        """As a LayerRecord's `input_transform`."""
        return {"kind": Hadamard.kind, "block_size": self.block_size}

    def transform(self) -> Hadamard:
        return Hadamard(self.signs.shape[0], self.block_size, self.signs.read())

    def folded_into(self, stored: StoredTensor) -> StoredTensor:
        """The float32 matrix that needs no rotation, for a linear layer and an embedding alike."""

        def pieces() -> Iterator[torch.Tensor]:
            transform = self.transform()
            return (transform.fold_into(rows.float()) for rows in stored.row_blocks())

        def read() -> torch.Tensor:
            return joined(pieces(), stored.shape, torch.float32)

        return StoredTensor(
            stored.shape, torch.float32, stored.nbytes, read, pieces, rotated=(stored, self)
        )


@dataclass(frozen=True, eq=False)
class StoredLayer:
    """A packed matrix. Its scales may turn out coarser than `record` says, once they are read."""

    record: LayerRecord
    encoding: str
    nbytes: int
    # Takes the device that the matrix is wanted on. A reader may convert there, or ignore it.
    # Layers that have one `read` have one matrix.
    read: Callable[[torch.device], Matrix]
    read_share: Callable[[Split], PackedTensor] | None = None  # without reading the rest


@dataclass
class Checkpoint:
    format: str
    config: dict[str, Any]  # for transformers, less any quantization_config; empty if there is none
    tensors: dict[str, StoredTensor]  # all but the packed matrices; a shared one is one object
    # By module name. A head that is tied to its embedding needs no entry of its own.
    layers: dict[str, StoredLayer] = field(default_factory=dict)
    # Whether every tensor must find a place in the model. For a format that we translate, one left
    # over means a part of the computation that we would leave out.
    exhaustive: bool = False
    # Why it cannot be held exactly. `inspect` prints these; for anything else they are errors.
    refusals: list[str] = field(default_factory=list)
    manifest: Manifest | None = None  # if it is in our format
    path: Path = Path()  # the folder, or the file if it stands alone
    generation: dict[str, Any] | None = None  # its generation_config.json
    _signs: dict[StoredTensor | int, StoredTensor] = field(default_factory=dict, repr=False)

    def rotate(self, name: str, block_size: int, signs: StoredTensor | None) -> None:
        """Say that the module `name`, packed or float, holds its weight in a Hadamard basis."""
        layer, weight = self.layers.get(name), self.tensors.get(f"{name}.weight")
        shape = layer.record.shape if layer else weight.shape if weight else ()
        with about(f"the rotation of {name}"):
            if len(shape) != 2:
                raise ValueError("there is no such matrix")
            if (layer and layer.record.input_transform) or (weight and weight.rotated):
                raise ValueError("its input is transformed already")
            if signs is not None and signs.shape != shape[1:]:
                raise ValueError(f"it has {shape[1]} inputs, but the signs are {signs.describe()}")
            width = shape[1]
            checked = StoredTensor((width,), torch.int8, width, partial(_signs, name, signs, width))
            rotation = StoredRotation(block_size, self._signs.setdefault(signs or width, checked))
            with torch.device("meta"):
                Hadamard(width, block_size)
        if layer is not None:
            record = replace(layer.record, input_transform=rotation.describe())
            self.layers[name] = replace(layer, record=record)
            self.tensors[f"{name}.input_transform.signs"] = rotation.signs
        elif weight is not None:
            self.tensors[f"{name}.weight"] = rotation.folded_into(weight)

    @property
    def nbytes(self) -> int:
        matrices = {layer.read: layer.nbytes for layer in self.layers.values()}
        return sum(matrices.values()) + sum(t.nbytes for t in set(self.tensors.values()))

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


def same_matrix(first: Matrix, second: Matrix) -> bool:
    return first is second or (
        (first.device, first.data.dtype) == (second.device, second.data.dtype)
        and torch.equal(first.data, second.data)
        and torch.equal(first.scales, second.scales)
    )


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


def _signs(name: str, stored: StoredTensor | None, width: int) -> torch.Tensor:
    signs = torch.ones(width, device=CPU) if stored is None else stored.read()
    if (signs.abs() != 1).any():
        raise ValueError(f"the signs of the rotation of {name} must all be +1 or -1")
    return signs.to(torch.int8)


def joined(
    pieces: Iterable[torch.Tensor],
    shape: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device = CPU,
) -> torch.Tensor:
    whole, start = torch.empty(shape, dtype=dtype, device=device), 0
    for piece in pieces:
        whole.view(-1)[start : start + piece.numel()] = piece.flatten()
        start += piece.numel()
    return whole


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
