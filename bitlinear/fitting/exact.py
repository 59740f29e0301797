"""Packing without loss: finding ternary structure in floats, and the coarsest scales for it."""

import math

import torch

from bitlinear.fitting.measure import check_weight, grouped, slices_of
from bitlinear.packing import (
    GROUP_MULTIPLE,
    MAX_BASES,
    TRITS_PER_BYTE,
    GroupSize,
    PackedTensor,
    codes_shape,
    pack_trits,
    scales_shape,
)

_WORDS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_PROBE_ROWS = 8


def is_ternary(weight: torch.Tensor) -> bool:
    """Whether one base holds `weight` exactly, with a scale per matrix, row or group."""
    check_weight(weight, "weight")
    weight = weight.detach()
    return all(
        _distinct_magnitudes(grouped(weight[rows].float(), GROUP_MULTIPLE), 1) is not None
        for rows in slices_of(weight)
        if weight.numel()
    )


def may_be_exact(weight: torch.Tensor) -> bool:
    """False if the first rows rule it out, which spares reading all of an ordinary weight."""
    groups = grouped(weight.detach()[:_PROBE_ROWS].float(), GROUP_MULTIPLE)
    return _distinct_magnitudes(groups, MAX_BASES) is not None


def pack_ternary(trits: torch.Tensor, scales: torch.Tensor, group_size: GroupSize) -> PackedTensor:
    """int8 `trits [out, in]` times `scales [out or 1, groups]`, with the coarsest exact scales."""
    return coarsen(PackedTensor.from_ternary(trits[None], scales[None], group_size))


def pack_exact(weight: torch.Tensor, bases: range, group_size: GroupSize) -> PackedTensor | None:
    """`weight` in the fewest of `bases` that give each magnitude in a group a base of its own.

    A ternary matrix needs a second base only if its scale changes in the middle of a group.
    """
    shape, most = weight.shape, bases[-1]
    if not weight.numel():
        data = weight.new_zeros(codes_shape(bases[0], shape), dtype=torch.uint8)
        scales = weight.new_zeros(scales_shape(bases[0], shape, group_size), dtype=torch.float16)
        return PackedTensor(data, scales, shape, group_size)

    found = []
    for rows in slices_of(weight):
        magnitudes = _distinct_magnitudes(grouped(weight[rows].float(), group_size), most)
        if magnitudes is None:
            return None
        found.append(magnitudes)
    scales = torch.cat(found, dim=1)
    if group_size == "matrix":
        magnitudes = _distinct_magnitudes(scales.view(1, 1, -1), most)
        if magnitudes is None:
            return None
        scales = magnitudes
    scales = scales[: max(bases[0], int(scales.flatten(1).any(dim=1).sum()))]

    data = weight.new_empty(codes_shape(len(scales), shape), dtype=torch.uint8)
    for rows in slices_of(weight):
        values = grouped(weight[rows].float(), group_size)
        own_scales = scales if group_size == "matrix" else scales[:, rows]
        trits = values.sign().to(torch.int8) * (values.abs() == own_scales.unsqueeze(-1))
        data[:, rows] = pack_trits(trits.flatten(2)[..., : shape[1]])
    return PackedTensor(data, _narrowed(scales, weight.dtype), shape, group_size)


def coarsen(packed: PackedTensor) -> PackedTensor:
    """The same matrix with as few scales as hold it exactly, in 16 bits if that is exact too."""
    if packed.group_size == "matrix":
        return packed
    data, scales = packed.data, packed.scales
    if not packed.shape.numel():
        return PackedTensor(data, scales.new_zeros(packed.bases, 1, 1), packed.shape, "matrix")

    # A group of zeros takes whichever scale its neighbours have, so its scale and trits must agree
    # that it is zero.
    group_bytes = (
        data.shape[2] if packed.group_size == "row" else packed.group_size // TRITS_PER_BYTE
    )
    in_use = _any_set(grouped(data, group_bytes))
    if (dropped := in_use & (scales == 0)).any():
        cleared = grouped(data, group_bytes).masked_fill(dropped.unsqueeze(-1), 0)
        data = cleared.flatten(2)[..., : data.shape[2]]

    scales, group_size = _fewest_scales(scales * in_use, packed.group_size)
    scales = _narrowed(scales, scales.dtype)
    return PackedTensor(data, scales, packed.shape, group_size, check_values=False)


def _any_set(groups: torch.Tensor) -> torch.Tensor:
    """Whether any byte along the last axis is not zero."""
    # Several bytes at a time, since torch's reductions are slow along a short axis.
    while (size := math.gcd(groups.shape[-1], groups.storage_offset(), 8)) > 1:
        groups = groups.flatten().view(_WORDS[size]).bool().view(*groups.shape[:-1], -1)
    return groups.bool().any(dim=-1) if groups.shape[-1] > 1 else groups[..., 0].bool()


def _fewest_scales(scales: torch.Tensor, group_size: GroupSize) -> tuple[torch.Tensor, GroupSize]:
    # A few rows rule out most choices, and on the host they do so without waiting for a device.
    probe = scales[:, :_PROBE_ROWS].cpu()
    if _common_scale(probe.flatten(1)) is not None and (
        (merged := _common_scale(scales.flatten(1))) is not None
    ):
        return merged.view(-1, 1, 1), "matrix"
    if _common_scale(probe) is not None and (merged := _common_scale(scales)) is not None:
        return merged.unsqueeze(-1), "row"
    # Two neighbours with different scales must fall into different groups.
    differing = (probe[..., 1:] != probe[..., :-1]) & (probe[..., 1:] != 0) & (probe[..., :-1] != 0)
    period = math.gcd(*(differing.flatten(0, 1).any(dim=0).nonzero().flatten() + 1).tolist())
    for factor in range(scales.shape[2] - 1, 1, -1):
        if period % factor or _common_scale(grouped(probe, factor)) is None:
            continue
        if (merged := _common_scale(grouped(scales, factor))) is not None:
            return merged, factor * int(group_size)
    return scales, group_size


def _common_scale(scales: torch.Tensor) -> torch.Tensor | None:
    """The one non-zero value along the last axis, or None if anywhere there are two."""
    if scales.shape[-1] == 2 and torch.equal(scales[..., 0], scales[..., 1]):
        return scales[..., 0].contiguous()
    lowest, highest = torch.aminmax(scales, dim=-1, keepdim=True)
    common = torch.where(highest > 0, highest, lowest)
    return common.squeeze(-1) if ((scales == common) | (scales == 0)).all() else None


def _distinct_magnitudes(groups: torch.Tensor, most: int) -> torch.Tensor | None:
    """`[..., width]` -> `[most, ...]`: each group's magnitudes, or None if one has too many."""
    left = groups.abs()
    found = left.new_zeros((most, *left.shape[:-1]))
    for index in range(most):
        found[index] = left.amax(dim=-1)
        left *= left != found[index].unsqueeze(-1)
        if not left.amax():
            return found
    return None


def _narrowed(scales: torch.Tensor, preferred: torch.dtype) -> torch.Tensor:
    for dtype in (preferred, torch.float16, torch.bfloat16):
        if dtype.itemsize == 2 and torch.equal(scales.to(dtype).float(), scales.float()):
            return scales.to(dtype)
    return scales
