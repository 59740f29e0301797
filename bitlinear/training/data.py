"""The samples that a student trains on, and which of them each step takes."""

import random
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

from bitlinear.swap.calibrate.batches import Batch, joined, layout_of, values_of, with_batch_axis
from bitlinear.swap.calibrate.sampling import WINDOW, context_length, sample_tokens
from bitlinear.timing import synchronized_clock
from bitlinear.training.ranks import Ranks

_MOST_HELD_OUT = 8
_TRAINED_PER_HELD_OUT = 16
_MOST_SWAPPED = 0.4
_TRIAL_TOKENS = 8
_SHORTEST_SAMPLE = 32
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
        """With a `vocabulary`, each step swaps some of its tokens for random ones."""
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
        share = max(min(tokens // pool.tokens_per_sample, pool.samples) // ranks, 1)
        count = share * ranks
        if not pool.divisible:
            own = [pool, *draw.choices(self._pools, weights, k=ranks - 1)][rank]
            return own.take([step % own.samples]), count * pool.tokens_per_sample
        rows = draw.sample(range(pool.samples), min(count, pool.samples)) * ranks
        whole = pool.take(rows[:count])
        if self._vocabulary:
            _swap_some_tokens(whole, self._vocabulary, draw.getrandbits(62))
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


def _swap_some_tokens(batch: Batch, vocabulary: int, seed: int) -> None:
    """The teacher labels any input, so this teaches the words that a small text lacks."""
    ids = batch.kwargs.get("input_ids", batch.args[0] if batch.args else None)
    if ids is None or ids.is_floating_point() or ids.dim() != 2:
        return
    generator = torch.Generator().manual_seed(seed)
    inner = ids[:, 1:-1]  # the ends are special tokens
    shares = _MOST_SWAPPED * torch.rand(len(ids), 1, generator=generator).square()
    swapped = (torch.rand(inner.shape, generator=generator) < shares).to(ids.device)
    inner[swapped] = torch.randint(vocabulary, inner.shape, generator=generator).to(ids)[swapped]


def own_text(
    teacher: Any, seconds: float, rows: int, seed: int, ranks: Ranks, shown: bool
) -> list[torch.Tensor]:
    """Rounds of `rows` samples from each rank, for about `seconds`. One round if that is 0."""
    device = teacher.device
    rounds: list[torch.Tensor] = []
    start = synchronized_clock(device)
    length = context_length(teacher, WINDOW)
    if seconds and device.type == "cpu":  # where one round of whole windows may be too long
        sample_tokens(teacher, rows, context_length(teacher, _TRIAL_TOKENS), seed, rows)
        affordable = _TRIAL_TOKENS * seconds / (synchronized_clock(device) - start)
        length = min(length, max(int(min(ranks.gather(affordable))), _SHORTEST_SAMPLE))
    seeds = random.Random(f"{seed} {ranks.index}")
    with tqdm(desc="Sampling", unit="token", unit_scale=True, disable=not shown) as bar:
        while True:
            # After the first round a row is two texts, since half the KV cache is twice as fast.
            parts = 2 if rounds and length == WINDOW else 1
            count = parts * rows
            ids = sample_tokens(teacher, count, length // parts, seeds.getrandbits(62), count)
            rounds.append(ids.reshape(rows, length))
            bar.update(rows * length * ranks.count)
            # Stop where another round would end further from the aim than this one.
            if (synchronized_clock(device) - start) * (1 + 0.5 / len(rounds)) > seconds:
                return [ids for share in ranks.gather(rounds) for ids in share]
