import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import bitlinear
from bitlinear.backends.base import BackendUnavailable
from bitlinear.benchmark import contenders, runner
from bitlinear.benchmark.results import Machine
from bitlinear.benchmark.timing import InvalidMeasurement, Timing
from bitlinear.benchmark.workloads import LayerFormat, Shape

SMALL, LARGE = Shape(32, 128), Shape(64, 256)
DTYPES = [torch.float32, torch.bfloat16]
MACHINE = Machine("cpu", "imaginary", "2", 1, 4096, gb_per_s=10, tflop_per_s=1)


class ScriptedClock:
    """Dense float32 wins at one row and bfloat16 past it. Others take 10 or 40 us by shape."""

    device, cache_bytes = torch.device("cpu"), 4096
    bandwidth_margin = compute_margin = 2

    def __init__(self, low_bit_scale=1, spoil=lambda output: output, busy=False):
        self.low_bit_scale, self.spoil, self.busy, self.timed = low_bit_scale, spoil, busy, []

    def measure(self, layers, x):
        self.timed.append(layers)
        if isinstance(layers[0], nn.Linear):
            return Timing(80e-6 if (x.dtype == DTYPES[0]) == (len(x) == 1) else 1e-3, layers[-1](x))
        seconds = (10e-6 if x.shape[1] == 128 else 40e-6) * self.low_bit_scale
        return Timing(seconds, self.spoil(layers[-1](x)), self.busy)

    def host_seconds(self, layer, x):
        return 10e-6 if isinstance(layer, nn.Linear) else 12e-6


@pytest.fixture(autouse=True)
def imaginary_machine(monkeypatch, fake_backend):
    fake_backend()
    monkeypatch.setattr(runner, "measure_machine", lambda *_: MACHINE)


def run(clock=None, names=("auto",), formats=("b1",), shapes=None):
    formats = [LayerFormat.parse(text) for text in formats]
    bench = runner.Runner(clock or ScriptedClock(), formats, [4, 1], DTYPES, names)
    return bench.run(shapes or {SMALL: 3, LARGE: 1}, "a model")


def test_figures_are_against_the_faster_dense_layer_and_use_its_dtype():
    results = run(formats=("b1-int8", "b2g128"))
    ours = [m for m in results.measurements if m.contender == "auto"]
    assert len(ours) == 8
    assert {(m.rows, m.dtype) for m in ours} == {(1, "float32"), (4, "bfloat16")}
    assert (ours[0].microseconds, ours[0].speedup) == pytest.approx((10, 8))
    assert ours[0].gb_per_s == pytest.approx((32 * 32 + 32 * 2) / 10e3)
    assert ours[1].tflop_per_s == pytest.approx(2 * 4 * 32 * 128 / 10e6)
    assert len(results.speedups()) == 4
    for speedup in results.speedups():
        assert speedup.geometric_mean == pytest.approx((8 * 2) ** 0.5)
        assert speedup.whole_model == pytest.approx(4 * 80 / (3 * 10 + 40))
    assert results.summary().splitlines()[-1].split() == ["b2g128", "auto", "12.0", "1.20"]


def test_copies_are_distinct_and_exceed_the_cache_three_times():
    clock = ScriptedClock()
    results = run(clock)
    for layers in clock.timed:
        tensors = {t.data_ptr(): t.nbytes for one in layers for t in one.state_dict().values()}
        assert len(layers) >= 2 and sum(tensors.values()) >= 3 * clock.cache_bytes
    assert not any(m.in_cache for m in results.measurements)


def test_doubtful_figures_are_marked(monkeypatch):
    monkeypatch.setattr(runner, "_MAX_COPIES", 2)
    results = run(ScriptedClock(busy=True), shapes={SMALL: 1})
    assert str(results.measurements[-1]).endswith("in cache  busy")
    assert "2 of 6 figures were taken while other programs" in results.summary()


