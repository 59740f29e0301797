"""Choosing a row's next token: penalties, bans, temperature, top-k, top-p, min-p and the draw.

Nothing is sorted. Top-k and top-p each keep the values above a threshold, found by bisection.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar

from bitlinear.backends.cpu.codegen import floats
from bitlinear.backends.cpu.codegen.emitter import (
    F32,
    F64,
    I16,
    I32,
    I64,
    Emitter,
    Record,
    Value,
    Variable,
    Vector,
)
from bitlinear.backends.cpu.codegen.vectors import LANES, exp, reduced

# A request's settings are a record in memory, so that a captured step serves any request.
FLOAT_SETTINGS = (
    *("temperature", "top_p", "min_p"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)
# `history` is int64 [batch, room]: the padded prompts, then the new tokens. Penalties see the last
# `window` of them. `bans` are `ban_count` pairs of int64.
INTEGER_SETTINGS = (
    "top_k",
    "seed",
    "history",
    "room",
    "prompt_width",
    "window",
    "bans",
    "ban_count",
)
SETTINGS = FLOAT_SETTINGS + INTEGER_SETTINGS

_LOWEST = -(2.0**127)  # above the padding and the banned tokens


@dataclass(frozen=True)
class Choose:
    """A task is one row. `counts` are its new tokens so far. `tallies`, int32 for each row and
    token, are zero before and after."""

    arguments: ClassVar = ("logits", "settings", "tallies", "counts", "tokens", "positions")

    vocabulary: int

    @property
    def scratch_bytes(self) -> int:
        return 2 * (self.vocabulary + LANES) * 4

    def emit(self, e: Emitter, job: Record, scratch: Value, task: Value) -> None:
        settings, count = Record(e, job.settings, SETTINGS), e.load(job.counts + task * 8, I64)
        history, end = settings.history + task * settings.room * 8, settings.prompt_width + count
        scores = _Scores(e, scratch, self.vocabulary)
        for index, lanes in e.runs(self.vocabulary):
            floats.store(
                e, scratch, index, floats.load(e, job.logits, task * self.vocabulary + index, lanes)
            )
        _penalize(e, settings, scratch, job.tallies + task * self.vocabulary * 4, history, end)
        for ban in e.range(0, settings.ban_count):
            with e.when(count < e.load(settings.bans + ban * 16 + 8, I64)):
                e.store(
                    scratch + e.load(settings.bans + ban * 16, I64) * 4, e.constant(F32, -math.inf)
                )
        best, token = scores.largest(), Variable(e.constant(I64, -1))
        with e.when(e.intrinsic("fabs", best) < math.inf):
            greedy = _number(e, settings, "temperature").equals(0.0)
            with e.when(greedy):
                scores.keep_from(best)
                token.value = e.load(scores.tokens, I32).convert("zext", I64)
            with e.when(greedy ^ 1):
                token.value = _sample(
                    e, settings, scores, best, _uniform(settings.seed, task, count)
                )
        with e.when(end < settings.room):
            e.store(history + end * 8, token.value)
        e.store(job.tokens + task * 8, token.value)
        e.store(job.counts + task * 8, count + 1)
        e.store(job.positions + task * 8, e.load(job.positions + task * 8, I64) + 1)


class _Scores:
    """The candidates' values, padded with -inf, and after `keep_from` their tokens."""

    def __init__(self, e: Emitter, scratch: Value, vocabulary: int) -> None:
        self.e, self.values, self.tokens = e, scratch, scratch + (vocabulary + LANES) * 4
        self.count = Variable(e.constant(I64, vocabulary))
        self._pad()

    def vectors(self) -> Iterator[tuple[Value, Value]]:
        for index in self.e.range(0, self.count.value, LANES):
            yield index, floats.load(self.e, self.values, index, LANES)

    def largest(self) -> Value:
        """Infinite if any is NaN."""
        largest = Variable(self.e.constant(Vector(F32, LANES), -math.inf))
        for _, vector in self.vectors():
            largest.value = largest.value.max(vector.equals(vector).select(vector, math.inf))
        return reduced(largest.value, Value.max)

    def keep_from(self, least: Value) -> None:
        """Once, with a finite threshold."""
        e, kept = self.e, Variable(self.e.constant(I64, 0))
        for start, vector in self.vectors():
            with e.when((vector >= least).bitcast(I16).equals(0)[0] ^ 1):
                for index in e.range(start, start + LANES):
                    value = e.load(self.values + index * 4, F32)
                    e.store(self.values + kept.value * 4, value)
                    e.store(self.tokens + kept.value * 4, index.convert("trunc", I32))
                    kept.value += (value >= least).convert("zext", I64)
        self.count.value = kept.value
        self._pad()

    def count_from(self, least: Value) -> Value:
        total = Variable(self.e.constant(Vector(I32, LANES), 0))
        for _, vector in self.vectors():
            total.value += (vector >= least).convert("zext", I32)
        return reduced(total.value).convert("sitofp", F64)

    def sum_from(self, least: Value) -> Value:
        """In float64: a long tail of small weights would vanish beside a large one."""
        total = Variable(self.e.constant(Vector(F64, LANES), 0.0))
        for _, vector in self.vectors():
            total.value += (vector >= least).select(vector, 0.0).convert("fpext", F64)
        return reduced(total.value)

    def drop_ties(self, least: Value, share: Value) -> None:
        """Of the weights equal to `least`, keep the first, until all kept ones sum to `share`."""
        e = self.e
        left = Variable(share - self.sum_from((least.bitcast(I32) + 1).bitcast(F32)))
        for index in e.range(0, self.count.value):
            with e.when(e.load(self.values + index * 4, F32).equals(least)):
                e.store(self.values + index * 4, (left.value > 0.0).select(least, 0.0))
                left.value -= least.convert("fpext", F64)

    def _pad(self) -> None:
        padding = self.e.constant(Vector(F32, LANES), -math.inf)
        floats.store(self.e, self.values, self.count.value, padding)


