"""What the CPU backend's tests share."""

import ctypes
import mmap
import os

import pytest
import torch

from bitlinear.backends import dispatch, optional
from bitlinear.backends.cpu import instruction_sets, threads

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


@pytest.fixture(params=instruction_sets.INSTRUCTION_SETS, ids=lambda isa: isa.name)
def isa(request, monkeypatch):
    if request.param not in instruction_sets.supported():
        pytest.skip(f"this CPU lacks {request.param.name}")
    monkeypatch.setenv("BITLINEAR_CPU_ISA", request.param.name)
    monkeypatch.setattr(dispatch, "_routes", {})
    monkeypatch.setattr(optional, "_routes", {})
    return request.param


def guarded(tensor):
    """A copy that ends where an unreadable page begins."""
    size = -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = torch.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), dtype=torch.uint8)
    guard = ctypes.c_void_p(pages.data_ptr() + size)
    assert ctypes.CDLL(None).mprotect(guard, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    return pages[size - tensor.nbytes : size].view(tensor.dtype).view(tensor.shape).copy_(tensor)


class GuardedMemory:
    def __init__(self, size):
        self.bytes = guarded(torch.full((size,), 0xFF, dtype=torch.uint8))
        self.size, self.address, self.view = size, self.bytes.data_ptr(), self.bytes.numpy().data


@pytest.fixture(params=["openmp", "python"])
def cpu_pool(request, monkeypatch):
    """Three threads on the given pool, however small the product."""
    if request.param == "python":
        monkeypatch.setattr(threads, "_openmp", None)
    elif threads._openmp is None:
        pytest.skip("torch's OpenMP pool cannot be reached here")
    monkeypatch.setattr(threads, "_MIN_OPENMP_DOTS", 0)
    monkeypatch.setattr(threads, "_MIN_PYTHON_POOL_DOTS", 0)
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)
