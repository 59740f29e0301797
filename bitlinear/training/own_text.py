"""Text that the teacher samples for its student, within a time."""

import random
from collections.abc import Iterator
from typing import Any

import torch
from tqdm import tqdm

from bitlinear.backends.base import BackendUnavailable
from bitlinear.backends.decoder import Unsupported
from bitlinear.decoding.float_sampler import FloatSampler
from bitlinear.swap.calibrate.sampling import WINDOW, context_length, first_tokens, sample_tokens
from bitlinear.timing import synchronized_clock
from bitlinear.training.ranks import Ranks

_TRIAL_TOKENS = 8
_SHORTEST_SAMPLE = 32


def own_text(
    teacher: Any, seconds: float, rows: int, seed: int, ranks: Ranks, shown: bool, notes: list[str]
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
        for ids in _rounds(teacher, rows, length, seeds, notes):
            rounds.append(ids)
            bar.update(rows * length * ranks.count)
            # Stop where another round would end further from the aim than this one.
            if (synchronized_clock(device) - start) * (1 + 0.5 / len(rounds)) > seconds:
                break
    return [ids for share in ranks.gather(rounds) for ids in share]


def _rounds(
    teacher: Any, rows: int, length: int, seeds: random.Random, notes: list[str]
) -> Iterator[torch.Tensor]:
    if teacher.device.type == "cuda":
        try:
            sampler = FloatSampler(teacher, rows, length)
            generator = torch.Generator().manual_seed(seeds.getrandbits(62))
            while True:
                yield sampler(first_tokens(teacher, rows, generator), seeds.getrandbits(62))
        except (BackendUnavailable, Unsupported) as reason:
            notes.append(f"transformers' slower loop sampled the text: {reason}")
        sampler = None  # type: ignore[assignment]  # frees its KV cache
    yield sample_tokens(teacher, rows, length, seeds.getrandbits(62), rows)
    # From here on a row is two texts, since half the KV cache is twice as fast.
    parts = 2 if length == WINDOW else 1
    count = parts * rows
    while True:
        ids = sample_tokens(teacher, count, length // parts, seeds.getrandbits(62), count)
        yield ids.reshape(rows, length)
