"""Kernel source to machine code, through NVRTC and a cache on disk. Needs no GPU."""

import hashlib
import os
import re
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple

from bitlinear.backends.base import BackendUnavailable
from bitlinear.backends.cache_files import read_intact, write_with_checksum

_PACKAGE = Path(__file__).resolve().parents[2]
# Inside the package once installed, beside it in a checkout.
KERNELS = _PACKAGE / "kernels" if (_PACKAGE / "kernels").is_dir() else _PACKAGE.parent / "kernels"

# The suppressed warnings are about code that a variant's constants leave unused.
_OPTIONS = (
    "--std=c++17",
    "--ptxas-options=-v",
    "--diag-suppress=128,177,179,186,550",
    "--device-as-default-execution-space",  # or NVRTC 13.0 takes generic lambdas for host code
)
_INCLUDE = re.compile(rb'^#include "(.+)"', re.MULTILINE)


class Compiled(NamedTuple):
    cubin: bytes
    ptx: str
    log: str  # has the registers and spills


def architecture(capability: tuple[int, int]) -> str:
    # Only the "a" target has wgmma.
    return "sm_90a" if capability == (9, 0) else f"sm_{capability[0]}{capability[1]}"


@cache
def nvrtc_version() -> str:
    from cuda.bindings import nvrtc

    _, major, minor = nvrtc.nvrtcVersion()
    return f"{major}.{minor}"


def supported_capabilities() -> list[tuple[int, int]]:
    from cuda.bindings import nvrtc

    _, numbers = nvrtc.nvrtcGetSupportedArchs()
    return [divmod(number, 10) for number in numbers]


def compile_source(source: str, arch: str) -> Compiled:
    from cuda.bindings import nvrtc

    names, texts = zip(*_kernel_files().items(), strict=True)
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"variant.cu", len(names), texts, names)

    def read(what: str) -> bytes:
        _, size = getattr(nvrtc, f"nvrtcGet{what}Size")(program)
        # Not bytes: those of length one are shared by the whole interpreter, and NVRTC writes here.
        buffer = bytearray(size)
        getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
        return bytes(buffer)

    try:
        options = [option.encode() for option in _options(arch)]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = read("ProgramLog").decode(errors="replace").rstrip("\0")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise BackendUnavailable(
                f"NVRTC {nvrtc_version()} cannot compile for {arch} ({status.name}):\n{log}",
                "upgrade NVRTC, and if that does not help, report this message",
            )
        return Compiled(read("CUBIN"), read("PTX").decode().rstrip("\0"), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def cache_folder() -> Path:
    if chosen := os.environ.get("BITLINEAR_CACHE"):
        return Path(chosen) / "cuda"
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "bitlinear" / "cuda"


@contextmanager
def cubin_file(source: str, arch: str) -> Iterator[Path]:
    """The path of the compiled kernel. A cached file counts only if its checksum holds."""
    key = repr((source, arch, _OPTIONS, nvrtc_version(), _included_files(source.encode())))
    path = cache_folder() / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.cubin"
    if read_intact(path) is not None:
        yield path
        return
    cubin = compile_source(source, arch).cubin
    try:
        # The driver reads only what the ELF header names, so the checksum can follow it.
        write_with_checksum(path, cubin)
    except OSError as error:
        warnings.warn(
            f"cannot cache kernels in {path.parent} ({error.strerror}), so each process compiles "
            "them again; set BITLINEAR_CACHE to a writable folder",
            RuntimeWarning,
            stacklevel=1,
        )
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / path.name
            path.write_bytes(cubin)
            yield path
    else:
        yield path


def _options(arch: str) -> list[str]:
    # NVRTC's own cache would double ours, and a hit leaves the registers out of the log.
    has_own_cache = tuple(map(int, nvrtc_version().split("."))) >= (12, 9)
    return [*_OPTIONS, f"--gpu-architecture={arch}", *["--no-cache"] * has_own_cache]


def _included_files(source: bytes) -> dict[bytes, bytes]:
    """Those that a source includes at any depth: editing one kernel recompiles no other."""
    found: dict[bytes, bytes] = {}
    unread = [source]
    while unread:
        for name in _INCLUDE.findall(unread.pop()):
            if name not in found:
                found[name] = _kernel_files()[name]
                unread.append(found[name])
    return found


@cache
def _kernel_files() -> dict[bytes, bytes]:
    paths = sorted(KERNELS.glob("*/*.cu*"))
    files = {path.relative_to(KERNELS).as_posix().encode(): path.read_bytes() for path in paths}
    if not files:
        raise FileNotFoundError(f"the kernel sources are missing from {KERNELS}")
    return files
