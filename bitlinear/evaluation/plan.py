"""What a comparison is asked to do."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

from bitlinear.backends.base import Activations
from bitlinear.fitting import BasesChoice, GroupSizeChoice
from bitlinear.swap.recipe import Embeddings


@dataclass(frozen=True)
class Setting:
    bases: BasesChoice = "auto"
    group_size: GroupSizeChoice = "auto"
    activations: Activations | None = None
    bits: float | None = None
    calibrated: bool = False
    rotate: bool = False
    embeddings: Embeddings | None = None

    def __str__(self) -> str:
        parts = [
            f"{self.bits:g} bits" if self.bits else "",
            f"{self.bases} base{'s' * (self.bases != 1)}" if self.bases != "auto" else "",
            scales_name(self.group_size) if self.group_size != "auto" else "",
            f"{self.activations} input" if self.activations else "",
            "calibrated" if self.calibrated and not self.bits else "",
            "rotated" if self.rotate else "",
            f"{self.embeddings} embeddings" if self.embeddings else "",
        ]
        return ", ".join(filter(None, parts)) or "default"


@dataclass(frozen=True)
class Plan:
    """What to compare with `source`, and how. `data` and `calibration` are text or tensor files."""

    source: str
    device: torch.device
    packed: Sequence[str] = ()
    settings: Sequence[Setting] = ()
    int4: bool = True
    skip: Sequence[str] = ()
    include: Sequence[str] = ()
    data: Path | None = None
    calibration: Path | None = None
    windows: int = 16
    dtype: torch.dtype | None = None
    prompt: str = "What is the capital of France?"
    new_tokens: int = 32
    announce: Callable[[str], None] = field(default=lambda message: None)


def scales_name(group_size: GroupSizeChoice) -> str:
    return f"groups of {group_size}" if isinstance(group_size, int) else f"{group_size} scales"
