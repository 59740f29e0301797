import pytest

from bitlinear.backends import cpu
from bitlinear.backends.torch_decoder import TorchOps


@pytest.fixture(autouse=True)
def plain_torch(monkeypatch):
    """On the CPU these tests run on the reference operations. tests/cpu/ has the backend's own."""
    monkeypatch.setattr(cpu, "decoder_ops", TorchOps)
