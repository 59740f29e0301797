"""The steps that both kernels take: claim work, read the input and an N tile, write the output."""

from typing import Any

from bitlinear.backends.cpu.codegen import floats
from bitlinear.backends.cpu.codegen.emitter import F32, I64, Emitter, Value, Variable, Vector
from bitlinear.backends.cpu.linear.arithmetic import BLOCK, BLOCK_BYTES, Arithmetic
from bitlinear.backends.cpu.linear.compiler import vector_code
from bitlinear.backends.cpu.linear.job import TILE_N, Job


@vector_code
def claim_scratch(e: Emitter, math: Arithmetic, job: Job) -> Value:
    return job.scratch + e.fetch_and_add(job.address_of("next_thread"), 1) * job.scratch_bytes


@vector_code
def claim_task(e: Emitter, math: Arithmetic, job: Job) -> Value:
    return e.fetch_and_add(job.address_of("next_task"), 1)


@vector_code
def read_row(
    e: Emitter, math: Arithmetic, job: Job, row: Value, target: Value, divisor: Value
) -> None:
    """Put a row of input at `target` as words, and what its results are divided by at `divisor`."""
    e.store(target + (job.blocks - 1) * BLOCK * 4, e.constant(Vector(F32, BLOCK), 0.0))
    floats.read(e, target, job.x, job.dtype, row * job.in_features, job.in_features)
    e.store(divisor, math.arrange(e, target, job.blocks))


@vector_code
def read_tile(
    e: Emitter, math: Arithmetic, job: Job, scratch: Value, first: Value, count: Value
) -> None:
    """Copy an N tile's bias and scales to the thread's scratch, as float32."""
    e.store(scratch + job.bias_at, e.constant(Vector(F32, TILE_N), 0.0))
    with e.when(job.bias > 0):
        floats.read(e, scratch + job.bias_at, job.bias, job.bias_dtype, first, count)
    per_base, wanted = (job.out_features * job.scale_stride).max(1), count * job.scale_stride
    for base in e.range(0, job.bases):
        target = scratch + job.scales_at + base * job.scale_base_bytes
        start = base * per_base + first * job.scale_stride
        floats.read(e, target, job.scales, job.scale_dtype, start, wanted.max(1))


@vector_code
def locate_codes(
    e: Emitter, math: Arithmetic, job: Job, scratch: Value, first: Value, count: Value
) -> Value:
    """The address of an N tile's codes. `base_bytes` gives the distance to the next base's.

    Kernels read whole blocks and whole register tiles. What lies past a ragged edge meets zero
    inputs or is never written out, but it must be readable, so the tensor's last N tile is copied.
    """
    codes = Variable(job.codes + first * job.row_bytes)
    reach = (first + TILE_N - 1) * job.row_bytes + job.blocks * BLOCK_BYTES
    with e.when(reach > job.out_features * job.row_bytes):
        for base in e.range(0, job.bases):
            source = codes.value + base * job.out_features * job.row_bytes
            target = scratch + job.codes_at + base * TILE_N * job.row_bytes
            e.copy(target, source, count * job.row_bytes)
        codes.value = scratch + job.codes_at
    return codes.value


def base_bytes(e: Emitter, job: Job, scratch: Value, codes: Value) -> Value:
    copied = codes.equals(scratch + job.codes_at)
    return copied.select(e.constant(I64, TILE_N), job.out_features) * job.row_bytes


@vector_code
def write_row(
    e: Emitter,
    math: Arithmetic,
    job: Job,
    scratch: Value,
    row: Value,
    first: Value,
    count: Value,
    totals: Value,
    divisor: Value,
) -> None:
    """Finish one row's `totals` for an N tile, and store them in the output's dtype."""

    def results(index: Value, kind: Any) -> Value:
        bias = e.load(scratch + job.bias_at + index * 4, kind)
        return e.load(totals + index * 4, kind) / e.load(divisor, F32) + bias

    floats.write(e, job.out, job.dtype, row * job.out_features + first, count, results)
