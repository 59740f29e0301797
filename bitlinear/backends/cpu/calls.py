"""The backend's OptionalKernels: the decoder's kernels, each run as a program of its own."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F

from bitlinear.backends import base, decoder
from bitlinear.backends.cpu import launches
from bitlinear.backends.cpu.instruction_sets import InstructionSet
from bitlinear.backends.cpu.kernels.matrices import Layout
from bitlinear.backends.cpu.launches import Launcher, Routes, Weights
from bitlinear.backends.cpu.memory import BufferPool
from bitlinear.backends.cpu.program import Program
from bitlinear.backends.fallback import without_autocast
from bitlinear.packing import row_slices

# Past so many rows, dequantizing an int8 matrix for torch's GEMM is faster than the GEMV.
_MOST_INT8_GEMV_ROWS = 24
_SLICE_WEIGHTS = 1 << 21


def rotate(
    isa: InstructionSet,
    rotation: base.Rotation,
    x: torch.Tensor,
    signs: torch.Tensor,
    out: torch.Tensor,
    rows: int,
) -> None:
    matrix = Weights(Layout(x.dtype, rotation.in_features), x.view(rows, -1), None)
    with _launching(isa) as launcher:
        launcher.look_up(
            matrix, None, out, decoder.Rotation(rotation.block_size, signs), rotation.inverse
        )


def look_up(
    isa: InstructionSet,
    problem: base.Problem,
    ids: torch.Tensor | None,
    codes: torch.Tensor,
    scales: torch.Tensor,
    out: torch.Tensor,
    rows: int,
) -> None:
    with _launching(isa) as launcher:
        launcher.look_up(_weights(problem, codes, scales), ids, out)


def multiply_int8(
    isa: InstructionSet,
    problem: base.Problem,
    x: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    bias: torch.Tensor | None,
    out: torch.Tensor,
    rows: int,
) -> None:
    x, out = x.detach().view(rows, -1).float(), out.view(rows, -1)
    if rows <= _MOST_INT8_GEMV_ROWS:
        sums = x.new_empty(out.shape)
        _multiply(isa, problem, _weights(problem, codes, scales, bias), x, sums)
        out.copy_(sums)
        return
    slices = list(row_slices(problem.out_features, problem.in_features, _SLICE_WEIGHTS))
    room = x.new_empty(slices[0].stop, problem.in_features)
    with without_autocast(x.device):
        for some in slices:
            dense = room[: some.stop - some.start]
            look_up(isa, problem, None, codes[some], scales[some], dense, len(dense))
            out[:, some] = F.linear(x, dense, None if bias is None else bias.detach()[some].float())


def multiply_grouped(
    isa: InstructionSet,
    problem: base.Problem,
    experts: int,
    top_k: int,
    x: torch.Tensor,
    choices: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    out: torch.Tensor,
    rows: int,
) -> None:
    x = x.detach().view(-1, problem.in_features).float()
    sums = x.new_zeros(rows, problem.out_features)
    routes = Routes(choices, top_k, launches.sorted_slots(choices, experts))
    _multiply(isa, problem, _weights(problem, codes, scales), x, sums, routes)
    out.view(rows, -1).copy_(sums)


def _multiply(
    isa: InstructionSet,
    problem: base.Problem,
    weights: Weights,
    x: torch.Tensor,
    sums: torch.Tensor,
    routes: Routes | None = None,
) -> None:
    """A layer takes its input as exact, whatever the dtype, so it is quantized as float32 is."""
    many_rows = routes is not None and routes.slots is not None
    int8 = problem.activations == "int8"
    quantizer = launches.choose_quantizer(weights.layout, int8, torch.float32, many_rows, isa)
    with _launching(isa) as launcher:
        prepared = launcher.prepare(x, quantizer)
        launcher.multiply(weights, launcher.arrange(prepared, routes), sums, routes)


@contextmanager
def _launching(isa: InstructionSet) -> Iterator[Launcher]:
    program = Program(isa)
    yield Launcher(program, BufferPool())
    program.run()


def _weights(
    problem: base.Problem,
    codes: torch.Tensor,
    scales: torch.Tensor,
    bias: torch.Tensor | None = None,
) -> Weights:
    layout = Layout(
        codes.dtype, problem.in_features, problem.bases, problem.group_size, scales.dtype
    )
    return Weights(layout, codes, scales, bias)
