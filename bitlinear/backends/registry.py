"""Which fused backend serves a device, and whether it works there."""

import importlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from bitlinear.backends import fallback
from bitlinear.backends.base import BackendUnavailable, FusedBackend, NoBackend, Problem
from bitlinear.packing import PackedTensor

# Device type -> module that implements FusedBackend. Other devices use the fallback.
FUSED_BACKENDS: dict[str, str] = {
    "cpu": "bitlinear.backends.cpu",
    "cuda": "bitlinear.backends.cuda",
}

_verdicts: dict[torch.device, FusedBackend | BackendUnavailable] = {}


def fused_backend(device: torch.device) -> FusedBackend:
    """The device's backend, once it has compiled, launched and given a right answer there."""
    if device not in _verdicts:
        try:
            _verdicts[device] = _load(device)
        except BackendUnavailable as error:
            _verdicts[device] = error
    verdict = _verdicts[device]
    if isinstance(verdict, BackendUnavailable):
        raise type(verdict)(verdict.reason, verdict.repair) from verdict.__cause__
    return verdict


def _load(device: torch.device) -> FusedBackend:
    if device.type not in FUSED_BACKENDS:
        raise NoBackend(
            f"there is no fused kernel for {device.type} devices",
            f'move the layer to {" or ".join(FUSED_BACKENDS)}, or use backend="fallback"',
        )
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "bitlinear tests its kernels on first use, which cannot happen during CUDA graph "
            "capture: warm up by calling the layer once before the capture"
        )
    try:
        backend: FusedBackend = importlib.import_module(FUSED_BACKENDS[device.type])
        backend.check_device(device)
        with _neutral_settings(device):
            _self_test(backend, device)
    except (BackendUnavailable, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise BackendUnavailable(
            f"the {device.type} kernel failed its self-test ({type(error).__name__}: {error})",
            "reinstall the libraries that `bitlinear doctor` lists for this device",
        ) from error
    return backend


@contextmanager
def _neutral_settings(device: torch.device) -> Iterator[None]:
    """The verdict lasts for the process, so the first caller's torch settings must not sway it."""
    with ExitStack() as stack:
        stack.enter_context(torch._C.DisableTorchFunction())  # a default device, for one
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
            if sync_mode := torch.cuda.get_sync_debug_mode():
                stack.callback(torch.cuda.set_sync_debug_mode, sync_mode)
                torch.cuda.set_sync_debug_mode(0)
        yield


def _self_test(backend: FusedBackend, device: torch.device) -> None:
    rows, out_features, in_features = 1, 16, 256
    generator = torch.Generator().manual_seed(0)
    trits = torch.randint(-1, 2, (1, out_features, in_features), generator=generator)
    scales = torch.rand(1, out_features, 1, generator=generator, dtype=torch.float32) + 0.5
    x = torch.randn(rows, in_features, generator=generator, dtype=torch.float32).bfloat16()
    packed = PackedTensor.from_ternary(trits.to(torch.int8), scales)
    expected = torch.empty(rows, out_features, dtype=torch.float32)
    fallback.multiply(x, packed, None, False, expected)

    problem = Problem(out_features, in_features, 1, "row", "float", x.dtype, scales.dtype, None)
    packed, out = packed.to(device), torch.full_like(expected, torch.nan).to(device, x.dtype)
    product = backend.prepare(problem, device, False)
    product(x.to(device), packed.data, packed.scales, None, out, rows)
    error = float((out.cpu() - expected).norm() / expected.norm())
    if not error < 1e-2:
        raise ArithmeticError(f"its result is wrong, with a relative error of {error:.3g}")
