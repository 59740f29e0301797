import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from reference import DTYPES, random_case
from torch.utils._python_dispatch import TorchDispatchMode

from bitlinear import BitLinear, PackedTensor
from bitlinear.backends import fallback

EDGES = [1, 3, 5, 16, 31, 33, 63, 64, 65, 96, 576]


@given(
    st.sampled_from(EDGES),
    st.sampled_from([*EDGES, 3200]),
    st.integers(1, 4),
    st.sampled_from(["matrix", "row", 64, 128]),
    st.sampled_from(["float", "int8"]),
    st.sampled_from(DTYPES),
    st.sampled_from([None, *DTYPES]),
    st.sampled_from([*DTYPES, torch.float64]),
    st.integers(0, 20),
)
def test_any_layer(out, inputs, bases, group, activations, scale_dtype, bias_dtype, dtype, rows):
    case = random_case(out, inputs, bases, group, activations, scale_dtype, bias_dtype)
    x = case.input(rows, dtype=dtype)
    case.check(x, case.layer("fallback")(x))


@pytest.mark.parametrize("activations", ["float", "int8"])
@pytest.mark.parametrize("rows", [1, 11])
def test_slices_cover_the_output(monkeypatch, device, activations, rows):
    monkeypatch.setattr(fallback, "_CPU_SLICE_BYTES", 2000)
    monkeypatch.setattr(fallback, "_SLICE_BYTES", 2000)
    monkeypatch.setattr(fallback, "_ACTIVATION_ELEMENTS", 500)
    case = random_case(33, 130, 2, 64, activations, bias_dtype=torch.float32, device=device)
    x, out = case.input(rows), torch.full((rows, 33), torch.nan, device=device)
    fallback.multiply(x, case.packed, case.bias, activations == "int8", out)
    case.check(x, out)
    gradient = fallback.multiply_transposed(out, case.packed)
    torch.testing.assert_close(gradient, (out.double() @ case.dense).float())


def test_int8_rounds_ties_to_even(device):
    identity = torch.eye(6, dtype=torch.int8, device=device)[None]
    packed = PackedTensor.from_ternary(identity, torch.ones(1, 1, 1, device=device))
    x = torch.tensor([127, 0.5, 1.5, 2.5, -0.5, -3.5], device=device)
    assert BitLinear(packed, None, "int8", "fallback")(x).tolist() == [127, 0, 2, 2, 0, -4]


def test_no_temporary_grows_with_the_layer():
    class Largest(TorchDispatchMode):
        nbytes = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and not func.is_view:
                self.nbytes = max(self.nbytes, result.nbytes)
            return result

    rows, out_features, in_features = 2048, 16384, 8192
    with torch.device("meta"):
        codes = torch.empty(3, out_features, in_features // 4, dtype=torch.uint8)
        scales = torch.empty(3, out_features, in_features // 64)
        x, out = torch.empty(rows, in_features), torch.empty(rows, out_features)
    packed = PackedTensor(codes, scales, (out_features, in_features), 64)
    with Largest() as largest:
        fallback.multiply(x, packed, None, True, out)
    assert 0 < largest.nbytes <= 32 << 20
