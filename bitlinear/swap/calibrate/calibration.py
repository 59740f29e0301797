"""What a model's layers get as input, and how much their errors matter."""

from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import chain
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn
from tqdm import tqdm

from bitlinear.backends.fallback import quantize, without_autocast
from bitlinear.fitting.budget import Option, Trial, try_options
from bitlinear.fitting.statistics import InputStatistics
from bitlinear.swap.calibrate.batches import Batch, evaluating, rebatched
from bitlinear.swap.calibrate.lockstep import PausedForward, current_forward, paused_forwards, stops
from bitlinear.swap.calibrate.probe import Probe, probing
from bitlinear.swap.calibrate.sensitivity import Sensitivity, measure_sensitivity
from bitlinear.swap.candidates import Candidate
from bitlinear.swap.recipe import shared_rotation
from bitlinear.swap.roles import is_transformers_model
from bitlinear.transforms import Hadamard

# Past this relative distance the two models' rows are not the same tokens, as after a router.
_MOST_DRIFT = 0.8
_PLENTY_OF_BATCHES = 16
# Each batch that waits holds two threads, and on a GPU each thread holds a workspace.
_MOST_PAUSED = 16
_STAGES = 8
_STAGE_VALUES = 1 << 29


class Fitted(Protocol):
    def multiply(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor: ...


Visitor = Callable[[Candidate, InputStatistics], Fitted | None]


class _Pair(NamedTuple):
    """One batch on its way through the original model, and through the layers fitted so far."""

    number: int
    original: PausedForward
    packed: PausedForward


@dataclass(frozen=True)
class _Pass:
    """One run over the batches. With `fitted`, each also runs through the layers fitted so far."""

    title: str
    batch_numbers: range
    weigh: Callable[[torch.Tensor], torch.Tensor]
    fitted: dict[int, Fitted] | None = None
    int8: bool = False
    rotate: bool = False

    def statistics(self, candidate: Candidate, device: torch.device) -> InputStatistics:
        width = candidate.shape[1]
        return InputStatistics(
            width, device, shared_rotation(width, device) if self.rotate else None
        )

    def record(
        self,
        statistics: InputStatistics,
        x: torch.Tensor,
        x0: torch.Tensor | None = None,
        sensitivity: torch.Tensor | None = None,
    ) -> None:
        if x0 is None or (self.fitted is not None and not _same_tokens(x, x0)):
            x0 = sensitivity = None
        sample_weights = None
        if sensitivity is not None and len(sensitivity) == len(x):
            sample_weights = self.weigh(sensitivity)
        if self.int8 and isinstance(rotation := statistics.rotated, Hadamard):
            x = rotation.inverse(torch.div(*quantize(rotation(x.to(statistics.hessian)))))
        elif self.int8:
            x = torch.div(*quantize(x))
        statistics.add(x, None if self.fitted is None else x0, sample_weights)


class Calibration:
    """Shows a visitor the statistics of each layer's inputs, one layer at a time, on `device`.

    It leaves the model as it was, and keeps what it measured for further fits of the same model.
    """

    def __init__(
        self,
        model: nn.Module,
        candidates: Sequence[Candidate],
        batches: list[Batch],
        device: torch.device,
        progress: bool = False,
    ) -> None:
        self.model, self.device = model, device
        # Stacked experts have no module of their own to watch.
        self.candidates = [candidate for candidate in candidates if candidate.kind != "experts"]
        self._experts = [candidate for candidate in candidates if candidate.kind == "experts"]
        self.batches = rebatched(batches) if is_transformers_model(model) else batches
        self.notes: list[str] = []
        self._progress = partial(tqdm, disable=not progress)
        self._trials: dict[tuple[str, bool, tuple[Option, ...]], Trial] = {}

    def trials(self, options: dict[str, list[Option]], rotate: bool = False) -> list[Trial]:
        """What each named layer's options would cost the model."""
        keys = {name: (name, rotate, tuple(own)) for name, own in options.items()}
        missing = {name for name, key in keys.items() if key not in self._trials}

        def attempt(candidate: Candidate, importance: torch.Tensor, outputs: torch.Tensor) -> None:
            if candidate.name in missing:
                missing.remove(candidate.name)
                weight = candidate.weight.to(self.device, torch.float32)
                if rotate and (rotation := shared_rotation(weight.shape[1], self.device)):
                    weight = rotation(weight)
                sensitivity = outputs.to(self.device)
                trial = try_options(options[candidate.name], weight, importance, sensitivity)
                self._trials[keys[candidate.name]] = trial

        def attempt_with_inputs(index: int, statistics: InputStatistics) -> None:
            importance = statistics.gptq_factors.importance
            attempt(self.candidates[index], importance, self._sensitivities[index].outputs)

        if missing:
            stride = 2 if len(self.batches) >= _PLENTY_OF_BATCHES else 1
            numbers = range(0, len(self.batches), stride)
            self._sweep(
                _Pass("Planning", numbers, _planning_weights, rotate=rotate), attempt_with_inputs
            )
        measured = dict(zip(self.candidates, self._sensitivities, strict=True))
        for candidate in [*self.candidates, *self._experts]:
            importance = torch.ones(candidate.shape[1], dtype=torch.float32, device=self.device)
            sensitivity = measured.get(candidate) or Sensitivity.unknown(candidate)
            attempt(candidate, importance, sensitivity.outputs)
        return [self._trials[key] for key in keys.values()]

    def fit(self, visit: Visitor, int8: bool = False, rotate: bool = False) -> None:
        """Visit each layer that runs. What the visitor returns stands in for it from then on."""
        fitted: dict[int, Fitted] = {}

        def keep_result(index: int, statistics: InputStatistics) -> None:
            if (layer := visit(self.candidates[index], statistics)) is not None:
                fitted[index] = layer

        numbers = range(len(self.batches))
        self._sweep(_Pass("Fitting", numbers, _fitting_weights, fitted, int8, rotate), keep_result)

    def _sweep(self, this: _Pass, visit: Callable[[int, InputStatistics], None]) -> None:
        with evaluating(self.model), torch.no_grad(), without_autocast(self.device), _quick_cpu():
            repeated, sensitivities = self._repeated, self._sensitivities
            in_turn = self._in_turn(this, set(repeated), sensitivities)
            found = chain(self._at_every_call(this, repeated).items(), in_turn)
            with closing(in_turn):
                for index, statistics in self._progress(found, this.title, len(self.candidates)):
                    strength = statistics.hessian.diagonal()
                    if not strength.isfinite().all():
                        name = self.candidates[index].name
                        raise ValueError(f"the calibration data gives NaN or Inf at {name}")
                    if strength.any():
                        visit(index, statistics)

    @cached_property
    def _repeated(self) -> list[int]:
        """The layers that run more than once in a forward pass."""
        calls: Counter[int] = Counter()

        def count(probe: Probe, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
            calls[probe.index] += 1
            return probe.original(x, bias)

        with probing(self.model, self.candidates, count):
            self.batches[0].run(self.model)
        return [index for index, count in calls.items() if count > 1]

    @cached_property
    def _sensitivities(self) -> list[Sensitivity]:
        try:
            with self._progress(self.batches, "Measuring sensitivity") as batches:
                return measure_sensitivity(self.model, self.candidates, batches)
        except (RuntimeError, ValueError) as error:
            self.notes.append(
                "calibration treats all layers and tokens as equally sensitive, since the model's "
                f"gradient could not be taken: {error}"
            )
            return [Sensitivity.unknown(candidate) for candidate in self.candidates]

    def _in_turn(
        self, this: _Pass, seen: set[int], sensitivities: list[Sensitivity]
    ) -> Generator[tuple[int, InputStatistics], None, None]:
        """The statistics of the layers not yet `seen`, as the batches reach them."""
        fitted = this.fitted
        together = _spread(this.batch_numbers, _MOST_PAUSED)
        others = [number for number in this.batch_numbers if number not in together]
        ahead: dict[int, InputStatistics] = {}

        def wait(probe: Probe, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
            paused = current_forward()
            if paused is not None and x.numel() and probe.index not in seen:
                paused.wait_at(probe.index, x)
            if paused is not None and paused.packed and fitted and probe.index in fitted:
                return fitted[probe.index].multiply(x, bias)
            return probe.original(x, bias)

        def start(number: int, forwards: list[PausedForward]) -> _Pair:
            forward = partial(self.batches[number].run, self.model)
            forwards.append(original := PausedForward(forward, packed=False))
            if fitted is not None:
                forwards.append(PausedForward(forward, packed=True))
            return _Pair(number, original, forwards[-1])

        def record(pair: _Pair, index: int, statistics: InputStatistics) -> None:
            if (x := pair.packed.rows_at(index)) is not None:
                sensitivity = relative_rows(index).get(pair.number)
                this.record(statistics, x, pair.original.rows_at(index), sensitivity)

        def from_others(first: int) -> InputStatistics:
            """Batches that have no thread to wait in run anew for each stage of several layers."""
            if first not in ahead:
                stage = self._stage(first, seen | ahead.keys()) if others else [first]
                ahead.update({i: this.statistics(self.candidates[i], self.device) for i in stage})
                for number in others:
                    with paused_forwards() as forwards:
                        pair, left = start(number, forwards), set(stage)
                        for index in stops(forwards):
                            if index in left:
                                record(pair, index, ahead[index])
                                left.remove(index)
                            if not left:
                                break
            return ahead.pop(first)

        relative_rows = cache(lambda index: sensitivities[index].relative_rows())
        with probing(self.model, self.candidates, wait), paused_forwards() as forwards:
            pairs = [start(number, forwards) for number in together]
            unreached = (i for i in range(len(self.candidates)) if others and i not in seen)
            for index in chain(stops(forwards), unreached):
                statistics = from_others(index)
                for pair in pairs:
                    record(pair, index, statistics)
                seen.add(index)
                yield index, statistics
                if len(seen) == len(self.candidates):
                    return

    def _stage(self, first: int, done: set[int]) -> list[int]:
        """`first` and the layers after it whose Hessians are gathered with its own."""
        stage, values = [first], 0
        for index in range(first + 1, len(self.candidates)):
            values += 0 if index in done else self.candidates[index].shape[1] ** 2
            if len(stage) * _STAGES >= len(self.candidates) or values > _STAGE_VALUES:
                break
            if index not in done:
                stage.append(index)
        return stage

    def _at_every_call(self, this: _Pass, layers: list[int]) -> dict[int, InputStatistics]:
        """A layer that runs several times must suit every call, so it cannot wait for its turn."""
        found = {i: this.statistics(self.candidates[i], self.device) for i in layers}

        def record(probe: Probe, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
            if probe.index in found:
                this.record(found[probe.index], x.reshape(-1, x.shape[-1]))
            return probe.original(x, bias)

        if found:
            with probing(self.model, self.candidates, record):
                for number in this.batch_numbers:
                    self.batches[number].run(self.model)
        return found


@contextmanager
def _quick_cpu() -> Iterator[None]:
    """Where the CPU can, multiply float32 as bfloat16 with float32 sums, in half the time.

    That rounding is far below the sampling noise in the statistics.
    """
    settings: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before, settings.fp32_precision = settings.fp32_precision, "bf16"
    try:
        yield
    finally:
        settings.fp32_precision = before


def _spread(numbers: range, most: int) -> list[int]:
    count = min(len(numbers), most)
    return [numbers[step * len(numbers) // count] for step in range(count)]


def _planning_weights(sensitivity: torch.Tensor) -> torch.Tensor:
    return sensitivity + 0.2


def _fitting_weights(sensitivity: torch.Tensor) -> torch.Tensor:
    """Sensitivities have such heavy tails that, taken as they are, a few rows would set the fit."""
    return (sensitivity + 0.01).sqrt()


def _same_tokens(x: torch.Tensor, x0: torch.Tensor) -> bool:
    if x.shape != x0.shape:
        return False
    drift = (x.float() - x0).norm(dim=1) / x0.float().norm(dim=1).clamp(min=1e-30)
    return bool(drift.clamp(max=2).mean() <= _MOST_DRIFT)
