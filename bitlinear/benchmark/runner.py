"""Run the contenders, refusing any figure whose result is wrong or whose time is impossible."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain

import torch

from bitlinear.backends import dispatch, registry
from bitlinear.backends.base import BackendUnavailable
from bitlinear.benchmark import contenders
from bitlinear.benchmark.contenders import GPU_PEERS, OURS, TORCH_INT4, Contender
from bitlinear.benchmark.results import Machine, Measurement, Results
from bitlinear.benchmark.timing import Clock, InvalidMeasurement, Layer, Timing
from bitlinear.benchmark.workloads import LayerFormat, Shape
from bitlinear.crosscheck import TOLERANCES
from bitlinear.packing import ceil_div

_CACHE_MULTIPLE = 3
_MAX_COPIES = 4096
_REPLAY_TOLERANCE = 2e-2  # some peers add with atomics, in an order that varies


class Runner:
    """`names=None` takes every contender that can run here. `on_measurement` sees each figure.

    Dense layers run in each of `dtypes`, and the others get the input dtype of the fastest.
    """

    def __init__(
        self,
        clock: Clock,
        formats: Sequence[LayerFormat],
        row_counts: Sequence[int],
        dtypes: Sequence[torch.dtype],
        names: Sequence[str] | None = None,
        on_measurement: Callable[[Measurement], None] = lambda _: None,
    ) -> None:
        if dispatch.observers:
            raise RuntimeError("debug mode would be timed too: unset BITLINEAR_DEBUG")
        self._clock, self._dtypes, self._on_measurement = clock, dtypes, on_measurement
        self._formats, self._row_counts = list(dict.fromkeys(formats)), sorted(set(row_counts))
        self._notes: list[str] = []
        self._names = self._available(names)
        self.machine = measure_machine(clock, dtypes)

    @torch.no_grad()
    def run(self, shapes: dict[Shape, int], model: str | None = None) -> Results:
        measurements = []
        for shape in shapes:
            for measurement in self._measure_shape(shape):
                measurements.append(measurement)
                self._on_measurement(measurement)
        counts = {str(shape): count for shape, count in shapes.items()}
        return Results(self.machine, model, counts, measurements, list(dict.fromkeys(self._notes)))

    def _available(self, wanted: Sequence[str] | None) -> list[str]:
        device, names = self._clock.device, []
        for name in dict.fromkeys(wanted or contenders.NAMES):
            reason = contenders.missing_peer(name, device) if name in GPU_PEERS else None
            if name == "fused":
                try:
                    registry.fused_backend(device)
                except BackendUnavailable as error:
                    reason = str(error)
            if reason is None:
                names.append(name)
            elif wanted:
                raise ValueError(f"{name} cannot run: {reason}")
            elif name == "fused" or device.type == "cuda":
                self._notes.append(f"{name} was left out: {reason}")
        return names

    def _measure_shape(self, shape: Shape) -> Iterator[Measurement]:
        dense: list[Measurement] = []
        for dtype in self._dtypes:
            layer = contenders.dense(shape, dtype, self._clock.device)
            dense += self._measure(layer, shape, dtype, self._row_counts)
        dense.sort(key=lambda measurement: (measurement.rows, measurement.microseconds))
        baseline: dict[int, float] = {}
        row_counts: dict[torch.dtype, list[int]] = {}
        for measurement in dense:
            if measurement.rows not in baseline:
                baseline[measurement.rows] = measurement.microseconds
                row_counts.setdefault(getattr(torch, measurement.dtype), []).append(
                    measurement.rows
                )
        for measurement in chain(dense, self._measure_low_bit(shape, row_counts)):
            speedup = baseline[measurement.rows] / measurement.microseconds
            yield replace(measurement, speedup=speedup)

    def _measure_low_bit(
        self, shape: Shape, row_counts: dict[torch.dtype, list[int]]
    ) -> Iterator[Measurement]:
        device = self._clock.device
        backends = [name for name in OURS if name in self._names]
        for format in self._formats if backends else ():
            weight = contenders.RandomWeight(shape, format, device)
            for backend in backends:
                for dtype, counts in row_counts.items():
                    yield from self._measure(contenders.ours(weight, backend), shape, dtype, counts)
            del weight
        for dtype, counts in row_counts.items():
            if TORCH_INT4 in self._names:
                with self._peer_may_fail(f"{TORCH_INT4} on {shape}"):
                    peer = contenders.torch_int4(shape, dtype, device)
                    yield from self._measure(peer, shape, dtype, counts)
            for name, build in (("humming", contenders.humming), ("gemlite", contenders.gemlite)):
                for format in self._formats if name in self._names else ():
                    with self._peer_may_fail(f"{name} for {format}"):
                        peer = build(shape, format, dtype, device)
                        yield from self._measure(peer, shape, dtype, counts)

    @contextmanager
    def _peer_may_fail(self, case: str) -> Iterator[None]:
        """Another library's failure, of whatever type, is reported and costs no other figure."""
        try:
            yield
        except contenders.NoCounterpart as error:
            self._notes.append(f"{case} was left out: {error}")
        except Exception as error:
            self._notes.append(f"{case} failed: {type(error).__name__}: {error}")

    def _measure(
        self, contender: Contender, shape: Shape, dtype: torch.dtype, row_counts: Sequence[int]
    ) -> Iterator[Measurement]:
        clock = self._clock
        needed = max(2, ceil_div(_CACHE_MULTIPLE * clock.cache_bytes, contender.weight_bytes))
        layers = [contender.new_copy() for _ in range(min(needed, _MAX_COPIES))]
        for rows in row_counts:
            case = f"{contender.name} {contender.format or dtype} on {shape} with {rows} rows"
            x = torch.randn(rows, shape.in_features, dtype=dtype, device=clock.device)
            seconds, _, busy = self._checked_timing(contender, layers, x, case)
            # The fallback's many launches fill the queue, so its host time is the device's.
            times_host = rows == self._row_counts[0] and contender.name != "fallback"
            host = clock.host_seconds(layers[0], x) if times_host else None
            measurement = Measurement(
                contender=contender.name,
                format=None if contender.format is None else str(contender.format),
                shape=str(shape),
                rows=rows,
                dtype=str(dtype).removeprefix("torch."),
                microseconds=seconds * 1e6,
                speedup=1.0,
                gb_per_s=contender.weight_bytes / seconds / 1e9,
                tflop_per_s=2 * rows * shape.weights / seconds / 1e12,
                host_microseconds=None if host is None else host * 1e6,
                in_cache=needed > _MAX_COPIES,
                busy=busy,
            )
            self._check_possible(measurement, case)
            yield measurement

    def _checked_timing(
        self, contender: Contender, layers: Sequence[Layer], x: torch.Tensor, case: str
    ) -> Timing:
        expected, tolerance = layers[-1](x), _REPLAY_TOLERANCE
        if contender.expected is not None:
            eager, expected, tolerance = expected, contender.expected(x), TOLERANCES[x.dtype]
            _check_result(eager, expected, tolerance, case)
        timing = self._clock.measure(layers, x)
        _check_result(timing.output, expected, tolerance, f"the timed run of {case}")
        return timing

    def _check_possible(self, measurement: Measurement, case: str) -> None:
        if self._excess(measurement):
            # The device may only have been busy when its limits were measured.
            self.machine = measure_machine(self._clock, self._dtypes)
        if excess := self._excess(measurement):
            raise InvalidMeasurement(
                f"{case} cannot have taken {measurement.microseconds:.3g} us: that is {excess}"
            )

    def _excess(self, measurement: Measurement) -> str | None:
        clock, machine = self._clock, self.machine
        bandwidth = 0.0 if measurement.in_cache else measurement.gb_per_s
        for rate, limit, margin, unit in (
            (bandwidth, machine.gb_per_s, clock.bandwidth_margin, "GB/s"),
            (measurement.tflop_per_s, machine.tflop_per_s, clock.compute_margin, "TFLOP/s"),
        ):
            if rate > limit * margin:
                return f"{rate:.4g} {unit} on a device measured at {limit:.4g}"
        return None