def _number(e: Emitter, settings: Record, name: str) -> Value:
    return e.load(settings.address_of(name), F32)


def _penalize(
    e: Emitter, settings: Record, scores: Value, tallies: Value, history: Value, end: Value
) -> None:
    """A token's tally is twice its count among the new ones, plus 1."""

    def tokens() -> Iterator[tuple[Value, Value]]:
        for place in e.range((end - settings.window).max(0), end.min(settings.room)):
            token = e.load(history + place * 8, I64)
            with e.when(token >= 0):
                yield place, token

    for place, token in tokens():
        new = (place >= settings.prompt_width).convert("zext", I32)
        e.store(tallies + token * 4, e.load(tallies + token * 4, I32) + new * 2 | 1)
    factor, presence, frequency = (_number(e, settings, name) for name in FLOAT_SETTINGS[3:])
    for _, token in tokens():
        tally, score = e.load(tallies + token * 4, I32), e.load(scores + token * 4, F32)
        with e.when(tally > 0):
            score = (score < 0.0).select(score * factor, score / factor)
            score -= (tally >> 1).convert("sitofp", F32) * frequency
            e.store(scores + token * 4, (tally > 1).select(score - presence, score))
            e.store(tallies + token * 4, tally.like(0))


def _sample(e: Emitter, settings: Record, scores: _Scores, best: Value, uniform: Value) -> Value:
    least = Variable(e.constant(F32, _LOWEST))
    with e.when(settings.top_k > 0):
        top_k = settings.top_k.convert("sitofp", F64)
        least.value = _threshold(e, scores.count_from, top_k, least.value, best)
    scores.keep_from(least.value)
    temperature = _number(e, settings, "temperature")
    for index, vector in scores.vectors():
        floats.store(e, scores.values, index, exp(e, (vector - best) / temperature))
    least.value, top_p = least.value.like(0.0), _number(e, settings, "top_p")
    with e.when(top_p < 1.0):
        share = scores.sum_from(least.value) * top_p.max(1e-30).convert("fpext", F64)
        least.value = _threshold(e, scores.sum_from, share, least.value, least.value.like(1.0))
        scores.drop_ties(least.value, share)
    floor = least.value.max(_number(e, settings, "min_p")).min(1.0)
    left, chosen = Variable(scores.sum_from(floor) * uniform), Variable(e.constant(I64, 0))
    for index in e.range(0, scores.count.value):
        weight = e.load(scores.values + index * 4, F32)
        with e.when((weight >= floor) & (weight > 0.0) & (left.value >= 0.0)):
            chosen.value = index
            left.value -= weight.convert("fpext", F64)
    return e.load(scores.tokens + chosen.value * 4, I32).convert("zext", I64)


def _threshold(
    e: Emitter, measure: Callable[[Value], Value], target: Value, lowest: Value, highest: Value
) -> Value:
    """Keeps what the largest threshold keeps whose `measure` reaches `target`, or else `lowest`."""

    def ordered(bits: Value) -> Value:
        """Turns a float's bits into an integer of the same order, and back."""
        return bits ^ bits.shift_right_signed(31) & floats.MAGNITUDE

    def as_float(rank: Value) -> Value:
        return ordered(rank.convert("trunc", I32)).bitcast(F32)

    low, high = (
        Variable(ordered(each.bitcast(I32)).convert("sext", I64)) for each in (lowest, highest)
    )
    for _ in e.loop(lambda: low.value < high.value):
        middle = (low.value + high.value + 1).shift_right_signed(1)
        found = measure(as_float(middle))
        low.value = (found >= target).select(middle, low.value)
        high.value = (found > target).select(
            high.value, middle - (found < target).convert("zext", I64)
        )
    return as_float(low.value)


def _uniform(seed: Value, row: Value, count: Value) -> Value:
    """A float64 in [0, 1), by SplitMix64's mixing function."""

    def mixed(bits: Value) -> Value:
        bits += 0x9E3779B97F4A7C15
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB
        return bits ^ bits >> 31

    return (mixed(mixed(mixed(seed) + row) + count) >> 11).convert("sitofp", F64) * 2.0**-53
