"""The Hadamard transform inside the input pass, ahead of each family, against float64."""

import pytest
import torch
from forced import FLOAT, HALF, gemm_async, gemm_small, mma, problem, usable, wgmma
from rotations import hadamard, random_signs

from bitlinear.backends.cuda import products
from bitlinear.backends.cuda.gemm import input_pass
from bitlinear.backends.cuda.gemm.variants import Unpack


def check_rotated(target, product, settings, block_size, rows):
    case, signs = target.case(settings), random_signs(settings.in_features, target.device)
    x = case.input(rows, dtype=settings.dtype)
    out = x.new_full((rows, settings.out_features), torch.nan)
    product(x, case.packed.data, case.packed.scales, case.bias, out, rows, signs)
    case.check(hadamard(x * signs, block_size).to(x.dtype), out)


@pytest.mark.parametrize(
    ("variant", "settings", "block_size"),
    [
        (gemm_async(), problem(70, 2048, group=128), 1024),
        (gemm_async(), problem(64, 3072, group=128, activations="int8"), 1024),
        (gemm_async(), problem(64, 320, activations="int8", dtype=HALF), 64),
        (wgmma(), problem(65, 768, 2, 64, bias=HALF, dtype=HALF), 256),
        (mma(), problem(64, 48, activations="int8"), 2),
        (gemm_small(), problem(33, 2048, 2, dtype=FLOAT), 2048),
        (gemm_small(quantize_here=True), problem(32, 1536, activations="int8"), 512),
        (Unpack(), problem(40, 256, 3, 64), 128),
    ],
    ids=lambda value: getattr(value, "family", ""),
)
def test_each_family_behind_a_rotation(target, variant, settings, block_size):
    product = products.build(usable(target, variant), settings, target.gpu, block_size)
    check_rotated(target, product, settings, block_size, rows=5)


@pytest.mark.gpu
@pytest.mark.parametrize("activations", ["float", "int8"])
@pytest.mark.parametrize(("width", "block_size"), [(2560, 512), (16384, 8192), (69632, 1024)])
def test_planned_rotated_products(real, width, block_size, activations):
    settings = problem(1000, width, group=128, activations=activations)
    product = products.planned(settings, real.gpu, True, block_size)
    for rows in (1, 13, 700):
        check_rotated(real, product, settings, block_size, rows)


def test_rotations_that_the_pass_cannot_take_are_left_to_a_kernel_of_their_own():
    assert input_pass.can_rotate(problem(8, 16384), 8192)
    assert not input_pass.can_rotate(problem(8, 16384), 16384)
    assert not input_pass.can_rotate(problem(8, 24), 8)
