"""Runs the CUDA kernels on the CPU, so that their indexing is tested where there is no GPU.

The sources are compiled by g++ with `common/ptx.cuh` swapped for the one in this folder. This shows
nothing about timing, or about how far the hardware follows our reading of its manual.
"""

import ctypes
import struct
import subprocess
from pathlib import Path

from bitlinear.backends.cuda.compiler import KERNELS
from bitlinear.backends.cuda.interface import Hardware

# Few SMs, so that persistent blocks take several tiles even in a small test.
SMALL_HOPPER = Hardware((9, 0), 3, 227 << 10)

_FLAGS = "-std=c++20 -O1 -w -shared -fPIC -fno-gnu-unique -ffp-contract=off -fno-strict-aliasing"
_INCLUDES = ("-I", Path(__file__).parent, "-I", KERNELS)  # the emulated ptx.cuh comes first
_ENTRY = """
static const char* arguments;
template <class First, class... Map> void call(void (*kernel)(First, Map...)) {{
  auto read = [](auto value, int offset) {{
    memcpy(&value, arguments + offset, sizeof value);
    return value;
  }};
  kernel(read(First(), 0), read(Map(), sizeof(First))...);
}}
extern "C" const char* emulate(const char* packed, int grid) {{
  arguments = packed;
  return run_grid([] {{ call({name}); }}, grid, {cluster_size}, {threads}, {shared_bytes});
}}
"""


class EmulatedGpu:
    def __init__(self, folder, hardware=SMALL_HOPPER):
        self.folder, self.hardware, self.libraries = Path(folder), hardware, {}

    def load(self, kernel):
        if kernel not in self.libraries:
            self.libraries[kernel] = self._compile(kernel)
        emulate = self.libraries[kernel].emulate
        emulate.restype = ctypes.c_char_p

        def launch(blocks, *arguments):
            failure = emulate(struct.pack(kernel.arguments, *arguments), blocks)
            assert failure is None, failure

        return launch

    def tensor_map(self, address, rows, row_bytes, box_rows):
        return struct.pack("4Q", address, rows, row_bytes, box_rows)

    def _compile(self, kernel):
        assert kernel.shared_bytes <= self.hardware.shared_bytes
        entry = _ENTRY.format(**kernel._asdict())
        source = self.folder / f"variant{len(self.libraries)}.cpp"
        source.write_text(f'#include "threads.h"\n{kernel.source}{entry}')
        library = source.with_suffix(".so")
        command = ["g++", *_FLAGS.split(), *_INCLUDES, source, "-o", library]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr[:3000]
        return ctypes.CDLL(str(library))
