"""Numba's disk cache with a checksum. On its own it would run damaged machine code."""

import hashlib
import pickle
import warnings
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
from llvmlite import binding
from numba.core import caching, serialize
from numba.core.runtime import rtsys

from bitlinear.backends.cache_files import read_intact, write_with_checksum


@cache
def fingerprint() -> str:
    """Of the kernels' sources and the CPU, so that machines can share a cache folder."""
    digest = hashlib.sha256(binding.get_host_cpu_name().encode())
    for source in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:12]


def cache_folder() -> Path:
    """Where Numba would cache this package's functions."""
    try:
        return Path(caching.FunctionCache(cache_folder).cache_path)
    except RuntimeError as error:
        raise OSError("no folder for it is writable") from error


def warn_uncached(cause: BaseException | None) -> None:
    warnings.warn(
        f"bitlinear cannot use its cache of CPU kernels ({cause}), so each process "
        "compiles them again. To repair: set NUMBA_CACHE_DIR to an empty, writable folder",
        RuntimeWarning,
        stacklevel=2,
    )


class CheckedCache(caching.FunctionCache):
    """Numba still chooses the folder, and turns the compiled code into data and back."""

    def __init__(self, function: Callable[..., None]) -> None:
        super().__init__(function)
        name = f"{self._impl.filename_base}.{numba.__version__}.nbc"
        self._cache_file: Any = _CheckedFile(Path(self.cache_path, name))

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Numba would first import all that it can compile, which takes most of a second."""
        rtsys.initialize(context)
        return self._load_overload(signature, context)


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
