"""Programs: lists of kernel launches that the pool of threads runs with no Python in between.

A launch is a number of tasks. Each thread has an equal run of them, so that it reads adjacent
weights, and steals from the others when it is through. A barrier waits for the tasks before it, not
for the threads: one that starts late, or never, holds nobody up.
"""

import ctypes
import struct
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from typing import ClassVar

import numpy as np
import torch

from bitlinear.backends.cpu import threads
from bitlinear.backends.cpu.codegen.emitter import I64, VOID, Emitter, Record, Value, Variable
from bitlinear.backends.cpu.codegen.jit import Kernel, address_of
from bitlinear.backends.cpu.instruction_sets import ON_X86, InstructionSet
from bitlinear.backends.cpu.memory import CACHE_LINE, kept_memory, whole_lines

Argument = torch.Tensor | float | None  # passed as an address, an int64 or float32 bits, and 0

# `after` tasks must be done first. `ahead` are the weights that this or a later launch streams.
_LAUNCH_FIELDS = ("function", "tasks", "after", "ahead", "ahead_bytes")
_LAUNCH_WORDS = 24  # those fields, then the kernel's arguments
_DONE_AT = 2 * CACHE_LINE  # the count of finished tasks, on a line of its own
_COUNTERS_AT = 4 * CACHE_LINE  # for each thread and launch, the tasks taken from that thread's run
_MOST_PREFETCH_BYTES = 128 << 10  # fits any L2 cache
_CYCLES_BEFORE_YIELDING = 300_000  # longer than any serial part of a step


class Program:
    def __init__(self, isa: InstructionSet) -> None:
        self.isa = isa
        self._launches: list[list[int]] = []
        self._storages: list[torch.UntypedStorage] = []  # alive for as long as their addresses
        self._tasks = self._after = self._scratch_bytes = self._without_weights = self.work = 0

    def add(
        self,
        kernel: Kernel,
        tasks: int,
        scratch_bytes: int = 0,
        *,
        work: int = 0,
        streams: torch.Tensor | None = None,
        barrier: bool = True,
        **arguments: Argument,
    ) -> None:
        """`work` is about the number of vector instructions, to decide whether threads pay.

        `streams` is read from start to end by the tasks, so threads that wait can prefetch it.
        Without a `barrier`, the launch overlaps the one before.
        """
        if barrier:
            self._after = self._tasks
        launch = [address_of(kernel, self.isa), tasks, self._after, 0, 0]
        launch += [as_word(arguments[name]) for name in kernel.arguments]
        tensors = (each for each in arguments.values() if isinstance(each, torch.Tensor))
        self._storages += [tensor.untyped_storage() for tensor in tensors]
        self._launches.append(launch + [0] * (_LAUNCH_WORDS - len(launch)))
        if streams is not None:
            for waiting in self._launches[self._without_weights :]:
                waiting[3:5] = streams.data_ptr(), streams.nbytes
            self._without_weights = len(self._launches)
        self._tasks, self.work = self._tasks + tasks, self.work + work
        self._scratch_bytes = max(self._scratch_bytes, whole_lines(scratch_bytes))

    def run(self) -> None:
        """No launch may be added after the first run."""
        count, num_threads = len(self._launches), threads.threads_for(self.work)
        counter_bytes = whole_lines(8 * count) + CACHE_LINE
        scratch_at = _COUNTERS_AT + num_threads * counter_bytes
        memory = kept_memory(scratch_at + num_threads * self._scratch_bytes)
        ctypes.memset(memory.address, 0, scratch_at)
        job = [0, memory.address, num_threads, self._table.ctypes.data, count, counter_bytes]
        job += [memory.address + scratch_at, self._scratch_bytes, _yield_address()]
        struct.pack_into(f"{len(job)}q", memory.view, 0, *job)
        threads.run(_runner(self.isa), memory.address, num_threads)

    @cached_property
    def _table(self) -> np.ndarray:
        return np.array(self._launches, np.int64)


def as_word(argument: Argument) -> int:
    if isinstance(argument, torch.Tensor):
        return argument.data_ptr()
    if isinstance(argument, float):
        return int(np.float32(argument).view(np.int32))
    return argument or 0


@dataclass(frozen=True)
class Runner:
    """What each thread of the pool executes."""

    arguments: ClassVar = (
        *("next_thread", "address", "threads", "launches", "count", "counter_bytes"),
        *("scratch", "scratch_bytes", "yield_core"),
    )

    def emit(self, e: Emitter, job: Record, _scratch: Value, _task: Value) -> None:
        thread = e.fetch_and_add(job.address_of("next_thread"), 1)
        scratch, done = job.scratch + thread * job.scratch_bytes, job.address + _DONE_AT
        ahead, cursor, limit = (Variable(e.constant(I64, 0)) for _ in range(3))
        for index in e.range(0, job.count):
            address = job.launches + index * _LAUNCH_WORDS * 8
            launch = Record(e, address, _LAUNCH_FIELDS)
            with e.when(launch.ahead.equals(ahead.value) ^ 1):
                share = launch.ahead_bytes // job.threads
                ahead.value, cursor.value = launch.ahead, launch.ahead + thread * share
                limit.value = cursor.value + share.min(_MOST_PREFETCH_BYTES)
            _wait(e, job, launch.after, cursor, limit.value)
            for step in e.range(0, job.threads):
                owner = (thread + step) % job.threads
                first = launch.tasks * owner // job.threads
                size = launch.tasks * (owner + 1) // job.threads - first
                counter = job.address + _COUNTERS_AT + owner * job.counter_bytes + index * 8
                finished = Variable(e.constant(I64, 0))
                with e.when(size > 0), e.when(e.load_acquire(counter) < size):
                    for task in _claims(e, counter, size):
                        arguments = address + 8 * len(_LAUNCH_FIELDS)
                        e.call_address(launch.function, arguments, scratch, first + task)
                        finished.value += 1
                    e.fetch_and_add(done, finished.value)


def _claims(e: Emitter, counter: Value, size: Value) -> Iterator[Value]:
    task = Variable(e.fetch_and_add(counter, 1))
    for _ in e.loop(lambda: task.value < size):
        yield task.value
        task.value = e.fetch_and_add(counter, 1)


def _wait(e: Emitter, job: Record, tasks: Value, cursor: Variable, limit: Value) -> None:
    """Prefetch, then spin. A long wait means that a thread lost its core, so offer it this one."""
    # A pause takes from 3 to 160 cycles on x86, so there the clock is read. Elsewhere it may trap.
    now = Variable(e.call("llvm.readcyclecounter", I64) if ON_X86 else e.constant(I64, 0))
    deadline = now.value + _CYCLES_BEFORE_YIELDING
    for _ in e.loop(lambda: e.load_acquire(job.address + _DONE_AT) < tasks):
        with e.when(cursor.value >= limit):
            if ON_X86:
                e.call("llvm.x86.sse2.pause", VOID)
            now.value = e.call("llvm.readcyclecounter", I64) if ON_X86 else now.value + 4
            with e.when(now.value > deadline):
                e.call_address(job.yield_core)
        with e.when(cursor.value < limit):
            for line in range(4):
                e.prefetch(cursor.value + line * CACHE_LINE)
            cursor.value += 4 * CACHE_LINE


@cache
def _runner(isa: InstructionSet) -> threads.Kernel:
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address_of(Runner(), isa))


@cache
def _yield_address() -> int:
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0
