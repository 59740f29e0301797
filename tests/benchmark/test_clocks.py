import contextlib
import itertools
from types import SimpleNamespace

import pytest
import torch

from bitlinear.benchmark import timing


class FakeCuda:
    """A device on which a launch takes 5 us, and whose graphs replay what was captured."""

    def __init__(self):
        self.milliseconds, self.capturing, self.graphs = 0.0, None, []

    def layer(self, factor, escapes_capture=False):
        def call(x):
            out = torch.zeros_like(x)

            def launch():
                self.milliseconds += 0.005
                torch.mul(x, factor, out=out)

            if self.capturing is None or escapes_capture:
                launch()
            else:
                self.capturing.append(launch)
            return out

        return call

    def CUDAGraph(self):
        launches = []
        self.graphs.append(launches)
        return SimpleNamespace(launches=launches, replay=lambda: [run() for run in launches])

    @contextlib.contextmanager
    def graph(self, graph, stream):
        self.capturing = graph.launches
        yield
        self.capturing = None

    def Event(self, enable_timing):
        event = SimpleNamespace(synchronize=lambda: None)
        event.record = lambda: setattr(event, "at", self.milliseconds)
        event.elapsed_time = lambda end: end.at - event.at
        return event

    def get_device_properties(self, device):
        return SimpleNamespace(name="imaginary", L2_cache_size=1 << 20)

    def device(self, *_):
        return contextlib.nullcontext()

    stream = Stream = synchronize = device


@pytest.fixture
def cuda(monkeypatch):
    fake = FakeCuda()
    stand_in = SimpleNamespace(cuda=fake, accelerator=fake, nan=torch.nan)
    monkeypatch.setattr(timing, "torch", stand_in)
    monkeypatch.setattr("bitlinear.timing.torch", stand_in)
    monkeypatch.setattr(timing.time, "perf_counter", lambda: fake.milliseconds / 1000)
    return fake


@pytest.mark.parametrize(("copies", "calls"), [(2, 16), (5, 20), (40, 40)])
def test_the_graph_holds_every_copy_and_gives_the_time_of_one_call(cuda, copies, calls):
    layers, x = [cuda.layer(index + 1) for index in range(copies)], torch.ones(3)
    clock = timing.GraphClock(torch.device("cuda"))
    result = clock.measure(layers, x)
    assert len(cuda.graphs[0]) == calls
    assert result.seconds == pytest.approx(5e-6)
    assert torch.equal(result.output, x * copies)
    assert clock.host_seconds(layers[0], x) == pytest.approx(5e-6)


def test_launches_that_escape_the_graph_leave_nan(cuda):
    layers = [cuda.layer(2, escapes_capture=True)]
    assert (
        timing.GraphClock(torch.device("cuda")).measure(layers, torch.ones(3)).output.isnan().all()
    )


@pytest.mark.parametrize(("cost", "calls"), [(0.007, 43), (0.1, 9), (1.5, 2)])
def test_the_cpu_clock_rotates_copies_within_its_budget(monkeypatch, cost, calls):
    order = []
    monkeypatch.setattr(timing.time, "perf_counter", lambda: cost * len(order))
    layers = [lambda x, index=index: order.append(index) for index in range(3)]
    assert timing.WallClock().measure(layers, None).seconds == pytest.approx(cost)
    assert order == [2] + [index % 3 for index in range(calls)]


@pytest.mark.parametrize(("waited", "busy"), [(0, False), (100, True)])
def test_the_cpu_clock_notices_other_programs(monkeypatch, waited, busy):
    monkeypatch.setattr(timing, "seconds_waited_for_a_core", itertools.count(7, waited).__next__)
    monkeypatch.setattr(timing.WallClock, "_MIN_SECONDS", 0.0)
    assert timing.WallClock().measure([torch.sum], torch.ones(3)).busy is busy


def test_the_last_level_cache_is_summed_over_the_chip(tmp_path):
    assert timing.last_level_cache_bytes(tmp_path) == 128 << 20
    for cpu in range(4):
        for level, size, cores in ((2, "1024K", cpu), (3, "32768K", ("0-1", "2-3")[cpu // 2])):
            folder = tmp_path / f"cpu{cpu}" / "cache" / f"index{level}"
            folder.mkdir(parents=True)
            for name, value in (("level", level), ("size", size), ("shared_cpu_list", cores)):
                (folder / name).write_text(f"{value}\n")
    assert timing.last_level_cache_bytes(tmp_path) == 64 << 20
