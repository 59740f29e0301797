"""Our own format."""

from functools import partial
from typing import Any

import torch

from bitlinear.checkpoints.storage.manifest import FORMAT_VERSION, Manifest, about
from bitlinear.checkpoints.storage.stored import Checkpoint, StoredLayer, StoredTensor
from bitlinear.packing import FLOAT_DTYPES, PackedTensor, codes_shape, scales_shape
from bitlinear.record import LayerRecord
from bitlinear.splits import Split

FORMAT = f"bitlinear, version {FORMAT_VERSION}"


def read(config: dict[str, Any], manifest: Manifest, stored: dict[str, StoredTensor]) -> Checkpoint:
    tensors = with_shared(stored, manifest)
    layers = {}
    by_content: dict[tuple[StoredTensor, StoredTensor, str], StoredLayer] = {}
    for name, record in manifest.layers.items():
        codes, scales = layer_tensors(name, record, tensors)
        del tensors[f"{name}.weight"], tensors[f"{name}.scales"]
        layer = StoredLayer(
            record,
            "bitlinear",
            codes.nbytes + scales.nbytes,
            partial(_read_layer, name, record, codes, scales),
            partial(_read_share, name, codes, scales),
        )
        layers[name] = by_content.setdefault((codes, scales, repr(record)), layer)
    for key, tensor in tensors.items():
        if key.endswith(".weight") and tensor.dtype == torch.uint8 and len(tensor.shape) == 3:
            raise ValueError(f"{key} holds codes, but quantization_config has no such layer")
    return Checkpoint(FORMAT, config, tensors, layers, manifest=manifest)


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
    expected = {
        "weight": (codes_shape(record.bases, record.shape), (torch.uint8,), "uint8"),
        "scales": (
            scales_shape(record.bases, record.shape, record.group_size),
            FLOAT_DTYPES,
            "float",
        ),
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
) -> PackedTensor:
    with about(f"layer {name}"):
        return PackedTensor(
            codes.read().to(device), scales.read().to(device), record.shape, record.group_size
        )


def _read_share(name: str, codes: StoredTensor, scales: StoredTensor, split: Split) -> PackedTensor:
    with about(f"layer {name}"):
        return split.read(codes.read_part, scales.read_part)
