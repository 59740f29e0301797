import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import random_case
from safetensors.torch import save_file

from bitlinear.checkpoints.storage.files import open_safetensors
from bitlinear.splits import Part, Split


@given(
    axis=st.sampled_from(["outputs", "inputs"]),
    outputs=st.integers(1, 12),
    inputs=st.sampled_from([3, 8, 24, 64, 130, 192, 256, 384, 520, 768]),
    bases=st.integers(1, 4),
    group_size=st.sampled_from(["matrix", "row", 64, 128, 192, 1024]),
    ranks=st.integers(1, 4),
)
def test_shares_join_into_the_weight_or_are_refused(
    axis, outputs, inputs, bases, group_size, ranks
):
    case = random_case(outputs, inputs, bases, group_size)
    splits = [Split(axis, (outputs, inputs), group_size, rank, ranks) for rank in range(ranks)]
    if not splits[0].is_possible:
        with pytest.raises(ValueError, match=f"{axis} of fc over {ranks} ranks"):
            splits[0].check("fc")
        return
    shares = [split.of(case.packed).unpack(torch.float64) for split in splits]
    assert torch.equal(torch.cat(shares, dim=int(axis == "inputs")), case.dense)


@pytest.mark.parametrize(
    ("axis", "size", "group_size", "advice"),
    [
        ("inputs", 576, 64, r'groups of 64.*512 or 640 inputs.*\[1, 3, 9\] ranks.*="row"'),
        ("inputs", 12, "row", r"bytes of 4.*8 or 16 inputs.*\[1, 3\] ranks$"),
        ("outputs", 5, 64, r"4 or 6 outputs.*\[1, 5\] ranks$"),
    ],
)
def test_a_refusal_says_what_would_work(axis, size, group_size, advice):
    with pytest.raises(ValueError, match=advice):
        Split(axis, (size, size), group_size, 0, 2).check("fc")


@pytest.mark.parametrize("dim", range(3))
def test_a_part_read_from_a_file_is_that_of_the_tensor(tmp_path, dim):
    tensor = torch.randn(3, 6, 9).half()
    save_file({"first": torch.ones(5), "second": tensor}, tmp_path / "file")
    stored = open_safetensors(tmp_path / "file")["second"]
    for index, expected in enumerate(tensor.chunk(3, dim)):
        assert torch.equal(stored.read_part(Part(dim, index, 3)), expected)
