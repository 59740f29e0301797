"""The GGUF container: metadata, and where each tensor lies.

The gguf package's reader cannot open a file with I2_S or Q2_0 in it, and trusts every count.
"""

import math
import struct
from bisect import bisect_right
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from bitlinear.checkpoints.storage.files import MAX_HEADER_BYTES, MAX_TENSORS
from bitlinear.checkpoints.storage.manifest import about

MAX_KEYS = 100_000
MAX_ARRAY_ITEMS = 4_000_000

_MAGIC = b"GGUF"
_VERSIONS = (2, 3)
_DEFAULT_ALIGNMENT = 32
_MAX_RANK = 4
_MAX_DEPTH = 4
_STRING, _ARRAY = 8, 9
_SCALARS = {
    0: "B",
    1: "b",
    2: "H",
    3: "h",
    4: "I",
    5: "i",
    6: "f",
    7: "?",
    10: "Q",
    11: "q",
    12: "d",
}


class Header(NamedTuple):
    metadata: dict[str, Any]
    entries: list[tuple[str, tuple[int, ...], int, int]]  # name, shape, type and offset
    length: int


@dataclass(frozen=True)
class TensorInfo:
    name: str
    shape: tuple[int, ...]  # in torch's order, the reverse of the file's
    type: int
    offset: int  # from the start of the file
    room: int  # bytes up to the next tensor, or to the end of the file

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class GgufFile:
    path: Path
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]
    alignment: int

    def get(self, key: str, kind: type, default: Any = None) -> Any:
        """A metadata value, checked to be of the type that the caller counts on."""
        value = self.metadata.get(key)
        if value is None:
            return default
        if kind is float and type(value) is int:
            return float(value)
        if type(value) is not kind or (isinstance(value, float) and not math.isfinite(value)):
            raise ValueError(
                f"{self.path}: {key} must be of type {kind.__name__}, got {value!r:.60}"
            )
        return value


def is_gguf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC or path.suffix.lower() == ".gguf"


def read_header(file: BinaryIO, file_size: int) -> Header:
    parser = _Parser(file, file_size)
    parser.check_version()
    tensor_count = parser.count("tensors", MAX_TENSORS)
    metadata = {}
    for _ in range(parser.count("metadata keys", MAX_KEYS)):
        key = parser.string()
        if key in metadata:
            raise ValueError(f"the metadata key {key!r} appears twice")
        metadata[key] = parser.value(parser.number("I"))
    entries = [parser.tensor_entry() for _ in range(tensor_count)]
    return Header(metadata, entries, parser.position)


def open_gguf(path: Path) -> GgufFile:
    file_size = path.stat().st_size
    with path.open("rb") as file, about(path):
        metadata, entries, length = read_header(file, file_size)
        alignment = metadata.get("general.alignment", _DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
            raise ValueError(f"general.alignment must be a power of two, got {alignment!r:.60}")
        start = length + -length % alignment
        bounds = sorted({offset for *_, offset in entries})
        if len(bounds) < len(entries):
            raise ValueError("two tensors start at the same offset")
        bounds.append(file_size - start)
        tensors = {}
        for name, shape, kind, offset in entries:
            if offset >= bounds[-1]:
                raise ValueError(f"truncated or corrupt: {name} starts past the end of the file")
            if name in tensors:
                raise ValueError(f"the tensor {name} appears twice")
            if offset % alignment:
                raise ValueError(f"corrupt: {name} is not aligned to {alignment} bytes")
            end = bounds[bisect_right(bounds, offset, hi=len(entries))]
            tensors[name] = TensorInfo(name, shape, kind, start + offset, end - offset)
    return GgufFile(path, metadata, tensors, alignment)


class _Parser:
    def __init__(self, file: BinaryIO, file_size: int) -> None:
        self._file, self._file_size = file, file_size
        self._items = 0
        self.position = 0

    def take(self, size: int) -> bytes:
        self.position += size
        if self.position > self._file_size:
            raise ValueError("truncated or corrupt: the header runs past the end of the file")
        if self.position > MAX_HEADER_BYTES:
            raise ValueError(f"the header is over the limit of {MAX_HEADER_BYTES:,} bytes")
        return self._file.read(size)

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(f"<{code}")))[0]

    def count(self, what: str, limit: int) -> int:
        count: int = self.number("Q")
        if count > limit:
            raise ValueError(f"the header claims {count:,} {what}, over the limit of {limit:,}")
        return count

    def string(self) -> str:
        return self.take(int.from_bytes(self.take(8), "little")).decode(errors="replace")

    def check_version(self) -> None:
        magic = self.take(len(_MAGIC))
        if magic != _MAGIC:
            hint = " (a Git LFS pointer? run `git lfs pull`)" if magic == b"vers" else ""
            raise ValueError(f"not a GGUF file: its magic is {magic!r}{hint}")
        version = self.number("I")
        if version and not version & 0xFFFF:
            raise ValueError("big-endian GGUF files are not supported")
        if version not in _VERSIONS:
            raise ValueError(f"GGUF version {version} is not supported, only {_VERSIONS}")

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind in _SCALARS:
            return self.number(_SCALARS[kind])
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            raise ValueError(f"corrupt: unknown metadata type {kind}")
        if depth == _MAX_DEPTH:
            raise ValueError(f"arrays are nested past the limit of {_MAX_DEPTH}")
        kind, count = self.number("I"), self.number("Q")
        self._items += count
        if self._items > MAX_ARRAY_ITEMS:
            raise ValueError(
                f"arrays claim {self._items:,} items, over the limit of {MAX_ARRAY_ITEMS:,}"
            )
        if kind in _SCALARS:
            layout = f"<{count}{_SCALARS[kind]}"
            return list(struct.unpack(layout, self.take(struct.calcsize(layout))))
        return [self.value(kind, depth + 1) for _ in range(count)]

    def tensor_entry(self) -> tuple[str, tuple[int, ...], int, int]:
        name, rank = self.string(), self.number("I")
        if not 1 <= rank <= _MAX_RANK:
            raise ValueError(f"corrupt: the tensor {name:.80} has {rank} dimensions")
        shape = tuple(reversed([self.number("Q") for _ in range(rank)]))
        if not all(shape):
            raise ValueError(f"corrupt: the tensor {name:.80} is empty")
        return name, shape, self.number("I"), self.number("Q")
