"""Steps until the time is spent, with measurements and saves on the way."""

import math
import time
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from tqdm import tqdm

from bitlinear.training.data import Samples
from bitlinear.training.ranks import Ranks
from bitlinear.training.report import describe
from bitlinear.training.resuming import StateFile
from bitlinear.training.student import Student

_STEPS_OF_FIRST_BATCH = 500
_MEASUREMENTS = 10
_SAVE_SECONDS = 30.0
# Saving and measuring each take at most one part in this many of the time.
_OVERHEAD = 20


@dataclass
class Progress:
    share: float = 0.0  # of the schedule
    seconds: float = 0.0
    steps: int = 0
    tokens: int = 0
    history: list[dict[str, float]] = field(default_factory=list)


@dataclass
class Training:
    student: Student
    samples: Samples
    ranks: Ranks
    batch_tokens: tuple[int, int]  # at first and at most
    seconds: float
    steps: int | None
    start: float  # by time.monotonic, less the seconds of the run that this one resumes
    done: Progress
    state_file: StateFile | None
    saved_with: dict[str, Any]

    def run(self, shown: bool) -> None:
        done = self.done
        measuring = 0.0 if done.history else self._measure()
        measured = saved = done.seconds
        save_every = _SAVE_SECONDS
        bar = tqdm(
            desc="Distilling",
            total=1.0,
            bar_format="{l_bar}{bar}| {elapsed}<{remaining}{postfix}",
            initial=done.share,
            disable=not shown,
        )
        with bar:
            first = True
            while done.share < 1:
                self._step(first, end=self.seconds - measuring)
                first = False
                bar.update(done.share - bar.n)
                wait = max(self.seconds / _MEASUREMENTS, _OVERHEAD * measuring)
                if done.share == 1 or done.seconds - measured > wait:
                    measuring, measured = self._measure(), done.seconds
                bar.set_postfix_str(f"step {done.steps}, {describe(done.history[-1])}", False)
                if done.share == 1 or done.seconds - saved > save_every:
                    save_every, saved = max(_SAVE_SECONDS, _OVERHEAD * self._save()), done.seconds

    def _step(self, first: bool, end: float) -> None:
        done = self.done
        fewest, most = self.batch_tokens
        # The closer the student is, the more of a small batch's gradient is noise.
        wanted = min(fewest * (1 + math.isqrt(done.steps // _STEPS_OF_FIRST_BATCH)), most)
        batch, tokens = self.samples.batch(done.steps, wanted, self.ranks)
        graphs = _compiled_graphs()
        loss = float(self.student.step(batch, done.share, self.ranks))
        compiled = first or _compiled_graphs() != graphs
        loss, now, stalled = self._agreed(loss, self._elapsed(), compiled)
        if not math.isfinite(loss):
            raise FloatingPointError(
                f"the loss is NaN or Inf at step {done.steps + 1}: check that the float model "
                "gives finite outputs on this data, or lower learning_rate"
            )
        done.steps, done.tokens = done.steps + 1, done.tokens + tokens
        if now >= end:
            done.share = 1.0
        elif self.steps:
            done.share = done.steps / self.steps
        elif not stalled:  # a new shape compiles for so long that it would skip the soft start
            done.share += (1 - done.share) * (now - done.seconds) / (end - done.seconds)
        done.seconds = now

    def _measure(self) -> float:
        """Returns how long it took."""
        done, before = self.done, self._elapsed()
        figures = self.student.measure(self.samples.test)
        before, done.seconds = self._agreed(before, self._elapsed())
        counts = {"seconds": done.seconds, "steps": done.steps, "tokens": done.tokens}
        done.history.append(counts | figures)
        return done.seconds - before

    def _save(self) -> float:
        """Returns how long it took."""
        before = self._elapsed()
        if self.state_file is not None and self.ranks.index == 0:
            state = {"student": self.student.state_dict(), "done": asdict(self.done)}
            self.state_file.write(state | self.saved_with)
        return self._agreed(self._elapsed() - before)[0] * self.ranks.count

    def _elapsed(self) -> float:
        return time.monotonic() - self.start

    def _agreed(self, *values: float) -> list[float]:
        """The mean over the ranks, which must all take the same turns."""
        if self.ranks.count == 1:
            return [*values]
        tensor = torch.tensor(values, dtype=torch.float64, device=self.student.device)
        self.ranks.average([tensor])
        return tensor.tolist()


def _compiled_graphs() -> int:
    from torch._dynamo.utils import counters  # takes a second to import

    return counters["stats"]["unique_graphs"]
