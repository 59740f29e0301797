"""Fixtures that run kernels on the GPU, or on the emulator."""

import shutil

import pytest
import torch
from emulator import EmulatedGpu
from forced import Target


@pytest.fixture(scope="session")
def emulated(tmp_path_factory):
    if shutil.which("g++") is None:
        pytest.skip("the kernel emulator needs g++")
    return Target(EmulatedGpu(tmp_path_factory.mktemp("emulator")), torch.device("cpu"))


@pytest.fixture
def real():
    from bitlinear.backends.cuda.runtime import Gpu

    torch.zeros(1, device="cuda")
    return Target(Gpu(0), torch.device("cuda", 0))


@pytest.fixture(params=["emulated", pytest.param("real", marks=pytest.mark.gpu)])
def target(request):
    return request.getfixturevalue(request.param)
