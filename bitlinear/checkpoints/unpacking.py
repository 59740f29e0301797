"""The way back: any checkpoint that we read as a plain Hugging Face folder, a tensor at a time."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from tqdm import tqdm

from bitlinear.checkpoints.binding.matching import match
from bitlinear.checkpoints.binding.naming import Naming
from bitlinear.checkpoints.binding.skeleton import UnknownArchitecture, build_skeleton
from bitlinear.checkpoints.packer import copy_auxiliary_files, output_config, output_folder
from bitlinear.checkpoints.readers import open_checkpoint
from bitlinear.checkpoints.storage.heap import trimming
from bitlinear.checkpoints.storage.sources import Source
from bitlinear.checkpoints.storage.stored import (
    CPU,
    MODEL_DTYPES,
    Checkpoint,
    cast,
    dtype_name,
)
from bitlinear.checkpoints.storage.writer import FolderWriter
from bitlinear.packing import row_slices
from bitlinear.text import some_of
from bitlinear.transforms import Hadamard

_SLICE_ELEMENTS = 1 << 22


@dataclass
class UnpackReport:
    dtype: str
    layers: int
    rotations: int
    # The largest relative error of a matrix from its rounding to `dtype`.
    rounding_error: float = 0.0
    notes: list[str] = field(default_factory=list)


def unpack_checkpoint(
    source: Source,
    out: str | os.PathLike[str],
    *,
    dtype: torch.dtype | None = None,
    force: bool = False,
    progress: bool = False,
) -> UnpackReport:
    """`dtype` is that of the result, by default the checkpoint's."""
    with output_folder(source, out, force) as (path, folder):
        checkpoint = open_checkpoint(path)
        unpacker = _Unpacker(checkpoint, dtype)
        unpacker.report.notes += copy_auxiliary_files(path, folder)
        with FolderWriter(folder) as writer:
            keys = tqdm(unpacker.keys(), "Unpacking", unit="tensor", disable=not progress)
            for key in trimming(keys):
                for name, tensor in unpacker.read(key):
                    writer.add_tensor(name, tensor)
            writer.finish(output_config(checkpoint, dtype), plain=True)
    return unpacker.report


class _Unpacker:
    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype | None) -> None:
        self._checkpoint, self._asked = checkpoint, dtype
        self._dtype = dtype or checkpoint.dtype
        records = {name: layer.record for name, layer in checkpoint.layers.items()}
        kinds = {n: r.input_transform["kind"] for n, r in records.items() if r.input_transform}
        if normed := [name for name, kind in kinds.items() if kind != Hadamard.kind]:
            raise ValueError(
                f"{some_of(normed)}: each has a norm of its own before its weight, for which a "
                "plain transformers model has no place"
            )
        folded = sum(tensor.rotated is not None for tensor in checkpoint.tensors.values())
        self.report = UnpackReport(dtype_name(self._dtype), len(records), len(kinds) + folded)
        if any(record.activations == "int8" for record in records.values()):
            self.report.notes.append(
                "the source rounds activations to int8; a float model does not"
            )
        self._model: Any = None
        try:
            self._model = build_skeleton(checkpoint)
        except (UnknownArchitecture, ImportError):
            return
        match(self._model, checkpoint)
        self._naming = Naming(self._model)

    def keys(self) -> list[str]:
        """What to read: not a rotation's signs, nor the second name of a tied weight."""
        checkpoint = self._checkpoint
        keys = [key for key in checkpoint.tensors if ".input_transform." not in key]
        keys += [f"{name}.weight" for name in checkpoint.layers]
        if self._model is None or checkpoint.manifest is None:
            return keys
        shared, ties = checkpoint.manifest.shared, self._model.all_tied_weights_keys
        origins = {self._naming.module_key(key): shared.get(key, key) for key in keys}
        repeated = {tied for tied, first in ties.items() if origins.get(tied) == origins.get(first)}
        return [key for key in keys if self._naming.module_key(key) not in repeated]

    def read(self, key: str) -> Iterator[tuple[str, torch.Tensor]]:
        name = key.removesuffix(".weight")
        if (stored := self._checkpoint.tensors.get(key)) is not None:
            is_cast = (self._asked or stored.rotated) and stored.dtype in MODEL_DTYPES.values()
            yield key, stored.read_as(self._dtype if is_cast else stored.dtype, key)
            return
        record, weight = self._checkpoint.layers[name].record, self._dense(name)
        if self._model is None:
            if record.kind == "experts":
                raise ValueError(f"{name} holds experts, and no model says how many")
            yield key, weight.T if record.assumed_layout == "in_out" else weight
        elif record.kind == "experts":
            yield from self._published_experts(name, weight)
        else:
            module = self._model.get_submodule(self._naming.module_name(name) or name)
            yield key, weight.T if type(module).__name__ == "Conv1D" else weight

    def _published_experts(
        self, name: str, weight: torch.Tensor
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Most families publish a matrix for each expert, which is what other tools expect."""
        key = self._naming.module_name(name) or name
        experts = self._model.get_submodule(key.rpartition(".")[0])
        stack = weight.unflatten(0, (len(self._model.get_parameter(key)), -1))
        stack = stack.mT if getattr(experts, "is_transposed", False) else stack
        yield from self._naming.restore({key: stack}).items()

    def _dense(self, name: str) -> torch.Tensor:
        layer = self._checkpoint.layers[name]
        matrix, rotation = layer.read(CPU), layer.record.new_transform()
        if rotation is not None:
            signs = self._checkpoint.tensors[f"{name}.input_transform.signs"].read()
            rotation.load_state_dict({"signs": signs}, assign=True)
        dense = torch.empty(matrix.shape, dtype=self._dtype, device=CPU)
        error = norm = 0.0
        for rows in row_slices(matrix.shape[0], matrix.shape[1], _SLICE_ELEMENTS):
            exact = matrix.rows(rows).unpack()
            exact = exact if rotation is None else rotation.fold_into(exact)
            dense[rows] = cast(exact, self._dtype, name)
            if self._dtype.itemsize < exact.dtype.itemsize:
                error += float((dense[rows] - exact).norm()) ** 2
                norm += float(exact.norm()) ** 2
        if error:
            self.report.rounding_error = max(self.report.rounding_error, (error / norm) ** 0.5)
        return dense
