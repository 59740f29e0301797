"""A GGUF file's tensors as lazily read ternary layers and floats."""

import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

from bitlinear.checkpoints.readers.gguf.blocks import BLOCK_TYPES, I2_S, BlockType, decode_i2_s
from bitlinear.checkpoints.storage.extras import require
from bitlinear.checkpoints.storage.files import read_bytes, tensor_at
from bitlinear.checkpoints.storage.gguf_file import GgufFile, TensorInfo
from bitlinear.checkpoints.storage.manifest import about
from bitlinear.checkpoints.storage.stored import StoredLayer, StoredTensor, joined
from bitlinear.fitting import coarsen
from bitlinear.packing import TRITS_PER_BYTE, PackedTensor, codes_shape, row_slices
from bitlinear.record import LayerRecord

_FLOAT_TYPES = {0: torch.float32, 1: torch.float16, 28: torch.float64, 30: torch.bfloat16}
# bitnet.cpp has used these ids for its lookup-table layouts, and upstream reuses one of them.
_BITNET_CPP_TYPES = {37: "I8_S", 38: "TL1", 39: "TL2 (or MXFP4)"}
_I2_S_BLOCK, _I2_S_TAIL = 128, 32
_SLICE_ELEMENTS = 1 << 22


class UnsupportedType(ValueError):
    """The file is sound, but holds a tensor in a type that we cannot read."""


class TensorReader:
    def __init__(self, file: GgufFile) -> None:
        self._file = file
        self._block_types = {kind: self._choose_layout(kind) for kind in BLOCK_TYPES}

    def open(self, info: TensorInfo) -> StoredTensor | StoredLayer:
        if info.type in _FLOAT_TYPES:
            tensor = tensor_at(self._file.path, info.offset, _FLOAT_TYPES[info.type], info.shape)
            self._checked_size(info, tensor.nbytes)
            return tensor
        if info.type != I2_S and info.type not in BLOCK_TYPES:
            return self._open_other(info)
        if len(info.shape) != 2:
            raise ValueError(f"{info.name} is of a ternary type, but has shape {list(info.shape)}")
        if info.type == I2_S:
            return self._open_i2_s(info)
        block = self._block_types[info.type]
        if block is None:
            raise UnsupportedType(
                f"{info.name} has type {info.type}, but the sizes in the file fit neither layout "
                "of Q2_0: it is truncated, or bitnet.cpp's TL2"
            )
        nbytes = self._blocks_size(info, block.name, block.values, block.nbytes)
        record = LayerRecord((info.shape[0], info.shape[1]), 1, block.values)
        return StoredLayer(
            record, block.name, nbytes, partial(_read_blocks, self._file.path, info, block)
        )

    def _open_i2_s(self, info: TensorInfo) -> StoredLayer:
        if info.size % _I2_S_BLOCK or info.shape[1] % TRITS_PER_BYTE:
            raise ValueError(f"{info.name}: {list(info.shape)} is not whole blocks of I2_S")
        nbytes = self._checked_size(info, info.size // TRITS_PER_BYTE + _I2_S_TAIL)
        if not self._fills(info, nbytes):
            raise UnsupportedType(
                f"{info.name} is larger than I2_S with one scale: an unknown variant"
            )
        record = LayerRecord((info.shape[0], info.shape[1]), 1, "matrix")
        return StoredLayer(record, "I2_S", nbytes, partial(_read_i2_s, self._file.path, info))

    def _open_other(self, info: TensorInfo) -> StoredTensor:
        if info.type in _BITNET_CPP_TYPES:
            name = _BITNET_CPP_TYPES[info.type]
            raise UnsupportedType(f"{info.name} has the unsupported type {info.type}, {name}")
        gguf = require("gguf", f"reading {info.name}, of ggml type {info.type},")
        kind = next((kind for kind in gguf.GGMLQuantizationType if kind == info.type), None)
        if kind is None:
            raise UnsupportedType(f"{info.name} has the unknown type {info.type}")
        if not hasattr(gguf.quants, kind.name):
            raise UnsupportedType(f"{info.name} has the unsupported type {info.type}, {kind.name}")
        nbytes = self._blocks_size(info, kind.name, *gguf.GGML_QUANT_SIZES[kind])

        def pieces() -> Iterator[torch.Tensor]:
            for _, data in _row_ranges(self._file.path, info, nbytes):
                yield torch.from_numpy(gguf.dequantize(data.numpy(), kind))

        def read() -> torch.Tensor:
            return joined(pieces(), info.shape, torch.float32)

        return StoredTensor(info.shape, torch.float32, nbytes, read, pieces)

    def _choose_layout(self, kind: int) -> BlockType | None:
        layouts = BLOCK_TYPES[kind]
        tensors = [info for info in self._file.tensors.values() if info.type == kind]
        if len(layouts) == 1 or not tensors:
            return layouts[0]
        fitting = [
            block
            for block in layouts
            if all(
                info.shape[-1] % block.values == 0
                and self._fills(info, info.size // block.values * block.nbytes)
                for info in tensors
            )
        ]
        return fitting[0] if len(fitting) == 1 else None

    def _fills(self, info: TensorInfo, nbytes: int) -> bool:
        return 0 <= info.room - nbytes < self._file.alignment

    def _blocks_size(self, info: TensorInfo, name: str, values: int, nbytes: int) -> int:
        if info.shape[-1] % values:
            raise ValueError(
                f"{info.name}: rows of {info.shape[-1]} are not whole blocks of {name}"
            )
        return self._checked_size(info, info.size // values * nbytes)

    def _checked_size(self, info: TensorInfo, nbytes: int) -> int:
        if nbytes > info.room:
            raise ValueError(
                f"{self._file.path} is truncated or corrupt: {info.name} needs {nbytes:,} bytes "
                f"and has {info.room:,}"
            )
        return nbytes


def _row_ranges(path: Path, info: TensorInfo, nbytes: int) -> Iterator[tuple[slice, torch.Tensor]]:
    count = math.prod(info.shape[:-1])
    row_bytes = nbytes // count
    for rows in row_slices(count, info.shape[-1], _SLICE_ELEMENTS):
        size = (rows.stop - rows.start) * row_bytes
        yield rows, read_bytes(path, info.offset + rows.start * row_bytes, size).view(-1, row_bytes)


def _read_blocks(
    path: Path, info: TensorInfo, block: BlockType, device: torch.device
) -> PackedTensor:
    out_features, in_features = info.shape
    data = torch.empty(codes_shape(1, info.shape), dtype=torch.uint8, device="cpu")
    scales = data.new_empty((1, out_features, in_features // block.values), dtype=torch.float16)
    with about(info.name):
        for rows, stored in _row_ranges(path, info, info.size // block.values * block.nbytes):
            codes, factors = block.decode(stored.view(-1, block.nbytes))
            data[:, rows] = codes.reshape(len(stored), -1)
            scales[:, rows] = factors.view(len(stored), -1)
        return coarsen(PackedTensor(data, scales, info.shape, block.values))


def _read_i2_s(path: Path, info: TensorInfo, device: torch.device) -> PackedTensor:
    size = info.size // TRITS_PER_BYTE
    scale = tensor_at(path, info.offset + size, torch.float32, (1, 1, 1)).read()
    with about(info.name):
        # Blocks run on across rows.
        codes = decode_i2_s(read_bytes(path, info.offset, size))
        return PackedTensor(codes.view(1, info.shape[0], -1), scale, info.shape, "matrix")
