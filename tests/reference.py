"""Random layers with a float64 reference that shares no code with the package."""

from dataclasses import dataclass

import torch

from bitlinear import BitLinear, PackedTensor
from bitlinear.backends import fallback

DTYPES = [torch.float16, torch.bfloat16, torch.float32]
# Relative L2 error: the rounding of the output, and of 16-bit weights where bases are summed.
TOLERANCE = {torch.float16: 8e-4, torch.bfloat16: 6e-3, torch.float32: 2e-6, torch.float64: 1e-12}


@dataclass
class Case:
    packed: PackedTensor
    dense: torch.Tensor  # float64 [out, in]
    bias: torch.Tensor | None
    activations: str

    def layer(self, backend="auto"):
        return BitLinear(self.packed, self.bias, self.activations, backend)

    def input(self, *batch, dtype=torch.float32):
        return torch.randn(*batch, self.dense.shape[1], device=self.dense.device).to(dtype)

    def expected(self, x):
        values = x.double()
        if self.activations == "int8":
            factor = (1 / x.float().abs().amax(-1, keepdim=True).clamp(min=1e-5)) * 127
            values = (x.float() * factor).round().double() / factor.double()
        result = values @ self.dense.T
        return result if self.bias is None else result + self.bias.double()

    def check(self, x, y):
        """Each row of `y` must match, measured against the size of the terms that were summed."""
        expected = self.expected(x)
        assert y.shape == expected.shape and y.dtype == x.dtype
        if not y.numel():
            return
        terms = (x.double().square() @ self.dense.square().T).sqrt()
        size = torch.maximum(expected.norm(dim=-1), terms.norm(dim=-1)).clamp(min=1e-30)
        error = ((y.double() - expected).norm(dim=-1) / size).max().item()
        # A row of a few outputs has no averaging to smooth out an unlucky rounding.
        allowed = TOLERANCE[x.dtype] * (1 if y.shape[-1] >= 16 else 3)
        assert error <= allowed, f"relative error {error:.3g} > {allowed:.3g}"


def random_case(
    out_features,
    in_features,
    bases=1,
    group_size="row",
    activations="float",
    scale_dtype=torch.float16,
    bias_dtype=None,
    device="cpu",
    scale=1 / 32,
):
    """Every base, row and group gets its own scale."""
    trits = torch.randint(-1, 2, (bases, out_features, in_features), device=device).to(torch.int8)
    width = in_features if isinstance(group_size, str) else group_size
    shape = (bases, 1 if group_size == "matrix" else out_features, -(-in_features // width))
    scales = ((torch.rand(shape, device=device) + 0.25) * scale).to(scale_dtype)
    dense = (trits * scales.double().repeat_interleave(width, dim=2)[..., :in_features]).sum(0)
    bias = None if bias_dtype is None else torch.randn(out_features, device=device).to(bias_dtype)
    return Case(PackedTensor.from_ternary(trits, scales, group_size), dense, bias, activations)


def random_signs(width, device="cpu"):
    return torch.randint(2, (width,), device=device) * 2 - 1


def rotation_matrix(signs, block_size):
    """float64 R with `R @ x == H(signs * x)`, from the definition of H."""
    indices = range(block_size)
    block = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in indices] for i in indices])
    blocks = [block.double().to(signs.device) / block_size**0.5] * (len(signs) // block_size)
    return torch.block_diag(*blocks) * signs


def relative_error(actual, expected):
    return float((actual.detach().double() - expected.detach()).norm() / expected.detach().norm())


class FakeBackend:
    """A fused backend that, like a real kernel, is invisible to autograd and to tracers.

    `spoil(problem, out)` runs after each product. `fail_at` names the step that raises `error`.
    """

    def __init__(self, spoil=None, fail_at=None, error=None):
        self.spoil, self.fail_at, self.error = spoil, fail_at, error
        self.prepared, self.launches = [], 0

    def _reach(self, step):
        if step == self.fail_at:
            raise self.error

    def check_device(self, device):
        self._reach("check_device")

    def describe(self, device):
        self._reach("describe")
        return {"instructions": "imaginary"}

    def prepare(self, problem, device, may_unpack):
        self._reach("prepare")
        self.prepared.append((problem, may_unpack))

        def product(x, codes, scales, bias, out, rows):
            self._reach("launch")
            self.launches += 1
            tensors = [x, codes, scales, bias, out]
            assert all(tensor is None or tensor.is_contiguous() for tensor in tensors)
            fallback.prepare(problem)(*(t if t is None else t.data for t in tensors), rows)
            if self.spoil is not None:
                self.spoil(problem, out.data.view(rows, -1))

        return product
