"""A GGUF file's tensors as lazily read packed matrices and floats."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch

from bitlinear.checkpoints.readers.gguf.blocks import (
    I2_S,
    INT8_BLOCK,
    Q8_0,
    TERNARY_BLOCKS,
    BlockType,
    convert_i2_s,
)
from bitlinear.checkpoints.readers.rearranging import Stored
from bitlinear.checkpoints.storage.extras import require
from bitlinear.checkpoints.storage.files import PinnedFile, read_bytes, tensor_at
from bitlinear.checkpoints.storage.gguf_file import GgufFile, TensorInfo
from bitlinear.checkpoints.storage.manifest import about
from bitlinear.checkpoints.storage.stored import CPU, StoredLayer, StoredTensor, joined
from bitlinear.fitting import coarsen
from bitlinear.int8 import Int8Tensor, Matrix
from bitlinear.packing import TRITS_PER_BYTE, PackedTensor, row_slices
from bitlinear.record import LayerRecord

_FLOAT_TYPES = {0: torch.float32, 1: torch.float16, 28: torch.float64, 30: torch.bfloat16}
# bitnet.cpp has used these ids for its lookup-table layouts, and upstream reuses one of them.
_BITNET_CPP_TYPES = {37: "I8_S", 38: "TL1", 39: "TL2 (or MXFP4)"}
_I2_S_BLOCK, _I2_S_TAIL = 128, 32
# How much to convert at once: what a CPU's cache holds, or enough to hide a GPU's launches.
_SLICE_BYTES, _GPU_SLICE_BYTES = 1 << 20, 1 << 24
_MAX_WORKERS = 4


class UnsupportedType(ValueError):
    """The file is sound, but holds a tensor in a type that we cannot read."""


def is_ternary(info: TensorInfo) -> bool:
    return info.type == I2_S or info.type in TERNARY_BLOCKS


class TensorReader:
    def __init__(self, file: GgufFile) -> None:
        self._file, self._data = file, PinnedFile(file.path)
        self._last = max(file.tensors.values(), key=lambda info: info.offset, default=None)
        self._block_types = {kind: self._choose_layout(kind) for kind in TERNARY_BLOCKS}

    def open(self, info: TensorInfo) -> Stored:
        """Ternary and Q8_0 matrices come packed, and experts are stacked along the rows."""
        if info.type in _FLOAT_TYPES:
            tensor = tensor_at(self._data, info.offset, _FLOAT_TYPES[info.type], info.shape)
            self._checked_size(info, tensor.nbytes)
            return tensor
        if info.type == Q8_0 and len(info.shape) == 2:
            return self._open_blocks(info, INT8_BLOCK)
        if not is_ternary(info):
            return self._open_other(info)
        if len(info.shape) != (3 if "_exps." in info.name else 2):
            raise ValueError(f"{info.name} is of a ternary type, but has shape {list(info.shape)}")
        if info.type == I2_S:
            return self._open_i2_s(info)
        block = self._block_types[info.type]
        if block is None:
            raise UnsupportedType(
                f"{info.name} has type {info.type}, but the sizes in the file fit neither layout "
                "of Q2_0: it is truncated, or bitnet.cpp's TL2"
            )
        return self._open_blocks(info, block)

    def _open_blocks(self, info: TensorInfo, block: BlockType) -> StoredLayer:
        nbytes = self._blocks_size(info, block.name, block.values, block.nbytes)
        if info is not self._last and not self._fills(info, nbytes):
            raise UnsupportedType(f"{info.name} is larger than {block.name}: an unknown variant")
        record = LayerRecord(_matrix_shape(info), 1, block.values)
        record = replace(record, weights="int8") if block is INT8_BLOCK else record
        read = partial(_read_blocks, self._data, info, block)
        return StoredLayer(record, block.name, nbytes, read)

    def _open_i2_s(self, info: TensorInfo) -> StoredLayer:
        if info.size % _I2_S_BLOCK or info.shape[-1] % TRITS_PER_BYTE:
            raise ValueError(f"{info.name}: {list(info.shape)} is not whole blocks of I2_S")
        nbytes = self._checked_size(info, info.size // TRITS_PER_BYTE + _I2_S_TAIL)
        if not self._fills(info, nbytes):
            raise UnsupportedType(
                f"{info.name} is larger than I2_S with one scale: an unknown variant"
            )
        record = LayerRecord(_matrix_shape(info), 1, "matrix")
        return StoredLayer(record, "I2_S", nbytes, partial(_read_i2_s, self._data, info))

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
            for rows in _row_ranges(info, nbytes, CPU):
                data = _read_rows(self._data, info, nbytes, rows)
                yield torch.from_numpy(gguf.dequantize(data.numpy(), kind))

        def read() -> torch.Tensor:
            return joined(pieces(), info.shape, torch.float32)

        return StoredTensor(info.shape, torch.float32, nbytes, read, pieces)

    def _choose_layout(self, kind: int) -> BlockType | None:
        layouts = TERNARY_BLOCKS[kind]
        tensors = [info for info in self._file.tensors.values() if info.type == kind]
        if len(layouts) == 1 or not tensors:
            return layouts[0]
        # The last tensor of a truncated file fits no layout, and is reported by name later.
        for witnesses in (tensors, [info for info in tensors if info is not self._last]):
            fitting = [
                block
                for block in layouts
                if all(
                    info.shape[-1] % block.values == 0
                    and self._fills(info, info.size // block.values * block.nbytes)
                    for info in witnesses
                )
            ]
            if len(fitting) == 1:
                return fitting[0]
        return None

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


def _matrix_shape(info: TensorInfo) -> tuple[int, int]:
    return math.prod(info.shape[:-1]), info.shape[-1]


def _row_ranges(info: TensorInfo, nbytes: int, device: torch.device) -> Iterator[slice]:
    count = _matrix_shape(info)[0]
    return row_slices(count, nbytes // count, _SLICE_BYTES if device == CPU else _GPU_SLICE_BYTES)


def _read_rows(source: PinnedFile, info: TensorInfo, nbytes: int, rows: slice) -> torch.Tensor:
    row_bytes = nbytes // _matrix_shape(info)[0]
    size = (rows.stop - rows.start) * row_bytes
    return read_bytes(source, info.offset + rows.start * row_bytes, size).view(-1, row_bytes)


@contextmanager
def _slice_workers(device: torch.device) -> Iterator[Callable[..., Iterator[None]]]:
    """A `map` that gives each CPU thread whole slices.

    Left to torch, the threads would meet after every small operation, which on a busy machine
    costs many times the work itself.
    """
    threads = torch.get_num_threads()
    if device != CPU or threads == 1:
        yield map
        return
    torch.set_num_threads(1)
    try:
        with ThreadPoolExecutor(min(threads, _MAX_WORKERS)) as pool:
            yield pool.map
    finally:
        torch.set_num_threads(threads)


def _read_blocks(
    source: PinnedFile, info: TensorInfo, block: BlockType, device: torch.device
) -> Matrix:
    count, width = shape = _matrix_shape(info)
    if block is INT8_BLOCK:
        data = torch.empty(count, width, dtype=torch.int8, device=device)
    else:
        data = torch.empty(count, width // TRITS_PER_BYTE, dtype=torch.uint8, device=device)
    scales = data.new_empty((count, width // block.values), dtype=torch.float16)
    nbytes = scales.numel() * block.nbytes

    @torch.inference_mode(data.is_inference())  # the mode belongs to a thread
    def convert(rows: slice) -> None:
        stored = _read_rows(source, info, nbytes, rows).to(device)
        codes, factors = block.convert(stored.view(-1, block.nbytes))
        data[rows] = codes.reshape(len(stored), -1)
        scales[rows] = factors.view(len(stored), -1)

    with about(info.name), _slice_workers(device) as each:
        list(each(convert, _row_ranges(info, nbytes, device)))
        if not torch.stack(scales.aminmax()).isfinite().all():
            raise ValueError("scales contain NaN or Inf")
        if block is INT8_BLOCK:
            return Int8Tensor(data, scales, check_values=False)
        packed = PackedTensor(data[None], scales[None], shape, block.values, check_values=False)
        return coarsen(packed)


def _read_i2_s(source: PinnedFile, info: TensorInfo, device: torch.device) -> PackedTensor:
    size, shape = info.size // TRITS_PER_BYTE, _matrix_shape(info)
    scale = tensor_at(source, info.offset + size, torch.float32, (1, 1, 1)).read().to(device)
    with about(info.name):
        # Blocks run on across rows.
        codes = convert_i2_s(read_bytes(source, info.offset, size).to(device))
        return PackedTensor(codes.view(1, shape[0], -1), scale, shape, "matrix")
