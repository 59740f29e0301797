"""What a run found: its JSON form, its summary and its text tables."""

import json
import statistics
from collections import defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from bitlinear.benchmark.contenders import DENSE
from bitlinear.text import format_table

_LINE = "{:<13}{:>5}  {:<20}{:<9}{:>11}{:>9}{:>8}{:>9}{:>9}"
HEADER = _LINE.format(
    "out x in", "rows", "contender", "input", "us a call", "speed-up", "GB/s", "TFLOP/s", "host us"
)


@dataclass(frozen=True)
class Machine:
    device: str
    name: str
    torch: str
    threads: int
    cache_bytes: int
    gb_per_s: float  # torch reading a large buffer
    tflop_per_s: float  # torch multiplying large square matrices

    def __str__(self) -> str:
        threads = f", {self.threads} thread{'s' * (self.threads > 1)}" * (self.device == "cpu")
        return (
            f"{self.name}{threads}, torch {self.torch}\n"
            f"measured limits: {self.gb_per_s:.0f} GB/s, {self.tflop_per_s:.3g} TFLOP/s dense"
        )


@dataclass(frozen=True)
class Measurement:
    contender: str
    format: str | None
    shape: str
    rows: int
    dtype: str
    microseconds: float
    speedup: float  # over the fastest dense layer of this shape and row count
    gb_per_s: float  # of weights
    tflop_per_s: float
    host_microseconds: float | None
    in_cache: bool  # the layer is too small for its copies to overflow the cache
    busy: bool  # other programs held the cores

    def __str__(self) -> str:
        host = "" if self.host_microseconds is None else f"{self.host_microseconds:.1f}"
        line = _LINE.format(
            self.shape,
            self.rows,
            _label(self.contender, self.format),
            self.dtype,
            f"{self.microseconds:.2f}",
            f"{self.speedup:.2f}",
            f"{self.gb_per_s:.1f}",
            f"{self.tflop_per_s:.3f}",
            host,
        )
        return (line + "  in cache" * self.in_cache + "  busy" * self.busy).rstrip()


@dataclass(frozen=True)
class Speedup:
    """One contender at one row count, over all the shapes."""

    contender: str
    format: str | None
    rows: int
    geometric_mean: float
    whole_model: float  # of the summed time of every layer


@dataclass(frozen=True)
class Results:
    machine: Machine
    model: str | None
    shapes: dict[str, int]  # how many layers have each
    measurements: list[Measurement]
    notes: list[str]

    def speedups(self) -> list[Speedup]:
        """Only for contenders that ran every shape, since a mean of fewer would not compare."""
        groups: dict[tuple[str, str | None, int], list[Measurement]] = defaultdict(list)
        for m in self.measurements:
            if m.contender != DENSE:
                groups[m.contender, m.format, m.rows].append(m)
        speedups = []
        for key, group in groups.items():
            if len(group) == len(self.shapes):
                mean = statistics.geometric_mean(m.speedup for m in group)
                times = [self.shapes[m.shape] * m.microseconds for m in group]
                dense = sum(time * m.speedup for time, m in zip(times, group, strict=True))
                speedups.append(Speedup(*key, mean, dense / sum(times)))
        return speedups

    def summary(self) -> str:
        parts = []
        if self.speedups():
            parts.append(self._table("geometric mean of the shapes", "geometric_mean"))
            if self.model:
                parts.append(self._table(f"all the layers of {self.model}", "whole_model"))
        if any(m.host_microseconds for m in self.measurements):
            parts.append(self._host_table())
        notes = list(self.notes)
        if busy := sum(m.busy for m in self.measurements):
            notes.append(
                f"{busy} of {len(self.measurements)} figures were taken while other programs held "
                "the cores: do not rely on them, or on speed-ups over them"
            )
        if notes:
            parts.append("\n".join(f"note: {note}" for note in notes))
        return "\n\n".join(parts)

    def _table(self, title: str, figure: str) -> str:
        cells: dict[str, dict[int, str]] = defaultdict(dict)
        for speedup in self.speedups():
            label = _label(speedup.contender, speedup.format)
            cells[label][speedup.rows] = f"{getattr(speedup, figure):.2f}"
        counts = sorted({m.rows for m in self.measurements})
        lines = [[label, *(row.get(n, "") for n in counts)] for label, row in cells.items()]
        return f"Speed-up over dense, {title}\n" + format_table(["rows", *map(str, counts)], lines)

    def _host_table(self) -> str:
        times: dict[str, list[float]] = defaultdict(list)
        for m in self.measurements:
            if m.host_microseconds is not None:
                times[_label(m.contender, m.format)].append(m.host_microseconds)
        medians = {label: statistics.median(values) for label, values in times.items()}
        lines = [[name, f"{us:.1f}", f"{us / medians[DENSE]:.2f}"] for name, us in medians.items()]
        table = format_table(["", "us", "times nn.Linear"], lines)
        return f"Host time of an eager call, median of the shapes\n{table}"

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"speedups": [asdict(speedup) for speedup in self.speedups()]}

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            stored = json.loads(path.read_text(encoding="utf-8"))
            measurements = [Measurement(**fields) for fields in stored["measurements"]]
            machine = Machine(**stored["machine"])
            return cls(machine, stored["model"], stored["shapes"], measurements, stored["notes"])
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path} was not written by `bitlinear bench`: {error!r}") from error


def _label(contender: str, format: str | None) -> str:
    return f"{format} {contender}" if format else contender
