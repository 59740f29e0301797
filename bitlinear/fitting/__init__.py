"""Float weights to PackedTensor: without loss where they are ternary, else by fitting."""

from typing import Literal

import torch

from bitlinear.fitting.exact import coarsen, is_ternary, pack_exact, pack_ternary
from bitlinear.fitting.joint import pack_fitted
from bitlinear.fitting.measure import check_weight, relative_error
from bitlinear.packing import GroupSize, PackedTensor, check_bases, check_group_size

__all__ = [
    "DEFAULT_BASES",
    "DEFAULT_GROUP_SIZE",
    "BasesChoice",
    "GroupSizeChoice",
    "check_format",
    "coarsen",
    "is_ternary",
    "pack",
    "pack_if_exact",
    "pack_ternary",
    "relative_error",
]

BasesChoice = int | Literal["auto"]
GroupSizeChoice = GroupSize | Literal["auto"]

DEFAULT_BASES = 3
DEFAULT_GROUP_SIZE = 64


def pack(
    weight: torch.Tensor,
    bases: BasesChoice = "auto",
    group_size: GroupSizeChoice = "auto",
    *,
    name: str = "weight",
) -> PackedTensor:
    """Pack a float `[out, in]` matrix on its own device. `name` is for error messages.

    A weight that is already ternary is packed without loss, by default as one base with the
    coarsest exact scales. Any other is fitted, by default with 3 bases and groups of 64.
    """
    return pack_if_exact(weight, bases, group_size, name=name) or pack_fitted(
        weight.detach(),
        DEFAULT_BASES if bases == "auto" else bases,
        DEFAULT_GROUP_SIZE if group_size == "auto" else group_size,
    )


def pack_if_exact(
    weight: torch.Tensor,
    bases: BasesChoice = "auto",
    group_size: GroupSizeChoice = "auto",
    *,
    name: str = "weight",
) -> PackedTensor | None:
    """What `pack` returns if it has no need to fit."""
    check_format(bases, group_size)
    check_weight(weight, name)
    packed = pack_exact(
        weight.detach(),
        range(1, DEFAULT_BASES + 1) if bases == "auto" else range(bases, bases + 1),
        DEFAULT_GROUP_SIZE if group_size == "auto" else group_size,
    )
    return coarsen(packed) if packed and group_size == "auto" else packed


def check_format(bases: BasesChoice, group_size: GroupSizeChoice) -> None:
    if bases != "auto":
        check_bases(bases)
    if group_size != "auto":
        check_group_size(group_size)
