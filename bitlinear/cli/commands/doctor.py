"""Show versions and devices, test each backend, and say how to repair those that fail."""

import argparse
import importlib
import platform
import re
import shutil
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from importlib import metadata

import torch

from bitlinear.backends import registry
from bitlinear.backends.base import BackendChoice, BackendUnavailable, Trial
from bitlinear.benchmark.contenders import RandomWeight
from bitlinear.benchmark.timing import processor_name
from bitlinear.benchmark.workloads import LayerFormat, Shape
from bitlinear.cli.output import add_json_option, write_json
from bitlinear.crosscheck import TOLERANCES
from bitlinear.layer import BitLinear

_PACKAGES = ("bitlinear-fused", "torch", "numpy", "safetensors")
_OPTIONAL_PACKAGES = {
    "transformers": "opens and runs Hugging Face models",
    "accelerate": "loads models straight onto devices",
    "numba": "compiles the CPU kernels",
    "matplotlib": "draws plots",
}
# Few rows and many use different kernels.
_TRIAL_SHAPE = Shape(96, 576)
_TRIALS = ((LayerFormat(1, "row", "int8"), 1), (LayerFormat(3, 64, "float"), 200))


@dataclass
class BackendReport:
    ok: bool = True
    reason: str | None = None
    repair: str | None = None
    details: dict[str, str] = field(default_factory=dict)


@dataclass
class DeviceReport:
    device: str
    name: str
    backends: dict[str, BackendReport]

    @property
    def ok(self) -> bool:
        """Only on an NVIDIA GPU is the want of a fused kernel a fault and not just advice."""
        needed = ("fallback", "fused") if self.device.startswith("cuda") else ("fallback",)
        return all(self.backends[choice].ok for choice in needed)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_json_option(parser)


def run(args: argparse.Namespace) -> int:
    versions, notes = _versions(), [] if torch.cuda.is_available() else _without_gpu()
    for package, version in versions.items():
        absent = f"not installed; it {_OPTIONAL_PACKAGES.get(package, 'runs from a checkout')}"
        hint = f" (pip install {package})" * (package in _OPTIONAL_PACKAGES)
        print(f"{package:<17}{version or absent + hint}")
    devices = []
    for device, name in _devices().items():
        print(f"\n{device}: {name}", flush=True)
        backends = {"fused": _examine_fused(device), "fallback": _examine(device, "fallback")}
        devices.append(DeviceReport(str(device), name, backends))
        for choice, report in backends.items():
            print(_describe(choice, report))
    for note in notes:
        print(f"\nnote: {note}")
    ok = all(report.ok for report in devices)
    write_json(
        args.json,
        {"ok": ok, "versions": versions, "devices": [*map(asdict, devices)], "notes": notes},
    )
    return 0 if ok else 1


def _versions() -> dict[str, str | None]:
    versions: dict[str, str | None] = {
        "python": platform.python_version(),
        "system": platform.platform(),
    }
    for package in (*_PACKAGES, *_OPTIONAL_PACKAGES):
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            versions[package] = None
    cuda = f", built for CUDA {torch.version.cuda}" if torch.version.cuda else ""
    return versions | {"torch": f"{torch.__version__}{cuda}"}


def _without_gpu() -> list[str]:
    """What can be said of CUDA where its backend cannot be tried, as when an image is built."""
    if shutil.which("nvidia-smi") is None:
        notes = ["torch sees no CUDA device, so the CUDA kernels were not tested"]
    elif torch.version.cuda is None:
        notes = [
            "there is an NVIDIA driver, but this torch was built without CUDA. "
            "To repair: install a CUDA build of torch"
        ]
    else:
        notes = [
            "there is an NVIDIA driver, but torch sees no CUDA device. To repair: check "
            f"CUDA_VISIBLE_DEVICES, and that nvidia-smi shows CUDA {torch.version.cuda} or newer"
        ]
    names = {wheel.name for wheel in metadata.distributions()}
    wheels = sorted(name for name in names if re.fullmatch(r"cupy([-_]cuda\w+)?", name or ""))
    if len(wheels) > 1:
        notes.append(
            f"{' and '.join(wheels)} overwrite each other. To repair: pip uninstall -y "
            f"{' '.join(wheels)}, then install the one that matches torch's CUDA"
        )
    return notes


