"""Reading JSON and safetensors files that may be damaged or hostile."""

import io
import json
import math
import os
import struct
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from bitlinear.checkpoints.storage.stored import StoredTensor
from bitlinear.splits import Part
from bitlinear.text import some_of

CONFIG_NAME = "config.json"
WEIGHTS_NAME = "model.safetensors"
INDEX_NAME = "model.safetensors.index.json"
GENERATION_NAME = "generation_config.json"

MAX_HEADER_BYTES = 100_000_000
MAX_TENSORS = 500_000

SAFETENSORS_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
HEADER_SIZE = struct.Struct("<Q")

_PIECE_BYTES = 1 << 22


def read_json(path: Path) -> dict[str, Any]:
    """A JSON object in UTF-8, 16 or 32, with or without a byte order mark."""
    if path.stat().st_size > MAX_HEADER_BYTES:
        raise ValueError(f"{path} is over the limit of {MAX_HEADER_BYTES:,} bytes")
    try:
        content = json.loads(
            path.read_bytes(), object_pairs_hook=_without_conflicts, parse_constant=_not_nan
        )
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object, not a {type(content).__name__}")
    return content


def file_version(path: Path) -> tuple[int, ...] | None:
    """What changes when a file is rewritten, replaced or moved. None if there is no such file."""
    try:
        status = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class PinnedFile:
    """A file whose later reads give the bytes that it had when this was made, or else fail."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.Lock()
        self._kept: io.FileIO | None = None
        # Windows cannot replace a file that is open. Elsewhere we go on reading the old one.
        if sys.platform != "win32":
            self._kept = io.FileIO(path)
            weakref.finalize(self, self._kept.close)
        with self._opened() as file:
            self._content = self._content_of(file)

    @contextmanager
    def reading(self) -> Iterator[io.FileIO]:
        with self._opened() as file:
            yield file
            if self._content_of(file) != self._content:
                raise OSError(f"{self.path} was rewritten while it was being read: try again")

    @contextmanager
    def _opened(self) -> Iterator[io.FileIO]:
        with self._lock, nullcontext(self._kept) if self._kept else io.FileIO(self.path) as file:
            yield file

    @staticmethod
    def _content_of(file: io.FileIO) -> tuple[int, ...]:
        status = os.fstat(file.fileno())
        return status.st_ino, status.st_size, status.st_mtime_ns


def read_bytes(source: Path | PinnedFile, offset: int, size: int) -> torch.Tensor:
    return _read_runs(source, [offset], size)[0]


def _read_runs(source: Path | PinnedFile, offsets: Sequence[int], size: int) -> torch.Tensor:
    # Not mapped: mapped pages would count as our memory, and would change if the file did.
    # Not buffered: a buffer would also fetch what lies between short runs.
    data = torch.empty(len(offsets), size, dtype=torch.uint8, device="cpu")
    with source.reading() if isinstance(source, PinnedFile) else io.FileIO(source) as file:
        for offset, run in zip(offsets, data.numpy(), strict=True):
            file.seek(offset)
            unread = run.data
            while unread:
                if not (count := file.readinto(unread)):
                    raise ValueError(
                        f"{file.name} is truncated: it ends before byte {offset + size:,}"
                    )
                unread = unread[count:]
    return data


def tensor_at(
    path: Path | PinnedFile, offset: int, dtype: torch.dtype, shape: tuple[int, ...]
) -> StoredTensor:
    size = math.prod(shape) * dtype.itemsize

    def read() -> torch.Tensor:
        if not size:
            return torch.empty(shape, dtype=dtype, device="cpu")
        return read_bytes(path, offset, size).view(dtype).view(shape)

    def pieces() -> Iterator[torch.Tensor]:
        for start in range(0, size, _PIECE_BYTES):
            yield read_bytes(path, offset + start, min(_PIECE_BYTES, size - start)).view(dtype)

    def read_part(part: Part) -> torch.Tensor:
        if not size:
            return part.of(read())
        stride = math.prod(shape[part.dim :]) * dtype.itemsize
        run = stride // part.ranks
        data = _read_runs(path, range(offset + part.rank * run, offset + size, stride), run)
        return data.view(dtype).view(*shape[: part.dim], -1, *shape[part.dim + 1 :])

    return StoredTensor(shape, dtype, size, read, pieces, read_part)


def open_safetensors(path: Path) -> dict[str, StoredTensor]:
    pinned = PinnedFile(path)
    with pinned.reading() as file:
        start = file.read(HEADER_SIZE.size)
        if len(start) < HEADER_SIZE.size:
            raise ValueError(f"{path} is empty or truncated")
        (header_size,) = HEADER_SIZE.unpack(start)
        if start == b"version ":
            raise ValueError(f"{path} is a Git LFS pointer, not the weights: run `git lfs pull`")
        if header_size > MAX_HEADER_BYTES:
            raise ValueError(
                f"{path} is corrupt, or neither safetensors nor GGUF: its header size of "
                f"{header_size:,} bytes is over the limit of {MAX_HEADER_BYTES:,}"
            )
        text = file.read(header_size)
    # Counted before the header is parsed, which would take seconds.
    _check_count(path, text.count(b'"data_offsets"'))
    try:
        # The library checks that shapes, offsets and the file's length all agree.
        with safe_open(path, framework="numpy"):
            header = json.loads(text)
    except (SafetensorError, ValueError) as error:
        raise ValueError(f"{path} is truncated or corrupt: {error}") from error
    header.pop("__metadata__", None)
    _check_count(path, len(header))
    tensors = {}
    for name, entry in header.items():
        if entry["dtype"] not in SAFETENSORS_DTYPES:
            raise ValueError(f"{name} in {path} has the unsupported type {entry['dtype']}")
        shape, dtype = tuple(entry["shape"]), SAFETENSORS_DTYPES[entry["dtype"]]
        offset = HEADER_SIZE.size + header_size + entry["data_offsets"][0]
        tensors[name] = tensor_at(pinned, offset, dtype, shape)
    return tensors


def open_shards(index: Path) -> dict[str, StoredTensor]:
    weight_map = read_weight_map(index)
    tensors: dict[str, StoredTensor] = {}
    for shard in sorted(set(weight_map.values())):
        path = index.parent / shard
        if not path.is_file():
            raise FileNotFoundError(f"the shard {shard}, listed in {index}, is missing")
        found = open_safetensors(path)
        if repeated := found.keys() & tensors.keys():
            raise ValueError(f"{some_of(sorted(repeated))}: stored in {shard} and in another shard")
        tensors |= found
        _check_count(index, len(tensors))
    if absent := [name for name in weight_map if name not in tensors]:
        raise ValueError(f"{index} lists tensors that no shard holds: {some_of(absent)}")
    return tensors


def read_weight_map(index: Path) -> dict[str, str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ValueError(f"{index} has no weight_map")
    _check_count(index, len(weight_map))
    for shard in weight_map.values():
        # Judged by name, not by where links lead: the hub's cache is made of links to elsewhere.
        parts = shard.replace("\\", "/").split("/") if isinstance(shard, str) else [""]
        if "" in parts or ".." in parts or ":" in parts[0]:
            raise ValueError(f"{index} names a shard outside its folder: {shard!r}")
    return weight_map


def _check_count(path: Path, tensors: int) -> None:
    if tensors > MAX_TENSORS:
        raise ValueError(f"{path} has {tensors:,} tensors, over the limit of {MAX_TENSORS:,}")


def _not_nan(constant: str) -> float:
    if constant == "NaN":
        raise ValueError("it holds NaN")
    return float(constant)


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields and fields[key] != value:
            raise ValueError(f"the key {key!r} appears twice, with different values")
        fields[key] = value
    return fields
