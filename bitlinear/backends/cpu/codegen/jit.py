"""Compile a kernel that is all vector code, by Numba's LLVM but without its type inference.

That takes a fraction of a second, so such kernels can be specialised on a model's sizes.
"""

import hashlib
from typing import Any, NamedTuple, Protocol

import llvmlite
from llvmlite import binding, ir

from bitlinear.backends.cache_files import read_intact, write_with_checksum
from bitlinear.backends.cpu.codegen.disk_cache import cache_folder, fingerprint, warn_uncached
from bitlinear.backends.cpu.codegen.emitter import I64, Emitter, Record, Value
from bitlinear.backends.cpu.instruction_sets import ON_X86, InstructionSet


class Kernel(Protocol):
    """A frozen dataclass of all that the code is specialised on."""

    @property
    def arguments(self) -> tuple[str, ...]:
        """The names of the int64 arguments, which the code reads from a record: the job."""

    def emit(self, e: Emitter, job: Record, scratch: Value, task: Value) -> None:
        """The code of one task. `scratch` is the thread's own, and starts on a cache line."""


class _Loaded(NamedTuple):
    address: int
    engine: Any  # owns the machine code


# Never emptied, and an entry never replaced: programs hold the bare addresses.
_loaded: dict[tuple[Kernel, InstructionSet], _Loaded] = {}


def address_of(kernel: Kernel, isa: InstructionSet) -> int:
    """Of a C function (job, scratch, task). Of threads that compile it at once, one wins."""
    key = (kernel, isa)
    return (_loaded.get(key) or _loaded.setdefault(key, _load(kernel, isa))).address


def _load(kernel: Kernel, isa: InstructionSet) -> _Loaded:
    empty = binding.parse_assembly("", binding.create_context())
    engine = binding.create_mcjit_compiler(empty, _machine(isa))
    engine.add_object_file(binding.ObjectFileRef.from_data(_cached_object_code(kernel, isa)))
    engine.finalize_object()
    return _Loaded(engine.get_function_address(type(kernel).__name__), engine)


def optimized(kernel: Kernel, isa: InstructionSet, machine: Any) -> Any:
    """The kernel as an LLVM module."""
    module = ir.Module()
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64] * 3), type(kernel).__name__)
    for attribute in ("nounwind", '"no-builtins"'):  # the latter keeps loops from becoming calls
        set.add(function.attributes, attribute)  # llvmlite's own `add` knows no string attributes
    e = Emitter(ir.IRBuilder(function.append_basic_block()), isa)
    job, scratch, task = (Value(e.builder, argument) for argument in function.args)
    kernel.emit(e, Record(e, job, kernel.arguments), scratch, task)
    e.builder.ret_void()

    parsed = binding.parse_assembly(str(module), binding.create_context())
    parsed.verify()
    options = binding.create_pipeline_tuning_options(speed_level=1)
    options.loop_vectorization = options.loop_unrolling = False
    passes = binding.create_pass_builder(machine, options)
    passes.getModulePassManager().run(parsed, passes)
    return parsed


def _object_code(kernel: Kernel, isa: InstructionSet) -> bytes:
    machine = _machine(isa)
    return machine.emit_object(optimized(kernel, isa, machine))


def _cached_object_code(kernel: Kernel, isa: InstructionSet) -> bytes:
    key = f"{kernel!r} {isa.name} {binding.get_process_triple()} {llvmlite.__version__}"
    digest = hashlib.sha256(key.encode()).hexdigest()[:16]
    code = None
    try:
        path = cache_folder() / f"{type(kernel).__name__}-{fingerprint()}-{digest}.o"
        if (code := read_intact(path)) is None:
            code = _object_code(kernel, isa)
            write_with_checksum(path, code)
    except OSError as error:
        warn_uncached(error)
    return code or _object_code(kernel, isa)


def _machine(isa: InstructionSet) -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    binding.initialize_native_asmparser()
    target = binding.Target.from_triple(binding.get_process_triple())
    return target.create_target_machine("x86-64" if ON_X86 else "", isa.llvm_features, jit=True)
