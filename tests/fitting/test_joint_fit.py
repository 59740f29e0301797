from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import DTYPES
from torch.utils._python_dispatch import TorchDispatchMode

from bitlinear import pack
from bitlinear.fitting import relative_error

# The best that any 3, 9, 27 or 81 levels can do on a normal distribution (Lloyd-Max), with some
# room, since sums of scales cannot place every level freely.
GAUSSIAN_ERROR = {1: 0.445, 2: 0.175, 3: 0.069, 4: 0.026}


def error_of(weight, packed):
    weight = weight.double()
    return float((packed.unpack(torch.float64) - weight).norm() / weight.norm())


@pytest.mark.parametrize("bases", [1, 2, 3, 4])
@pytest.mark.parametrize("group_size", ["matrix", "row", 64, 128])
def test_every_format_fits_about_as_well_as_its_levels_allow(device, bases, group_size):
    weight = torch.randn(96, 330, device=device) * 0.02
    packed = pack(weight, bases, group_size)
    assert (packed.bases, packed.group_size, packed.device) == (bases, group_size, weight.device)
    assert error_of(weight, packed) < GAUSSIAN_ERROR[bases]
    assert relative_error(weight, packed) == pytest.approx(error_of(weight, packed), rel=1e-4)


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64])
def test_the_default_is_three_bases_in_groups_of_64(dtype):
    weight = torch.randn(64, 256).to(dtype)
    packed = pack(weight)
    assert (packed.bases, packed.group_size, packed.bits_per_weight) == (3, 64, 6.75)
    assert error_of(weight, packed) < 0.047


def test_one_base_is_within_a_hair_of_the_exhaustive_optimum():
    weight = torch.randn(200, 64).double()
    kept = weight.abs().sort(descending=True).values.cumsum(1).square() / torch.arange(1, 65)
    best = (1 - kept.amax(1).sum() / weight.square().sum()).sqrt()
    assert best <= error_of(weight, pack(weight, 1)) < 1.002 * best


def test_each_weight_takes_its_nearest_level():
    weight = torch.randn(20, 64)
    packed = pack(weight)
    combinations = torch.tensor(list(product((-1, 0, 1), repeat=3))).double()
    levels = packed.scales[:, :, 0].double().T @ combinations.T
    nearest = (weight.unsqueeze(2) - levels.unsqueeze(1)).abs().amin(2)
    assert torch.allclose((packed.unpack(torch.float64) - weight).abs(), nearest, atol=1e-6)


@pytest.mark.parametrize("group_size", ["matrix", "row", 64])
@pytest.mark.parametrize("size", [1e-30, 1e-7, 1e5, 1e30])
def test_weights_outside_the_range_of_float16_fit_as_well(size, group_size):
    weight = torch.randn(32, 256) * size
    packed = pack(weight, 3, group_size)
    assert error_of(weight, packed) < GAUSSIAN_ERROR[3]
    assert relative_error(weight, packed) == pytest.approx(error_of(weight, packed), rel=1e-3)


def test_a_tiny_row_among_ordinary_ones_is_not_flushed_to_zero():
    weight = torch.randn(8, 256)
    weight[3] *= 1e-9
    weight[5] = 0
    fitted = pack(weight).unpack()
    assert (fitted[3] - weight[3]).norm() < 0.06 * weight[3].norm()
    assert not fitted[5].any()


@pytest.mark.parametrize("group_size", ["row", 64])
def test_an_outlier_is_kept(group_size):
    weight = torch.randn(16, 1024)
    weight[:, 7] = 100
    assert (pack(weight, 3, group_size).unpack()[:, 7] - 100).abs().max() < 5


@given(
    st.integers(1, 5),
    st.integers(1, 200),
    st.integers(1, 4),
    st.sampled_from(["matrix", "row", 64, 192]),
    st.integers(0, 999),
)
def test_any_shape_and_distribution_beats_zero(rows, columns, bases, group_size, seed):
    torch.manual_seed(seed)
    weight = torch.randn(rows, columns) ** (1 + seed % 5)
    assert error_of(weight, pack(weight, bases, group_size)) < 0.7**bases


@pytest.mark.parametrize("ternary", [False, True])
def test_views_pack_like_their_copies_and_are_not_altered(ternary):
    source = torch.randn(140, 140).sign() if ternary else torch.randn(140, 140)
    before = source.clone()
    for view in (source, source.T, source[1::2, 3::2], source[:1].expand(5, -1)):
        packed, expected = pack(view), pack(view.clone(memory_format=torch.contiguous_format))
        assert torch.equal(packed.data, expected.data)
        assert torch.equal(packed.scales, expected.scales)
    assert torch.equal(source, before)


def test_the_callers_modes_and_random_state_make_no_difference():
    weight = torch.nn.Parameter(torch.randn(8, 128))
    state = torch.get_rng_state()
    with torch.autocast("cpu"), torch.inference_mode():
        inside = pack(weight, 2)
    assert torch.equal(inside.unpack(), pack(weight, 2).unpack())
    assert torch.equal(state, torch.get_rng_state())


def test_no_temporary_grows_with_the_weight():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and not func.is_view:
                self.size = max(self.size, result.nbytes)
            return result

    weight = torch.randn(2048, 2048).bfloat16()
    with Largest() as largest:
        pack(weight, 1)
    assert largest.size < weight.nbytes / 2


@pytest.mark.parametrize(
    ("weight", "options", "message"),
    [
        (torch.tensor([[1.0, torch.nan]]), {"name": "mlp.up"}, "mlp.up contains NaN or Inf"),
        (torch.tensor([[1.0, -torch.inf]]), {}, "NaN or Inf"),
        (torch.ones(3), {}, r"\[out, in\]"),
        (torch.ones(2, 2, dtype=torch.int8), {}, "from_ternary"),
        (torch.ones(2, 2, device="meta"), {}, "meta device"),
        (torch.full((2, 2), 1e300, dtype=torch.float64), {}, "range of float32"),
        (torch.ones(2, 2), {"bases": 5}, "bases must be 1 to 4"),
        (torch.ones(2, 2), {"group_size": 32}, "multiple of 64"),
    ],
)
def test_bad_input_is_refused_by_name(weight, options, message):
    with pytest.raises(ValueError, match=message):
        pack(weight, **options)
