"""One layer's GEMM: pick the kernel, find scratch memory, describe the job and run it."""

import numpy as np
import torch

from bitlinear.backends.base import Problem
from bitlinear.backends.cpu import threads
from bitlinear.backends.cpu.instruction_sets import InstructionSet
from bitlinear.backends.cpu.linear import blocked, streaming
from bitlinear.backends.cpu.linear.arithmetic import BLOCK, Bfloat16, Float32, Int8
from bitlinear.backends.cpu.linear.compiler import VARIANTS, compile_kernel
from bitlinear.backends.cpu.linear.job import JOB_STRUCT, Plan, make_plan
from bitlinear.backends.cpu.memory import Memory, kept_memory, whole_lines
from bitlinear.packing import ceil_div, row_slices

_JOB_BYTES = whole_lines(JOB_STRUCT.size)
_MAX_PANEL_BYTES = 16 << 20
_FILL_DOTS_PER_BLOCK = 16  # putting a block of input in a panel takes about as long as these
# A task is a run of N tiles. Several to a thread let a fast core make up for a slow one.
_TASKS_PER_THREAD = 4


class CpuProduct:
    def __init__(self, problem: Problem, isa: InstructionSet) -> None:
        self._problem, self._variant = problem, _choose_variant(problem, isa)
        self._math = math = VARIANTS[self._variant]
        self._max_streamed_rows = streaming.max_rows(math, problem.bases)
        self._streaming = _Launcher(make_plan(problem, streaming.SCRATCH_BYTES, streaming.MAX_ROWS))
        self._blocked = _Launcher(make_plan(problem, blocked.SCRATCH_BYTES, math.lanes))
        self._blocks = ceil_div(problem.in_features, BLOCK)
        words = problem.bases * problem.out_features * self._blocks * math.block_words
        self._dots_per_row = words // math.lanes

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
        num_threads = threads.threads_for(rows * self._dots_per_row)
        if rows <= self._max_streamed_rows:
            kernel = compile_kernel(streaming.make_worker, self._variant)
            self._streaming.launch(
                kernel, num_threads, rows, x.data_ptr(), out.data_ptr(), 0, *weight
            )
        else:
            self._run_blocked(num_threads, rows, x.data_ptr(), out.data_ptr(), weight)

    def _run_blocked(
        self, num_threads: int, rows: int, x: int, out: int, weight: tuple[int, ...]
    ) -> None:
        """Take a slice of the rows at a time, so that the panels' memory is bounded."""
        problem, lanes = self._problem, self._math.lanes
        fill_panels = compile_kernel(blocked.make_panel_worker, self._variant)
        multiply = compile_kernel(blocked.make_worker, self._variant)
        panel_bytes = blocked.panel_bytes(self._math, self._blocks)
        slices = list(row_slices(ceil_div(rows, lanes), panel_bytes, _MAX_PANEL_BYTES))
        panels = Memory(slices[0].stop * panel_bytes)
        # Other threads can only take the panels after the first.
        fill_threads = threads.threads_for((rows - lanes) * self._blocks * _FILL_DOTS_PER_BLOCK)
        for some in slices:
            top, bottom = some.start * lanes, min(some.stop * lanes, rows)
            x_slice = x + top * problem.in_features * problem.dtype.itemsize
            out_slice = out + top * problem.out_features * problem.dtype.itemsize
            fields = (bottom - top, x_slice, out_slice, panels.address, *weight)
            self._blocked.launch(fill_panels, fill_threads, *fields)
            self._blocked.launch(multiply, num_threads, *fields)


class _Launcher:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._scratch_bytes = np.array(plan, np.int64).tobytes(), plan.scratch_bytes

    def launch(self, kernel: threads.Kernel, num_threads: int, *fields: int) -> None:
        """`fields` are the job's CALL_FIELDS."""
        memory = kept_memory(_JOB_BYTES + num_threads * self._scratch_bytes)
        tasks, scratch = num_threads * _TASKS_PER_THREAD, memory.address + _JOB_BYTES
        JOB_STRUCT.pack_into(memory.view, 0, 0, 0, tasks, scratch, *fields, self._plan)
        threads.run(kernel, memory.address, num_threads)


def _choose_variant(problem: Problem, isa: InstructionSet) -> int:
    kind: type[Float32] = Float32
    if problem.activations == "int8":
        kind = Int8
    elif problem.dtype == torch.bfloat16 and "avx512bf16" in isa.features:
        kind = Bfloat16
    return next(i for i, math in enumerate(VARIANTS) if math.isa == isa and type(math) is kind)
