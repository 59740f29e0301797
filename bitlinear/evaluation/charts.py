"""Two kinds of chart, as inline SVG. Every label is escaped, and each mark has a tooltip."""

import math
from collections.abc import Iterable, Sequence
from html import escape
from typing import NamedTuple

_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 16, 12, 44
_MARK_RADIUS = 9


class Point(NamedTuple):
    """`series` picks the colour and the number on the mark."""

    series: int
    x: float
    y: float
    tooltip: str


class _Axis:
    """Maps values to pixels from `start` to `end`, over a range that ends on round ticks."""

    def __init__(self, values: Sequence[float], start: float, end: float, allow_log: bool) -> None:
        positive = [value for value in values if value > 0] or [1.0]
        lowest, highest = min(positive), max(positive)
        self._start, self._end = start, end
        self.is_log = allow_log and highest > 20 * lowest
        if self.is_log:
            first, last = math.floor(math.log10(lowest)), math.ceil(math.log10(highest))
            stride = math.ceil((last - first) / 6)
            # A log scale has no zero, so one more tick stands for it.
            has_zero = len(positive) < len(values)
            powers = range(first - stride * has_zero, last + stride, stride)
            self.ticks = [10.0**power for power in powers]
        else:
            has_zero = True
            unit = 10.0 ** math.floor(math.log10(highest / 5))
            step = next(n * unit for n in (1, 2, 5, 10) if n * unit >= highest / 5)
            self.ticks = [index * step for index in range(math.ceil(1.03 * highest / step) + 1)]
        self.labels = [f"{tick:g}" for tick in self.ticks]
        if has_zero:
            self.labels[0] = "0"

    def pixel(self, value: float) -> float:
        first, last = self.ticks[0], self.ticks[-1]
        if self.is_log:
            value, first, last = (math.log(max(v, first)) for v in (value, first, last))
        return round(self._start + (value - first) / (last - first) * (self._end - self._start), 1)


def scatter(points: Sequence[Point], x_title: str, y_title: str) -> str:
    width, height = 380, 290
    points = _finite(points)
    x_axis = _Axis([p.x for p in points], _LEFT, width - _RIGHT, allow_log=False)
    y_axis = _Axis([p.y for p in points], height - _BOTTOM, _TOP, allow_log=True)
    marks = [
        f'<g class="{colour_class(p.series)} mark"><title>{escape(p.tooltip)}</title>'
        f'<circle cx="{x_axis.pixel(p.x)}" cy="{y_axis.pixel(p.y)}" r="{_MARK_RADIUS}"/>'
        f'<text x="{x_axis.pixel(p.x)}" y="{y_axis.pixel(p.y) + 4}">{p.series + 1}</text></g>'
        for p in points
    ]
    return _chart(width, height, x_axis, y_axis, x_title, y_title, marks)


def lines(series: Sequence[Sequence[Point]], x_title: str, y_title: str) -> str:
    width, height = 1140, 320
    series = [_finite(points) for points in series]
    everything = [point for points in series for point in points]
    x_axis = _Axis([p.x for p in everything], _LEFT, width - _RIGHT, allow_log=False)
    y_axis = _Axis([p.y for p in everything], height - _BOTTOM, _TOP, allow_log=True)
    marks = []
    for points in filter(None, series):
        places = [(x_axis.pixel(p.x), y_axis.pixel(p.y)) for p in points]
        dots = "".join(
            f'<circle cx="{x}" cy="{y}" r="2.5"><title>{escape(point.tooltip)}</title></circle>'
            for point, (x, y) in zip(points, places, strict=True)
        )
        path = " ".join(f"{x},{y}" for x, y in places)
        colour = colour_class(points[0].series)
        marks.append(f'<g class="{colour} line"><polyline points="{path}"/>{dots}</g>')
    return _chart(width, height, x_axis, y_axis, x_title, y_title, marks)


def colour_class(series: int) -> str:
    """The first series has a colour to itself; the others take turns with seven."""
    return f"c{series and 1 + (series - 1) % 7}"


def _finite(points: Iterable[Point]) -> list[Point]:
    return [point for point in points if math.isfinite(point.x) and math.isfinite(point.y)]


def _chart(
    width: int,
    height: int,
    x_axis: _Axis,
    y_axis: _Axis,
    x_title: str,
    y_title: str,
    marks: list[str],
) -> str:
    bottom, right = height - _BOTTOM, width - _RIGHT
    y_title += " (log scale)" * y_axis.is_log
    label = escape(f"{y_title} against {x_title}")
    parts = [f'<svg viewBox="0 0 {width} {height}" role="img" aria-label="{label}">']
    for tick, text in zip(x_axis.ticks, x_axis.labels, strict=True):
        x = x_axis.pixel(tick)
        parts.append(f'<line x1="{x}" x2="{x}" y1="{_TOP}" y2="{bottom}"/>')
        parts.append(f'<text x="{x}" y="{bottom + 21}">{text}</text>')
    for tick, text in zip(y_axis.ticks, y_axis.labels, strict=True):
        y = y_axis.pixel(tick)
        parts.append(f'<line x1="{_LEFT}" x2="{right}" y1="{y}" y2="{y}"/>')
        parts.append(f'<text class="end" x="{_LEFT - 6}" y="{y + 4}">{text}</text>')
    parts.append(f'<text x="{(_LEFT + right) / 2}" y="{height - 5}">{escape(x_title)}</text>')
    turned = f"translate(12 {(_TOP + bottom) / 2}) rotate(-90)"
    parts.append(f'<text transform="{turned}">{escape(y_title)}</text>')
    return "\n".join([*parts, *marks, "</svg>"])
