"""What a comparison found, as a table and as JSON."""

import math
import unicodedata
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, NamedTuple

from bitlinear.evaluation.accuracy import Accuracy
from bitlinear.evaluation.latency import Latency
from bitlinear.text import format_table

_WORST_LAYERS = 3


class LayerError(NamedTuple):
    """`error` is relative to the original weight, in the Frobenius norm."""

    name: str
    format: str
    error: float


@dataclass(frozen=True)
class Result:
    """One version of the model. `bits_per_weight` is over the layers that packing converts."""

    name: str
    kind: Literal["original", "int4", "gguf", "bitlinear"]
    bits_per_weight: float
    file_bytes: int
    memory_bytes: int
    accuracy: Accuracy
    latency: Latency
    sample: str | None = None
    fit_seconds: float | None = None
    layers: list[LayerError] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def worst_layers(self) -> list[LayerError]:
        inexact = [layer for layer in self.layers if layer.error]
        return sorted(inexact, key=lambda layer: -layer.error)[:_WORST_LAYERS]

    def to_dict(self) -> dict[str, Any]:
        fields = asdict(self)
        fields |= fields.pop("accuracy") | fields.pop("latency")
        fields["worst_layers"] = [layer._asdict() for layer in self.worst_layers]
        fields["layers"] = [layer._asdict() for layer in fields.pop("layers")]
        # JSON has no NaN or Inf; the notes say when a model gave them.
        return {
            name: None if isinstance(value, float) and not math.isfinite(value) else value
            for name, value in fields.items()
        }


class Column(NamedTuple):
    title: str
    value: Callable[[Result], float | None]
    format: str

    def text(self, result: Result) -> str:
        value = self.value(result)
        if value is None:
            return "-"
        # Rounding can leave a KL of zero slightly negative.
        return f"{value:.3g}" if value >= 1e6 else format(max(value, 0.0), self.format)


BITS = Column("bits/weight", lambda r: r.bits_per_weight, ".2f")
FILE = Column("file MB", lambda r: r.file_bytes / 1e6, ".1f")
KL = Column("KL", lambda r: r.accuracy.kl, ".4f")
OUTPUT_ERROR = Column("output error", lambda r: r.accuracy.output_error, ".4f")
LATENCIES = (
    Column("prefill ms", lambda r: r.latency.prefill_ms, ".1f"),
    Column("decode ms/token", lambda r: r.latency.decode_ms, ".2f"),
    Column("forward ms", lambda r: r.latency.forward_ms, ".2f"),
)
_COLUMNS = (
    BITS,
    FILE,
    Column("memory MB", lambda r: r.memory_bytes / 1e6, ".1f"),
    Column("perplexity", lambda r: r.accuracy.perplexity, ".2f"),
    KL,
    Column("top-1", lambda r: r.accuracy.top1, ".1%"),
    OUTPUT_ERROR,
    Column("cosine", lambda r: r.accuracy.cosine, ".4f"),
    *LATENCIES,
    Column("tokens/s", lambda r: r.latency.tokens_per_second, ".1f"),
    Column("fit s", lambda r: r.fit_seconds, ".0f"),
)


@dataclass(frozen=True)
class Comparison:
    """`conditions` says how it was measured. The first result is the original's."""

    source: str
    conditions: dict[str, str]
    prompt: str | None
    results: list[Result]

    @property
    def columns(self) -> list[Column]:
        return [c for c in _COLUMNS if any(c.value(r) is not None for r in self.results)]

    def to_dict(self) -> dict[str, Any]:
        return {
            "source": self.source,
            "conditions": self.conditions,
            "prompt": self.prompt,
            "results": [result.to_dict() for result in self.results],
        }

    def __str__(self) -> str:
        header = ["", *(column.title for column in self.columns)]
        rows = [[r.name, *(column.text(r) for column in self.columns)] for r in self.results]
        lines = [self.source, *(f"  {key}: {value}" for key, value in self.conditions.items())]
        lines += ["", *format_table(header, rows).split("\n")]
        if inexact := [result for result in self.results if result.worst_layers]:
            lines += ["", "Worst layers, by relative weight error"]
            for result in inexact:
                worst = (f"{layer.name} {layer.error:.3f}" for layer in result.worst_layers)
                lines.append(f"  {result.name}: {', '.join(worst)}")
        if self.prompt is not None:
            lines += ["", f"Sample output for: {self.prompt}"]
            lines += [f"  {r.name}: {(r.sample or '').strip()}" for r in self.results]
        if notes := [f"  {r.name}: {note}" for r in self.results for note in r.notes]:
            lines += ["", "Notes", *notes]
        return "\n".join(map(printable, lines))


def printable(text: str, keep: str = "") -> str:
    """Control characters spelled out, so that generated text cannot steer a terminal."""
    return "".join(
        ascii(char)[1:-1]
        if unicodedata.category(char) in ("Cc", "Cs") and char not in keep
        else char
        for char in text
    )
