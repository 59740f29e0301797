"""How kernels read a weight matrix, ternary, int8 or dense, and write a GEMM's results."""

from dataclasses import dataclass
from math import gcd

import torch

from bitlinear.backends.cpu.codegen import floats
from bitlinear.backends.cpu.codegen.emitter import (
    F32,
    I8,
    I32,
    Emitter,
    Record,
    Value,
    Variable,
    Vector,
)
from bitlinear.packing import TRITS_PER_BYTE, GroupSize, ceil_div

# The arguments that describe a matrix. `height` is its number of rows, all experts' together.
MATRIX_ARGUMENTS = ("codes", "scales", "height")
# out[row, feature] (+)= (sum + bias[feature]) * factor, in float32.
OUTPUT_ARGUMENTS = ("out", "out_features", "bias", "factor", "accumulate")
_LONGEST_SPAN = 256


@dataclass(frozen=True)
class Layout:
    dtype: torch.dtype  # of the codes: uint8 if ternary, int8, or a dense matrix's own
    in_features: int
    bases: int = 1
    group_size: GroupSize = "matrix"
    scale_dtype: torch.dtype = torch.float32

    @property
    def ternary(self) -> bool:
        return self.dtype == torch.uint8

    @property
    def row_bytes(self) -> int:
        return self.bytes_of(self.in_features)

    @property
    def groups(self) -> int:
        size = self.group_size
        return 1 if isinstance(size, str) else ceil_div(self.in_features, size)

    @property
    def span(self) -> int:
        """The longest run of inputs, a power of two, that never crosses a group."""
        size = self.group_size
        return _LONGEST_SPAN if isinstance(size, str) else gcd(size, _LONGEST_SPAN)

    def bytes_of(self, inputs: int) -> int:
        return ceil_div(inputs, TRITS_PER_BYTE) if self.ternary else inputs * self.dtype.itemsize

    def codes_at(self, job: Record, base: Value | int, row: Value) -> Value:
        return job.codes + (job.height * base + row) * self.row_bytes

    def scales_at(self, job: Record, base: Value | int, row: Value) -> Value:
        if self.group_size == "matrix":
            return job.scales + base * self.scale_dtype.itemsize
        return job.scales + (job.height * base + row) * self.groups * self.scale_dtype.itemsize

    def scale(self, e: Emitter, scales: Value, column: Value) -> Value:
        """One input's scale, from its row's `scales`."""
        group = 0 if self.groups == 1 else column // int(self.group_size)
        return floats.load(e, scales, group, 1, self.scale_dtype)[0]

    def weights(self, e: Emitter, job: Record, row: Value, column: Value, lanes: int) -> Value:
        """Up to 16 dequantized weights, from a column that is a multiple of 16."""
        if self.dtype.is_floating_point:
            return floats.load(e, self.codes_at(job, 0, row), column, lanes, self.dtype)
        terms = [
            self._unscaled(e, self.codes_at(job, base, row), column, lanes)
            * self.scale(e, self.scales_at(job, base, row), column)
            for base in range(self.bases)
        ]
        return sum(terms[1:], terms[0])

    def _unscaled(self, e: Emitter, codes: Value, column: Value, lanes: int) -> Value:
        if not self.ternary:
            return floats.load(e, codes, column, lanes, self.dtype)
        word = (
            code_bytes(e, codes + column // TRITS_PER_BYTE, lanes, 16)
            .bitcast(I32)
            .shuffle([0] * lanes)
        )
        code = word >> [2 * lane for lane in range(lanes)]
        return ((code & 1) - (code >> 1 & 1)).convert("sitofp", F32)


def code_bytes(e: Emitter, codes: Value, count: int, width: int) -> Value:
    """The bytes of `width` trits, of which only the first `count` are read."""
    kind = Vector(I8, ceil_div(count, TRITS_PER_BYTE))
    return e.load(codes, kind).padded(width // TRITS_PER_BYTE)


def write_results(
    e: Emitter,
    job: Record,
    bias_dtype: torch.dtype | None,
    row: Value,
    first: Value,
    sums: Value,
) -> None:
    """Finish the sums of the features from `first`, of which the last may lie past the edge."""

    def write(feature: Value, values: Value) -> None:
        if bias_dtype is not None:
            values += floats.load(e, job.bias, feature, values.lanes, bias_dtype)
        results = Variable(values * e.load(job.address_of("factor"), F32))
        index = row * job.out_features + feature
        with e.when(job.accumulate > 0):
            results.value += floats.load(e, job.out, index, values.lanes)
        floats.store(e, job.out, index, results.value)

    count = job.out_features - first
    with e.when(count >= sums.lanes):
        write(first, sums)
    with e.when(count < sums.lanes):
        spilled = e.address_of(sums)
        for lane in e.range(0, count):
            write(first + lane, floats.load(e, spilled, lane, 1))
