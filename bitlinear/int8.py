"""Int8Tensor: a matrix in llama.cpp's Q8_0, for embeddings and heads that are not ternary.

W[o, i] = scales[o, i // 32] * codes[o, i]
"""

from typing import Self

import torch
import torch.nn.functional as F

from bitlinear.packing import GroupSize, PackedTensor, ceil_div, row_slices

_SLICE_ELEMENTS = 1 << 20
_LARGEST_CODE = 127


class Int8Tensor:
    """`data` is int8 `[out, in]`, and `scales` float16 `[out, ceil(in / 32)]`."""

    __slots__ = ("data", "scales", "shape")

    bases = 1
    group_size = 32

    def __init__(
        self, data: torch.Tensor, scales: torch.Tensor, *, check_values: bool = True
    ) -> None:
        """`check_values=False` skips the scan of the scales, which waits for the device."""
        if data.dtype != torch.int8 or data.dim() != 2:
            raise ValueError(f"codes must be int8 [out, in], got {data.dtype} {list(data.shape)}")
        expected = self.scales_shape(data.shape)
        if scales.dtype != torch.float16 or scales.shape != expected:
            raise ValueError(
                f"scales of an int8 {tuple(data.shape)} matrix must be float16 {list(expected)}, "
                f"got {scales.dtype} {list(scales.shape)}"
            )
        if data.device != scales.device:
            raise ValueError(f"codes are on {data.device} but scales are on {scales.device}")
        if check_values and not data.is_meta and not scales.isfinite().all():
            raise ValueError("scales contain NaN or Inf")
        self.data, self.scales = data.detach().contiguous(), scales.detach().contiguous()
        self.shape = data.shape

    @classmethod
    def scales_shape(cls, shape: tuple[int, ...]) -> tuple[int, int]:
        return shape[0], ceil_div(shape[1], cls.group_size)

    @classmethod
    def from_float(cls, weight: torch.Tensor, name: str = "weight") -> Self:
        """Round `[out, in]`, a slice at a time. A matrix unpacked from Q8_0 comes back the same."""
        data = weight.new_empty(weight.shape, dtype=torch.int8)
        scales = weight.new_empty(cls.scales_shape(weight.shape), dtype=torch.float16)
        for rows in row_slices(len(weight), weight.shape[1], _SLICE_ELEMENTS):
            groups = cls._grouped(weight.detach()[rows].float())
            scales[rows] = groups.abs().amax(dim=-1) / _LARGEST_CODE
            codes = (groups / scales[rows].unsqueeze(-1)).nan_to_num_(0, 0, 0).round_()
            data[rows] = codes.clamp_(-_LARGEST_CODE, _LARGEST_CODE).flatten(1)[:, : data.shape[1]]
        if not scales.isfinite().all():
            raise ValueError(f"{name} contains NaN, Inf or values too large for float16 scales")
        return cls(data, scales, check_values=False)

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + self.scales.nbytes

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.nbytes / max(self.shape.numel(), 1)

    def nonzero_share(self) -> float:
        return int(self.data.count_nonzero()) / max(self.shape.numel(), 1)

    def rows(self, rows: slice | torch.Tensor) -> Self:
        return type(self)(self.data[rows], self.scales[rows], check_values=False)

    def to(self, device: torch.device | str) -> Self:
        return type(self)(self.data.to(device), self.scales.to(device), check_values=False)

    def unpack(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """The dense `[out, in]` matrix, scaled in float32 or wider and rounded once."""
        if not dtype.is_floating_point:
            raise TypeError(f"unpack needs a floating-point dtype, got {dtype}")
        wide = torch.promote_types(dtype, torch.float32)
        if self.shape.numel() <= _SLICE_ELEMENTS:
            values = self._grouped(self.data).to(wide).mul_(self.scales.unsqueeze(-1))
            return values.flatten(1)[:, : self.shape[1]].to(dtype).contiguous()
        dense = torch.empty(self.shape, dtype=dtype, device=self.device)
        for rows in row_slices(self.shape[0], self.shape[1], _SLICE_ELEMENTS):
            values = self._grouped(self.data[rows]).to(wide).mul_(self.scales[rows].unsqueeze(-1))
            dense[rows] = values.flatten(1)[:, : self.shape[1]]
        return dense

    @classmethod
    def _grouped(cls, values: torch.Tensor) -> torch.Tensor:
        if short := -values.shape[1] % cls.group_size:
            values = F.pad(values, (0, short))
        return values.unflatten(1, (values.shape[1] // cls.group_size, cls.group_size))

    def __repr__(self) -> str:
        return f"Int8Tensor(shape={tuple(self.shape)})"


Matrix = PackedTensor | Int8Tensor


def packed_matrix(
    codes: torch.Tensor,
    scales: torch.Tensor,
    in_features: int,
    group_size: GroupSize,
    *,
    check_values: bool = False,
) -> Matrix:
    """The matrix that these tensors hold, which is int8 if its groups are Q8_0's."""
    if group_size != Int8Tensor.group_size:
        shape = (codes.shape[1] if codes.dim() == 3 else 0, in_features)
        return PackedTensor(codes, scales, shape, group_size, check_values=check_values)
    matrix = Int8Tensor(codes, scales, check_values=check_values)
    if matrix.shape[1] != in_features:
        raise ValueError(f"codes must have {in_features} columns, got {list(codes.shape)}")
    return matrix
