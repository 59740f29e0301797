import subprocess
import sys
import textwrap
import warnings
from pathlib import Path

import pytest
import torch
from reference import random_case

from bitlinear.backends import registry
from bitlinear.backends.base import BackendUnavailable
from bitlinear.backends.dispatch import FallbackWarning

pytestmark = pytest.mark.filterwarnings("error::bitlinear.backends.dispatch.FallbackWarning")

MISSING = BackendUnavailable("a library is missing", "install it")
FAULTS = [
    ({"fail_at": "check_device", "error": MISSING}, "library is missing. To repair: install it"),
    ({"fail_at": "prepare", "error": OSError("no compiler")}, "no compiler.*bitlinear doctor"),
    ({"fail_at": "launch", "error": RuntimeError("old driver")}, "old driver.*bitlinear doctor"),
    ({"spoil": lambda problem, out: out.zero_()}, "result is wrong"),
    ({"spoil": lambda problem, out: out[:, -1].fill_(torch.nan)}, "result is wrong"),
]


@pytest.mark.parametrize(("fault", "reason"), FAULTS)
def test_auto_warns_once_and_falls_back(fake_backend, fault, reason):
    fake_backend(**fault)
    with pytest.warns(FallbackWarning, match=reason) as caught:
        for case in (random_case(8, 64), random_case(8, 64), random_case(5, 70, 2)):
            x = case.input(2)
            case.check(x, case.layer()(x))
    assert len(caught) == 1


@pytest.mark.parametrize(("fault", "reason"), FAULTS)
def test_fused_raises_on_every_call(fake_backend, fault, reason):
    fake_backend(**fault)
    case = random_case(8, 64)
    for _ in range(2):
        with pytest.raises(BackendUnavailable, match=reason):
            case.layer("fused")(case.input(2))


def test_a_kernel_that_fails_after_the_self_test(fake_backend):
    backend, case = fake_backend(), random_case(8, 64)
    x = case.input(2)
    case.layer()(x)
    backend.fail_at, backend.error = "launch", MISSING
    with pytest.raises(BackendUnavailable):
        case.layer("fused")(x)
    for _ in range(2):
        with pytest.raises(FallbackWarning):
            case.layer()(x)
    with pytest.warns(FallbackWarning, match="library is missing"):
        case.check(x, case.layer()(x))


def test_only_auto_lets_the_backend_unpack(fake_backend):
    backend, case = fake_backend(), random_case(8, 64)
    layer, x = case.layer("fallback"), case.input(2)
    layer(x)
    assert backend.launches == 0
    for choice, may_unpack in (("fused", False), ("auto", True)):
        layer.backend = choice
        case.check(x, layer(x))
        assert backend.prepared[-1][1] is may_unpack


def test_construction_prepares_nothing_and_new_row_counts_reuse_the_product(fake_backend):
    backend, case = fake_backend(), random_case(8, 64)
    layers = [case.layer(), case.layer()]
    assert not backend.prepared
    for rows in (1, 2, 300):
        for layer in layers:
            layer(case.input(rows))
    assert len(backend.prepared) == 2  # the self-test and this shape


def test_a_device_without_a_kernel(fake_backend, monkeypatch):
    fake_backend()
    monkeypatch.delitem(registry.FUSED_BACKENDS, "cpu")
    case = random_case(8, 64)
    x = case.input(2)
    with pytest.warns(RuntimeWarning, match="slow .* no fused kernel for cpu") as said:
        for _ in range(2):
            case.check(x, case.layer()(x))
    assert len(said) == 1
    with pytest.raises(BackendUnavailable, match="no fused kernel for cpu"):
        case.layer("fused")(x)


def test_float64_falls_back_aloud(fake_backend):
    fake_backend()
    case = random_case(8, 64)
    x = case.input(2, dtype=torch.float64)
    with pytest.warns(FallbackWarning, match="float64"):
        case.check(x, case.layer()(x))


def test_running_out_of_memory_is_no_verdict(fake_backend):
    backend = fake_backend(fail_at="launch", error=torch.OutOfMemoryError("full"))
    case = random_case(8, 64)
    layer, x = case.layer("fused"), case.input(2)
    with pytest.raises(torch.OutOfMemoryError):
        layer(x)
    backend.fail_at = None
    case.check(x, layer(x))


@pytest.mark.parametrize(
    "setting",
    [
        lambda: torch.device("meta"),
        lambda: torch.autocast("cpu"),
        torch.inference_mode,
        lambda: torch.utils.flop_counter.FlopCounterMode(display=False),
    ],
)
def test_the_first_callers_settings_do_not_sway_the_self_test(fake_backend, setting):
    import torch.utils.flop_counter

    backend, case = fake_backend(), random_case(8, 64)
    x, random_state = case.input(2, dtype=torch.bfloat16), torch.get_rng_state()
    with setting(), warnings.catch_warnings(action="error"):
        y = case.layer("fused")(x)
    case.check(x, y)
    assert backend.launches == 2
    assert torch.equal(torch.get_rng_state(), random_state)


def test_first_call_during_an_import(tmp_path):
    """The backend imports the very module whose import is calling the layer."""
    source = """
        import sys
        from reference import FakeBackend, random_case
        from bitlinear.backends import registry

        sys.modules["fake"] = FakeBackend(spoil=lambda *_: __import__("calls_a_layer"))
        registry.FUSED_BACKENDS["cpu"] = "fake"
        case = random_case(8, 64)
        case.layer("fused")(case.input(1))
    """
    (tmp_path / "calls_a_layer.py").write_text(textwrap.dedent(source))
    tests = Path(__file__).parents[1]
    folders = [str(folder) for folder in (tmp_path, tests, tests.parent)]
    program = f"import sys; sys.path[:0] = {folders!r}; import calls_a_layer"
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
