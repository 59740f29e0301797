"""From a checkpoint's matrices to the layers that one rank runs. Needs no vLLM."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from bitlinear.backends.base import Activations
from bitlinear.checkpoints.storage.stored import CPU, Checkpoint
from bitlinear.grouped import with_row_scales
from bitlinear.int8 import Int8Tensor, Matrix, packed_matrix
from bitlinear.layer import BitLinear, Int8Linear
from bitlinear.packing import PackedTensor
from bitlinear.splits import Part, Split
from bitlinear.transforms import Hadamard, InputTransform


class Weight(NamedTuple):
    """A matrix, packed or float, and what its layer does to the input."""

    matrix: Matrix | torch.Tensor
    activations: Activations = "float"
    transform: InputTransform | None = None

    def rows(self, rows: slice | torch.Tensor) -> "Weight":
        matrix = self.matrix
        part = matrix[rows] if isinstance(matrix, torch.Tensor) else matrix.rows(rows)
        return self._replace(matrix=part)


def read_weight(checkpoint: Checkpoint, name: str, device: torch.device = CPU) -> Weight:
    if name not in checkpoint.layers:
        weight = checkpoint.tensors[f"{name}.weight"].read()
        return Weight(weight)
    stored = checkpoint.layers[name]
    transform = stored.record.new_transform()
    if transform is not None:
        prefix = f"{name}.input_transform."
        state = {key: checkpoint.tensors[prefix + key].read() for key in transform.state_dict()}
        transform.load_state_dict(state, assign=True)
    return Weight(stored.read(device), stored.record.activations, transform)


def output_shards(weights: Sequence[Weight], ranges: Sequence[range]) -> list[Weight]:
    """`ranges` of the rows of all the `weights`, as if one lay below the other."""
    shards = []
    for wanted in ranges:
        start = 0
        for weight in weights:
            count = weight.matrix.shape[0]
            first, last = max(wanted.start - start, 0), min(wanted.stop - start, count)
            if first < last:
                shards.append(weight.rows(slice(first, last)))
            start += count
    return shards


def input_shard(weight: Weight, rank: int, ranks: int, name: str) -> Weight:
    if ranks == 1:
        return weight
    matrix, activations, transform = weight
    if not isinstance(matrix, PackedTensor):
        raise ValueError(f"cannot split the inputs of {name}: only ternary layers allow that")
    split = Split("inputs", (matrix.shape[0], matrix.shape[1]), matrix.group_size, rank, ranks)
    split.check(name)
    width = split.local_shape[1]
    if isinstance(transform, Hadamard) and width % transform.block_size == 0:
        transform = Hadamard(width, transform.block_size, Part(0, rank, ranks).of(transform.signs))
    elif transform is not None:
        whole = f"blocks of {transform.block_size}" if isinstance(transform, Hadamard) else "all"
        raise ValueError(
            f"cannot split the {matrix.shape[1]} inputs of {name} over {ranks} ranks: a share has "
            f"{width}, and its {transform.kind} transform needs {whole} of them together"
        )
    return Weight(split.of(matrix), activations, transform)


def padded(weight: Weight, rows: int) -> Weight:
    """With rows of zeros below, as vLLM rounds a vocabulary up."""
    matrix = _with_own_scales(weight.matrix)
    assert not isinstance(matrix, torch.Tensor)
    codes, scales = (F.pad(t, (0, 0, 0, rows - t.shape[-2])) for t in (matrix.data, matrix.scales))
    return weight._replace(matrix=packed_matrix(codes, scales, matrix.shape[1], matrix.group_size))


def joined(weights: Sequence[Weight]) -> list[Weight]:
    """Neighbours of one format become one matrix, and so one launch."""
    result = []
    for _, run in groupby(weights, _format):
        first, *others = alike = [*run]
        if not others:
            result.append(first)
            continue
        parts: list = [_with_own_scales(weight.matrix) for weight in alike]
        if isinstance(parts[0], torch.Tensor):
            result.append(Weight(torch.cat(parts)))
            continue
        codes, scales = torch.cat([p.data for p in parts], -2), [p.scales for p in parts]
        matrix = packed_matrix(codes, torch.cat(scales, -2), parts[0].shape[1], parts[0].group_size)
        result.append(first._replace(matrix=matrix))
    return result


def linear_layer(weight: Weight, device: torch.device, dtype: torch.dtype) -> nn.Module:
    matrix, activations, transform = weight
    layer: nn.Module
    if isinstance(matrix, torch.Tensor):
        layer = nn.Linear(matrix.shape[1], matrix.shape[0], bias=False, device="meta")
        layer.weight = nn.Parameter(matrix.to(device, dtype, copy=True))
    elif isinstance(matrix, Int8Tensor):
        layer = Int8Linear(matrix, input_transform=transform, dtype=dtype)
    else:
        layer = BitLinear(matrix, None, activations, input_transform=transform, dtype=dtype)
    return layer.to(device).requires_grad_(False)


def _with_own_scales(matrix: Matrix | torch.Tensor) -> Matrix | torch.Tensor:
    return with_row_scales(matrix) if isinstance(matrix, PackedTensor) else matrix


def _format(weight: Weight) -> object:
    matrix, activations, transform = weight
    if isinstance(matrix, torch.Tensor):
        return matrix.dtype
    group_size = "row" if matrix.group_size == "matrix" else matrix.group_size
    values = transform and (
        transform.describe(),
        [tensor.tolist() for tensor in transform.state_dict().values()],
    )
    return matrix.bases, group_size, matrix.scales.dtype, activations, values
