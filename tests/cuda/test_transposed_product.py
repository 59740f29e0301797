"""The gradient to the input, unpacked on the device, against float64."""

import pytest
import torch
from forced import FLOAT, HALF, problem
from reference import Case

from bitlinear.backends.cuda.gemm import unpacking


@pytest.mark.parametrize(
    "settings",
    [problem(33, 72), problem(70, 1000, 3, 192, dtype=HALF), problem(70, 520, 2, 64, dtype=FLOAT)],
    ids=["whole", "slices", "float32"],
)
def test_the_gradient_goes_through_slices_of_columns(target, settings, monkeypatch):
    monkeypatch.setattr(unpacking, "_SCRATCH_BYTES", 50_000)
    case = target.case(settings)
    transposed = Case(None, case.dense.T, None, "float")
    grad = transposed.input(9, dtype=settings.dtype)
    out = grad.new_full((9, settings.in_features), torch.nan)
    unpacking.transposed(settings, target.gpu)(grad, case.packed.data, case.packed.scales, out, 9)
    transposed.check(grad, out)


@pytest.mark.parametrize("settings", [problem(8, 12), problem(8, 64, dtype=HALF, scale=FLOAT)])
def test_what_cannot_be_unpacked_is_left_to_torch(settings):
    assert unpacking.transposed(settings, None) is None
