"""Float weights to PackedTensor."""

from typing import Literal

import torch

from bitlinear.packing import GroupSize, PackedTensor


def pack(
    weight: torch.Tensor,
    bases: int | Literal["auto"] = "auto",
    group_size: GroupSize | Literal["auto"] = "auto",
    *,
    name: str = "weight",
) -> PackedTensor:
    raise NotImplementedError
