"""The Hadamard transform, the row lookup, int8 products and the experts' GEMV, against float64."""

import random

import pytest
import torch
from forced import BFLOAT, FLOAT, HALF, problem
from reference import DTYPES, TOLERANCE
from rotations import hadamard, random_signs

from bitlinear.backends.base import Rotation
from bitlinear.backends.cuda.gemv import expert_products, int8, lookup, row_pass


def seeds(emulated, real):
    """A few on the emulator, and more on a GPU."""
    gpu = [pytest.param("real", seed, marks=pytest.mark.gpu) for seed in range(real)]
    cases = [("emulated", seed) for seed in range(emulated)] + gpu
    return pytest.mark.parametrize(("target", "seed"), cases, indirect=["target"])


def filled(target, rows, width, dtype, fill):
    """What `fill` writes between two guards of NaN."""
    guarded = torch.full((rows + 16, width), torch.nan, dtype=dtype, device=target.device)
    fill(guarded[8:-8])
    assert guarded[:8].isnan().all() and guarded[-8:].isnan().all()
    return guarded[8:-8]


def assert_close(out, expected):
    errors = (out - expected).norm(dim=1)
    assert (errors <= TOLERANCE[out.dtype] * expected.norm(dim=1)).all()


def random_int8(target, features, width):
    codes = torch.randint(-128, 128, (features, width), device=target.device).to(torch.int8)
    scales = (torch.randn(features, -(-width // 32), device=target.device) / 500).half()
    return codes, scales, codes * scales.double().repeat_interleave(32, dim=1)[:, :width]


@seeds(4, 15)
def test_hadamard(target, seed):
    block_size, dtype = 1 << (seed * 4 + 2) % 15, DTYPES[seed % 3]
    width, inverse = max(block_size, 4) * random.Random(seed).choice([1, 3, 5]), seed % 2 == 1
    x = torch.randn(3, width, device=target.device).to(dtype)
    signs = random_signs(width, target.device)
    rotate = row_pass.hadamard(Rotation(width, block_size, dtype, inverse), target.gpu)
    out = filled(target, 3, width, dtype, lambda out: rotate(x, signs, out, 3))
    assert_close(
        out, hadamard(x, block_size) * signs if inverse else hadamard(x * signs, block_size)
    )


@seeds(4, 12)
def test_lookup(target, seed):
    pick, dtype = random.Random(seed).choice, DTYPES[seed % 3]
    width = (1096, 77, 130, 2048)[seed // 2 % 4]
    if seed % 2:
        layer = problem(9, width, 1, 32, dtype=dtype)
        codes, scales, dense = random_int8(target, 9, width)
    else:
        layer = problem(9, width, pick([1, 3]), pick([64, 128, "row", "matrix"]), dtype=dtype)
        case = target.case(layer)
        codes, scales, dense = case.packed.data, case.packed.scales, case.dense
    ids, read = (
        torch.tensor([8, 0, 3, 3, -1, 9], device=target.device),
        lookup.Rows(layer, target.gpu),
    )
    out = filled(target, 6, width, dtype, lambda out: read(ids, codes, scales, out, 6))
    assert_close(out[:4], dense[ids[:4]])
    assert out[4:].isnan().all()


@seeds(4, 20)
def test_int8_product(target, seed):
    pick, rows = random.Random(seed).choice, (1, 19, 3, 70, 8, 64)[seed % 6]
    features = pick([37, 100] if seed < 4 else [5, 1000, 60001])
    width = pick([64, 320] if seed < 4 else [64, 100, 576, 2560])
    dtype = DTYPES[seed % 2 + (seed % 7 == 5)]
    layer = problem(features, width, 1, 32, dtype=dtype, bias=pick([None, dtype]))
    codes, scales, dense = random_int8(target, features, width)
    x = torch.randn(rows, width, device=target.device).to(dtype)
    bias = layer.bias_dtype and torch.randn(features, device=target.device).to(dtype)
    product = int8.planned(layer, target.gpu)
    out = filled(
        target, rows, features, dtype, lambda out: product(x, codes, scales, bias, out, rows)
    )
    # Weights are rounded to the input's dtype, as those of a dense layer are.
    assert_close(out, x.double() @ dense.to(dtype).double().T + (0 if bias is None else bias))


@seeds(3, 18)
def test_grouped_gemv(target, seed):
    pick, experts, top_k = random.Random(seed).choice, 7, (3, 1, 2)[seed % 3]
    features, width = pick([20, 45, 64]), pick([100, 512, 577, 2048])
    activations, dtype = pick(["float", "int8"]), (HALF, BFLOAT, FLOAT)[seed % 3]
    layer = problem(features, width, pick([1, 2]), pick(["row", 64, 128]), activations, dtype)
    case = target.case(layer._replace(out_features=experts * features))
    rows, weight = 6, (case.packed.data, case.packed.scales)
    x = case.input(rows // top_k, dtype=dtype)
    choices = torch.tensor([6, 0, 2, 2, 7, -1], device=target.device)
    product = expert_products.planned(layer, experts, top_k, target.gpu)
    out = filled(target, rows, features, dtype, lambda out: product(x, choices, *weight, out, rows))
    every = case.expected(x).view(-1, experts, features).repeat_interleave(top_k, dim=0)
    assert_close(out[:4], every[range(4), choices[:4]])
    assert not out[4:].any()
