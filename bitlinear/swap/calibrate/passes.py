"""One run over the calibration batches, which yields each layer's statistics in turn."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import NamedTuple, Protocol

import torch
from torch import nn

from bitlinear.backends.fallback import quantize
from bitlinear.fitting.statistics import InputStatistics
from bitlinear.swap.calibrate.batches import Batch
from bitlinear.swap.calibrate.lockstep import PausedForward, current_forward, paused_forwards, stops
from bitlinear.swap.calibrate.probe import Probe, probing
from bitlinear.swap.calibrate.sensitivity import Sensitivity
from bitlinear.swap.candidates import Candidate
from bitlinear.swap.recipe import shared_rotation
from bitlinear.transforms import Hadamard

# Past this relative distance the two models' rows are not the same tokens, as after a router.
_MOST_DRIFT = 0.8
# Each batch that waits holds two threads, and on a GPU each thread holds a workspace.
_MOST_PAUSED = 16
_STAGES = 8
_STAGE_VALUES = 1 << 29


class Fitted(Protocol):
    def multiply(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor: ...


class _Pair(NamedTuple):
    """One batch on its way through the original model, and through the layers fitted so far."""

    number: int
    original: PausedForward
    packed: PausedForward


@dataclass(frozen=True)
class Pass:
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
        if self.int8 and isinstance(rotation := statistics.rotation, Hadamard):
            x = rotation.inverse(torch.div(*quantize(rotation(x.to(statistics.hessian)))))
        elif self.int8:
            x = torch.div(*quantize(x))
        statistics.add(x, None if self.fitted is None else x0, sample_weights)


class Sweep:
    """The statistics of the layers not yet `seen`, as the batches of a pass reach them.

    A few batches wait at each layer until it is fitted. The others run anew for each stage of
    several layers, so they see only the errors of the stages before it.
    """

    def __init__(
        self,
        model: nn.Module,
        candidates: Sequence[Candidate],
        batches: list[Batch],
        this: Pass,
        seen: set[int],
        sensitivities: list[Sensitivity],
    ) -> None:
        self.model, self.candidates, self.batches = model, candidates, batches
        self.this, self.seen = this, seen
        self.rows = [sensitivity.relative_rows() for sensitivity in sensitivities]
        numbers = this.batch_numbers
        count = min(len(numbers), _MOST_PAUSED)
        self.waiting = [numbers[step * len(numbers) // count] for step in range(count)]
        self.others = [number for number in numbers if number not in self.waiting]
        self.ahead: dict[int, InputStatistics] = {}

    def run(self, device: torch.device) -> Generator[tuple[int, InputStatistics], None, None]:
        layers = range(len(self.candidates))
        with probing(self.model, self.candidates, self._wait), paused_forwards() as forwards:
            pairs = [self._start(number, forwards) for number in self.waiting]
            unreached = (index for index in layers if self.others and index not in self.seen)
            for index in chain(stops(forwards), unreached):
                if index not in self.ahead:
                    self._run_others(self._stage(index), device)
                statistics = self.ahead.pop(index)
                for pair in pairs:
                    self._record(pair, index, statistics)
                self.seen.add(index)
                yield index, statistics
                if len(self.seen) == len(layers):
                    return

    def _wait(self, probe: Probe, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        paused, fitted = current_forward(), self.this.fitted
        if paused is not None and x.numel() and probe.index not in self.seen:
            paused.wait_at(probe.index, x)
        if paused is not None and paused.packed and fitted and probe.index in fitted:
            return fitted[probe.index].multiply(x, bias)
        return probe.original(x, bias)

    def _start(self, number: int, forwards: list[PausedForward]) -> _Pair:
        forward = partial(self.batches[number].run, self.model)
        forwards.append(original := PausedForward(forward, packed=False))
        if self.this.fitted is not None:
            forwards.append(PausedForward(forward, packed=True))
        return _Pair(number, original, forwards[-1])

    def _record(self, pair: _Pair, index: int, statistics: InputStatistics) -> None:
        if (x := pair.packed.rows_at(index)) is not None:
            x0, sensitivity = pair.original.rows_at(index), self.rows[index].get(pair.number)
            self.this.record(statistics, x, x0, sensitivity)

    def _stage(self, first: int) -> set[int]:
        """`first`, and the layers after it whose Hessians are gathered with its own."""
        stage, values = {first}, 0
        later = range(first + 1, len(self.candidates) if self.others else 0)
        for index in (i for i in later if i not in self.seen and i not in self.ahead):
            values += self.candidates[index].shape[1] ** 2
            if len(stage) * _STAGES >= len(self.candidates) or values > _STAGE_VALUES:
                break
            stage.add(index)
        return stage

    def _run_others(self, stage: set[int], device: torch.device) -> None:
        self.ahead |= {i: self.this.statistics(self.candidates[i], device) for i in stage}
        for number in self.others:
            with paused_forwards() as forwards:
                pair, left = self._start(number, forwards), set(stage)
                for index in filter(left.__contains__, stops(forwards)):
                    self._record(pair, index, self.ahead[index])
                    left.remove(index)
                    if not left:
                        break


def _same_tokens(x: torch.Tensor, x0: torch.Tensor) -> bool:
    if x.shape != x0.shape:
        return False
    drift = (x.float() - x0).norm(dim=1) / x0.float().norm(dim=1).clamp(min=1e-30)
    return bool(drift.clamp(max=2).mean() <= _MOST_DRIFT)
