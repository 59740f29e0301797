"""What a backend is given, and what it must provide."""

from collections.abc import Callable
from typing import Literal, NamedTuple, Protocol

import torch

from bitlinear.packing import GroupSize, PackedTensor, ceil_div

Activations = Literal["float", "int8"]
BackendChoice = Literal["auto", "fused", "fallback"]

# BitNet's per-token rule, in float32: a = (1 / max(max|x|, FLOOR)) * LIMIT, q = round(x * a).
INT8_LIMIT = 127.0
INT8_FLOOR = 1e-5


class Problem(NamedTuple):
    """Everything about a product except its row count and its values."""

    out_features: int
    in_features: int
    bases: int
    group_size: GroupSize
    activations: Activations
    dtype: torch.dtype  # of the input and the output
    scale_dtype: torch.dtype
    bias_dtype: torch.dtype | None

    @property
    def groups(self) -> int:
        """Scales in one row of one base."""
        if isinstance(self.group_size, str):
            return 1
        return ceil_div(self.in_features, self.group_size)

    def packed(self, codes: torch.Tensor, scales: torch.Tensor) -> PackedTensor:
        shape = (self.out_features, self.in_features)
        return PackedTensor(codes, scales, shape, self.group_size, check_values=False)


# product(x, codes, scales, bias, out, rows) fills `out`. All tensors are contiguous and on one
# device. `x` and `out` have any rank and hold `rows` >= 1 rows; no dimension is zero.
Product = Callable[
    [torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor | None, torch.Tensor, int], None
]


class BackendUnavailable(RuntimeError):
    """A fused backend cannot run. Carries the reason and what repairs it."""

    def __init__(self, reason: str, repair: str) -> None:
        super().__init__(reason, repair)
        self.reason, self.repair = reason, repair

    def __str__(self) -> str:
        return f"{self.reason}. To repair: {self.repair}"


class FusedBackend(Protocol):
    """A module that multiplies straight from the packed codes on one type of device."""

    def check_device(self, device: torch.device) -> None:
        """Raise BackendUnavailable if a library is missing or the device is unsupported."""

    def describe(self, device: torch.device) -> dict[str, str]:
        """Facts for `bitlinear doctor`, such as versions and the instruction set in use."""

    def prepare(self, problem: Problem, device: torch.device, may_unpack: bool) -> Product:
        """With `may_unpack`, the product may unpack and call torch's matmul where that wins."""
