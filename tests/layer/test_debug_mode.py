import logging
from collections import OrderedDict

import pytest
import torch
from layer_cases import BF16, ragged_case, square_case
from reference import DTYPES, random_case
from torch import nn

import bitlinear
from bitlinear import crosscheck
from bitlinear.backends import dispatch, registry
from bitlinear.backends.base import BackendUnavailable


def two_layers(device="cpu"):
    block = nn.Sequential(OrderedDict(down=random_case(24, 40, device=device).layer()))
    return nn.Sequential(OrderedDict(up=random_case(40, 64, device=device).layer(), block=block))


def spoil_down(problem, out):
    if problem.out_features == 24:
        out *= 1.1


@pytest.mark.parametrize("activations", ["float", "int8"])
def test_the_real_kernel_is_clean(device, activations):
    if device.type not in registry.FUSED_BACKENDS:
        pytest.skip(f"there is no fused kernel for {device.type}")
    case = ragged_case(device, activations)
    layer = case.layer("fused")
    with bitlinear.debug(every_call=True) as checks:
        for size in (0, 1e-6, 1, 1e4):
            layer(case.input(3, dtype=BF16) * size)
    assert [check.ok for check in checks] == [True] * 4


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["ieee", "tf32"])
def test_unpacked_float32_is_clean_with_any_matmul_setting(precision, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", precision)
    case = random_case(2560, 2560, 4, 64, device="cuda")
    x = case.input(2048, dtype=torch.float32)
    with bitlinear.debug() as checks:
        y = case.layer("auto")(x)
    assert [(check.ok, check.tolerance) for check in checks] == [(True, 2e-5)]
    assert not torch.equal(y, case.layer("fused")(x)), "the planner did not unpack this case"


def test_a_wrong_backend_is_caught_by_layer_name(fake_backend, device, caplog):
    fake_backend(device.type, spoil=spoil_down)
    model, x = two_layers(device), torch.randn(3, 64, device=device)
    with bitlinear.debug() as checks:
        y = model(x)
    assert [(check.name, check.ok) for check in checks] == [("up", True), ("block.down", False)]
    assert checks[1].relative_diff == pytest.approx(0.1, rel=1e-3)
    assert "block.down: MISMATCH" in caplog.text
    assert torch.equal(y, model(x)), "debug mode must return the fused result"


def test_names_survive_compilation_and_autograd(fake_backend):
    fake_backend(spoil=spoil_down)
    model = two_layers()
    for run in (model, torch.compile(model, fullgraph=True, backend="aot_eager")):
        with bitlinear.debug() as checks:
            run(torch.randn(3, 64, requires_grad=True))
        assert [check.name for check in checks] == ["up", "block.down"]


def test_what_a_check_records(fake_backend, monkeypatch, caplog):
    fake_backend(spoil=lambda problem, out: problem.out_features == 37 and out[-1, 0].add_(0.5))
    monkeypatch.setattr(crosscheck, "_SLICE_ELEMENTS", 500)
    case = ragged_case("cpu")
    x = case.input(2, 3)
    with bitlinear.debug() as checks, caplog.at_level(logging.INFO):
        y = case.layer()(x)
    (check,) = checks
    assert (check.shape, check.rows, check.dtype) == ((37, 201), 6, torch.float32)
    assert check.nonzero_share == pytest.approx(2 / 3, abs=0.02)
    assert check.fused_values == tuple(y[0, 0, :4].tolist())
    assert check.fallback_values == pytest.approx(case.expected(x)[0, 0, :4].tolist())
    assert check.max_diff == pytest.approx(0.5, rel=1e-4)
    assert check.mean_diff == pytest.approx(0.5 / y.numel(), rel=1e-3)
    assert str(check) in caplog.text


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "damage",
    [
        lambda out: out[-1].mul_(1.05),
        lambda out: out[-1, -1].add_(0.1),
        lambda out: out[0, 0].fill_(torch.nan),
        lambda out: out[0, 0].fill_(torch.inf),
    ],
    ids=["one row", "one output", "nan", "inf"],
)
def test_small_faults_do_not_hide_in_a_large_result(fake_backend, dtype, damage):
    backend, case = fake_backend(), random_case(4096, 64)
    layer, x = case.layer(), case.input(50, dtype=dtype)
    with bitlinear.debug(every_call=True) as checks:
        layer(x)
        backend.spoil = lambda problem, out: damage(out)
        layer(x)
    assert [check.ok for check in checks] == [True, False]


def test_each_layer_is_checked_once_even_if_they_share_a_weight(fake_backend):
    fake_backend()
    case = square_case("cpu")
    model, x = nn.Sequential(case.layer(), case.layer("fallback")), case.input(1)
    with bitlinear.debug() as once, bitlinear.debug(every_call=True) as always:
        model(x), model(x)
    model(x)
    assert [check.name for check in once] == ["0", "1"]
    assert len(always) == 4 and not dispatch.observers


def test_it_can_raise(fake_backend):
    fake_backend(spoil=spoil_down)
    model = two_layers()
    with bitlinear.debug(raise_on_mismatch=True):
        for _ in range(2):
            with pytest.raises(crosscheck.MismatchError, match=r"block\.down"):
                model(torch.randn(3, 64))


def test_it_says_when_there_is_no_fused_path(fake_backend):
    fake_backend(fail_at="check_device", error=BackendUnavailable("no library", "install it"))
    case = ragged_case("cpu")
    with bitlinear.debug() as checks, pytest.warns(match="no fused path.*no library") as caught:
        for _ in range(2):
            case.layer("fallback")(case.input(3))
    assert not checks and len(caught) == 1


@pytest.fixture
def set_debug_variable(monkeypatch):
    yield lambda value: monkeypatch.setenv("BITLINEAR_DEBUG", value)
    monkeypatch.delenv("BITLINEAR_DEBUG")
    crosscheck.follow_environment()
    crosscheck.logger.setLevel(logging.NOTSET)


@pytest.mark.parametrize(("value", "lines"), [("0", 0), ("1", 2), ("True", 2), ("every, raise", 4)])
def test_the_environment_variable(fake_backend, set_debug_variable, caplog, value, lines):
    fake_backend()
    set_debug_variable(value)
    model = two_layers()
    for _ in range(2):
        model(torch.randn(3, 64))
        two_layers()  # building more layers must not make it forget the checked ones
    assert caplog.text.count(": ok |") == lines


def test_a_misspelt_variable_is_refused(set_debug_variable):
    set_debug_variable("rase")
    with pytest.raises(ValueError, match="BITLINEAR_DEBUG"):
        two_layers()
