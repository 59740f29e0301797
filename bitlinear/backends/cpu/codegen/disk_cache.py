"""Numba's disk cache with a checksum. On its own it would run damaged machine code."""

import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, serialize

from bitlinear.backends.cache_files import read_intact, write_with_checksum


class CheckedCache(caching.FunctionCache):
    """Numba still chooses the folder, and turns the compiled code into data and back."""

    def __init__(self, function: Callable[..., None]) -> None:
        super().__init__(function)
        name = f"{self._impl.filename_base}.{numba.__version__}.nbc"
        self._cache_file: Any = _CheckedFile(Path(self.cache_path, name))


class _CheckedFile:
    def __init__(self, path: Path) -> None:
        self._path = path

    def save(self, key: object, data: object) -> None:
        write_with_checksum(self._path, serialize.dumps((key, data)))

    def load(self, key: object) -> object:
        if (content := read_intact(self._path)) is None:
            return None
        stored_key, data = pickle.loads(content)
        return data if stored_key == key else None
