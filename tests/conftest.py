import os
import sys

import pytest
import torch
from hypothesis import settings
from reference import FakeBackend

from bitlinear.backends import dispatch, optional, registry

pytest_plugins = ["cpu_cases", "targets"]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        if os.environ.get("BITLINEAR_REQUIRE_GPU") == "1":
            pytest.fail("BITLINEAR_REQUIRE_GPU=1, but torch sees no CUDA device")
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device("cuda", 0) if request.param == "cuda" else torch.device("cpu")


@pytest.fixture
def fake_backend(monkeypatch):
    """Call it to put a FakeBackend in the place of a device type's real one for this test."""

    def install(device_type="cpu", **behaviour):
        backend = FakeBackend(**behaviour)
        name = f"fake_{device_type}_backend"
        monkeypatch.setitem(sys.modules, name, backend)
        monkeypatch.setitem(registry.FUSED_BACKENDS, device_type, name)
        monkeypatch.setattr(registry, "_verdicts", {})
        monkeypatch.setattr(dispatch, "_routes", {})
        monkeypatch.setattr(optional, "_routes", {})
        monkeypatch.setattr(dispatch, "_warned", set())
        return backend

    return install
