"""A comparison as one HTML page that loads nothing and runs no script."""

from collections.abc import Iterable
from html import escape

from bitlinear.evaluation import charts
from bitlinear.evaluation.charts import Point
from bitlinear.evaluation.results import (
    FILE,
    KL,
    LATENCIES,
    OUTPUT_ERROR,
    Column,
    Comparison,
    printable,
)

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_STYLE = """
:root { color-scheme: light dark; --rule: #8884; --faint: light-dark(#555, #aaa) }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 1180px; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem; overflow-wrap: anywhere }
h2 { font-size: 1.15rem; margin: 2rem 0 .25rem }
p, dt { color: var(--faint) }
p { margin: .25rem 0 .75rem }
dl { display: grid; grid-template-columns: max-content 1fr; gap: 0 1rem }
dd { margin: 0; overflow-wrap: anywhere }
.scroll { overflow-x: auto }
.scroll svg { min-width: 760px }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: .35rem .6rem; border-bottom: 1px solid var(--rule); text-align: right }
th { font-weight: 600 }
tr > :first-child { text-align: left; min-width: 11rem; overflow-wrap: anywhere }
.prose th { width: 16rem; vertical-align: top }
.prose td { text-align: left; white-space: pre-wrap; overflow-wrap: anywhere }
.charts { display: grid; grid-template-columns: repeat(auto-fit, minmax(280px, 1fr)); gap: 1rem }
.charts svg { max-width: 520px }
.legend span { display: inline-block; margin-right: 1rem; overflow-wrap: anywhere }
.key { display: inline-block; width: 18px; margin-right: .4rem; border-radius: 9px; color: #fff;
  background: var(--colour); font: 600 11px/18px system-ui, sans-serif; text-align: center }
svg line { stroke: var(--rule) }
svg text { fill: var(--faint); font-size: 12px; text-anchor: middle }
svg .end { text-anchor: end }
svg circle { fill: var(--colour) }
.mark circle { stroke: Canvas; fill-opacity: .9 }
.mark text { fill: #fff; font-size: 11px; font-weight: 600 }
.line polyline { fill: none; stroke: var(--colour); stroke-opacity: .4 }
.c0 { --colour: #777 } .c1 { --colour: #c77800 } .c2 { --colour: #1f77c4 }
.c3 { --colour: #00926a } .c4 { --colour: #c2478f } .c5 { --colour: #7d5bd0 }
.c6 { --colour: #d1462f } .c7 { --colour: #6f8a12 }
"""
_MEANINGS = {
    "bits/weight": "Bits are over the converted layers, scales included; file and memory are the "
    "whole model's weights.",
    "KL": "KL is the divergence from the original's predictions in nats, and top-1 how often the "
    "first choice is the same.",
    "tokens/s": "Tokens a second are of bitlinear.generate for packed models, and of transformers' "
    "loop for the others.",
    "output error": "Output error is the relative L2 distance from the original's output.",
}


def render(comparison: Comparison) -> str:
    conditions = "".join(
        f"<dt>{_text(key)}</dt><dd>{_text(value)}</dd>"
        for key, value in comparison.conditions.items()
    )
    return "\n".join(
        [
            '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
            f"<title>{_text(comparison.source)}: bitlinear compare</title>",
            f"<style>{_STYLE}</style>\n</head>\n<body>",
            f"<h1>{_text(comparison.source)}</h1>\n<dl>{conditions}</dl>",
            _table(comparison),
            _prose(comparison, "Notes", "", ("\n".join(r.notes) for r in comparison.results)),
            _trade_offs(comparison),
            _layers(comparison),
            _prose(
                comparison,
                "Sample output",
                f"Greedy, for: {comparison.prompt}",
                ((result.sample or "").strip() for result in comparison.results),
            ),
            "</body>\n</html>\n",
        ]
    )


def _text(text: str) -> str:
    return escape(printable(text, keep="\n\t"))