def test_a_wrong_kernel_is_never_timed(fake_backend):
    fake_backend(spoil=lambda problem, out: len(out) == 4 and out[-1].mul_(1.05))
    clock = ScriptedClock()
    with pytest.raises(InvalidMeasurement, match="auto b1 on 32x128 with 4 rows gave a wrong"):
        run(clock)
    assert len(clock.timed) == 4 + 1  # the dense layers, and ours at one row


@pytest.mark.parametrize("spoil", [torch.zeros_like, lambda output: output * torch.nan])
def test_the_output_of_the_timed_run_is_checked(spoil):
    with pytest.raises(InvalidMeasurement, match="the timed run of auto"):
        run(ScriptedClock(spoil=spoil))


def test_impossible_times_are_refused(monkeypatch):
    with pytest.raises(InvalidMeasurement, match=r"cannot have taken 0\.01 us.*GB/s"):
        run(ScriptedClock(low_bit_scale=1e-3))
    monkeypatch.setattr(runner, "_MAX_COPIES", 2)
    with pytest.raises(InvalidMeasurement, match="TFLOP/s"):
        run(ScriptedClock(low_bit_scale=1e-4))


def test_a_limit_taken_at_a_bad_moment_is_measured_again(monkeypatch):
    machines = iter([Machine("cpu", "imaginary", "2", 1, 4096, 1e-3, 1), MACHINE])
    monkeypatch.setattr(runner, "measure_machine", lambda *_: next(machines))
    assert run().machine == MACHINE


def test_debug_mode_is_not_timed():
    with bitlinear.debug(), pytest.raises(RuntimeError, match="BITLINEAR_DEBUG"):
        run()


@pytest.mark.filterwarnings("ignore::bitlinear.backends.dispatch.FallbackWarning")
def test_what_cannot_run_is_noted_or_refused_if_asked_for(fake_backend):
    fake_backend(fail_at="check_device", error=BackendUnavailable("no library", "install it"))
    results = run(names=None, shapes={SMALL: 1, Shape(8, 70): 1})
    assert [note.partition(":")[0] for note in results.notes] == [
        "fused was left out",
        "torch-int4 on 8x70 was left out",
    ]
    assert "torch-int4" in {m.contender for m in results.measurements}
    assert {speedup.contender for speedup in results.speedups()} == {"auto", "fallback"}
    for name, reason in (("fused", "no library"), ("humming", "needs a CUDA device")):
        with pytest.raises(ValueError, match=reason):
            run(names=[name])


def test_peers_get_the_matching_format_and_may_fail(monkeypatch):
    built = set()

    class HummingLayer(nn.Module):
        def __init__(self, out_features, in_features, weight_config, input_config, torch_dtype):
            super().__init__()
            if weight_config["dtype"] == "int8":
                raise KeyError("no such kernel")
            built.add((*weight_config.values(), *input_config.values()))

        def load_from_unquantized(self, weight):
            self.forward = lambda x: x @ weight.T

        def transform(self):
            pass

    def converter(dtype):
        return SimpleNamespace(from_weights=lambda weight, scale: lambda x: x @ weight.T * scale)

    helper = SimpleNamespace(A16W158_INT=converter, A8W158_INT_dynamic=converter)
    monkeypatch.setitem(sys.modules, "humming.layer", SimpleNamespace(HummingLayer=HummingLayer))
    monkeypatch.setitem(sys.modules, "gemlite", SimpleNamespace(helper=helper))
    monkeypatch.setattr(contenders, "missing_peer", lambda *_: None)
    results = run(names=["humming", "gemlite"], formats=["b1-int8", "b2g128", "b4"])
    assert built == {("int2", "int8"), ("int4", 128)}
    assert {(speedup.contender, speedup.format) for speedup in results.speedups()} == {
        ("humming", "b1-int8"),
        ("humming", "b2g128"),
        ("gemlite", "b1-int8"),
    }
    assert "humming for b4 failed: KeyError: 'no such kernel'" in results.notes
