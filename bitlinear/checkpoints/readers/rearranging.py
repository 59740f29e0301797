"""Exact changes to a stored matrix, packed or not, that are made when it is read."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from bitlinear.checkpoints.storage.stored import CPU, StoredLayer, StoredTensor
from bitlinear.fitting import coarsen
from bitlinear.packing import GROUP_MULTIPLE, TRITS_PER_BYTE, PackedTensor, row_slices

Stored = StoredTensor | StoredLayer
# Permutes a tensor along the given dimension.
Reorder = Callable[[torch.Tensor, int], torch.Tensor]

_PIECE_ELEMENTS = 1 << 22


def shape_of(item: Stored) -> tuple[int, ...]:
    return item.shape if isinstance(item, StoredTensor) else item.record.shape


def is_int8(item: Stored) -> bool:
    return isinstance(item, StoredLayer) and item.record.weights == "int8"


def as_floats(item: Stored) -> StoredTensor:
    if isinstance(item, StoredTensor):
        return item

    def pieces() -> Iterator[torch.Tensor]:
        matrix = item.read(CPU)
        for rows in row_slices(*item.record.shape, _PIECE_ELEMENTS):
            yield matrix.rows(rows).unpack()

    return StoredTensor(
        item.record.shape, torch.float32, item.nbytes, lambda: item.read(CPU).unpack(), pieces
    )


def reshaped(stored: StoredTensor, shape: tuple[int, ...]) -> StoredTensor:
    return StoredTensor(shape, stored.dtype, stored.nbytes, lambda: stored.read().reshape(shape))


def mapped(item: Stored, function: Callable[[torch.Tensor], torch.Tensor]) -> StoredTensor:
    """`function` of the values, taken in float32."""
    stored = as_floats(item)
    return StoredTensor(
        stored.shape, torch.float32, stored.nbytes, lambda: function(stored.read().float())
    )


def minus_one(item: Stored) -> StoredTensor:
    """A norm's gain, for a model that multiplies by `1 + weight`."""
    return mapped(item, lambda gain: gain - 1)


def with_rows_reordered(item: Stored, reorder: Reorder) -> Stored:
    if isinstance(item, StoredTensor):
        return StoredTensor(item.shape, item.dtype, item.nbytes, lambda: reorder(item.read(), 0))

    def read(device: torch.device) -> PackedTensor:
        packed = _ternary(item, device)
        scales = packed.scales if packed.group_size == "matrix" else reorder(packed.scales, 1)
        data = reorder(packed.data, 1)
        return PackedTensor(data, scales, packed.shape, packed.group_size, check_values=False)

    return replace(item, read=read)


def with_columns_reordered(item: Stored, reorder: Reorder, run: int) -> Stored:
    """`reorder` moves whole runs of `run` columns. If those cut across scales, floats result."""
    if isinstance(item, StoredLayer):
        group = item.record.group_size
        finest = group if isinstance(group, str) else math.gcd(group, run)
        if run % TRITS_PER_BYTE == 0 and (isinstance(finest, str) or finest % GROUP_MULTIPLE == 0):

            def read(device: torch.device) -> PackedTensor:
                packed = _ternary(item, device)
                scales, size = packed.scales, packed.group_size
                if isinstance(size, int) and isinstance(finest, int):
                    scales, size = reorder(_finer_scales(packed, finest), 2), finest
                data = reorder(packed.data, 2)
                return coarsen(PackedTensor(data, scales, packed.shape, size, check_values=False))

            return replace(item, record=replace(item.record, group_size=finest), read=read)
    stored = as_floats(item)
    return StoredTensor(
        stored.shape, stored.dtype, stored.nbytes, lambda: reorder(stored.read(), 1)
    )


def gate_and_up(gate: Stored, up: Stored, experts: int) -> Stored:
    """Two stacks of experts as one, in which each expert's gate rows precede its up rows."""
    if isinstance(gate, StoredTensor) or isinstance(up, StoredTensor):
        floats = [as_floats(gate), as_floats(up)]
        return StoredTensor(
            (experts, 2 * floats[0].shape[1], floats[0].shape[-1]),
            torch.promote_types(floats[0].dtype, floats[1].dtype),
            gate.nbytes + up.nbytes,
            lambda: torch.cat([half.read() for half in floats], dim=1),
        )
    rows, width = gate.record.shape
    groups = [size for size in (gate.record.group_size, up.record.group_size) if type(size) is int]
    group = math.gcd(*groups) or None

    def interleave(halves: list[torch.Tensor]) -> torch.Tensor:
        return torch.cat([half.unflatten(1, (experts, -1)) for half in halves], dim=2).flatten(1, 2)

    def read(device: torch.device) -> PackedTensor:
        halves = [_ternary(gate, device), _ternary(up, device)]
        data = interleave([half.data for half in halves])
        scales = interleave([_finer_scales(half, group or width) for half in halves])
        shape = (2 * rows, width)
        return coarsen(PackedTensor(data, scales, shape, group or "row", check_values=False))

    record = replace(gate.record, shape=(2 * rows, width), group_size=group or "row")
    return StoredLayer(record, gate.encoding, gate.nbytes + up.nbytes, read)


def _ternary(layer: StoredLayer, device: torch.device) -> PackedTensor:
    matrix = layer.read(device)
    assert isinstance(matrix, PackedTensor)  # only embeddings and heads stay int8
    return matrix


def _finer_scales(packed: PackedTensor, group: int) -> torch.Tensor:
    """A scale for every row and every `group` inputs, which must not span two of the matrix's."""
    rows, width = packed.shape
    own = packed.group_size if isinstance(packed.group_size, int) else width
    index = torch.arange(0, width, group, device=packed.device) // own
    return packed.scales.expand(-1, rows, -1).index_select(2, index)