def _label(comparison: Comparison, index: int) -> str:
    key = f'<b class="key {charts.colour_class(index)}">{index + 1}</b>'
    return key + _text(comparison.results[index].name)


def _legend(comparison: Comparison, indices: Iterable[int]) -> str:
    entries = "".join(f"<span>{_label(comparison, index)}</span>" for index in indices)
    return f'<p class="legend">{entries}</p>'


def _table(comparison: Comparison) -> str:
    columns = comparison.columns
    header = "".join(f'<th scope="col">{column.title}</th>' for column in columns)
    rows = "\n".join(
        f'<tr><th scope="row">{_label(comparison, index)}</th>'
        + "".join(f"<td>{column.text(result)}</td>" for column in columns)
        + "</tr>"
        for index, result in enumerate(comparison.results)
    )
    meanings = " ".join(_MEANINGS[c.title] for c in columns if c.title in _MEANINGS)
    table = f"<table>\n<tr><td></td>{header}</tr>\n{rows}\n</table>"
    return f'<div class="scroll">{table}</div>\n<p>{meanings}</p>'


def _trade_offs(comparison: Comparison) -> str:
    loss = KL if KL in comparison.columns else OUTPUT_ERROR
    costs = [column for column in (FILE, *LATENCIES) if column in comparison.columns]
    plots = "\n".join(_scatter(comparison, cost, loss) for cost in costs)
    return (
        "<h2>Accuracy against size and latency</h2>\n"
        "<p>Lower and further left is better.</p>\n"
        f"{_legend(comparison, range(len(comparison.results)))}\n"
        f'<div class="charts">{plots}</div>'
    )


def _scatter(comparison: Comparison, cost: Column, loss: Column) -> str:
    points = []
    for index, result in enumerate(comparison.results):
        x, y = cost.value(result), loss.value(result)
        if x is not None and y is not None:
            figures = ", ".join(f"{column.title} {column.text(result)}" for column in (loss, cost))
            points.append(Point(index, x, y, printable(f"{result.name}: {figures}")))
    return charts.scatter(points, cost.title, loss.title)


def _layers(comparison: Comparison) -> str:
    results = comparison.results
    inexact = [index for index, result in enumerate(results) if result.worst_layers]
    if not inexact:
        return "<h2>Error by layer</h2>\n<p>Every packed layer is exact.</p>"
    longest_first = sorted(results, key=lambda result: -len(result.layers))
    names = dict.fromkeys(layer.name for result in longest_first for layer in result.layers)
    places = {name: place for place, name in enumerate(names, 1)}
    series = [
        [
            Point(index, places[name], error, printable(f"{name} ({format}): {error:.4f}"))
            for name, format, error in results[index].layers
        ]
        for index in inexact
    ]
    worst = (
        "\n".join(f"{error:.3f}  {name} ({format})" for name, format, error in result.worst_layers)
        for result in results
    )
    return (
        "<h2>Error by layer</h2>\n<p>Point at a layer for its name and format. Calibration accepts "
        "more error in the weights for less in the output, so judge it by the table above.</p>\n"
        f"{_legend(comparison, inexact)}\n"
        f'<div class="scroll">{charts.lines(series, "layer", "relative weight error")}</div>\n'
        + _prose(comparison, "Worst layers", "", worst)
    )


def _prose(comparison: Comparison, title: str, remark: str, texts: Iterable[str]) -> str:
    """A section with each result's text, or nothing if none has any."""
    rows = "\n".join(
        f'<tr><th scope="row">{_label(comparison, index)}</th>'
        f'<td dir="auto">{_text(text)}</td></tr>'
        for index, text in enumerate(texts)
        if text
    )
    remark = f"<p>{_text(remark)}</p>\n" if remark else ""
    return f'<h2>{title}</h2>\n{remark}<table class="prose">\n{rows}\n</table>' if rows else ""
