"""Clocks. Each times many copies of a layer in turn, so that weights come from main memory."""

import itertools
import platform
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Protocol

import torch

from bitlinear.packing import ceil_div
from bitlinear.timing import replay_seconds, synchronized_clock

Layer = Callable[[torch.Tensor], torch.Tensor]

_MIB = 1 << 20


class InvalidMeasurement(RuntimeError):
    """What was timed gave a wrong result, or took less time than is possible."""


class Timing(NamedTuple):
    seconds: float  # of one call
    output: torch.Tensor  # of the last timed call
    busy: bool = False  # other programs held the cores


class Clock(Protocol):
    device: torch.device
    device_name: str
    cache_bytes: int
    # How far past torch's own measured bandwidth and FLOP rate a kernel can plausibly get.
    bandwidth_margin: float
    compute_margin: float

    def measure(self, layers: Sequence[Layer], x: torch.Tensor) -> Timing:
        """Call the layers in turn, and give the median time of a call."""

    def host_seconds(self, layer: Layer, x: torch.Tensor) -> float | None:
        """How long an eager call holds the host, where the device works on its own."""


class GraphClock:
    """Replays one CUDA graph of all the calls, which leaves the host out of the figure."""

    bandwidth_margin = 1.5
    compute_margin = 4.0  # int8 tensor cores have twice the rate, and cuBLAS is below the peak

    _MIN_CALLS = 16
    _WARM_REPLAYS, _TIMED_REPLAYS = 3, 9
    _LONG_PASS_SECONDS = 0.02
    _HOST_CALLS, _HOST_ROUNDS = 50, 9

    def __init__(self, device: torch.device) -> None:
        properties = torch.cuda.get_device_properties(device)
        self.device, self.device_name = device, properties.name
        self.cache_bytes = properties.L2_cache_size
        self._stream = torch.cuda.Stream(device)

    def measure(self, layers: Sequence[Layer], x: torch.Tensor) -> Timing:
        with torch.cuda.device(self.device):
            calls = list(layers)
            # Repeats spread the cost of launching the graph, which a long pass does not need.
            if self._warm_up(layers, x) < self._LONG_PASS_SECONDS:
                calls *= ceil_div(self._MIN_CALLS, len(layers))
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=self._stream):
                for layer in calls:
                    output = layer(x)
            output.fill_(torch.nan)  # stays so if the launches escaped the capture
            times = [replay_seconds(graph) for _ in range(self._WARM_REPLAYS + self._TIMED_REPLAYS)]
            median = statistics.median(times[self._WARM_REPLAYS :])
            return Timing(median / len(calls), output.clone())

    def _warm_up(self, layers: Sequence[Layer], x: torch.Tensor) -> float:
        """Returns the time of one eager pass, compilation apart."""
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            layers[0](x)
            start = synchronized_clock(self.device)
            for layer in layers:
                layer(x)
        return synchronized_clock(self.device) - start

    def host_seconds(self, layer: Layer, x: torch.Tensor) -> float:
        times = []
        for _ in range(self._HOST_ROUNDS):
            # Short rounds on an idle device, so that the launch queue never fills and blocks.
            start = synchronized_clock(self.device)
            for _ in range(self._HOST_CALLS):
                layer(x)
            times.append(time.perf_counter() - start)
        return statistics.median(times) / self._HOST_CALLS


class WallClock:
    """Times whole calls on the CPU, Python included."""

    bandwidth_margin = 4.0  # other programs may have slowed the measurement of the limit
    compute_margin = 16.0

    _MIN_CALLS = 9
    _MIN_SECONDS, _MAX_SECONDS = 0.3, 2.0
    _BUSY_SHARE = 0.1

    def __init__(self) -> None:
        self.device, self.device_name = torch.device("cpu"), processor_name()
        self.cache_bytes = last_level_cache_bytes()

    def measure(self, layers: Sequence[Layer], x: torch.Tensor) -> Timing:
        layers[-1](x)  # compiles; the copy that it leaves in the cache comes up last
        times, total, waited_before = [], 0.0, seconds_waited_for_a_core()
        for layer in itertools.cycle(layers):
            start = time.perf_counter()
            output = layer(x)
            times.append(time.perf_counter() - start)
            total += times[-1]
            if total > (self._MIN_SECONDS if len(times) >= self._MIN_CALLS else self._MAX_SECONDS):
                break
        waited = (seconds_waited_for_a_core() - waited_before) / torch.get_num_threads()
        return Timing(statistics.median(times), output, busy=waited > self._BUSY_SHARE * total)

    def host_seconds(self, layer: Layer, x: torch.Tensor) -> None:
        return None


def clock_for(name: str | None) -> Clock:
    """The clock of the named device, by default the GPU if there is one."""
    device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type == "cpu":
        return WallClock()
    if device.type != "cuda":
        raise ValueError(f"only cpu and cuda devices can be timed, got {name!r}")
    if (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"there is no {name}: torch sees {torch.cuda.device_count()} CUDA devices")
    return GraphClock(torch.device("cuda", device.index or 0))


def seconds_waited_for_a_core() -> float:
    """By all threads of this process so far. Only Linux says."""
    nanoseconds = 0
    for counters in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError):  # the thread has just ended
            nanoseconds += int(counters.read_text().split()[1])
    return nanoseconds / 1e9


def processor_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    for line in cpuinfo.read_text().splitlines() if cpuinfo.exists() else ():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def last_level_cache_bytes(cpus: Path = Path("/sys/devices/system/cpu")) -> int:
    """Summed over the chip. Where the system does not say, more than a laptop has."""
    levels: dict[int, dict[str, int]] = {}
    for size in cpus.glob("cpu[0-9]*/cache/index[0-9]*/size"):
        level, cores = (size.with_name(name).read_text() for name in ("level", "shared_cpu_list"))
        levels.setdefault(int(level), {})[cores] = int(size.read_text().rstrip("K\n")) * 1024
    return sum(levels[max(levels)].values()) if levels else 128 * _MIB
