import torch
from hypothesis import given
from hypothesis import strategies as st

from bitlinear import PackedTensor
from bitlinear.packing import from_offset_codes, separate_codes


@given(rows=st.integers(1, 5), width=st.integers(1, 40))
def test_each_bit_pair_of_a_byte_becomes_a_matrix_of_its_own(rows, width):
    trits = torch.randint(-1, 2, (4, rows, width), dtype=torch.int8)
    stored = sum((trits[pair] + 1).to(torch.uint8) << 2 * pair for pair in range(4))
    before = stored.clone()
    codes = separate_codes(from_offset_codes(stored))
    assert torch.equal(
        PackedTensor(codes, torch.ones(4, 1, 1), (rows, width), "matrix").trits(), trits
    )
    separate_codes(stored)
    assert torch.equal(stored, before)
