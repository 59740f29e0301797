"""What a broken installation is told, and launching on a GPU that is not the current one."""

import contextlib
import importlib
import re
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from bitlinear.backends.base import BackendUnavailable
from bitlinear.backends.cuda import compiler, installation
from bitlinear.backends.cuda.interface import Kernel


@pytest.fixture
def healthy(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(installation, "_cupy_wheels", lambda: {"cupy-cuda13x": "14.0"})
    monkeypatch.setattr(compiler, "supported_capabilities", lambda: [(8, 0), (9, 0)])
    monkeypatch.setattr(compiler, "nvrtc_version", lambda: "13.0")
    for name in ("cupy", "cuda.bindings.driver"):
        monkeypatch.setitem(sys.modules, name, mock.MagicMock())
    installation.check_device(torch.device("cuda", 0))
    return monkeypatch


def no_library():
    raise OSError("libnvrtc.so not found")


@pytest.mark.parametrize(
    ("owner", "name", "value", "message"),
    [
        (torch.version, "cuda", None, "built for CUDA 12 or 13"),
        (torch.version, "cuda", "12.8", "torch uses CUDA 12.*pip install cupy-cuda12x"),
        (torch.cuda, "get_device_capability", lambda device: (7, 5), "this GPU is sm_75"),
        (torch.cuda, "get_device_capability", lambda device: (12, 0), "older than this GPU"),
        (compiler, "supported_capabilities", no_library, "libnvrtc.*nvidia-cuda-nvrtc"),
        (
            installation,
            "_cupy_wheels",
            lambda: {"cupy-cuda12x": "14.0", "cupy-cuda13x": "14.0"},
            "overwrite each other.*pip uninstall -y cupy-cuda12x cupy-cuda13x",
        ),
    ],
)
def test_each_fault_names_its_cause_and_repair(healthy, owner, name, value, message):
    healthy.setattr(owner, name, value)
    with pytest.raises(BackendUnavailable, match=message):
        installation.check_device(torch.device("cuda", 0))


def test_missing_cupy(healthy):
    healthy.setitem(sys.modules, "cupy", None)
    with pytest.raises(BackendUnavailable, match=r"CuPy cannot be imported.*cupy-cuda13x"):
        installation.check_device(torch.device("cuda", 0))


@pytest.fixture
def runtime(monkeypatch):
    """The module on a mock of the driver, with GPU 0 current."""
    driver = mock.MagicMock()
    ok = driver.CUresult.CUDA_SUCCESS
    driver.cuDeviceGet = lambda index: (ok, index)
    driver.cuDevicePrimaryCtxRetain = lambda device: (ok, f"context {device}")
    driver.cuFuncSetAttribute.return_value = (ok,)
    driver.cuCtxPushCurrent.return_value = driver.cuLaunchKernelEx.return_value = (ok,)
    fakes = {"cupy": mock.MagicMock(), "cuda.bindings": SimpleNamespace(driver=driver)}
    spec = importlib.util.find_spec("bitlinear.backends.cuda.runtime")
    runtime = importlib.util.module_from_spec(spec)
    with mock.patch.dict(sys.modules, fakes):
        spec.loader.exec_module(runtime)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: 0, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda i: 100 + i, raising=False)
    return runtime


def test_launch_uses_the_context_and_stream_of_the_layers_gpu(runtime):
    kernel = Kernel("kernel", "", 32, 0, "Q")
    runtime.Launcher(1, kernel, "handle", False, runtime.ExclusiveSm())(7, 1234)

    calls = [call for call in runtime.driver.mock_calls if call[0].startswith("cu")]
    assert [call[0] for call in calls] == [
        "cuCtxPushCurrent",
        "cuLaunchKernelEx",
        "cuCtxPopCurrent",
    ]
    assert calls[0].args == ("context 1",)
    assert (calls[1].args[0].hStream, calls[1].args[0].gridDimX) == (101, 7)


def load_on_gpu_1(runtime, monkeypatch, path):
    path.write_bytes(b"cubin")
    properties = SimpleNamespace(
        major=8, minor=0, multi_processor_count=108, shared_memory_per_block_optin=163 << 10
    )
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: properties)
    monkeypatch.setattr(compiler, "cubin_file", lambda *_: contextlib.nullcontext(path))
    runtime.driver.attach_mock(runtime.cupy.RawModule, "cupy_RawModule")
    runtime.Gpu(1).load(Kernel("kernel", "", 32, 0, "Q"))


def test_loading_touches_only_the_context_of_the_layers_gpu(runtime, monkeypatch, tmp_path):
    load_on_gpu_1(runtime, monkeypatch, tmp_path / "kernel.cubin")
    calls = [call for call in runtime.driver.mock_calls if re.fullmatch(r"cu\w+", call[0])]
    names = ["cuCtxPushCurrent", "cupy_RawModule", "cuFuncSetAttribute", "cuCtxPopCurrent"]
    assert [call[0] for call in calls] == names and calls[0].args == ("context 1",)
    runtime.cupy.cuda.Device.assert_not_called()


def test_the_driver_never_sees_a_path_that_is_not_ascii(runtime, monkeypatch, tmp_path):
    load_on_gpu_1(runtime, monkeypatch, tmp_path / "Zoë 日本.cubin")
    runtime.cupy.RawModule.assert_not_called()
    runtime.cupy.cuda.Module().load.assert_called_once_with(b"cubin")


def test_only_launches_that_fit_claim_an_sm_for_each_block(runtime):
    kernel = Kernel("kernel", "", 32, 500, "Q")
    launch = runtime.Launcher(0, kernel, "handle", False, runtime.ExclusiveSm(110, 120_000))
    for blocks, shared_bytes in ((110, 120_000), (115, 500), (5, 120_000)):
        launch(blocks, 1234)
        assert runtime.driver.cuLaunchKernelEx.call_args.args[0].sharedMemBytes == shared_bytes
