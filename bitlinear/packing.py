"""PackedTensor: the one place in Python that knows the bit layout.

    W[o, i] = sum over b of scales[b, o, i // group_size] * T[b, o, i],   T in {-1, 0, +1}

A byte holds four adjacent inputs, low bits first: 00 = 0, 01 = +1, 10 = -1. 11 is invalid.
"""

from collections.abc import Iterator
from typing import Literal, Self

import torch
import torch.nn.functional as F

GroupSize = int | Literal["matrix", "row"]

MAX_BASES = 4
GROUP_MULTIPLE = 64
TRITS_PER_BYTE = 4
FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32)

_SLICE_ELEMENTS = 1 << 22
_LOW_BITS = 0b01010101


class PackedTensor:
    """A matrix held as one to four ternary bases, each with its own scales.

    `data` is uint8 `[bases, out, ceil(in / 4)]`. `scales` is `[bases, 1, 1]` for
    `group_size="matrix"`, `[bases, out, 1]` for `"row"`, else `[bases, out, ceil(in / group)]`.
    """

    __slots__ = ("data", "group_size", "scales", "shape")

    data: torch.Tensor
    scales: torch.Tensor
    shape: torch.Size
    group_size: GroupSize

    def __init__(
        self,
        data: torch.Tensor,
        scales: torch.Tensor,
        shape: tuple[int, ...],
        group_size: GroupSize,
        *,
        check_values: bool = True,
    ) -> None:
        """`check_values=False` skips the scan of codes and scales, which waits for the device."""
        check_layout(data, scales, shape, group_size)
        self.data, self.scales = data.detach().contiguous(), scales.detach().contiguous()
        self.shape, self.group_size = torch.Size(shape), group_size
        if check_values and not data.is_meta:
            _check_values(self.data, self.scales, shape[1])

    @classmethod
    def from_ternary(
        cls,
        trits: torch.Tensor,
        scales: torch.Tensor,
        group_size: GroupSize | Literal["auto"] = "auto",
    ) -> Self:
        """Pack int8 `trits [bases, out, in]`. "auto" infers "matrix" or "row", never a group."""
        if trits.dim() != 3 or trits.dtype != torch.int8:
            raise ValueError(f"trits must be int8 [bases, out, in], got {_describe(trits)}")
        if trits.numel() and not trits.is_meta:
            lowest, highest = (int(value) for value in torch.aminmax(trits))
            if lowest < -1 or highest > 1:
                raise ValueError(f"trits must be -1, 0 or +1, got values {lowest} to {highest}")
        if group_size == "auto":
            group_size = _infer_group_size(scales)
        return cls(pack_trits(trits), scales.detach().clone(), trits.shape[1:], group_size)

    @property
    def bases(self) -> int:
        return self.data.shape[0]

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + self.scales.nbytes

    @property
    def bits_per_weight(self) -> float:
        """Stored bits over weights, with scales and padding counted."""
        return 8 * self.nbytes / max(self.shape.numel(), 1)

    def trits(self) -> torch.Tensor:
        """The bases as int8 `[bases, out, in]`."""
        return _decode(self.data, torch.int8)[..., : self.shape[1]]

    def nonzero_share(self) -> float:
        """The share of all trits that are not zero."""
        slices = row_slices(self.shape[0], self.shape[1], _SLICE_ELEMENTS)
        nonzero = sum(int(self.rows(rows).trits().count_nonzero()) for rows in slices)
        return nonzero / max(self.bases * self.shape.numel(), 1)

    def rows(self, rows: slice | torch.Tensor) -> Self:
        """The packed matrix of some output rows: a range, or a vector of their indices."""
        data = self.data[:, rows]
        scales = self.scales if self.group_size == "matrix" else self.scales[:, rows]
        shape = (data.shape[1], self.shape[1])
        return type(self)(data, scales, shape, self.group_size, check_values=False)

    def to(self, device: torch.device | str) -> Self:
        data, scales = self.data.to(device), self.scales.to(device)
        return type(self)(data, scales, self.shape, self.group_size, check_values=False)

    def unpack(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """The dense `[out, in]` matrix. Bases are summed in float32 or wider, then rounded once."""
        if not dtype.is_floating_point:
            raise TypeError(f"unpack needs a floating-point dtype, got {dtype}")
        wide = torch.promote_types(dtype, torch.float32)
        if self.shape.numel() <= _SLICE_ELEMENTS:
            return self._sum_bases(wide).to(dtype).contiguous()
        dense = torch.empty(self.shape, dtype=dtype, device=self.device)
        for rows in row_slices(self.shape[0], self.shape[1], _SLICE_ELEMENTS):
            dense[rows] = self.rows(rows)._sum_bases(wide)
        return dense

    def _sum_bases(self, dtype: torch.dtype) -> torch.Tensor:
        out_features, in_features = self.shape
        data, groups = in_whole_groups(self), self.scales.shape[2]
        grouped = (out_features, groups, data.shape[2] * TRITS_PER_BYTE // groups)
        scales = self.scales.to(dtype).unsqueeze(-1)
        dense = _decode(data[0], dtype).view(grouped).mul_(scales[0])
        for base in range(1, self.bases):
            dense.addcmul_(_decode(data[base], dtype).view(grouped), scales[base])
        return dense.flatten(1)[:, :in_features]

    def __repr__(self) -> str:
        return (
            f"PackedTensor(shape={tuple(self.shape)}, bases={self.bases}, "
            f"group_size={self.group_size!r}, bits_per_weight={self.bits_per_weight:.2f})"
        )


def row_slices(rows: int, width: int, elements: int) -> Iterator[slice]:
    """Cut `rows` rows of `width` values into ranges of about `elements` values."""
    step = max(1, elements // max(width, 1))
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def codes_shape(bases: int, shape: tuple[int, ...]) -> tuple[int, int, int]:
    return bases, shape[0], ceil_div(shape[1], TRITS_PER_BYTE)


def scales_shape(bases: int, shape: tuple[int, ...], group_size: GroupSize) -> tuple[int, int, int]:
    if group_size == "matrix":
        return bases, 1, 1
    if group_size == "row":
        return bases, shape[0], 1
    return bases, shape[0], max(1, ceil_div(shape[1], group_size))


def check_bases(bases: object) -> None:
    if type(bases) is not int or not 1 <= bases <= MAX_BASES:
        raise ValueError(f"bases must be 1 to {MAX_BASES}, got {bases!r}")


def check_group_size(group_size: object) -> None:
    is_group = type(group_size) is int and group_size > 0 and group_size % GROUP_MULTIPLE == 0
    if not is_group and group_size not in ("matrix", "row"):
        raise ValueError(
            f'group_size must be "matrix", "row" or a positive multiple of {GROUP_MULTIPLE}, '
            f"got {group_size!r}"
        )


def check_layout(
    data: torch.Tensor, scales: torch.Tensor, shape: tuple[int, ...], group_size: GroupSize
) -> None:
    """Refuse tensors whose shapes, dtypes or devices disagree. Reads no values."""
    check_group_size(group_size)
    if len(shape) != 2 or min(shape) < 0:
        raise ValueError(f"shape must be (out, in), got {tuple(shape)}")
    if data.dtype != torch.uint8 or data.dim() != 3:
        raise ValueError(f"codes must be uint8 [bases, out, ceil(in / 4)], got {_describe(data)}")
    bases = data.shape[0]
    check_bases(bases)
    if data.shape != codes_shape(bases, shape):
        raise ValueError(
            f"codes of a {tuple(shape)} matrix must have shape {codes_shape(bases, shape)}, "
            f"got {tuple(data.shape)}"
        )
    if scales.dtype not in FLOAT_DTYPES:
        raise ValueError(f"scales must be float16, bfloat16 or float32, got {scales.dtype}")
    if scales.shape != scales_shape(bases, shape, group_size):
        raise ValueError(
            f"scales of a {tuple(shape)} matrix with {bases} bases and group_size={group_size!r} "
            f"must have shape {scales_shape(bases, shape, group_size)}, got {tuple(scales.shape)}"
        )
    if data.device != scales.device:
        raise ValueError(f"codes are on {data.device} but scales are on {scales.device}")


def pack_trits(trits: torch.Tensor) -> torch.Tensor:
    """int8 `[bases, out, in]` in {-1, 0, +1} -> uint8 codes `[bases, out, ceil(in / 4)]`."""
    bases, out_features, in_features = trits.shape
    data = trits.new_empty(codes_shape(bases, trits.shape[1:]), dtype=torch.uint8)
    for rows in row_slices(out_features, bases * in_features, 4 * _SLICE_ELEMENTS):
        # The low two bits of -1 are 11, one more than its code.
        codes = (trits[:, rows] & 3).clamp_(max=2).view(torch.uint8)
        codes = F.pad(codes, (0, -in_features % TRITS_PER_BYTE))
        first, second, third, fourth = (codes[..., i::TRITS_PER_BYTE] for i in range(4))
        data[:, rows] = first | second << 2 | third << 4 | fourth << 6
    return data


def from_offset_codes(data: torch.Tensor) -> torch.Tensor:
    """Bytes of four 2-bit `t + 1`, as most other formats have them -> the same in our codes."""
    high = (data >> 1).bitwise_and_(_LOW_BITS)
    if data.numel() and (high & data).max():
        raise ValueError("it holds the code for +2, which is not ternary")
    # 2 - 2 * code + 3 * high takes 0, 1 and 2 to 2, 0 and 1, in all four places at once.
    return torch.rsub(data, 2 * _LOW_BITS, alpha=2).add_(high, alpha=3)


def separate_codes(data: torch.Tensor) -> torch.Tensor:
    """Bytes `[..., n]` -> `[4, ..., ceil(n / 4)]`: the first code of every byte, the second, ..."""
    padded = F.pad(data, (0, -data.shape[-1] % TRITS_PER_BYTE)).contiguous()
    words = padded.view(torch.int32)
    # Four bytes are a 4 x 4 matrix of codes. Transpose its 2 x 2 corners, then swap two of them.
    for shift, mask in ((6, 0x00CC00CC), (12, 0x0000F0F0)):
        differing = (words >> shift).bitwise_xor_(words).bitwise_and_(mask)
        words ^= differing.mul_(1 + (1 << shift))
    return padded.unflatten(-1, (-1, TRITS_PER_BYTE)).movedim(-1, 0)


def in_whole_groups(packed: PackedTensor) -> torch.Tensor:
    """The codes, padded so that the scales broadcast instead of being repeated for every weight."""
    data, groups = packed.data, packed.scales.shape[2]
    short = groups > 1 and groups * int(packed.group_size) // TRITS_PER_BYTE - data.shape[2]
    return F.pad(data, (0, short)) if short else data


def trit_planes(data: torch.Tensor) -> torch.Tensor:
    """Codes `[..., n]` -> int8 `[..., 4, n]`: every byte's first trit, its second, and so on.

    Quicker than the inputs' own order, since each step runs along whole rows of bytes.
    """
    shifts = torch.arange(6, -1, -2, dtype=torch.uint8, device=data.device).unsqueeze(1)
    return (data.unsqueeze(-2) << shifts).view(torch.int8).bitwise_and_(-64).sign_()


def byte_table(device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    """`[256, 4]`: the trits of every byte."""
    # Built on the device, since a copy from the host would break CUDA graph capture.
    return trit_planes(torch.arange(256, device=device).to(torch.uint8)).T.to(dtype).contiguous()


def _decode(data: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Codes `[..., n]` -> trits `[..., 4 * n]`."""
    trits = byte_table(data.device, dtype).index_select(0, data.flatten().int())
    return trits.view(*data.shape[:-1], data.shape[-1] * TRITS_PER_BYTE)


def _check_values(data: torch.Tensor, scales: torch.Tensor, in_features: int) -> None:
    for chunk in data.view(-1).split(4 * _SLICE_ELEMENTS):
        if chunk.numel() and (chunk >> 1).bitwise_and_(chunk).bitwise_and_(_LOW_BITS).max():
            raise ValueError("codes contain the invalid bit pair 11 (00 = 0, 01 = +1, 10 = -1)")
    used = in_features % TRITS_PER_BYTE
    if used and (data[..., -1] >> 2 * used).any():
        raise ValueError(f"codes past the last of the {in_features} inputs must be 00")
    if not scales.isfinite().all():
        raise ValueError("scales contain NaN or Inf")


def _infer_group_size(scales: torch.Tensor) -> GroupSize:
    if scales.dim() != 3:
        raise ValueError(f"scales must be [bases, out or 1, groups], got {tuple(scales.shape)}")
    if scales.shape[2] != 1:
        raise ValueError(
            f"scales of shape {tuple(scales.shape)} are per group, and several group sizes can "
            "give that shape: pass group_size"
        )
    return "matrix" if scales.shape[1] == 1 else "row"


def _describe(tensor: torch.Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)}"
