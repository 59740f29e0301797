"""Operations that a layer applies to its input before the product, and that checkpoints record."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import nn


class InputTransform(nn.Module):
    """Subclasses take `in_features` and their `options()` as constructor arguments."""

    kind: ClassVar[str]

    def __init__(self, in_features: int) -> None:
        super().__init__()
        self.in_features = in_features

    def options(self) -> dict[str, Any]:
        return {}

    def describe(self) -> dict[str, Any]:
        """The JSON form that `transform_from_description` reads."""
        return {"kind": self.kind, **self.options()}

    def fold_into(self, weight: torch.Tensor) -> torch.Tensor:
        """The dense matrix that does both the transform and `weight`."""
        raise RuntimeError(
            f"a layer with the input transform {self.kind!r} has no equivalent dense weight: "
            "call the layer instead of reading its .weight"
        )


class InputRMSNorm(InputTransform):
    """The learned norm inside BitNet layers that were trained with `use_rms_norm`."""

    kind = "rms_norm"

    def __init__(self, in_features: int, eps: float) -> None:
        super().__init__(in_features)
        if isinstance(eps, bool) or not isinstance(eps, int | float) or not 0 <= eps < 1:
            raise ValueError(f"rms_norm eps must be a number from 0 to 1, got {eps!r}")
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(in_features))

    def options(self) -> dict[str, Any]:
        return {"eps": self.eps}

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        normed = F.rms_norm(x.float(), (self.in_features,), eps=self.eps)
        return self.weight.to(x.dtype) * normed.to(x.dtype)


_TRANSFORMS: dict[str, type[InputTransform]] = {InputRMSNorm.kind: InputRMSNorm}


def transform_from_description(description: Mapping[str, Any], in_features: int) -> InputTransform:
    options = dict(description)
    kind = options.pop("kind", None)
    if not isinstance(kind, str) or kind not in _TRANSFORMS:
        raise ValueError(f"unknown input_transform {kind!r}; known are {sorted(_TRANSFORMS)}")
    try:
        return _TRANSFORMS[kind](in_features, **options)
    except TypeError as error:
        raise ValueError(f"input_transform {kind!r} has wrong fields: {sorted(options)}") from error
