import copy
import itertools
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import DTYPES, random_case

from bitlinear import PackedTensor, packing

ONE = torch.ones(1, 1, 1)
GROUP_SIZES = ["matrix", "row", 64, 128, 192]


def trits(*rows):
    return torch.tensor([rows], dtype=torch.int8)


def codes(*values):
    return torch.tensor([[values]], dtype=torch.uint8)


def test_golden_bytes():
    packed = PackedTensor.from_ternary(trits([1, 0, -1, 1, -1], [0, -1, -1, 0, 1]), ONE)
    assert packed.data.tolist() == [[[0b01_10_00_01, 0b10], [0b00_10_10_00, 0b01]]]


def test_all_81_valid_bytes(device):
    quads = list(itertools.product((0, 1, -1), repeat=4))
    expected = [sum((trit % 3) * 4**place for place, trit in enumerate(quad)) for quad in quads]
    packed = PackedTensor.from_ternary(trits(*quads).to(device), ONE.to(device))
    assert packed.data.flatten().tolist() == expected
    assert packed.unpack().tolist() == [list(quad) for quad in quads]


def test_the_other_175_bytes_are_refused():
    invalid = [byte for byte in range(256) if any(byte >> at & 3 == 3 for at in (0, 2, 4, 6))]
    assert len(invalid) == 175
    for byte in invalid:
        with pytest.raises(ValueError, match="invalid bit pair"):
            PackedTensor(codes(byte), ONE, (1, 4), "matrix")


@given(
    st.integers(1, 40),
    st.integers(1, 400),
    st.integers(1, 4),
    st.sampled_from(GROUP_SIZES),
    st.sampled_from(DTYPES),
)
def test_unpack_matches_the_formula(out_features, in_features, bases, group_size, scale_dtype):
    case = random_case(out_features, in_features, bases, group_size, scale_dtype=scale_dtype)
    packed = case.packed
    assert packed.data.shape == (bases, out_features, -(-in_features // 4))
    assert (packed.shape, packed.bases) == ((out_features, in_features), bases)
    assert (packed.group_size, packed.scales.dtype) == (group_size, scale_dtype)
    assert torch.equal(packed.unpack(torch.float64), case.dense)
    torch.testing.assert_close(packed.unpack(), case.dense.float(), rtol=0, atol=3e-8)
    assert torch.equal(packed.unpack(torch.bfloat16), packed.unpack().bfloat16())
    assert torch.equal(packing.pack_trits(packed.trits()), packed.data)


@pytest.mark.parametrize("group_size", GROUP_SIZES)
def test_slices_join_up(monkeypatch, device, group_size):
    monkeypatch.setattr(packing, "_SLICE_ELEMENTS", 700)
    case = random_case(37, 201, 3, group_size, device=device)
    assert torch.equal(case.packed.unpack(torch.float64), case.dense)
    assert case.packed.nonzero_share() == int(case.packed.trits().count_nonzero()) / (3 * 37 * 201)


@pytest.mark.parametrize("shape", [(0, 8), (8, 0), (0, 0)])
@pytest.mark.parametrize("group_size", ["matrix", "row", 64])
def test_empty_matrices(shape, group_size):
    scales = torch.ones(packing.scales_shape(2, shape, group_size))
    packed = PackedTensor.from_ternary(torch.zeros(2, *shape).to(torch.int8), scales, group_size)
    assert packed.unpack().shape == shape


def test_views_pack_like_their_copies():
    pool, scales = torch.randint(-1, 2, (2, 70, 70), dtype=torch.int8), torch.rand(2, 70, 2)
    for view in (pool.mT, pool[:, ::2, 1::3], pool[:1, :1].expand(2, 9, 70), pool[:, 1:, 1:]):
        row_scales = scales[:, : view.shape[1], 1:]
        packed = PackedTensor.from_ternary(view, row_scales)
        assert torch.equal(packed.unpack(), (view * row_scales).sum(0))
        assert packed.data.is_contiguous() and packed.scales.is_contiguous()


def test_packing_neither_alters_nor_keeps_its_input():
    values, scales = trits([1, -1, 0, -1]), torch.full((1, 1, 1), 0.5)
    packed = PackedTensor.from_ternary(values, scales)
    assert values.tolist() == [[[1, -1, 0, -1]]] and scales.item() == 0.5
    values.zero_(), scales.zero_()
    assert packed.unpack().tolist() == [[0.5, -0.5, 0, -0.5]]


def test_auto_infers_matrix_or_row_but_never_a_group():
    values = torch.zeros(1, 3, 128, dtype=torch.int8)
    assert PackedTensor.from_ternary(values, ONE).group_size == "matrix"
    assert PackedTensor.from_ternary(values, torch.ones(1, 3, 1)).group_size == "row"
    with pytest.raises(ValueError, match="pass group_size"):
        PackedTensor.from_ternary(values, torch.ones(1, 3, 2))


def test_bits_per_weight_counts_scales_and_padding():
    assert random_case(8, 256, 3, 64).packed.bits_per_weight == 6.75
    assert random_case(8, 256, 1, 128).packed.bits_per_weight == 2.125
    assert random_case(1, 5, 1, "row").packed.bits_per_weight == (16 + 16) / 5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((trits([2]), ONE), "-1, 0 or"),
        ((trits([-128]), ONE), "-1, 0 or"),
        ((trits([1]).float(), ONE), "int8"),
        ((trits([1])[0], ONE), r"\[bases, out, in\]"),
        ((trits([1]).expand(5, 1, 1), torch.ones(5, 1, 1)), "bases must be 1 to 4"),
        ((trits([1]), ONE.double()), "scales must be float16"),
        ((trits([1]), ONE[0]), "scales must be"),
        ((trits([1]), ONE * torch.nan), "NaN or Inf"),
        ((trits([1]), ONE * torch.inf), "NaN or Inf"),
        ((trits([1]), ONE.to("meta")), "scales are on meta"),
        ((trits([1], [1], [0]), torch.ones(1, 2, 1)), r"must have shape \(1, 3, 1\)"),
        *(((trits([1]), ONE, size), "multiple of 64") for size in (0, -64, 32, 96, 64.0, "rows")),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        PackedTensor.from_ternary(*arguments)


def test_codes_must_fit_the_shape():
    with pytest.raises(ValueError, match="past the last"):
        PackedTensor(codes(0b0100), ONE, (1, 1), "matrix")
    with pytest.raises(ValueError, match="must have shape"):
        PackedTensor(codes(0), ONE, (1, 5), "matrix")


def test_copies_and_moves(device):
    case = random_case(5, 70, 2, 64)
    for twin in (copy.deepcopy(case.packed), pickle.loads(pickle.dumps(case.packed))):
        assert torch.equal(twin.to(device).unpack(torch.float64).cpu(), case.dense)
    assert case.packed.to("meta").unpack().shape == (5, 70)
