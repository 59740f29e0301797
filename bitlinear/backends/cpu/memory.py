"""Memory for jobs, for the scratch of threads and for activations."""

import threading
import weakref

import numpy as np
import torch

from bitlinear.packing import ceil_div

CACHE_LINE = 64

_kept = threading.local()


class Memory:
    """Uninitialised bytes that start on a cache line."""

    def __init__(self, size: int) -> None:
        array = np.empty(size + CACHE_LINE, np.uint8)
        start = array.ctypes.data
        self.size, self.address = size, whole_lines(start)
        self.view = array[self.address - start :].data


def kept_memory(size: int) -> Memory:
    """The calling thread's, kept between calls: allocating takes as long as a small GEMM."""
    memory = getattr(_kept, "memory", None)
    if memory is None or memory.size < size:
        memory = _kept.memory = Memory(size)
    return memory


def whole_lines(size: int) -> int:
    return ceil_div(size, CACHE_LINE) * CACHE_LINE


class BufferPool:
    """Activations that reuse the memory of those that nobody holds any more.

    In a captured step that keeps them in the cache. In a prompt it saves the page faults.
    A view of a buffer does not hold it.
    """

    def __init__(self) -> None:
        self._buffers: dict[int, list[tuple[weakref.ref[torch.Tensor], torch.Tensor]]] = {}

    def take(self, rows: int, width: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        size = rows * width * dtype.itemsize
        buffers = self._buffers.setdefault(size, [])
        free = next((index for index, (user, _) in enumerate(buffers) if user() is None), None)
        memory = (
            torch.empty(size, dtype=torch.uint8, device="cpu")
            if free is None
            else buffers.pop(free)[1]
        )
        tensor = memory.view(dtype).view(rows, width)
        buffers.append((weakref.ref(tensor), memory))
        return tensor
