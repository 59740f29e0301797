"""Which codes and scales each rank holds. Needs no process group."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch

from bitlinear.packing import TRITS_PER_BYTE, GroupSize, PackedTensor

Axis = Literal["outputs", "inputs"]

_MOST_RANKS_LISTED = 64


class Part(NamedTuple):
    """A rank's piece, when a tensor is cut along `dim` into equal ones."""

    dim: int
    rank: int
    ranks: int

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy, so that the whole can be freed."""
        size = tensor.shape[self.dim] // self.ranks
        piece = tensor.detach().narrow(self.dim, self.rank * size, size)
        return piece.clone(memory_format=torch.contiguous_format)


# Given a Part it returns that piece of a tensor, and given None all of it.
PartReader = Callable[[Part | None], torch.Tensor]


class Split(NamedTuple):
    """One rank's share of a `[out, in]` layer."""

    axis: Axis
    shape: tuple[int, int]
    group_size: GroupSize
    rank: int
    ranks: int

    @property
    def local_shape(self) -> tuple[int, int]:
        outputs, inputs = self.shape
        if self.axis == "outputs":
            return outputs // self.ranks, inputs
        return outputs, inputs // self.ranks

    @property
    def codes(self) -> Part:
        return Part(1 if self.axis == "outputs" else 2, self.rank, self.ranks)

    @property
    def scales(self) -> Part | None:
        """None where every rank needs all of them."""
        varies = self.group_size != "matrix" if self.axis == "outputs" else self._has_groups
        return self.codes if varies else None

    @property
    def bias(self) -> Part | None:
        return Part(0, self.rank, self.ranks) if self.axis == "outputs" else None

    @property
    def is_possible(self) -> bool:
        return self.ranks == 1 or self._size % (self.ranks * self._unit) == 0

    def check(self, name: str) -> None:
        if self.is_possible:
            return
        reason = "the shares must be equal"
        if self.axis == "inputs":
            whole = "scale groups" if self._has_groups else "bytes"
            reason += f" and hold whole {whole} of {self._unit} inputs"
        step = self.ranks * self._unit
        below = self._size // step * step
        sizes = " or ".join(str(size) for size in (below, below + step) if size)
        counts = [n for n in range(1, _MOST_RANKS_LISTED + 1) if self._replace(ranks=n).is_possible]
        advice = f"{sizes} {self.axis} would split, and so would these over {counts} ranks"
        if (
            self.axis == "inputs"
            and self._has_groups
            and self._replace(group_size="row").is_possible
        ):
            advice += ', or these if packed with group_size="row"'
        raise ValueError(
            f"cannot split the {self._size} {self.axis} of {name} over {self.ranks} ranks: "
            f"{reason}. {advice}"
        )

    def read(self, codes: PartReader, scales: PartReader) -> PackedTensor:
        return PackedTensor(
            codes(self.codes), scales(self.scales), self.local_shape, self.group_size
        )

    def of(self, packed: PackedTensor) -> PackedTensor:
        return self.read(parts_of(packed.data), parts_of(packed.scales))

    @property
    def _size(self) -> int:
        return self.shape[self.axis == "inputs"]

    @property
    def _has_groups(self) -> bool:
        return isinstance(self.group_size, int) and self.group_size < self.shape[1]

    @property
    def _unit(self) -> int:
        if self.axis == "outputs":
            return 1
        return int(self.group_size) if self._has_groups else TRITS_PER_BYTE


def parts_of(tensor: torch.Tensor) -> PartReader:
    return lambda part: tensor if part is None else part.of(tensor)
