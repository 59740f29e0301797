"""Choosing experts, and summing their outputs. A task is one row."""

from dataclasses import dataclass
from typing import ClassVar

from bitlinear.backends.cpu.codegen import floats
from bitlinear.backends.cpu.codegen.emitter import F32, I64, Emitter, Record, Value, Variable
from bitlinear.backends.cpu.kernels.rows import softmax


@dataclass(frozen=True)
class Route:
    """The largest `active` of softmax(logits), as float32 `shares` and int64 `choices`."""

    arguments: ClassVar = ("logits", "shares", "choices")

    count: int
    active: int
    renormalize: bool

    def emit(self, e: Emitter, job: Record, scratch: Value, task: Value) -> None:
        for index, lanes in e.runs(self.count):
            floats.store(
                e, scratch, index, floats.load(e, job.logits, task * self.count + index, lanes)
            )
        softmax(e, scratch, e.constant(I64, self.count))
        total = Variable(e.constant(F32, 0.0))
        for slot in e.range(task * self.active, (task + 1) * self.active):
            best, choice = Variable(e.load(scratch, F32)), Variable(e.constant(I64, 0))
            for expert in e.range(1, self.count):
                share = e.load(scratch + expert * 4, F32)
                with e.when(share > best.value):
                    best.value, choice.value = share, expert
            e.store(job.shares + slot * 4, best.value)
            e.store(job.choices + slot * 8, choice.value)
            e.store(scratch + choice.value * 4, e.constant(F32, -1.0))
            total.value += best.value
        if self.renormalize:
            shares = floats.load(e, job.shares, task * self.active, self.active)
            floats.store(e, job.shares, task * self.active, shares / total.value)


@dataclass(frozen=True)
class AddExperts:
    arguments: ClassVar = ("outputs", "shares", "residual")

    width: int
    active: int

    def emit(self, e: Emitter, job: Record, scratch: Value, task: Value) -> None:
        for index, lanes in e.runs(self.width):
            total = Variable(floats.load(e, job.residual, task * self.width + index, lanes))
            for slot in e.range(task * self.active, (task + 1) * self.active):
                output = floats.load(e, job.outputs, slot * self.width + index, lanes)
                total.value = e.multiply_add(
                    output, e.load(job.shares + slot * 4, F32), total.value
                )
            floats.store(e, job.residual, task * self.width + index, total.value)
