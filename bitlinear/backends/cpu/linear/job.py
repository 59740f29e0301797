"""The record that describes one call to the threads that run it."""

import struct
from typing import Any, NamedTuple

from bitlinear.backends.base import Problem
from bitlinear.backends.cpu.codegen.floats import DTYPE_CODES
from bitlinear.backends.cpu.linear.arithmetic import BLOCK, BLOCK_BYTES
from bitlinear.backends.cpu.memory import whole_lines
from bitlinear.packing import TRITS_PER_BYTE, ceil_div

# The output features of an N tile: a multiple of every register tile's width.
TILE_N = 48


class Plan(NamedTuple):
    """The fields that are the same for every call of a layer."""

    out_features: int
    in_features: int
    bases: int
    row_bytes: int  # of codes
    blocks: int  # in a row
    group_blocks: int
    scale_stride: int  # scales from one feature to the next: 0 if the matrix has just one
    dtype: int
    scale_dtype: int
    bias_dtype: int
    # Offsets into a thread's `scratch_bytes` of scratch. The kernel's own part comes first.
    bias_at: int  # float32 [TILE_N]
    scales_at: int  # float32 [bases, TILE_N, scale_stride], bases `scale_base_bytes` apart
    scale_base_bytes: int
    codes_at: int  # a copy of an N tile's codes, if reading them in place would overrun the tensor
    rows_at: int  # rows of input, `blocks * BLOCK * 4` bytes apart
    scratch_bytes: int


# The first two are counters that the threads draw from.
_POOL_FIELDS = ("next_thread", "next_task", "tasks", "scratch")
CALL_FIELDS = ("rows", "x", "out", "panels", "codes", "scales", "bias")
JOB_FIELDS = _POOL_FIELDS + CALL_FIELDS + Plan._fields  # each an int64
JOB_STRUCT = struct.Struct(f"{len(_POOL_FIELDS + CALL_FIELDS)}q{8 * len(Plan._fields)}s")
# A record with those fields: integers in Numba code, and emitter values in vector code.
Job = Any


def make_plan(problem: Problem, kernel_bytes: int, input_rows: int) -> Plan:
    """For a kernel whose scratch holds `kernel_bytes` of its own and `input_rows` rows."""
    row_bytes = ceil_div(problem.in_features, TRITS_PER_BYTE)
    blocks = ceil_div(problem.in_features, BLOCK)
    scale_stride = 0 if problem.group_size == "matrix" else problem.groups
    scale_base_bytes = whole_lines(TILE_N * problem.groups * 4)
    bias_at = whole_lines(kernel_bytes)
    scales_at = bias_at + whole_lines(TILE_N * 4)
    codes_at = scales_at + problem.bases * scale_base_bytes
    rows_at = codes_at + whole_lines(problem.bases * TILE_N * row_bytes + BLOCK_BYTES)
    return Plan(
        out_features=problem.out_features,
        in_features=problem.in_features,
        bases=problem.bases,
        row_bytes=row_bytes,
        blocks=blocks,
        group_blocks=blocks if problem.groups == 1 else int(problem.group_size) // BLOCK,
        scale_stride=scale_stride,
        dtype=DTYPE_CODES[problem.dtype],
        scale_dtype=DTYPE_CODES[problem.scale_dtype],
        bias_dtype=DTYPE_CODES[problem.bias_dtype or problem.dtype],
        bias_at=bias_at,
        scales_at=scales_at,
        scale_base_bytes=scale_base_bytes,
        codes_at=codes_at,
        rows_at=rows_at,
        scratch_bytes=rows_at + input_rows * blocks * BLOCK * 4,
    )
