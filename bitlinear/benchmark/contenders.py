"""The layers that compete: ours, torch's dense one, and other libraries' low-bit kernels."""

import copy
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

from bitlinear.backends import fallback
from bitlinear.backends.base import BackendChoice
from bitlinear.benchmark.timing import Layer
from bitlinear.benchmark.workloads import LayerFormat, Shape
from bitlinear.layer import BitLinear
from bitlinear.packing import PackedTensor, scales_shape

DENSE = "dense"
OURS: tuple[BackendChoice, ...] = ("auto", "fused", "fallback")
TORCH_INT4 = "torch-int4"
# Each is named after the module that it imports; the value is the package that holds it.
GPU_PEERS = {"humming": "humming-kernels", "gemlite": "gemlite"}
NAMES = (DENSE, *OURS, TORCH_INT4, *GPU_PEERS)

_INT4_GROUP = 128


class NoCounterpart(ValueError):
    """A peer has no kernel for this case."""


@dataclass(frozen=True)
class Contender:
    name: str
    format: LayerFormat | None  # None where it has one format of its own
    weight_bytes: int
    new_copy: Callable[[], Layer]  # a layer with its weights at a new address
    expected: Layer | None = None  # ours have a reference; others must agree with their eager call


class RandomWeight:
    """A packed weight with a scale of its own for every row and group, and its float32 product."""

    def __init__(self, shape: Shape, format: LayerFormat, device: torch.device) -> None:
        trits = _random_trits((format.bases, *shape), device)
        scales = torch.rand(scales_shape(format.bases, shape, format.group_size), device=device)
        scales = ((scales + 0.5) / 64).half()
        self.format = format
        self.packed = PackedTensor.from_ternary(trits, scales, format.group_size)
        # Not by unpacking, so that the reference shares no mistake with the fallback.
        width = shape.in_features if isinstance(format.group_size, str) else format.group_size
        self._dense = torch.zeros(shape, dtype=torch.float32, device=device)
        for base, scale in zip(trits, scales, strict=True):
            self._dense += base * scale.repeat_interleave(width, dim=1)[:, : shape.in_features]

    def product(self, x: torch.Tensor) -> torch.Tensor:
        if self.format.activations == "float":
            return x.float() @ self._dense.T
        values, factor = fallback.quantize(x)
        return values @ self._dense.T / factor


def ours(weight: RandomWeight, backend: BackendChoice) -> Contender:
    def new_copy() -> Layer:
        return BitLinear(copy.deepcopy(weight.packed), None, weight.format.activations, backend)

    return Contender(backend, weight.format, weight.packed.nbytes, new_copy, weight.product)


def dense(shape: Shape, dtype: torch.dtype, device: torch.device) -> Contender:
    layer = nn.Linear(shape.in_features, shape.out_features, False, device, dtype)
    return Contender(DENSE, None, layer.weight.nbytes, partial(copy.deepcopy, layer))


def torch_int4(shape: Shape, dtype: torch.dtype, device: torch.device) -> Contender:
    out_features, in_features = shape
    if out_features % 16 or in_features % _INT4_GROUP:
        raise NoCounterpart(f"it needs multiples of 16 outputs and {_INT4_GROUP} inputs")
    if device.type == "cuda":
        pairs = torch.randint(256, (out_features, in_features // 2), device=device).to(torch.uint8)
        codes, multiply = torch._convert_weight_to_int4pack(pairs, 8), torch._weight_int4pack_mm
    else:
        values = torch.randint(16, shape, dtype=torch.int32)
        codes = torch._convert_weight_to_int4pack_for_cpu(values, 1)
        multiply = torch._weight_int4pack_mm_for_cpu
    scales = torch.rand(in_features // _INT4_GROUP, out_features, 2, device=device).to(dtype) / 64

    def new_copy() -> Layer:
        own_codes, own_scales = codes.clone(), scales.clone()
        return lambda x: multiply(x, own_codes, _INT4_GROUP, own_scales)

    return Contender(TORCH_INT4, None, codes.nbytes + scales.nbytes, new_copy)


def humming(
    shape: Shape, format: LayerFormat, dtype: torch.dtype, device: torch.device
) -> Contender:
    """Humming's integer format with as many bits as the bases have."""
    from humming.layer import HummingLayer

    bits = 2 * format.bases
    weights = {"dtype": f"int{bits}"} | ({"group_size": _INT4_GROUP} if bits == 4 else {})
    inputs = {"dtype": "int8"} if format.activations == "int8" else {}
    values = _random_trits(shape, device).to(dtype)

    def new_copy() -> Layer:
        layer = HummingLayer(
            *shape, weight_config=dict(weights), input_config=dict(inputs), torch_dtype=dtype
        ).to(device)
        layer.load_from_unquantized(values.clone())
        layer.transform()
        return layer

    return Contender("humming", format, shape.weights * bits // 8, new_copy)


def gemlite(
    shape: Shape, format: LayerFormat, dtype: torch.dtype, device: torch.device
) -> Contender:
    if format.bases > 1 or format.group_size != "row":
        raise NoCounterpart("its ternary kernels have one base and no groups")
    from gemlite import helper

    convert = helper.A8W158_INT_dynamic if format.activations == "int8" else helper.A16W158_INT
    values = _random_trits(shape, device).to(dtype)

    def new_copy() -> Layer:
        with device:  # one helper makes its scales on the default device
            return convert(dtype=dtype).from_weights(values.clone(), torch.tensor(0.02))

    return Contender("gemlite", format, shape.weights // 4, new_copy)


def missing_peer(name: str, device: torch.device) -> str | None:
    """Why a GPU peer cannot take part, if it cannot."""
    if device.type != "cuda":
        return "it needs a CUDA device"
    if importlib.util.find_spec(name) is None:
        return f"it is not installed (pip install {GPU_PEERS[name]})"
    return None


def _random_trits(shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
    return torch.randint(-1, 2, tuple(shape), dtype=torch.int8, device=device)
