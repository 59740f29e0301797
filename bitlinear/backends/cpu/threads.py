"""Run a kernel on several threads.

torch's OpenMP threads spin for a while after each operator, so a second pool would have to fight
them for the cores. Kernels therefore run on those very threads wherever that is possible.
"""

import ctypes
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import torch

_FORKED_WITHOUT_EXEC = 0x40  # a bit of the flags in Linux's /proc/self/stat
# With fewer vector dot products than these, waking other threads takes longer than the work.
_MIN_OPENMP_DOTS = 12_000
_MIN_PYTHON_POOL_DOTS = 400_000

Kernel = Callable[[int], None]


def _is_forked() -> bool:
    try:
        flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
    except (OSError, IndexError):
        return False
    return bool(int(flags) & _FORKED_WITHOUT_EXEC)


def _find_openmp() -> Any:
    """`GOMP_parallel` of the OpenMP library that torch is linked to, if it is safe to call."""
    if _is_forked() or "backend: OpenMP" not in torch.__config__.parallel_info():
        return None
    try:
        parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (OSError, AttributeError):
        return None
    parallel.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    parallel.restype = None
    return parallel


def _forget_threads() -> None:
    """A forked child inherits pools without their threads, and would wait for those for ever."""
    global _openmp, _python_pool
    _openmp, _python_pool = None, ThreadPoolExecutor(os.cpu_count(), "bitlinear")


_openmp = _find_openmp()
_python_pool = ThreadPoolExecutor(os.cpu_count(), "bitlinear")  # starts threads only when used
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)


def pool_name() -> str:
    return "a Python thread pool" if _openmp is None else "torch's OpenMP pool"


def threads_for(dots: int) -> int:
    """One thread or all of torch's: OpenMP would end those that a smaller count leaves out."""
    if dots < (_MIN_PYTHON_POOL_DOTS if _openmp is None else _MIN_OPENMP_DOTS):
        return 1
    return torch.get_num_threads()


def run(kernel: Kernel, job: int, num_threads: int) -> None:
    """Call `kernel(job)` on up to `num_threads` threads at once, without the GIL."""
    if num_threads == 1:
        kernel(job)
    elif _openmp is not None:
        _openmp(kernel, job, num_threads, 0)
    else:
        helpers = []
        try:
            for _ in range(num_threads - 1):
                helpers.append(_python_pool.submit(kernel, job))
            kernel(job)
        finally:
            _dismiss(helpers)


def _dismiss(helpers: list[Future[None]]) -> None:
    """All the work is claimed by now, so a helper that has not started is not needed."""
    try:
        wait([helper for helper in helpers if not helper.cancel()])
    except KeyboardInterrupt:  # the others still use memory that the caller is about to free
        _dismiss(helpers)
        raise
