"""The samples that a student trains on, and which of them each step takes."""

import random
from collections import defaultdict
from typing import NamedTuple

from bitlinear.swap.calibrate.batches import Batch, joined, layout_of, values_of, with_batch_axis
from bitlinear.swap.calibrate.sampling import WINDOW
from bitlinear.training.encoder_text import RunningText, swap_some_tokens
from bitlinear.training.ranks import Ranks

_MOST_HELD_OUT = 8
_TRAINED_PER_HELD_OUT = 16
_CUT_SHARE = 0.8  # of a text encoder's steps
_CALIBRATION_BATCHES, _CALIBRATION_BATCH_TOKENS = 32, 1024


class _Pool(NamedTuple):
    """Samples of one shape, or else one batch that cannot be taken apart."""

    batch: Batch
    samples: int
    divisible: bool

    @property
    def tokens_per_sample(self) -> int:
        first = values_of(self.batch)[0]
        is_text = self.divisible and first.dim() == 2 and not first.is_floating_point()
        return first.shape[1] if is_text else WINDOW // 2

    def take(self, rows: list[int]) -> Batch:
        if not self.divisible:
            return self.batch
        args = tuple(value[rows] for value in self.batch.args)
        return Batch(args, {name: value[rows] for name, value in self.batch.kwargs.items()})


class Samples:
    """A step's batch depends only on its number, so a resumed run goes on where it stopped."""

    def __init__(
        self, batches: list[Batch], batch_axis_first: bool, seed: int, vocabulary: int = 0
    ) -> None:
        """A `vocabulary` marks a text encoder, whose samples are cut anew and varied."""
        alike: dict[object, list[Batch]] = defaultdict(list)
        if batch_axis_first:
            batches = [*map(with_batch_axis, batches)]
        for index, batch in enumerate(batches):
            layout = layout_of(batch) if batch_axis_first else None
            alike[index if layout is None else repr(layout)].append(batch)
        self._pools = [
            _Pool(group[0], 1, False)
            if isinstance(key, int)
            else _Pool(whole := joined(group), len(values_of(whole)[0]), True)
            for key, group in alike.items()
        ]
        self._seed, self._vocabulary = seed, vocabulary
        self.test, self.held_out = self._hold_out()
        cuts = vocabulary and all(pool.divisible for pool in self._pools)
        trained = (pool.take([*range(pool.samples)]) for pool in self._pools)
        self._text = RunningText.of([*trained]) if cuts else None

    @property
    def longest(self) -> int:
        return max(pool.tokens_per_sample for pool in self._pools)

    def for_calibration(self) -> list[Batch]:
        """The same on every rank."""
        steps = range(-_CALIBRATION_BATCHES, 0)
        return [self._share(step, _CALIBRATION_BATCH_TOKENS, 0, 1)[0] for step in steps]

    def batch(self, step: int, tokens: int, ranks: Ranks) -> tuple[Batch, int]:
        """This rank's share of about `tokens` tokens, and how many all the shares have."""
        return self._share(step, tokens, ranks.index, ranks.count)

    def _share(self, step: int, tokens: int, rank: int, ranks: int) -> tuple[Batch, int]:
        draw = random.Random(f"{self._seed} {step}")
        weights = [pool.samples * pool.tokens_per_sample for pool in self._pools]
        (pool,) = draw.choices(self._pools, weights)
        if self._text is not None and draw.random() < _CUT_SHARE:
            length = draw.choice(self._text.lengths)
            samples = max(tokens // length, ranks)
            pool = _Pool(self._text.cut(samples, length, draw), samples, True)
        share = max(min(tokens // pool.tokens_per_sample, pool.samples) // ranks, 1)
        count = share * ranks
        if not pool.divisible:
            own = [pool, *draw.choices(self._pools, weights, k=ranks - 1)][rank]
            return own.take([step % own.samples]), count * pool.tokens_per_sample
        rows = draw.sample(range(pool.samples), min(count, pool.samples)) * ranks
        whole = pool.take(rows[:count])
        if self._vocabulary:
            swap_some_tokens(whole, self._vocabulary, sum(weights), draw.getrandbits(62))
        own_rows = [*range(rank, count, ranks)]
        return pool._replace(batch=whole).take(own_rows), count * pool.tokens_per_sample

    def _hold_out(self) -> tuple[Batch, bool]:
        """A few samples to measure on. With little data, they are trained on too."""
        index, pool = max(enumerate(self._pools), key=lambda entry: entry[1].samples)
        if count := min(pool.samples // _TRAINED_PER_HELD_OUT, _MOST_HELD_OUT):
            self._pools[index] = pool._replace(samples=pool.samples - count)
            return pool.take([*range(pool.samples - count, pool.samples)]), True
        if len(self._pools) > _TRAINED_PER_HELD_OUT:
            return self._pools.pop(index).batch, True
        return pool.take([*range(min(pool.samples, _MOST_HELD_OUT))]), False
