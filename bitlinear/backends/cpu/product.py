"""One layer's product: pick the kernel, find scratch memory, describe the job and run it."""

import threading

import numpy as np
import torch

from bitlinear.backends.base import Problem
from bitlinear.backends.cpu import blocked, streaming, threads
from bitlinear.backends.cpu.arithmetic import Bfloat16, Float32, Int8
from bitlinear.backends.cpu.compiler import VARIANTS, compile_kernel
from bitlinear.backends.cpu.instruction_sets import InstructionSet
from bitlinear.backends.cpu.job import CACHE_LINE, JOB_STRUCT, make_plan, whole_lines
from bitlinear.packing import ceil_div

_JOB_BYTES = whole_lines(JOB_STRUCT.size)
_MAX_PANEL_BYTES = 16 << 20
_MAX_KEPT_BYTES = 4 << 20
# A share is a run of strips. Several to a thread let a fast core make up for a slow one.
_SHARES_PER_THREAD = 4


class _Scratch:
    def __init__(self, size: int) -> None:
        memory = np.empty(size + CACHE_LINE, np.uint8)
        skipped = -memory.ctypes.data % CACHE_LINE
        self.size, self.address = size, memory.ctypes.data + skipped
        self.view = memory[skipped:].data


_kept = threading.local()


def _scratch(size: int) -> _Scratch:
    """Each calling thread keeps a small buffer: allocating takes as long as a small product."""
    scratch = getattr(_kept, "scratch", None)
    if scratch is None or scratch.size < size:
        scratch = _Scratch(size)
        if size <= _MAX_KEPT_BYTES:
            _kept.scratch = scratch
    return scratch


class CpuProduct:
    def __init__(self, problem: Problem, isa: InstructionSet) -> None:
        self._problem, self._variant = problem, _choose_variant(problem, isa)
        self._math = math = VARIANTS[self._variant]
        self._streaming = make_plan(problem, streaming.DESK_BYTES, streaming.MAX_ROWS)
        self._blocked = make_plan(problem, blocked.DESK_BYTES, math.lanes)
        self._streaming_bytes = np.array(self._streaming, np.int64).tobytes()
        self._blocked_bytes = np.array(self._blocked, np.int64).tobytes()
        self._stream = compile_kernel(streaming.make_worker, self._variant)
        vectors = problem.out_features * self._streaming.blocks * math.block_words // math.lanes
        self._row_work = 4 * problem.bases * vectors
        self._max_streamed_rows = 4

    def run(
        self,
        x: torch.Tensor,
        codes: torch.Tensor,
        scales: torch.Tensor,
        bias: torch.Tensor | None,
        out: torch.Tensor,
        rows: int,
    ) -> None:
        weight = (codes.data_ptr(), scales.data_ptr(), 0 if bias is None else bias.data_ptr())
        count = threads.count_for(rows * self._row_work)
        if rows > self._max_streamed_rows:
            self._run_blocked(x.data_ptr(), weight, out.data_ptr(), rows, count)
            return
        scratch = _scratch(_JOB_BYTES + count * self._streaming.desk_bytes)
        call = (0, 0, count * _SHARES_PER_THREAD, scratch.address + _JOB_BYTES, 0, rows)
        tensors = (x.data_ptr(), *weight, out.data_ptr())
        JOB_STRUCT.pack_into(scratch.view, 0, *call, *tensors, self._streaming_bytes)
        threads.run(self._stream, scratch.address, count)

    def _run_blocked(
        self, x: int, weight: tuple[int, int, int], out: int, rows: int, count: int
    ) -> None:
        """Run a slice of rows at a time, so that the panels' memory is bounded."""
        problem, lanes = self._problem, self._math.lanes
        panel_bytes = blocked.panel_bytes(self._math, self._blocked.blocks)
        slices = ceil_div(rows, max(2, _MAX_PANEL_BYTES // panel_bytes) * lanes)
        slice_panels = ceil_div(rows, slices * lanes)
        panels_at = _JOB_BYTES + count * self._blocked.desk_bytes
        scratch = _scratch(panels_at + slice_panels * panel_bytes)
        places = (scratch.address + _JOB_BYTES, scratch.address + panels_at)
        for top in range(0, rows, slice_panels * lanes):
            call = (
                0,
                0,
                count * _SHARES_PER_THREAD,
                *places,
                min(slice_panels * lanes, rows - top),
            )
            skipped = top * problem.dtype.itemsize
            tensors = (
                x + skipped * problem.in_features,
                *weight,
                out + skipped * problem.out_features,
            )
            for make_worker in (blocked.make_panel_worker, blocked.make_worker):
                JOB_STRUCT.pack_into(scratch.view, 0, *call, *tensors, self._blocked_bytes)
                threads.run(compile_kernel(make_worker, self._variant), scratch.address, count)


def _choose_variant(problem: Problem, isa: InstructionSet) -> int:
    kind: type[Float32] = Float32
    if problem.activations == "int8":
        kind = Int8
    elif problem.dtype == torch.bfloat16 and "avx512bf16" in isa.features:
        kind = Bfloat16
    return next(i for i, math in enumerate(VARIANTS) if math.isa == isa and type(math) is kind)
