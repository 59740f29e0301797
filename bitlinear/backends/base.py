"""What a backend is given, and what it must provide."""

from collections.abc import Callable
from typing import Literal, NamedTuple, Protocol

import torch

from bitlinear.int8 import Int8Tensor, Matrix, packed_matrix
from bitlinear.packing import GroupSize, ceil_div

Activations = Literal["float", "int8"]
BackendChoice = Literal["auto", "fused", "fallback"]

# BitNet's per-token rule, in float32: a = (1 / max(max|x|, FLOOR)) * LIMIT, q = round(x * a).
INT8_LIMIT = 127.0
INT8_FLOOR = 1e-5


class Problem(NamedTuple):
    """Everything about a product except its row count and its values.

    An int8 matrix has one base and groups of 32, a size that no ternary matrix has.
    """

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

    @property
    def int8_weights(self) -> bool:
        return self.group_size == Int8Tensor.group_size

    def packed(self, codes: torch.Tensor, scales: torch.Tensor) -> Matrix:
        return packed_matrix(codes, scales, self.in_features, self.group_size)


class Rotation(NamedTuple):
    """`H(signs * x)`, or `signs * H(x)` if `inverse`, computed in float32 and rounded once.

    H is the normalised Sylvester-Hadamard matrix, applied to each block of adjacent inputs.
    """

    in_features: int
    block_size: int  # a power of two, from 1, that divides `in_features`
    dtype: torch.dtype  # of the input and the output
    inverse: bool = False


# product(x, codes, scales, bias, out, rows) fills `out`. All tensors are contiguous and on one
# device. `x` and `out` have any rank and hold `rows` >= 1 rows; no dimension is zero.
Product = Callable[
    [torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor | None, torch.Tensor, int], None
]

# The same holds for the calls below. `signs` is int8 `[in]`, each +1 or -1.

# rotate(x, signs, out, rows)
Rotate = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, int], None]

# product(x, signs, codes, scales, bias, out, rows) is the Product of `H(signs * x)`, which is
# rounded to the input's dtype before it is multiplied or quantized.
RotatedProduct = Callable[
    [
        torch.Tensor,
        torch.Tensor,
        torch.Tensor,
        torch.Tensor,
        torch.Tensor | None,
        torch.Tensor,
        int,
    ],
    None,
]

# lookup(ids, codes, scales, out, rows): `out[r] = W[ids[r]]` for int64 `ids`. On the CPU they have
# been checked. On a GPU that would wait for the device, so an id outside W gives a row of NaN.
Lookup = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, int], None]

# product(x, choices, codes, scales, out, rows): `out[r] = x[r // top_k] @ W[choices[r]].T` for
# int64 `choices [rows]` in any order. A choice that is no expert's gives a row of zeros.
GroupedProduct = Callable[
    [torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, int], None
]

# product(grad, codes, scales, out, rows): `out = grad @ W`, the gradient to the input.
TransposedProduct = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, int], None]


class Trial(NamedTuple):
    """A product that runs on one family of kernels, whatever the backend would choose."""

    family: str
    problem: Problem  # with float16 scales and no bias
    rows: int
    prepare: Callable[[], Product]


class BackendUnavailable(RuntimeError):
    """A fused backend cannot run. Carries the reason and what repairs it."""

    def __init__(self, reason: str, repair: str) -> None:
        super().__init__(reason, repair)
        self.reason, self.repair = reason, repair

    def __str__(self) -> str:
        return f"{self.reason}. To repair: {self.repair}"


class NoBackend(BackendUnavailable):
    """Nothing is broken: the device is of a type that has no fused backend."""


class FusedBackend(Protocol):
    """A module that multiplies straight from the packed codes on one type of device."""

    def check_device(self, device: torch.device) -> None:
        """Raise BackendUnavailable if a library is missing or the device is unsupported."""

    def describe(self, device: torch.device) -> dict[str, str]:
        """Facts for `bitlinear doctor`, such as versions and the instruction set in use."""

    def prepare(self, problem: Problem, device: torch.device, may_unpack: bool) -> Product:
        """With `may_unpack`, the product may unpack and call torch's matmul where that wins."""


class OptionalKernels(Protocol):
    """What a FusedBackend may have besides. `fallback.py` has each in plain torch.

    That version runs where a backend lacks the function, or returns None for a case.
    """

    def trials(self, device: torch.device) -> list[Trial]:
        """For `bitlinear doctor`, which without them tries only what `prepare` chooses."""

    def prepare_hadamard(self, rotation: Rotation, device: torch.device) -> Rotate | None: ...

    def prepare_rotated(
        self, problem: Problem, block_size: int, device: torch.device, may_unpack: bool
    ) -> RotatedProduct | None:
        """Without it, the rotation and the product run one after the other."""

    def prepare_int8(self, problem: Problem, device: torch.device) -> Product | None:
        """For an int8 matrix. Its activations are always "float"."""

    def prepare_lookup(self, problem: Problem, device: torch.device) -> Lookup | None:
        """For a ternary or an int8 matrix. `problem.dtype` is that of the output."""

    def prepare_grouped(
        self, problem: Problem, experts: int, top_k: int, device: torch.device
    ) -> GroupedProduct | None:
        """`problem` is one expert's, with no bias and a scale per row or group.

        The codes and scales hold all the experts, stacked along the rows.
        """

    def prepare_transposed(
        self, problem: Problem, device: torch.device
    ) -> TransposedProduct | None:
        """For a ternary matrix. `problem` is the forward product's, with no bias."""
