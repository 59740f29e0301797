import pytest

from bitlinear.backends import cpu
from bitlinear.backends.torch_decoder import TorchOps
from bitlinear.decoding import engine


@pytest.fixture(autouse=True)
def plain_torch(monkeypatch):
    """On the CPU these tests run on the reference operations. tests/cpu/ has the backend's own."""
    monkeypatch.setattr(cpu, "decoder_ops", TorchOps)


@pytest.fixture
def small_chunks(monkeypatch):
    """A GPU then compiles two widths, not six, and short prompts take several chunks."""
    monkeypatch.setattr(engine, "_MOST_CAPTURED_ROWS", 64)
    monkeypatch.setattr(engine, "_CAPTURED_WIDTHS", 2)
