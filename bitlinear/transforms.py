"""Operations that a layer applies to its input before the product, and that checkpoints record."""

from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import nn

from bitlinear import operators
from bitlinear.backends import optional
from bitlinear.backends.dispatch import Settings
from bitlinear.rotating import rotate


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


class Hadamard(InputTransform):
    """The rotation `x -> H(signs * x)`, computed in float32 or wider and cast back.

    H is the normalised Sylvester-Hadamard matrix, applied to each run of `block_size` inputs.
    block_size: a power of two that divides `in_features`.
    signs: +1 or -1 for each input; by default all +1.
    """

    kind = "hadamard"

    signs: torch.Tensor

    def __init__(
        self, in_features: int, block_size: int, signs: torch.Tensor | Sequence[int] | None = None
    ) -> None:
        if not _is_positive(in_features):
            raise ValueError(f"in_features must be a positive integer, got {in_features!r}")
        if (
            not _is_positive(block_size)
            or block_size & (block_size - 1)
            or in_features % block_size
        ):
            raise ValueError(
                f"block_size must be a power of two that divides the {in_features} inputs, "
                f"got {block_size!r}"
            )
        super().__init__(int(in_features))
        self.block_size = int(block_size)
        given = torch.ones(in_features, dtype=torch.int8) if signs is None else signs
        self.register_buffer("signs", self._checked(given))

    def options(self) -> dict[str, Any]:
        return {"block_size": self.block_size}

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return rotate(x, self.signs, self.block_size)

    def inverse(self, z: torch.Tensor) -> torch.Tensor:
        """`signs * H(z)`."""
        return rotate(z, self.signs, self.block_size, inverse=True)

    def fold_into(self, weight: torch.Tensor) -> torch.Tensor:
        return self.inverse(weight)

    def then_linear(
        self,
        x: torch.Tensor,
        codes: torch.Tensor,
        scales: torch.Tensor,
        bias: torch.Tensor | None,
        settings: Settings,
    ) -> torch.Tensor:
        """The rotation and a layer's product, as one call of the backend if nothing is watching."""
        if self._forward_hooks or self._forward_pre_hooks or "_hf_hook" in self.__dict__:
            return operators.linear(self(x), codes, scales, bias, settings)
        signs: Any = self._buffers["signs"]
        x = operators.autocast(x)
        if operators.is_watched(x) or (
            torch.is_grad_enabled()
            and (x.requires_grad or (bias is not None and bias.requires_grad))
        ):
            x = rotate(x, signs, self.block_size, False, settings.backend)
            return operators.linear(x, codes, scales, bias, settings)
        return optional.rotated_linear(x, signs, self.block_size, codes, scales, bias, settings)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, block_size={self.block_size}"

    def _checked(self, signs: torch.Tensor | Sequence[int]) -> torch.Tensor:
        """An int8 copy."""
        signs = signs.detach() if isinstance(signs, torch.Tensor) else torch.tensor(signs)
        if signs.shape != (self.in_features,):
            raise ValueError(f"signs must have shape [{self.in_features}], got {list(signs.shape)}")
        if not signs.is_meta and not (signs.abs() == 1).all():
            raise ValueError("each of the signs must be +1 or -1")
        return signs.to(torch.int8, copy=True)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        return super()._apply(lambda signs: fn(signs).to(torch.int8), recurse)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        if (key := prefix + "signs") in state_dict:
            try:
                state_dict[key] = self._checked(state_dict[key])
            except ValueError as error:
                error_msgs = rest[-1]
                error_msgs.append(f"cannot load {key}: {error}")
                return
        super()._load_from_state_dict(state_dict, prefix, *rest)


def _is_positive(number: object) -> bool:
    return isinstance(number, Integral) and not isinstance(number, bool) and int(number) > 0


_TRANSFORMS: dict[str, type[InputTransform]] = {cls.kind: cls for cls in (InputRMSNorm, Hadamard)}


def transform_from_description(description: Mapping[str, Any], in_features: int) -> InputTransform:
    options = dict(description)
    kind = options.pop("kind", None)
    if not isinstance(kind, str) or kind not in _TRANSFORMS:
        raise ValueError(f"unknown input_transform {kind!r}; known are {sorted(_TRANSFORMS)}")
    wrong = ValueError(f"input_transform {kind!r} has wrong fields: {sorted(options)}")
    try:
        transform = _TRANSFORMS[kind](in_features, **options)
    except TypeError as error:
        raise wrong from error
    if transform.options().keys() != options.keys():
        raise wrong
    return transform
