"""The sweep over kernel variants, and the fit to its timings, without a GPU."""

import itertools
from pathlib import Path

import fit_cost
import pytest
import sweep_kernels

from bitlinear.backends.cuda import products
from bitlinear.backends.cuda.interface import KNOWN_HARDWARE
from bitlinear.backends.cuda.planner import constants, cost
from bitlinear.backends.cuda.planner.plan import candidates

H100 = KNOWN_HARDWARE["h100"]
SHAPES = ("640x2560", "3200x8640", "16384x2048")


@pytest.mark.parametrize("layer_format", sweep_kernels.FORMATS)
@pytest.mark.parametrize("shape", sweep_kernels.SHAPES)
def test_the_rivals_cover_every_family_and_can_launch(shape, layer_format):
    problem = sweep_kernels.problem_of(shape, layer_format, "bfloat16")
    for rows in sweep_kernels.ROWS:
        variants = sweep_kernels.rivals(problem, rows, H100)
        families = {variant.family for variant in candidates(problem, rows, H100, True)}
        assert {variant.family for variant in variants} >= families
        assert len(set(variants)) == len(variants) <= 20
        if 4 <= rows <= 32:
            assert {variant.family for variant in variants} - {"gemm_async"} == {
                "gemm_small",
                "gemm",
            }
        for variant in variants:
            for kernel in products.kernels_of(variant, problem):
                assert kernel.threads <= 1024 and kernel.shared_bytes <= H100.shared_bytes


def test_float32_sets_the_small_gemm_against_unpacking():
    problem = sweep_kernels.problem_of("4096x4096", "b3g64", "float32")
    variants = sweep_kernels.rivals(problem, 128, H100)
    assert {variant.family for variant in variants} == {"gemm_small", "unpack"}


def test_the_fit_finds_the_constants_behind_a_sweep(tmp_path):
    """The timings come from the model itself, with one family twice as slow at its main work."""
    fitted = constants.FITTED
    slower = fitted.gemm_small._replace(
        sixteen_bit_per_base=2 * fitted.gemm_small.sixteen_bit_per_base
    )
    truth, lines = fitted._replace(gemm_small=slower), []
    for shape, layer_format, rows in itertools.product(SHAPES, ("b2g128", "b3g64"), (4, 16, 32)):
        problem = sweep_kernels.problem_of(shape, layer_format, "bfloat16")
        variants = sweep_kernels.rivals(problem, rows, H100)
        times = {each: cost.microseconds(each, problem, rows, H100, truth) for each in variants}
        lines.append(sweep_kernels.json_line((shape, layer_format, "bfloat16", rows), H100, times))
    (tmp_path / "times.jsonl").write_text("".join(lines))

    calls = fit_cost.read_calls(tmp_path / "times.jsonl")
    found = fit_cost.fit(calls)
    assert max(fit_cost.gaps(calls, found)) < 1.03 < max(fit_cost.gaps(calls, fitted))
    assert found.unpack == pytest.approx(fitted.unpack)

    rewritten = {}
    exec(fit_cost.with_values(Path(constants.__file__).read_text(), found), rewritten)
    for written, record in zip(rewritten["FITTED"], found, strict=True):
        assert written == pytest.approx(record, rel=1e-2)
