"""The decoder's GEMV and GEMM, with the work before them, on every instruction set of this CPU."""

import sys

import pytest
import torch
from cpu_cases import GuardedMemory, guarded
from reference import random_case, random_signs, relative_error, rotation_matrix

from bitlinear import PackedTensor
from bitlinear.backends import cpu
from bitlinear.backends.decoder import Embedding, Experts, Linear, Norm, Prologue, Rotation
from bitlinear.backends.torch_decoder import TorchOps
from bitlinear.int8 import Int8Tensor

pytest.importorskip("numba")
from bitlinear.backends.cpu import memory, program

CPU, BFLOAT, HALF, FLOAT = torch.device("cpu"), torch.bfloat16, torch.float16, torch.float32
GEMV_AND_GEMM = pytest.mark.parametrize("rows", [2, 35])


def ops_for(dtype):
    return cpu.decoder_ops(CPU, dtype, ())


def project(dtype, layer, x):
    return ops_for(dtype).project([layer], Prologue(x))[0]


@pytest.fixture
def guard(monkeypatch):
    """Ends the scratch, the activations and the returned copies at an unreadable page."""
    if sys.platform == "win32":
        return lambda tensor: tensor

    def take(self, rows, width, dtype=FLOAT):
        return guarded(torch.full((rows, width * dtype.itemsize), 0xFF, dtype=torch.uint8)).view(
            dtype
        )

    monkeypatch.setattr(program, "kept_memory", GuardedMemory)
    monkeypatch.setattr(memory.BufferPool, "take", take)
    return guarded


@GEMV_AND_GEMM
@pytest.mark.parametrize(
    "layout",
    [
        (37, 576, 3, 64, "float", BFLOAT, HALF),
        (530, 701, 1, 192, "float", FLOAT, None),
        (18, 601, 2, "matrix", "int8", HALF, FLOAT),
    ],
    ids=["three bases", "ragged groups", "int8"],
)
def test_matches_float64_and_stays_within_its_tensors(isa, guard, layout, rows):
    case = random_case(*layout)
    packed, x = case.packed, case.input(rows)
    packed = PackedTensor(guard(packed.data), guard(packed.scales), packed.shape, packed.group_size)
    layer = Linear(packed, case.bias if case.bias is None else guard(case.bias), case.activations)
    assert relative_error(project(FLOAT, layer, guard(x)), case.expected(x)) < 2e-6


@GEMV_AND_GEMM
@pytest.mark.parametrize("dtype", [BFLOAT, HALF])
def test_quantized_activations_are_as_accurate_as_the_dtype(isa, dtype, rows):
    case = random_case(256, 1024, 1, 256)
    normal = case.input(rows)
    outliers = normal * torch.where(torch.rand_like(normal) < 0.01, 300, 1)
    for x in (normal, outliers, normal**3, normal.relu() ** 2, normal + 5, normal * 1e-3):
        ours = relative_error(project(dtype, Linear(case.packed), x), case.expected(x))
        assert ours < relative_error(case.expected(x.to(dtype)), case.expected(x))


@GEMV_AND_GEMM
def test_sums_of_one_sign_fit_16_bits(isa, rows):
    trits = torch.tensor([1, -1], dtype=torch.int8)[None, :, None].expand(1, 2, 1024)
    layer = Linear(PackedTensor.from_ternary(trits, torch.ones(1, 2, 4, dtype=HALF), 256))
    lone = torch.zeros(rows, 1024).index_fill_(1, torch.tensor([5, 700]), 1.0)
    for x in (torch.ones(rows, 1024), -torch.rand(rows, 1024), lone, -lone, lone * 0):
        expected = x.sum(1, keepdim=True) * torch.tensor([1, -1])
        torch.testing.assert_close(project(BFLOAT, layer, x), expected, rtol=4e-3, atol=0)


@GEMV_AND_GEMM
@pytest.mark.parametrize("activations", ["float", "int8"])
def test_nan_and_inf_reach_their_own_row_only(isa, activations, rows):
    case = random_case(256, 1024, 1, 256)
    layer, x = Linear(case.packed, None, activations), case.input(rows)
    clean = project(BFLOAT, layer, x)
    for poison in (torch.nan, -torch.nan, torch.inf, -torch.inf):
        x[1, 300] = poison
        y = project(BFLOAT, layer, x)
        assert not y[1].isfinite().any()
        assert torch.equal(y[0], clean[0]) and torch.equal(y[2:], clean[2:])


@pytest.mark.parametrize("kind", ["int8", "dense"])
def test_int8_and_dense_matrices(isa, guard, kind):
    weight, bias = torch.randn(23, 107) * torch.rand(23, 1), torch.randn(23)
    if kind == "int8":
        matrix = Int8Tensor.from_float(weight)
        matrix, dense = Int8Tensor(guard(matrix.data), guard(matrix.scales)), matrix.unpack()
    else:
        matrix = dense = guard(weight.to(BFLOAT))
    for rows in (1, 53):
        x = torch.randn(rows, 107)
        expected = (x.double() @ dense.double().T + bias) * 0.25
        y = project(FLOAT, Linear(matrix, guard(bias), scale=0.25), guard(x))
        assert relative_error(y, expected) < 1e-6
    ids = torch.tensor([22, -1, 7])
    looked_up = ops_for(FLOAT).embed(Embedding(matrix, scale=2.0), ids)
    assert torch.equal(looked_up, 2 * dense[ids.clamp(min=0)].float())


@pytest.mark.parametrize(("block", "gate"), [(4, "relu2"), (512, "silu")])
def test_gate_norm_and_rotation_before_a_sum_into_the_residual(isa, block, gate):
    """Without a norm, as for SiLU here, several tasks share a row."""
    case, signs = random_case(256, 1024, 1, 256), random_signs(1024)
    rotation, matrix = Rotation(block, signs.to(torch.int8)), rotation_matrix(signs, block)
    x, up, residual = 8 * case.input(2), case.input(2), torch.randn(2, 256)
    norm = Norm(torch.rand(1024).to(BFLOAT), 0.1, offset=1.0) if gate == "relu2" else None
    wide = x.double()
    wide = (wide * wide.sigmoid() if gate == "silu" else wide.relu() ** 2) * up
    if norm:
        wide = (
            wide * (wide.square().mean(1, keepdim=True) + 0.1).rsqrt() * (norm.weight.double() + 1)
        )
    expected, ops = residual + case.expected(wide @ matrix.T), ops_for(FLOAT)
    ops.add_to(residual, Linear(case.packed, transform=rotation), Prologue(x, norm, up, gate))
    assert relative_error(residual, expected) < 2e-6
    looked_up = ops.embed(Embedding(case.packed, rotation), torch.tensor([255, 3]))
    assert relative_error(looked_up, case.dense[[255, 3]] @ matrix) < 1e-6


@GEMV_AND_GEMM
def test_experts_match_the_reference(isa, rows):
    gate_up, down = (Linear(random_case(5 * out, 64).packed) for out in (128, 64))
    experts = Experts(Linear(torch.randn(5, 64)), gate_up, down, "silu", 5, 3, rows == 2)
    x = torch.randn(rows, 64)
    residual, expected = x.clone(), TorchOps(CPU, FLOAT).add_experts(experts, Prologue(x))
    ops_for(FLOAT).add_experts(experts, Prologue(residual))
    torch.testing.assert_close(residual, x + expected, rtol=1e-5, atol=1e-6)
