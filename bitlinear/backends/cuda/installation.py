"""Whether the libraries that the CUDA backend needs are in order, and how to repair them."""

import importlib
from importlib import metadata

import torch

from bitlinear.backends.base import BackendUnavailable
from bitlinear.backends.cuda import compiler

_OLDEST_CAPABILITY = (8, 0)
_CUPY_WHEELS = ("cupy", "cupy-cuda11x", "cupy-cuda12x", "cupy-cuda13x")
_PACKAGES = {
    "12": 'cupy-cuda12x "cuda-bindings<13" nvidia-cuda-nvrtc-cu12',
    "13": 'cupy-cuda13x "cuda-bindings>=13,<14" "nvidia-cuda-nvrtc>=13,<14"',
}


def check_device(device: torch.device) -> None:
    major = (torch.version.cuda or "").split(".")[0]
    if major not in _PACKAGES:
        raise BackendUnavailable(
            f"the fused kernel needs torch built for CUDA 12 or 13, not torch {torch.__version__}",
            "install such a build of torch, on an NVIDIA GPU",
        )
    capability = torch.cuda.get_device_capability(device)
    target = compiler.architecture(capability)
    if capability < _OLDEST_CAPABILITY:
        raise BackendUnavailable(
            f"the fused kernel needs sm_80 or newer, and this GPU is {target}",
            'use an Ampere or newer GPU, or backend="fallback"',
        )
    install = f"pip install {_PACKAGES[major]}"
    wheels = _cupy_wheels()
    if len(wheels) > 1 or set(wheels) - {"cupy", f"cupy-cuda{major}x"}:
        clash = "they overwrite each other" if len(wheels) > 1 else f"torch uses CUDA {major}"
        raise BackendUnavailable(
            f"found {' and '.join(wheels)}, but {clash}",
            f"pip uninstall -y {' '.join(wheels)} && {install}",
        )
    for library, module in (("CuPy", "cupy"), ("cuda-bindings", "cuda.bindings.driver")):
        try:
            importlib.import_module(module)
        except Exception as error:
            raise BackendUnavailable(f"{library} cannot be imported ({error})", install) from error
    try:
        supported = compiler.supported_capabilities()
    except Exception as error:
        raise BackendUnavailable(f"NVRTC cannot be loaded ({error})", install) from error
    if capability not in supported:
        raise BackendUnavailable(
            f"NVRTC {compiler.nvrtc_version()} is older than this GPU ({target})",
            f"pip install --upgrade {_PACKAGES[major]}",
        )


def describe(device: torch.device) -> dict[str, str]:
    capability = torch.cuda.get_device_capability(device)
    return {
        "CuPy": ", ".join(f"{name} {version}" for name, version in _cupy_wheels().items()),
        "NVRTC": compiler.nvrtc_version(),
        "target": compiler.architecture(capability),
        "kernel cache": str(compiler.cache_folder()),
    }


def _cupy_wheels() -> dict[str, str]:
    return {
        name: wheel.version for name in _CUPY_WHEELS for wheel in metadata.distributions(name=name)
    }
