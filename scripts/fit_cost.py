"""Fit the planner's constants to the timings that sweep_kernels.py wrote.

    python scripts/sweep_kernels.py --json times.jsonl      # on a Hopper GPU
    python scripts/fit_cost.py times.jsonl --write          # anywhere

A constant that the timings say nothing about keeps its value.
"""

import argparse
import itertools
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from sweep_kernels import problem_of, rotation_of, summary

from bitlinear.backends.base import Problem
from bitlinear.backends.cuda.gemm import variants
from bitlinear.backends.cuda.interface import Hardware
from bitlinear.backends.cuda.planner import constants, cost
from bitlinear.backends.cuda.planner.constants import FITTED, Constants
from bitlinear.backends.cuda.variants import Variant

# Only the differences between the variants of a call decide, so they count this much more.
RANKING_WEIGHT = 3.0
# The pull of each constant toward its present value, against the errors of the timings.
INERTIA = 0.15
STEPS = 8


class Call(NamedTuple):
    problem: Problem
    rows: int
    hardware: Hardware
    rotated: bool
    times: dict[Variant, float]

    def estimates(self, fitted: Constants) -> list[float]:
        return [cost.microseconds(each, *self[:3], fitted, self.rotated) for each in self.times]


def read_calls(path: Path) -> list[Call]:
    calls = []
    for record in map(json.loads, path.read_text().splitlines()):
        timed = {
            getattr(variants, each["class"])(**each["settings"]): each["microseconds"]
            for each in record["variants"]
            if "Gemv" not in each["class"]  # rules choose those
        }
        capability, *sizes = record["hardware"]
        problem = problem_of(record["shape"], record["format"], record["dtype"])
        hardware = Hardware(tuple(capability), *sizes)
        rotated = rotation_of(problem, record["format"]) > 0
        calls.append(Call(problem, record["rows"], hardware, rotated, timed))
    return calls


def fit(calls: list[Call], records: Sequence[str] = Constants._fields) -> Constants:
    """Fits the named records, and keeps the others."""
    start: dict[str, Any] = {name: getattr(FITTED, name) for name in records}

    def scaled(logs: Any) -> Constants:
        factors = iter(np.exp(logs))
        return FITTED._replace(
            **{
                name: old._make(value * next(factors) for value in old)
                for name, old in start.items()
            }
        )

    def residuals(logs: Any) -> Any:
        """A column for each column of `logs`, which has a row for each constant."""
        fitted, parts = scaled(logs), [INERTIA * logs]
        for call in calls:
            times = np.log(list(call.times.values()))[:, None]
            errors = np.log(np.broadcast_arrays(*call.estimates(fitted), logs[0])[:-1]) - times
            weights = np.exp(2 * (times.min() - times))  # hopeless variants matter little
            common = (weights * errors).sum(0, keepdims=True) / weights.sum()
            parts += [common, RANKING_WEIGHT * weights * (errors - common)]
        return np.concatenate(parts)

    # Gauss-Newton on the logarithms, which keeps the constants positive.
    count, nudge = sum(map(len, start.values())), 1e-4
    logs = np.zeros((count, 1))
    for _ in range(STEPS):
        errors = residuals(logs)
        slopes = (residuals(logs + nudge * np.eye(count)) - errors) / nudge
        step = np.linalg.lstsq(slopes, -errors, rcond=None)[0].clip(-1, 1)
        tries = logs + step * [0, 0.25, 0.5, 1]
        logs = tries[:, [np.square(residuals(tries)).sum(0).argmin()]]
    return scaled(logs[:, 0])


def gaps(calls: list[Call], fitted: Constants) -> list[float]:
    """The time of the variant with the least estimate, over that of the fastest."""
    chosen = (np.argmin(call.estimates(fitted)) for call in calls)
    times = (list(call.times.values()) for call in calls)
    return [each[index] / min(each) for each, index in zip(times, chosen, strict=True)]


def with_values(source: str, fitted: Constants) -> str:
    """The text of constants.py, which lists them in the order of the records."""
    values = itertools.chain(*fitted)
    return re.sub(r"(?<=: float = )\S+", lambda _: repr(float(f"{next(values):.3g}")), source)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sweeps", nargs="+", type=Path)
    parser.add_argument("--write", action="store_true", help="replace the values in constants.py")
    parser.add_argument("--only", nargs="+", choices=Constants._fields, default=Constants._fields)
    args = parser.parse_args()
    calls = [call for path in args.sweeps for call in read_calls(path)]
    fitted = fit(calls, args.only)
    print("before:", summary("the best variant", gaps(calls, FITTED)))
    print("after: ", summary("the best variant", gaps(calls, fitted)))
    path = Path(constants.__file__)
    source = with_values(path.read_text(), fitted)
    if args.write:
        path.write_text(source)
    else:
        print(source)


if __name__ == "__main__":
    main()
