"""What a distillation did."""

from dataclasses import dataclass, field
from typing import Any

from bitlinear.swap import Report

_FIGURES = {"kl": "KL {:.3f}", "top1": "top-1 agreement {:.1%}", "cosine": "cosine {:.3f}"}


@dataclass(frozen=True, repr=False)
class DistillReport(Report):
    """`history` has the `seconds`, `steps` and `tokens` so far at each measurement, with `kl` and
    `top1` for a model that has logits and `cosine` for any other."""

    history: list[dict[str, float]] = field(default_factory=list)
    held_out: bool = True  # whether the samples measured were kept out of training

    @property
    def warnings(self) -> list[str]:
        """A trained weight is far from the float one by design, so its error is no warning."""
        return list(self.notes)

    def summary(self) -> str:
        first, last = self.history[0], self.history[-1]
        samples = "held-out samples" if self.held_out else "samples that it trained on"
        return (
            f"{super().summary()}\nTrained for {last['steps']:,} steps on {last['tokens']:,} "
            f"tokens, in {last['seconds']:.0f} s.\nOn {samples}: {describe(last)}; "
            f"before training, {describe(first)}."
        )

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"history": self.history, "held_out": self.held_out}


def describe(figures: dict[str, float]) -> str:
    return ", ".join(form.format(figures[key]) for key, form in _FIGURES.items() if key in figures)
