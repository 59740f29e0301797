import json

import pytest
import torch

from bitlinear.backends import fallback
from bitlinear.backends.base import BackendUnavailable, Problem, Trial
from bitlinear.cli import main
from bitlinear.cli.commands import doctor as command


@pytest.fixture
def doctor(tmp_path, capsys):
    def run():
        status = main(["doctor", "--json", str(tmp_path / "doctor.json")])
        return status, capsys.readouterr().out, json.loads((tmp_path / "doctor.json").read_text())

    return run


@pytest.fixture
def no_gpu(monkeypatch, fake_backend):
    fake_backend()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.mark.gpu
def test_a_working_gpu(doctor, fake_backend):
    fake_backend("cpu")
    status, printed, report = doctor()
    assert status == 0, printed
    assert report["devices"][1]["backends"]["fused"]["ok"] and "NVRTC" in printed


def test_a_healthy_machine(doctor, no_gpu):
    status, printed, report = doctor()
    assert status == 0 and report["ok"] and "instructions: imaginary" in printed
    assert report["versions"]["torch"].startswith(torch.__version__)
    assert all(backend["ok"] for backend in report["devices"][0]["backends"].values())


@pytest.mark.parametrize(
    ("fault", "reason", "repair"),
    [
        (
            {"fail_at": "check_device", "error": BackendUnavailable("no library", "install it")},
            "no library",
            "install it",
        ),
        ({"fail_at": "launch", "error": OSError("old driver")}, "old driver", "reinstall"),
        ({"spoil": lambda _, out: len(out) > 1 and out.zero_()}, "200 rows", "reinstall"),
    ],
)
def test_a_broken_kernel_gets_a_reason_and_a_repair(
    doctor, no_gpu, fake_backend, fault, reason, repair
):
    fake_backend(**fault)
    status, printed, report = doctor()
    fused = report["devices"][0]["backends"]["fused"]
    assert status == 0 and not fused["ok"] and "NOT WORKING" in printed
    assert reason in fused["reason"] and repair in fused["repair"] and repair in printed


def test_a_broken_family_that_no_plain_call_reaches_is_named(doctor, no_gpu, fake_backend):
    problem = Problem(8, 64, 1, "row", "float", torch.bfloat16, torch.float16, None)
    fake_backend().trials = lambda device: [
        Trial("sound", problem, 2, lambda: fallback.prepare(problem)),
        Trial("idle", problem, 2, lambda: lambda *operands: None),
    ]
    fused = doctor()[2]["devices"][0]["backends"]["fused"]
    assert not fused["ok"] and "the kernel idle" in fused["reason"]


def test_a_broken_fallback_fails_the_command(doctor, no_gpu, monkeypatch):
    monkeypatch.setattr(fallback, "multiply", lambda *arguments: arguments[-1].zero_())
    status, _, report = doctor()
    assert status == 1 and not report["ok"]


def test_a_gpu_without_its_kernel_is_a_fault():
    backends = {"fused": command.BackendReport(ok=False), "fallback": command.BackendReport()}
    assert not command.DeviceReport("cuda:0", "", backends).ok


@pytest.mark.parametrize(("cuda", "hint"), [(None, "without CUDA"), ("13.0", "13.0 or newer")])
def test_a_driver_that_torch_cannot_use(doctor, no_gpu, monkeypatch, cuda, hint):
    monkeypatch.setattr(command.shutil, "which", lambda name: name)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    assert hint in doctor()[1]


def test_two_cupy_wheels_are_spotted_without_a_gpu(doctor, no_gpu, tmp_path, monkeypatch):
    for major in (12, 13):
        folder = tmp_path / f"cupy_cuda{major}x-14.0.dist-info"
        folder.mkdir()
        (folder / "METADATA").write_text(f"Name: cupy-cuda{major}x\nVersion: 14.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert "pip uninstall -y cupy-cuda12x cupy-cuda13x" in doctor()[1]
