"""Join vector code to Numba, compile kernels, and keep them in Numba's disk cache."""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import numpy as np
from numba.core import cgutils, types
from numba.core.ccallback import CFunc
from numba.extending import intrinsic

from bitlinear.backends.base import BackendUnavailable
from bitlinear.backends.cpu.codegen.disk_cache import CheckedCache, fingerprint, warn_uncached
from bitlinear.backends.cpu.codegen.emitter import I64, Emitter, Record, Value
from bitlinear.backends.cpu.instruction_sets import INSTRUCTION_SETS, ON_X86, InstructionSet
from bitlinear.backends.cpu.linear.arithmetic import Bfloat16, Float32, Int8
from bitlinear.backends.cpu.linear.job import JOB_FIELDS, Job
from bitlinear.backends.cpu.threads import Kernel

# All that a kernel is specialised on. Kernels name theirs by index: Numba can cache a closure over
# plain numbers, and passes a constant number on to vector code at compile time.
VARIANTS = [kind(isa) for isa in INSTRUCTION_SETS for kind in (Float32, Bfloat16, Int8)]

Worker = Callable[[Job], None]


def vector_code(emit: Callable[..., Value | None]) -> Any:
    """Make `emit(e, arithmetic, job, *integers)` callable from a kernel as
    `emit(variant, job, *integers)`. Its instructions are placed inline there."""

    def typer(context: Any, variant: Any, job: Any, *integers: Any) -> Any:
        arithmetic = VARIANTS[variant.literal_value]

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            e = Emitter(builder, arithmetic.isa)
            _restrict(builder.function, arithmetic.isa)
            address = Value(builder, builder.ptrtoint(arguments[1], I64))
            values = [Value(builder, raw) for raw in cgutils.unpack_tuple(builder, arguments[2])]
            result = emit(e, arithmetic, Record(e, address, JOB_FIELDS), *values)
            return I64(0) if result is None else result.raw

        return types.int64(variant, job, types.StarArgTuple.from_types(integers)), generate

    typer.__name__ = emit.__name__
    return intrinsic(prefer_literal=True)(typer)


def _restrict(function: Any, isa: InstructionSet) -> None:
    """Keep LLVM to the instruction set, so that a forced one gives the code its CPUs would get."""
    cpu = '"target-cpu"="x86-64" "tune-cpu"="generic" ' if ON_X86 else ""
    target = f'{cpu}"target-features"="{isa.llvm_features}"'
    set.add(function.attributes, target)  # llvmlite's own `add` knows no string attributes
    function.attributes.add("noinline")


@cache
def compile_kernel(make_worker: Callable[[int], Worker], variant: int) -> Kernel:
    """The worker as a C function of the job's address."""
    worker, arithmetic = make_worker(variant), VARIANTS[variant]
    # Cache files and symbols are named after the function, so the name holds all that may vary.
    parts = (worker.__name__, arithmetic.isa.name, type(arithmetic).__name__, fingerprint())
    worker.__qualname__ = "_".join(parts).replace("-", "_")
    try:
        return _compile(worker, cached=True)
    except BackendUnavailable as error:
        kernel = _compile(worker, cached=False)
        warn_uncached(error.__cause__)
        return kernel


def _compile(worker: Worker, cached: bool) -> Kernel:
    job = numba.from_dtype(np.dtype([(name, np.int64) for name in JOB_FIELDS]))
    try:
        # What `numba.cfunc` does, which has no way to take another cache.
        compiled: Any = CFunc(worker, ((job,), types.void), {}, {"error_model": "numpy"})
        if cached:
            compiled._cache = CheckedCache(worker)
        compiled.compile()
    except Exception as error:
        raise BackendUnavailable(
            f"Numba {numba.__version__} cannot compile the CPU kernel "
            f"({type(error).__name__}: {error})",
            "run `pip install --upgrade numba`",
        ) from error
    kernel: Any = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(compiled.address)
    kernel.compiled = compiled  # owns the machine code
    return kernel
