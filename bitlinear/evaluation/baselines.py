"""What packed models are compared with: int4 layers, and dense twins of ternary ones."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import nn

from bitlinear.backends.fallback import quantize
from bitlinear.fitting.gptq import round_by_gptq
from bitlinear.fitting.measure import grouped
from bitlinear.fitting.statistics import InputStatistics
from bitlinear.layer import BitLinear
from bitlinear.swap import Candidate, dequantize, replace_module
from bitlinear.swap.calibrate.calibration import Calibration
from bitlinear.transforms import Hadamard

INT4_GROUP = 64

_TOP_CODE = 15
_MIDDLE_CODE = 8
_KERNEL_TOLERANCE = 0.02


class Int4Linear(nn.Module):
    """Codes 0 to 15 between each group's least and greatest weight, with 16-bit scale and offset.

    It multiplies by the dense matrix, which is quickest for measuring accuracy, until `use_kernel`.
    """

    codes: torch.Tensor
    ranges: torch.Tensor

    def __init__(self, candidate: Candidate, statistics: InputStatistics | None = None) -> None:
        super().__init__()
        original = candidate.weight
        target = original.float()
        if statistics is not None:
            target = statistics.corrected(target.to(statistics.hessian.device))
        self.out_features, self.in_features = target.shape
        lowest, highest = torch.aminmax(grouped(target, INT4_GROUP), dim=2)
        offsets, steps = lowest.half().float(), ((highest - lowest) / _TOP_CODE).half().float()
        steps.clamp_(min=2.0**-24)

        def nearest(group: int, values: torch.Tensor) -> torch.Tensor:
            code = ((values - offsets[:, group]) / steps[:, group]).round_().clamp_(0, _TOP_CODE)
            return torch.addcmul(offsets[:, group], code, steps[:, group])

        if statistics is not None:
            target = round_by_gptq(target, statistics.gptq_factors, INT4_GROUP, nearest)
        step, offset = steps.unsqueeze(2), offsets.unsqueeze(2)
        codes = ((grouped(target, INT4_GROUP) - offset) / step).round_().clamp_(0, _TOP_CODE)
        self.weight = (codes * step + offset).flatten(1)[:, : self.in_features].to(original)
        self.bias = candidate.module.bias
        self.error = float(
            (self.weight - original).float().norm() / original.float().norm().clamp(min=1e-30)
        )
        self.nbytes = self.weight.numel() // 2 + 2 * 2 * steps.numel()
        self.codes = codes.flatten(1)[:, : self.in_features].to(original.device, torch.uint8)
        middles = offsets + _MIDDLE_CODE * steps
        self.ranges = torch.stack([steps.T, middles.T], 2).to(original.device, torch.bfloat16)
        self._on_kernel = False

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self.multiply(input, self.bias)

    def multiply(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        if not self._on_kernel:
            return F.linear(x, self.weight, bias)
        product = torch._weight_int4pack_mm if x.is_cuda else torch._weight_int4pack_mm_for_cpu
        # The CUDA kernel takes only bfloat16, and the CPU one is vectorised only for it.
        rows = x.reshape(-1, self.in_features).bfloat16().contiguous()
        y = product(rows, self.codes, INT4_GROUP, self.ranges).to(x.dtype)
        y = y.view(*x.shape[:-1], self.out_features)
        return y if bias is None else y + bias

    def use_kernel(self) -> None:
        """Switch to torch's int4 kernel. Raises RuntimeError if that cannot run this layer."""
        if self.out_features % 16 or self.in_features % INT4_GROUP:
            raise RuntimeError(f"it needs multiples of 16 outputs and {INT4_GROUP} inputs")
        if self.codes.is_cuda:
            inner_tiles = 4 if self.in_features % 128 else 8  # of 16 inputs each
            pairs = self.codes[:, ::2] << 4 | self.codes[:, 1::2]
            self.codes = torch._convert_weight_to_int4pack(pairs, inner_tiles)
        else:
            self.codes = torch._convert_weight_to_int4pack_for_cpu(self.codes.int(), 1)
        self._on_kernel = True
        x = self.weight[:2].sign()
        expected = x.float() @ self.weight.float().T
        if (self.multiply(x, None) - expected).norm() > _KERNEL_TOLERANCE * expected.norm():
            raise RuntimeError("its result is wrong")


def int4_layers(
    candidates: Sequence[Candidate], calibration: Calibration | None
) -> dict[Candidate, Int4Linear]:
    """With `calibration`, int4 gets the same statistics and error feedback as ternary bases."""
    layers = {}

    def fit(candidate: Candidate, statistics: InputStatistics) -> Int4Linear:
        layers[candidate] = Int4Linear(candidate, statistics)
        return layers[candidate]

    if calibration is not None:
        calibration.fit(fit)
    return {c: layers[c] if c in layers else Int4Linear(c) for c in candidates}


class DenseTwin(nn.Module):
    """What a BitLinear computes, by way of a dense matrix and torch's own matmul."""

    def __init__(self, layer: BitLinear) -> None:
        super().__init__()
        self.weight = nn.Parameter(layer.packed.unpack(layer.weight.dtype), requires_grad=False)
        self.bias, self.input_transform = layer.bias, layer.input_transform
        self.int8 = layer.activations == "int8"

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        x = input if self.input_transform is None else self.input_transform(input)
        if self.int8:
            x = torch.div(*quantize(x)).to(x.dtype)
        return F.linear(x, self.weight, self.bias)


def unpack_layers(model: nn.Module) -> None:
    """Make a packed model a float one that computes the same."""
    twins: dict[BitLinear, DenseTwin] = {}
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if isinstance(module, BitLinear) and _needs_twin(module):
            if module not in twins:
                twins[module] = DenseTwin(module)
            replace_module(model, [name], twins[module])
    dequantize(model)


def _needs_twin(layer: BitLinear) -> bool:
    return layer.activations == "int8" or not isinstance(layer.input_transform, Hadamard | None)
