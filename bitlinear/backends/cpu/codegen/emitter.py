"""Write LLVM vector code as Python.

Running `total.value += e.load(address, floats) * scale` computes nothing: it appends those
instructions to the function being compiled. So Python's own loops and `if`s unroll and specialise,
while `e.range` and `e.when` emit the loops and branches that remain at run time.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

from llvmlite import ir
from numba.core import cgutils

from bitlinear.backends.cpu.instruction_sets import InstructionSet

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()
_FLOAT_BITS = {F16: 16, F32: 32, F64: 64}
VOID = ir.VoidType()
Vector = ir.VectorType
Operand: TypeAlias = "Value | float | Sequence[float]"


def _operator(on_integers: str, on_floats: str = "") -> Callable[["Value", Operand], "Value"]:
    def emit(self: "Value", other: Operand) -> "Value":
        instruction = getattr(self.builder, on_floats if self.is_float else on_integers)
        return self._wrap(instruction(self.raw, self.like(other).raw))

    return emit


def _comparison(sign: str) -> Callable[["Value", Operand], "Value"]:
    def emit(self: "Value", other: Operand) -> "Value":
        compare = self.builder.fcmp_ordered if self.is_float else self.builder.icmp_signed
        return self._wrap(compare(sign, self.raw, self.like(other).raw))

    return emit


class Value:
    """A scalar or a vector. Scalar operands are spread over all lanes. Addresses are integers."""

    def __init__(self, builder: ir.IRBuilder, raw: Any) -> None:
        self.builder, self.raw, self.type = builder, raw, raw.type
        self.lanes: int = getattr(raw.type, "count", 0)
        self.element = raw.type.element if self.lanes else raw.type
        self.is_float = self.element in _FLOAT_BITS

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__ = _operator("sub", "fsub")
    __truediv__ = _operator("", "fdiv")
    __floordiv__ = _operator("udiv")
    __mod__ = _operator("urem")
    __and__ = _operator("and_")
    __or__ = _operator("or_")
    __xor__ = _operator("xor")
    __lshift__ = _operator("shl")
    __rshift__ = _operator("lshr")
    shift_right_signed = _operator("ashr")
    __lt__ = _comparison("<")
    __gt__ = _comparison(">")
    __ge__ = _comparison(">=")
    equals = _comparison("==")

    def __getitem__(self, lanes: int | slice) -> "Value":
        if isinstance(lanes, slice):
            return self.shuffle(range(self.lanes)[lanes])
        return self._wrap(self.builder.extract_element(self.raw, I32(lanes)))

    def __bool__(self) -> bool:
        raise TypeError("a value is unknown until run time: branch with Emitter.when")

    def select(self, if_true: "Value", if_false: Operand) -> "Value":
        return self._wrap(self.builder.select(self.raw, if_true.raw, if_true.like(if_false).raw))

    def min(self, other: Operand) -> "Value":
        return (self < other).select(self, other)

    def max(self, other: Operand) -> "Value":
        return (self > other).select(self, other)

    def bitcast(self, element: Any) -> "Value":
        """The same bits, read as another element type."""
        lanes = self.lanes * _bits(self.element) // _bits(element)
        return self._wrap(self.builder.bitcast(self.raw, _shaped(element, lanes)))

    def convert(self, instruction: str, element: Any) -> "Value":
        """Convert each lane with an instruction such as "zext", "trunc" or "sitofp"."""
        convert = getattr(self.builder, instruction)
        return self._wrap(convert(self.raw, _shaped(element, self.lanes)))

    def shuffle(self, lanes: Iterable[int], second: "Value | None" = None) -> "Value":
        """Pick lanes by number. Those of `second` are numbered after this vector's."""
        picks = list(lanes)
        other = ir.Constant(self.type, ir.Undefined) if second is None else second.raw
        mask = ir.Constant(Vector(I32, len(picks)), picks)
        return self._wrap(self.builder.shuffle_vector(self.raw, other, mask))

    def padded(self, lanes: int) -> "Value":
        """This vector followed by zeros."""
        return self.shuffle((min(lane, self.lanes) for lane in range(lanes)), self.like(0))

    def like(self, other: Operand) -> "Value":
        """`other` with the type of this value."""
        if not isinstance(other, Value):
            spread = self.lanes and not isinstance(other, Sequence)
            return self._wrap(ir.Constant(self.type, [other] * self.lanes if spread else other))
        if other.lanes or not self.lanes:
            return other
        single = self.builder.bitcast(other.raw, Vector(other.element, 1))
        return self._wrap(single).shuffle([0] * self.lanes)

    def _wrap(self, raw: Any) -> "Value":
        return Value(self.builder, raw)


