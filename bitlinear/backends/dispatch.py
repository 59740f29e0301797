"""Check a call, pick its backend and run it. This is the hot path of every forward."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch

from bitlinear.backends import fallback, registry
from bitlinear.backends.base import Activations, BackendChoice, BackendUnavailable, Problem, Product
from bitlinear.packing import FLOAT_DTYPES, GroupSize, check_layout


class Settings(NamedTuple):
    """What a layer knows that its tensors don't say."""

    in_features: int
    group_size: GroupSize
    activations: Activations
    backend: BackendChoice


class Route(NamedTuple):
    problem: Problem
    product: Product
    fused: bool


class FallbackWarning(RuntimeWarning):
    """`backend="auto"` could not use the fused kernel."""


# Called after each product with (route, x, codes, scales, bias, out). Debug mode listens here.
observers: list[Callable[..., None]] = []

_routes: dict[tuple[object, ...], Route] = {}
_warned: set[str] = set()


def linear(
    x: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    bias: torch.Tensor | None,
    settings: Settings,
) -> torch.Tensor:
    """`x @ W.T + bias`, outside autograd."""
    # Kernels take raw addresses, so the key holds all that was checked when the route was made.
    key = (
        settings,
        x.dtype,
        x.device,
        codes.shape,
        codes.dtype,
        codes.device,
        scales.shape,
        scales.dtype,
        scales.device,
        None if bias is None else (bias.shape, bias.dtype, bias.device),
    )
    route = _routes.get(key)
    if route is None:
        route = _routes[key] = _make_route(x, codes, scales, bias, settings)
    shape, in_features = x.shape, settings.in_features
    if not shape or shape[-1] != in_features:
        raise wrong_width(x, in_features)
    out_features = route.problem.out_features
    out = x.new_empty(*shape[:-1], out_features)  # torch parses a tuple more slowly
    size = x.numel()
    if not size or not out_features:
        return out.zero_() if bias is None else out.copy_(bias.detach())
    x, codes, scales = x.contiguous(), codes.contiguous(), scales.contiguous()
    if bias is not None:
        bias = bias.contiguous()
    try:
        route.product(x, codes, scales, bias, out, size // in_features)
    except BackendUnavailable as error:  # kernels are compiled as row counts first need them
        route = _routes[key] = _fall_back(route.problem, settings.backend, error)
        route.product(x, codes, scales, bias, out, size // in_features)
    for observer in observers:
        observer(route, x, codes, scales, bias, out)
    return out


def check_input(x: torch.Tensor, codes: torch.Tensor) -> None:
    if x.dtype not in (*FLOAT_DTYPES, torch.float64):
        raise TypeError(f"input must be float16, bfloat16, float32 or float64, got {x.dtype}")
    if x.device != codes.device:
        raise RuntimeError(f"input is on {x.device} but the layer is on {codes.device}")


def wrong_width(x: torch.Tensor, in_features: int) -> ValueError:
    return ValueError(
        f"expected input whose last dimension is in_features={in_features}, "
        f"got shape {tuple(x.shape)}"
    )


def fused_product(problem: Problem, device: torch.device, may_unpack: bool) -> Product:
    backend = registry.fused_backend(device)
    if problem.dtype not in FLOAT_DTYPES or problem.bias_dtype not in (*FLOAT_DTYPES, None):
        raise BackendUnavailable(
            "the fused kernel has no float64 path", "use float16, bfloat16 or float32"
        )
    return backend.prepare(problem, device, may_unpack)


def _make_route(
    x: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    bias: torch.Tensor | None,
    settings: Settings,
) -> Route:
    in_features, group_size, activations, choice = settings
    out_features = codes.shape[1] if codes.dim() == 3 else 0
    check_layout(codes, scales, (out_features, in_features), group_size)
    check_input(x, codes)
    if bias is not None and (bias.shape != (out_features,) or bias.device != codes.device):
        raise RuntimeError(
            f"bias must have shape ({out_features},) on {codes.device}, "
            f"got {tuple(bias.shape)} on {bias.device}"
        )
    bias_dtype = None if bias is None else bias.dtype
    problem = Problem(
        out_features,
        in_features,
        len(codes),
        group_size,
        activations,
        x.dtype,
        scales.dtype,
        bias_dtype,
    )
    if x.is_meta:
        return Route(problem, lambda *_: None, fused=False)
    wants_fused = choice == "fused" or (
        choice == "auto" and x.device.type in registry.FUSED_BACKENDS
    )
    if wants_fused and out_features and in_features:
        try:
            return Route(problem, fused_product(problem, x.device, choice == "auto"), fused=True)
        except BackendUnavailable as error:
            return _fall_back(problem, choice, error)
    return Route(problem, fallback.prepare(problem), fused=False)


def _fall_back(problem: Problem, choice: BackendChoice, error: BackendUnavailable) -> Route:
    if choice == "fused":
        raise error
    message = f"bitlinear is using the slow unpack + matmul fallback: {error}"
    if message not in _warned:
        warnings.warn(message, FallbackWarning, stacklevel=2)
        _warned.add(message)  # not before: where warnings are errors, each call must fail
    return Route(problem, fallback.prepare(problem), fused=False)
