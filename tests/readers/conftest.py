import warnings

import pytest

from bitlinear.backends import dispatch, optional, registry


@pytest.fixture(autouse=True)
def plain_torch(monkeypatch):
    """These tests are about the weights, and the CPU's kernels would compile for every shape."""
    monkeypatch.delitem(registry.FUSED_BACKENDS, "cpu")
    monkeypatch.setattr(registry, "_verdicts", {})
    monkeypatch.setattr(dispatch, "_routes", {})
    monkeypatch.setattr(optional, "_routes", {})
    monkeypatch.setattr(dispatch, "_warned", set())
    warnings.filterwarnings("ignore", "bitlinear.* is using")
