"""What a model's layers get as input, and how much their errors matter."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cached_property, partial
from itertools import chain
from typing import Any

import torch
from torch import nn
from tqdm import tqdm

from bitlinear.backends.fallback import without_autocast
from bitlinear.fitting.budget import Option, Trial, try_options
from bitlinear.fitting.statistics import InputStatistics
from bitlinear.swap.calibrate.batches import Batch, evaluating, rebatched
from bitlinear.swap.calibrate.passes import Fitted, Pass, Sweep
from bitlinear.swap.calibrate.probe import Probe, probing
from bitlinear.swap.calibrate.sensitivity import Sensitivity, measure_sensitivity
from bitlinear.swap.candidates import Candidate
from bitlinear.swap.recipe import shared_rotation
from bitlinear.swap.roles import is_transformers_model

_PLENTY_OF_BATCHES = 16

Visitor = Callable[[Candidate, InputStatistics], Fitted | None]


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
                Pass("Planning", numbers, _planning_weights, rotate=rotate), attempt_with_inputs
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
        self._sweep(Pass("Fitting", numbers, _fitting_weights, fitted, int8, rotate), keep_result)

    def _sweep(self, this: Pass, visit: Callable[[int, InputStatistics], None]) -> None:
        with evaluating(self.model), torch.no_grad(), without_autocast(self.device), _quick_cpu():
            repeated, sensitivities = self._repeated, self._sensitivities
            sweep = Sweep(
                self.model, self.candidates, self.batches, this, set(repeated), sensitivities
            )
            in_turn = sweep.run(self.device)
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

    def _at_every_call(self, this: Pass, layers: list[int]) -> dict[int, InputStatistics]:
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


def _planning_weights(sensitivity: torch.Tensor) -> torch.Tensor:
    return sensitivity + 0.2


def _fitting_weights(sensitivity: torch.Tensor) -> torch.Tensor:
    """Sensitivities have such heavy tails that, taken as they are, a few rows would set the fit."""
    return (sensitivity + 0.01).sqrt()