def _check_result(
    output: torch.Tensor, expected: torch.Tensor, tolerance: float, case: str
) -> None:
    expected = expected.float()
    sizes = expected.norm(dim=1)
    # No less than the usual size, as a row of few outputs can cancel to nearly nothing.
    error = float(((output - expected).norm(dim=1) / sizes.clamp(min=sizes.mean())).max())
    if not error <= tolerance:
        raise InvalidMeasurement(f"{case} gave a wrong result: its relative error is {error:.3g}")


@torch.no_grad()
def measure_machine(clock: Clock, dtypes: Sequence[torch.dtype]) -> Machine:
    device = clock.device
    buffer = torch.ones(max(4 * clock.cache_bytes, 1 << 28) // 4, device=device)
    read_seconds = clock.measure([torch.sum], buffer).seconds
    size = 4096 if device.type == "cuda" else 1024
    squares = (torch.randn(size, size, dtype=dtype, device=device) for dtype in dtypes)
    product_seconds = min(clock.measure([lambda x: x @ x.T], square).seconds for square in squares)
    return Machine(
        device=str(device),
        name=clock.device_name,
        torch=str(torch.__version__),
        threads=torch.get_num_threads(),
        cache_bytes=clock.cache_bytes,
        gb_per_s=buffer.nbytes / read_seconds / 1e9,
        tflop_per_s=2 * size**3 / product_seconds / 1e12,
    )