class Variable:
    """A value that changes across emitted loops and branches. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self._builder = initial.builder
        self._slot = cgutils.alloca_once(self._builder, initial.type)
        self.value = initial

    @property
    def value(self) -> Value:
        return Value(self._builder, self._builder.load(self._slot))

    @value.setter
    def value(self, value: Value) -> None:
        self._builder.store(value.raw, self._slot)


class Emitter:
    def __init__(self, builder: ir.IRBuilder, isa: InstructionSet) -> None:
        self.builder, self.isa = builder, isa

    def constant(self, kind: Any, value: Operand) -> Value:
        return Value(self.builder, ir.Constant(kind, None)).like(value)

    def load(self, address: Value, kind: Any) -> Value:
        return Value(self.builder, self.builder.load(self._pointer(address, kind), align=1))

    def store(self, address: Value, value: Value) -> None:
        self.builder.store(value.raw, self._pointer(address, value.type), align=1)

    def copy(self, target: Value, source: Value, size: Value) -> None:
        target, source = self._pointer(target, I8), self._pointer(source, I8)
        cgutils.raw_memcpy(self.builder, target, source, size.raw, 1)

    def address_of(self, value: Value) -> Value:
        """The address of a copy on the stack."""
        slot = cgutils.alloca_once(self.builder, value.type)
        self.builder.store(value.raw, slot)
        return Value(self.builder, self.builder.ptrtoint(slot, I64))

    def prefetch(self, address: Value) -> None:
        """Ask for a cache line. This is only a hint, so the address need not be valid."""
        pointer = Value(self.builder, self._pointer(address, I8))
        read, keep_in_l2, data = (self.constant(I32, flag) for flag in (0, 2, 1))
        self.call("llvm.prefetch.p0", VOID, pointer, read, keep_in_l2, data)

    def fetch_and_add(self, address: Value, amount: Operand) -> Value:
        """Atomic. Whoever reads the sum by `load_acquire` sees this thread's earlier stores."""
        pointer, addend = self._pointer(address, I64), self.constant(I64, amount).raw
        return Value(self.builder, self.builder.atomic_rmw("add", pointer, addend, "release"))

    def load_acquire(self, address: Value) -> Value:
        pointer = self._pointer(address, I64)
        return Value(self.builder, self.builder.load_atomic(pointer, "acquire", 8))

    def multiply_add(self, left: Value, right: Operand, addend: Operand) -> Value:
        return self.intrinsic("fmuladd", left, left.like(right), left.like(addend))

    def intrinsic(self, name: str, first: Value, *others: Value) -> Value:
        """One of LLVM's functions of floats, such as "sqrt" or "fabs"."""
        shape = f"v{first.lanes}" if first.lanes else ""
        return self.call(f"llvm.{name}.{shape}f{_bits(first.element)}", first.type, first, *others)

    def pinned(self, vector: Value) -> Value:
        """The vector, computed before any later load. Left alone, LLVM hoists the loads of a long
        loop body until AVX2's 16 registers spill."""
        if self.isa.registers > 16:
            return vector
        signature = ir.FunctionType(vector.type, [vector.type])
        return Value(
            self.builder, self.builder.asm(signature, "", "=x,0,~{memory}", [vector.raw], True)
        )

    def call_address(self, address: Value, *arguments: Value) -> None:
        signature = ir.FunctionType(VOID, [argument.type for argument in arguments])
        self.builder.call(self._pointer(address, signature), [each.raw for each in arguments])

    def call(self, name: str, result: Any, *arguments: Value) -> Value:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return Value(self.builder, self.builder.call(function, [each.raw for each in arguments]))

    def range(self, start: Operand, stop: Operand, step: Operand = 1) -> Iterator[Value]:
        """Emit a loop: the body of the Python `for` runs once, and becomes the loop's body."""
        index = Variable(self.constant(I64, start))
        for _ in self.loop(lambda: index.value < stop):
            yield index.value
            index.value += step

    def loop(self, condition: Callable[[], Value]) -> Iterator[None]:
        """Like `range`, for as long as the condition holds."""
        builder = self.builder
        test, body, end = (builder.append_basic_block(name) for name in ("test", "body", "end"))
        builder.branch(test)
        builder.position_at_end(test)
        builder.cbranch(condition().raw, body, end)
        builder.position_at_end(body)
        yield
        builder.branch(test).set_metadata("llvm.loop", self._without_unrolling())
        builder.position_at_end(end)

    def runs(self, count: int, length: int = 16) -> Iterator[tuple[Value, int]]:
        """(start, length) for runs that cover `count` values: a loop, then the shorter rest."""
        return ((number * length, size) for number, size in self.numbered_runs(count, length))

    def numbered_runs(self, count: int, length: int) -> Iterator[tuple[Value, int]]:
        whole, rest = divmod(count, length)
        if whole:
            for number in self.range(0, whole):
                yield number, length
        if rest:
            yield self.constant(I64, whole), rest

    def when(self, condition: Value) -> AbstractContextManager[None]:
        return self.builder.if_then(condition.raw)

    def _without_unrolling(self) -> Any:
        """Bodies are unrolled here already; more would only lengthen compilation."""
        module = self.builder.module
        option = module.add_metadata(["llvm.loop.unroll.disable"])
        loop = ir.MDValue(module, [], name=str(len(module.metadata)))
        loop.operands = (loop, option)  # LLVM wants a loop's metadata to begin with itself
        return loop

    def _pointer(self, address: Value, kind: Any) -> Any:
        return self.builder.inttoptr(address.raw, kind.as_pointer())


class Record:
    """The int64 fields at an address, as attributes. They are loaded here, outside any later loop,
    and LLVM drops those that go unused."""

    def __init__(self, e: Emitter, address: Value, names: Sequence[str]) -> None:
        self._address, self._names = address, names
        self._fields = {name: e.load(self.address_of(name), I64) for name in names}

    def __getattr__(self, name: str) -> Value:
        return self._fields[name]

    def address_of(self, name: str) -> Value:
        return self._address + 8 * self._names.index(name)


def _bits(element: Any) -> int:
    return _FLOAT_BITS.get(element) or element.width


def _shaped(element: Any, lanes: int) -> Any:
    return Vector(element, lanes) if lanes else element
