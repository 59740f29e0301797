"""Speed-up against rows, one panel a format."""

from pathlib import Path
from typing import Any

from bitlinear.benchmark.contenders import NAMES, OURS
from bitlinear.benchmark.results import Results
from bitlinear.packing import ceil_div

_COLUMNS = 3
_STYLES: dict[str, dict[str, Any]] = {
    "auto": {"color": "#0072b2", "marker": "o", "linewidth": 2.5, "zorder": 3},
    "fused": {"color": "#56b4e9", "marker": "o", "markersize": 3, "linestyle": ":", "zorder": 3},
    "fallback": {"color": "#888888", "marker": "v"},
    "torch-int4": {"color": "#e69f00", "marker": "s", "linestyle": "--"},
    "humming": {"color": "#009e73", "marker": "D", "linestyle": "--"},
    "gemlite": {"color": "#cc79a7", "marker": "^", "linestyle": "--"},
}


def check_can_plot(path: Path) -> None:
    """Called before a run, so that a missing library does not waste it."""
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError as error:
        raise ImportError("--plot needs matplotlib: pip install matplotlib") from error
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"cannot draw a file named {path.name}: end it in .png, .svg or .pdf")


def save_plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    speedups = results.speedups()
    if not speedups:
        raise ValueError("there is nothing to plot: no contender but dense ran every shape")
    formats = list(dict.fromkeys(s.format for s in speedups if s.format)) or [""]
    columns = 2 if len(formats) == 4 else min(len(formats), _COLUMNS)
    lines = ceil_div(len(formats), columns)
    figure = Figure((max(4 * columns, 6.5), 3.2 * lines + 1.1), layout="constrained")
    panels = figure.subplots(lines, columns, sharey=True, squeeze=False).flatten()
    for panel in panels[len(formats) :]:
        panel.remove()
    for panel, format in zip(panels, formats, strict=False):
        _draw_panel(panel, results, format)
    for panel in panels[::columns]:
        panel.set_ylabel("speed-up over dense")
    handles = {line.get_label(): line for panel in panels for line in panel.get_lines()}
    figure.legend(
        handles.values(), handles, loc="outside lower center", ncols=2 + columns, frameon=False
    )
    shapes = results.shapes
    subject = next(iter(shapes)) if len(shapes) == 1 else f"geometric mean of {len(shapes)} shapes"
    figure.suptitle(
        f"{results.machine.name}\n{subject}" + f" of {results.model}" * bool(results.model)
    )
    figure.savefig(path, dpi=150)


def _draw_panel(panel: Any, results: Results, format: str) -> None:
    speedups = [s for s in results.speedups() if s.format in (format, None)]
    leader = next((name for name in OURS if any(s.contender == name for s in speedups)), None)
    for name in NAMES:
        points = sorted((s.rows, s.geometric_mean) for s in speedups if s.contender == name)
        if points:
            label = f"bitlinear {name}" if name in OURS else name
            panel.plot(*zip(*points, strict=True), label=label, **_STYLES[name])
        for point in points if name == leader else ():
            above = {"xytext": (0, 7), "textcoords": "offset points", "ha": "center"}
            panel.annotate(f"{point[1]:.2f}", point, fontsize=8, zorder=5, **above)
    panel.axhline(1, color="black", linewidth=0.8, label="dense")
    panel.set_xscale("log", base=2)
    counts = sorted({s.rows for s in speedups})
    panel.set_xticks(counts, map(str, counts), rotation=45 if len(counts) > 8 else 0)
    panel.minorticks_off()
    panel.margins(x=0.08)
    panel.set_ylim(0, 1.15 * max(1, *(s.geometric_mean for s in results.speedups())))
    panel.set(title=format, xlabel="rows")
    panel.grid(alpha=0.25)
    panel.spines[["top", "right"]].set_visible(False)
