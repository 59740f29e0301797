"""The candidates of scripts/sweep_kernels.py, without a GPU."""

import pytest

from bitlinear.backends.cuda import products
from bitlinear.backends.cuda.interface import KNOWN_HARDWARE
from bitlinear.backends.cuda.planner.plan import plan
from scripts import sweep_kernels

H100 = KNOWN_HARDWARE["h100"]


@pytest.mark.parametrize("layer_format", sweep_kernels.FORMATS)
@pytest.mark.parametrize("shape", sweep_kernels.SHAPES)
def test_the_planned_variant_comes_first_and_every_rival_can_launch(shape, layer_format):
    problem = sweep_kernels.problem_of(shape, layer_format, "bfloat16")
    for rows in sweep_kernels.ROWS:
        variants = sweep_kernels.rivals(problem, rows, H100)
        assert variants[0] == plan(problem, rows, H100, may_unpack=True)
        if 4 <= rows <= 32:
            assert {variant.family for variant in variants} == {"gemm_small", "gemm"}
        for variant in variants:
            for kernel in products.kernels_of(variant, problem):
                assert kernel.threads <= 1024 and kernel.shared_bytes <= H100.shared_bytes


def test_float32_sets_the_small_gemm_against_unpacking():
    problem = sweep_kernels.problem_of("4096x4096", "b3g64", "float32")
    variants = sweep_kernels.rivals(problem, 128, H100)
    assert {variant.family for variant in variants} == {"gemm_small", "unpack"}
