import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import DTYPES

from bitlinear import PackedTensor, pack
from bitlinear.fitting import coarsen, is_ternary, pack_ternary


def trits(*shape):
    return torch.randint(-1, 2, shape).to(torch.int8)


def scaled(values, scales, width):
    return values * scales.repeat_interleave(width, dim=1)[:, : values.shape[1]]


def distinct(*shape):
    """Scales that stay distinct in bfloat16."""
    count = torch.Size(shape).numel()
    return ((torch.randperm(128)[:count] + 128) / 1024).view(shape)


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64])
@pytest.mark.parametrize(
    ("scale_shape", "width", "expected"),
    [
        ((1, 1), 700, "matrix"),
        ((9, 1), 700, "row"),
        ((9, 11), 64, 64),
        ((9, 6), 128, 128),
        ((9, 4), 192, 192),
        ((1, 2), 384, 384),
    ],
)
def test_ternary_weights_get_one_base_and_the_coarsest_scales(
    device, dtype, scale_shape, width, expected
):
    weight = scaled(trits(9, 700), distinct(*scale_shape), width).to(device, dtype)
    packed = pack(weight)
    assert (packed.bases, packed.group_size, packed.device) == (1, expected, weight.device)
    assert packed.scales.element_size() == 2
    assert torch.equal(packed.unpack(dtype), weight)
    assert is_ternary(weight)


def test_scales_that_split_the_outputs_become_row_scales():
    weight = trits(12, 256) * distinct(3, 1).repeat_interleave(4, dim=0)
    packed = pack(weight)
    assert (packed.bases, packed.group_size) == (1, "row")
    assert torch.equal(packed.unpack(), weight)


def test_a_scale_that_changes_inside_a_group_takes_a_second_base():
    weight = scaled(trits(8, 192), distinct(1, 2), 96)
    packed = pack(weight)
    assert packed.bases == 2
    assert torch.equal(packed.unpack(), weight)
    assert not is_ternary(weight)


@pytest.mark.parametrize(
    ("scale_shape", "width", "expected"),
    [((1, 1), 512, "matrix"), ((6, 1), 512, "row"), ((6, 2), 256, 256)],
)
def test_zero_rows_and_groups_do_not_force_finer_scales(scale_shape, width, expected):
    weight = scaled(trits(6, 512), distinct(*scale_shape), width)
    weight[0] = weight[3, :64] = weight[4, 256:] = 0
    packed = pack(weight)
    assert packed.group_size == expected
    assert torch.equal(packed.unpack(), weight)


@pytest.mark.parametrize("shape", [(3, 70), (0, 5), (5, 0)])
def test_nothing_but_zeros(shape):
    packed = pack(torch.zeros(shape))
    assert (packed.bases, packed.group_size) == (1, "matrix")
    assert torch.equal(packed.unpack(), torch.zeros(shape))


@pytest.mark.parametrize("scale", [0.1, 1e-30, 3e30])
def test_scales_that_need_float32_keep_it(scale):
    weight = trits(4, 100) * scale
    assert torch.equal(pack(weight).unpack(), weight)


@pytest.mark.parametrize("bases", [1, 2, 4])
@pytest.mark.parametrize("group_size", ["matrix", "row", 128])
def test_a_requested_format_is_kept_and_still_exact(bases, group_size):
    weight = trits(5, 300) * 0.37
    packed = pack(weight, bases, group_size)
    assert (packed.bases, packed.group_size) == (bases, group_size)
    assert torch.equal(packed.unpack(), weight)


def test_one_odd_value_in_the_last_slice_is_not_lost():
    weight = trits(2100, 256) * 0.5
    weight[-1, -1] = 0.5000001
    assert not is_ternary(weight)
    assert torch.equal(pack(weight).unpack(), weight)


def test_blocks_with_a_zero_scale_stay_zero_when_scales_merge():
    values, scales = trits(4, 512), torch.full((4, 2), 0.25).half()
    scales[1, 1] = 0
    values[2, :256], scales[2, 0] = 0, 7
    before = values.clone(), scales.clone()
    packed = pack_ternary(values, scales, 256)
    assert packed.group_size == "matrix"
    assert torch.equal(packed.unpack(), scaled(values, scales.float(), 256))
    assert torch.equal(values, before[0]) and torch.equal(scales, before[1])


@given(st.integers(1, 3), st.integers(1, 4), st.integers(1, 400), st.integers(0, 999))
def test_coarsening_never_changes_the_matrix(bases, rows, columns, seed):
    torch.manual_seed(seed)
    shape = (bases, rows, -(-columns // 64))
    scales = torch.tensor([0.0, 0.5, 0.5, 0.5, 0.5, -0.3])[torch.randint(6, shape)]
    packed = PackedTensor.from_ternary(trits(bases, rows, columns), scales, 64)
    expected = packed.unpack()
    assert torch.equal(coarsen(packed).unpack(), expected)
    assert torch.equal(packed.unpack(), expected)
    assert coarsen(packed).nbytes <= packed.nbytes


@pytest.mark.parametrize("first_row", [0, 1])
@pytest.mark.parametrize(
    ("width", "group_size"), [(12, "row"), (24, "row"), (80, "row"), (384, 192), (512, 256)]
)
def test_coarsening_keeps_a_lone_trit_wherever_it_is(width, group_size, first_row):
    trits = torch.eye(width, dtype=torch.int8)[None]
    groups = 1 if group_size == "row" else width // group_size
    scales = torch.rand(1, width, groups, generator=torch.Generator().manual_seed(0)) + 0.5
    packed = PackedTensor.from_ternary(trits, scales, group_size)
    packed = packed.rows(slice(first_row, width))
    coarse = coarsen(packed)
    assert coarse.group_size == "row" and torch.equal(coarse.unpack(), packed.unpack())
