"""Check a call, pick its backend and run it. This is the hot path of every forward."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch

from bitlinear.backends import fallback, registry
from bitlinear.backends.base import (
    Activations,
    BackendChoice,
    BackendUnavailable,
    FusedBackend,
    NoBackend,
    Problem,
    Product,
)
from bitlinear.int8 import packed_matrix
from bitlinear.packing import FLOAT_DTYPES, GroupSize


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
    backend = backend_for(device, problem.dtype, problem.bias_dtype)
    if not problem.int8_weights:
        return backend.prepare(problem, device, may_unpack)
    prepare = getattr(backend, "prepare_int8", None)
    return (prepare and prepare(problem, device)) or fallback.prepare(problem)


def backend_for(device: torch.device, *dtypes: torch.dtype | None) -> FusedBackend:
    backend = registry.fused_backend(device)
    if any(dtype not in (*FLOAT_DTYPES, None) for dtype in dtypes):
        raise BackendUnavailable(
            "the fused kernel has no float64 path", "use float16, bfloat16 or float32"
        )
    return backend


def problem_of(
    dtype: torch.dtype,
    codes: torch.Tensor,
    scales: torch.Tensor,
    bias: torch.Tensor | None,
    settings: Settings,
) -> Problem:
    """Refuses tensors that disagree with each other or with the settings."""
    in_features, group_size, activations, _ = settings
    packed = packed_matrix(codes, scales, in_features, group_size)
    out_features = packed.shape[0]
    if bias is not None and (bias.shape != (out_features,) or bias.device != codes.device):
        raise RuntimeError(
            f"bias must have shape ({out_features},) on {codes.device}, "
            f"got {tuple(bias.shape)} on {bias.device}"
        )
    bias_dtype = None if bias is None else bias.dtype
    layout = (out_features, in_features, packed.bases, group_size)
    return Problem(*layout, activations, dtype, scales.dtype, bias_dtype)


def report_fallback(choice: BackendChoice, error: BackendUnavailable) -> None:
    """Raise if the fused kernel was demanded, and else say once why it is not used."""
    if choice == "fused":
        raise error
    message = f"bitlinear is using the slow unpack + matmul fallback: {error}"
    if message not in _warned:
        # Programs turn FallbackWarning into an error to catch a broken installation.
        category = RuntimeWarning if isinstance(error, NoBackend) else FallbackWarning
        warnings.warn(message, category, stacklevel=2)
        _warned.add(message)  # not before: where warnings are errors, each call must fail


def _make_route(
    x: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    bias: torch.Tensor | None,
    settings: Settings,
) -> Route:
    problem, choice = problem_of(x.dtype, codes, scales, bias, settings), settings.backend
    check_input(x, codes)
    if x.is_meta:
        return Route(problem, lambda *_: None, fused=False)
    if choice != "fallback" and problem.out_features and problem.in_features:
        try:
            return Route(problem, fused_product(problem, x.device, choice == "auto"), fused=True)
        except BackendUnavailable as error:
            return _fall_back(problem, choice, error)
    return Route(problem, fallback.prepare(problem), fused=False)


def _fall_back(problem: Problem, choice: BackendChoice, error: BackendUnavailable) -> Route:
    report_fallback(choice, error)
    return Route(problem, fallback.prepare(problem), fused=False)