def _devices() -> dict[torch.device, str]:
    devices = {torch.device("cpu"): processor_name()}
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        gpu = torch.cuda.get_device_properties(index)
        name = f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"
        devices[torch.device("cuda", index)] = name
    if torch.backends.mps.is_available():
        devices[torch.device("mps", 0)] = "Apple GPU"
    return devices


def _examine_fused(device: torch.device) -> BackendReport:
    report = _examine(device, "fused")
    if device.type in registry.FUSED_BACKENDS:
        # Also after a failure, when the versions matter most but may not be readable.
        described = _attempt(lambda: report.details.update(_backend_details(device)))
        if report.ok and not described.ok:
            report.details["details"] = f"unreadable: {described.reason}"
    return report


def _backend_details(device: torch.device) -> dict[str, str]:
    return importlib.import_module(registry.FUSED_BACKENDS[device.type]).describe(device)


def _examine(device: torch.device, choice: BackendChoice) -> BackendReport:
    return _attempt(lambda: _run_trials(device, choice))


def _attempt(step: Callable[[], None]) -> BackendReport:
    """Whatever a broken installation raises is the finding, not a reason to stop."""
    try:
        step()
    except BackendUnavailable as error:
        return BackendReport(False, error.reason, error.repair)
    except torch.OutOfMemoryError:
        return BackendReport(False, "the device is out of memory", "free some of its memory")
    except Exception as error:
        repair = "reinstall torch and bitlinear; if it persists, report this output as a bug"
        return BackendReport(False, f"{type(error).__name__}: {error}", repair)
    return BackendReport()


def _run_trials(device: torch.device, choice: BackendChoice) -> None:
    """Compile, launch, and compare with a plain product on the CPU."""
    for format, rows in _TRIALS:
        weight = RandomWeight(_TRIAL_SHAPE, format, torch.device("cpu"))
        layer = BitLinear(weight.packed.to(device), None, format.activations, choice)
        x = torch.randn(rows, _TRIAL_SHAPE.in_features, dtype=torch.bfloat16)
        _compare(layer(x.to(device)), weight.product(x), f"{format} with {rows} rows")
    if choice == "fused" and hasattr(backend := registry.fused_backend(device), "trials"):
        for trial in backend.trials(device):
            _run_forced(trial, device)


def _run_forced(trial: Trial, device: torch.device) -> None:
    problem, rows = trial.problem, trial.rows
    weight = RandomWeight(Shape(*problem[:2]), LayerFormat(*problem[2:5]), torch.device("cpu"))
    packed, x = weight.packed.to(device), torch.randn(rows, problem.in_features).to(problem.dtype)
    out = torch.full((rows, problem.out_features), torch.nan, dtype=x.dtype, device=device)
    trial.prepare()(x.to(device), packed.data, packed.scales, None, out, rows)
    _compare(out, weight.product(x), f"the kernel {trial.family}")


def _compare(result: torch.Tensor, expected: torch.Tensor, name: str) -> None:
    error = float((result.cpu() - expected).norm() / expected.norm())
    if not error <= TOLERANCES[result.dtype]:
        raise ArithmeticError(f"{name} has a relative error of {error:.3g}")


def _describe(choice: str, report: BackendReport) -> str:
    lines = [f"  {choice:<10}{'ok' if report.ok else f'NOT WORKING: {report.reason}'}"]
    facts = report.details if report.ok else {"To repair": report.repair, **report.details}
    return "\n".join(lines + [f"{'':<12}{name}: {value}" for name, value in facts.items()])
