"""Loading and launching kernels on one GPU: all that touches CuPy and the CUDA driver."""

import ctypes
import struct
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import cupy
import torch
from cuda.bindings import driver

from bitlinear.backends.cuda import compiler
from bitlinear.backends.cuda.interface import Hardware, Kernel

_SUCCESS = driver.CUresult.CUDA_SUCCESS
_TENSOR_MAP_BYTES = 128


class ExclusiveSm(NamedTuple):
    """Launches of up to `most_blocks` claim so much shared memory that no two blocks can meet."""

    most_blocks: int = 0
    shared_bytes: int = 0


@cache
class Gpu:
    """Implements `interface.Device`."""

    def __init__(self, index: int) -> None:
        self.index = index
        properties: Any = torch.cuda.get_device_properties(index)
        self.hardware = Hardware(
            (properties.major, properties.minor),
            properties.multi_processor_count,
            properties.shared_memory_per_block_optin,
        )
        self._functions: dict[Kernel, Any] = {}

    def load(self, kernel: Kernel) -> "Launcher":
        if kernel not in self._functions:
            arch = compiler.architecture(self.hardware.capability)
            over_half = max(kernel.shared_bytes, self.hardware.shared_bytes // 2 + 1024)
            # On leaving, CuPy's own device guard would create a context on the previous GPU.
            with compiler.cubin_file(kernel.source, arch) as path, _PrimaryContext(self.index):
                function = _load_function(path, kernel.name)
                handle = driver.CUfunction(function.ptr)
                limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                allowed = driver.cuFuncSetAttribute(handle, limit, over_half)
                _check(f"claiming shared memory for {kernel.name}", *allowed)
            exclusive = ExclusiveSm()
            if kernel.exclusive_sm and self.hardware.is_hopper:
                exclusive = ExclusiveSm(
                    self._max_exclusive_blocks(kernel, handle, over_half), over_half
                )
            self._functions.setdefault(kernel, (function, handle, exclusive))
        _, handle, exclusive = self._functions[kernel]
        pdl = kernel.overlaps and self.hardware.capability >= (9, 0)
        return Launcher(self.index, kernel, handle, pdl, exclusive)

    def load_ahead(self, kernels: Iterable[Kernel]) -> None:
        """Compile on several cores, so that `load` finds them all ready."""
        with ThreadPoolExecutor() as pool:
            list(pool.map(self.load, set(kernels)))

    def tensor_map(self, address: int, rows: int, row_bytes: int, box_rows: int) -> bytes:
        return _tensor_map(self.index, address, rows, row_bytes, box_rows)

    def _max_exclusive_blocks(self, kernel: Kernel, handle: Any, shared_bytes: int) -> int:
        """How many run at once. Where clusters fit differs between GPUs of one model."""
        if kernel.cluster_size == 1:
            return self.hardware.num_sms
        config = _launch_config(kernel)
        config.gridDimX, config.sharedMemBytes = kernel.cluster_size, shared_bytes
        with _PrimaryContext(self.index):
            counted = driver.cuOccupancyMaxActiveClusters(handle, config)
        return kernel.cluster_size * int(_check("counting the clusters that fit", *counted))


class Launcher(threading.local):
    """Launches one kernel on torch's current stream. Each thread has its own argument buffer.

    CuPy cannot pass launch attributes, and converting tensors for it costs several times the
    launch itself, so this hands the driver raw addresses.
    """

    def __init__(
        self, index: int, kernel: Kernel, handle: Any, pdl: bool, exclusive: ExclusiveSm
    ) -> None:
        config = _launch_config(kernel)
        if pdl:
            attribute = driver.CUlaunchAttribute()
            names = driver.CUlaunchAttributeID
            attribute.id = names.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attribute.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [attribute], 1
        layout = struct.Struct(kernel.arguments)
        buffer = ctypes.create_string_buffer(layout.size + _TENSOR_MAP_BYTES)
        start = ctypes.addressof(buffer)
        # The operands, then the tensor maps of a kernel that takes some.
        maps = kernel.arguments.count(f"{_TENSOR_MAP_BYTES}s")
        pointers = (ctypes.c_void_p * 2)(start, start + layout.size - maps * _TENSOR_MAP_BYTES)
        self.pointers, self.name = pointers, kernel.name
        self.claims = (*exclusive, kernel.shared_bytes)
        self.state = (index, config, handle, layout.pack_into, buffer, ctypes.addressof(pointers))

    def __call__(self, blocks: int, *arguments: object) -> None:
        index, config, handle, pack_into, buffer, pointers = self.state
        pack_into(buffer, 0, *arguments)
        most_exclusive_blocks, exclusive_bytes, needed_bytes = self.claims
        config.gridDimX = blocks
        config.sharedMemBytes = exclusive_bytes if blocks <= most_exclusive_blocks else needed_bytes
        config.hStream = torch._C._cuda_getCurrentRawStream(index)
        if torch._C._cuda_getDevice() == index:
            (status,) = driver.cuLaunchKernelEx(config, handle, pointers, 0)
            if status == _SUCCESS:
                return
        # Another GPU is current, or this thread has not used CUDA yet.
        with _PrimaryContext(index):
            _check(f"launching {self.name}", *driver.cuLaunchKernelEx(config, handle, pointers, 0))


def _load_function(path: Path, name: str) -> Any:
    """The function keeps its module alive."""
    if str(path).isascii():
        return cupy.RawModule(path=str(path)).get_function(name).kernel
    # RawModule gives the driver the path in UTF-8, which Windows reads in its own code page.
    module = cupy.cuda.Module()
    module.load(path.read_bytes())
    return module.get_function(name)


def _launch_config(kernel: Kernel) -> Any:
    config = driver.CUlaunchConfig()
    config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
    config.blockDimX = kernel.threads
    return config


class _PrimaryContext:
    """Makes the context that torch uses on a GPU current, and then restores the previous one."""

    def __init__(self, index: int) -> None:
        self.context = _primary_context(index)

    def __enter__(self) -> None:
        _check("entering the CUDA context", *driver.cuCtxPushCurrent(self.context))

    def __exit__(self, *_: object) -> None:
        driver.cuCtxPopCurrent()


@cache
def _primary_context(index: int) -> Any:
    device = _check("finding the GPU", *driver.cuDeviceGet(index))
    return _check("finding the CUDA context", *driver.cuDevicePrimaryCtxRetain(device))


@lru_cache(maxsize=4096)
def _tensor_map(index: int, address: int, rows: int, row_bytes: int, box_rows: int) -> bytes:
    with _PrimaryContext(index):
        encoded = driver.cuTensorMapEncodeTiled(
            driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
            2,
            address,
            [driver.cuuint64_t(row_bytes), driver.cuuint64_t(rows)],
            [driver.cuuint64_t(row_bytes)],
            [driver.cuuint32_t(128), driver.cuuint32_t(box_rows)],
            [driver.cuuint32_t(1), driver.cuuint32_t(1)],
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    tensor_map = _check("describing the input to TMA", *encoded)
    return ctypes.string_at(tensor_map.getPtr(), _TENSOR_MAP_BYTES)


def _check(action: str, status: Any, result: Any = None) -> Any:
    if status != _SUCCESS:
        raise RuntimeError(f"CUDA failed while {action}: {status.name}")
    return result
