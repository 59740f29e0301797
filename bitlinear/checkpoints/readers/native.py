"""Our own format."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from bitlinear.checkpoints.storage.files import open_safetensors
from bitlinear.checkpoints.storage.manifest import Manifest, about
from bitlinear.checkpoints.storage.stored import Checkpoint, StoredLayer, StoredTensor
from bitlinear.int8 import Int8Tensor, Matrix
from bitlinear.packing import FLOAT_DTYPES, PackedTensor, codes_shape, scales_shape
from bitlinear.record import LayerRecord
from bitlinear.splits import Split


def read(config: dict[str, Any], manifest: Manifest, stored: dict[str, StoredTensor]) -> Checkpoint:
    tensors = with_shared(stored, manifest)
    layers = {}
    by_content: dict[object, StoredLayer] = {}
    # Of the layers that share a matrix, the one that it is stored under comes first.
    for name in sorted(manifest.layers, key=lambda name: f"{name}.weight" in manifest.shared):
        record = manifest.layers[name]
        codes, scales = layer_tensors(name, record, tensors)
        del tensors[f"{name}.weight"], tensors[f"{name}.scales"]
        layer = StoredLayer(
            record,
            "bitlinear" if record.weights == "ternary" else record.weights,
            codes.nbytes + scales.nbytes,
            partial(_read_layer, name, record, codes, scales),
            partial(_read_share, name, codes, scales),
        )
        first = by_content.setdefault((codes, scales, record.shape, record.group_size), layer)
        layers[name] = first if first.record == record else replace(first, record=record)
    for key, tensor in tensors.items():
        has_scales = key.endswith(".weight") and f"{key.removesuffix('weight')}scales" in tensors
        if has_scales and (tensor.dtype, len(tensor.shape)) == (torch.uint8, 3):
            raise ValueError(f"{key} holds codes, but quantization_config has no such layer")
    format = f"bitlinear, version {manifest.version}"
    return Checkpoint(format, config, tensors, layers, manifest=manifest)


def open_files(paths: Iterable[Path]) -> dict[str, StoredTensor]:
    """The tensors of the files that another library has found."""
    return {key: tensor for path in paths for key, tensor in open_safetensors(path).items()}


def with_shared(stored: dict[str, StoredTensor], manifest: Manifest) -> dict[str, StoredTensor]:
    """Every tensor under each of its names."""
    tensors = dict(stored)
    for alias, name in manifest.shared.items():
        if name not in stored:
            raise ValueError(f"the tensor {name} is missing ({alias} shares it)")
        if alias in stored:
            raise ValueError(f"{alias} is stored, but quantization_config says it shares {name}")
        tensors[alias] = stored[name]
    return tensors


def layer_tensors(
    name: str, record: LayerRecord, tensors: dict[str, StoredTensor]
) -> tuple[StoredTensor, StoredTensor]:
    """A layer's codes and scales, checked against its record."""
    expected: dict[str, tuple[tuple[int, ...], tuple[torch.dtype, ...], str]]
    if record.weights == "int8":
        expected = {
            "weight": (record.shape, (torch.int8,), "int8"),
            "scales": (Int8Tensor.scales_shape(record.shape), (torch.float16,), "float16"),
        }
    else:
        scales = scales_shape(record.bases, record.shape, record.group_size)
        expected = {
            "weight": (codes_shape(record.bases, record.shape), (torch.uint8,), "uint8"),
            "scales": (scales, FLOAT_DTYPES, "float"),
        }
    for part, (shape, dtypes, kind) in expected.items():
        key = f"{name}.{part}"
        if key not in tensors:
            raise ValueError(f"the tensor {key} is missing")
        if tensors[key].shape != shape or tensors[key].dtype not in dtypes:
            raise ValueError(
                f"{key} is {tensors[key].describe()}, but a layer of shape {list(record.shape)} "
                f"with bases={record.bases} and group_size={record.group_size!r}, as "
                f"quantization_config records it, needs {kind} {list(shape)}"
            )
    return tensors[f"{name}.weight"], tensors[f"{name}.scales"]


def _read_layer(
    name: str, record: LayerRecord, codes: StoredTensor, scales: StoredTensor, device: torch.device
) -> Matrix:
    with about(f"layer {name}"):
        return record.matrix(*(part.read_as(part.dtype, name, device) for part in (codes, scales)))


def _read_share(name: str, codes: StoredTensor, scales: StoredTensor, split: Split) -> PackedTensor:
    with about(f"layer {name}"):
        return split.read(codes.read_part, scales.read_part)
