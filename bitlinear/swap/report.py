"""What a conversion did."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from torch import nn

from bitlinear.int8 import Int8Tensor, Matrix
from bitlinear.packed_module import PackedModule
from bitlinear.packing import GroupSize
from bitlinear.text import format_table, some_of

# Three bases fit to about 0.05 and keep a language model usable. Two fit to 0.15, which doubles a
# small one's perplexity, and one base to 0.43.
_HIGH_ERROR = 0.12
# With calibration the error in the weights says little, but one base is still too few.
_FEW_CALIBRATED_BITS = 3.9
_LARGE_SHARE = 0.01
_MOST_LISTED = 8


class ReportWarning(UserWarning):
    """One of a report's warnings, for callers that print the report to filter out."""


@dataclass(frozen=True)
class LayerReport:
    """`error` is `|packed - W| / |W|`; `output_error` the same for the calibration outputs."""

    name: str
    shape: tuple[int, int]
    bases: int
    group_size: GroupSize
    activations: str
    bits_per_weight: float
    error: float
    output_error: float | None = None

    @classmethod
    def of(
        cls,
        name: str,
        packed: Matrix,
        activations: str,
        error: float,
        output_error: float | None = None,
    ) -> Self:
        shape = (packed.shape[0], packed.shape[1])
        layout = (packed.bases, packed.group_size, activations, packed.bits_per_weight)
        return cls(name, shape, *layout, error, output_error)

    @property
    def weights(self) -> int:
        return math.prod(self.shape)

    @property
    def lossless(self) -> bool:
        return self.error == 0


@dataclass(frozen=True)
class SkippedLayer:
    name: str
    reason: str


@dataclass(frozen=True)
class DenseTensor:
    """A parameter that stays in floats."""

    name: str
    shape: tuple[int, ...]

    @property
    def weights(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True, repr=False)
class Report:
    """`dense` lists every parameter left in floats; `notes` are things the user should know.

    `embeddings` has what that option packed, which `converted` and its bits leave out.
    """

    converted: list[LayerReport]
    skipped: list[SkippedLayer]
    dense: list[DenseTensor]
    packed_before: int = 0
    notes: list[str] = field(default_factory=list)
    embeddings: list[LayerReport] = field(default_factory=list)

    @classmethod
    def of(
        cls,
        model: nn.Module,
        converted: list[LayerReport],
        skipped: list[SkippedLayer],
        notes: Iterable[str] = (),
        embeddings: Sequence[LayerReport] = (),
    ) -> Self:
        """The report for `model` once its layers are swapped. It may be on the meta device."""
        dense = [
            DenseTensor(name, tuple(parameter.shape))
            for name, parameter in model.named_parameters()
            if not nn.parameter.is_lazy(parameter)
        ]
        layers = {id(m.codes): m for m in model.modules() if isinstance(m, PackedModule)}
        packed = sum(layer.in_features * layer.out_features for layer in layers.values())
        before = max(0, packed - _weights([*converted, *embeddings]))
        return cls(converted, skipped, dense, before, list(notes), list(embeddings))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"embeddings": []} | state)  # older pickles lack that field

    @property
    def total_parameters(self) -> int:
        return _weights([*self.converted, *self.embeddings, *self.dense]) + self.packed_before

    @property
    def converted_share(self) -> float:
        """The share of all the model's parameters that this conversion packed."""
        return _weights(self.converted + self.embeddings) / max(self.total_parameters, 1)

    @property
    def bits_per_weight(self) -> float:
        """Over the converted layers, scales included."""
        return _bits_per_weight(self.converted)

    @property
    def lossless(self) -> bool:
        return all(layer.lossless for layer in self.converted + self.embeddings)

    @property
    def left_behind(self) -> list[DenseTensor]:
        """The large parameters left in floats, largest first."""
        sizes = sorted(layer.weights for layer in self.converted)
        large = min([_LARGE_SHARE * self.total_parameters, *sizes[len(sizes) // 2 :][:1]])
        found = [t for t in self.dense if len(t.shape) > 1 and t.weights >= large]
        return sorted(found, key=lambda tensor: -tensor.weights)

    @property
    def warnings(self) -> list[str]:
        found = list(self.notes)
        fitted = [layer for layer in self.converted if not layer.lossless]
        plain = [layer for layer in fitted if layer.output_error is None]
        calibrated = [layer for layer in fitted if layer.output_error is not None]
        if high := [layer for layer in plain if layer.error > _HIGH_ERROR]:
            worst = max(high, key=lambda layer: layer.error)
            found.append(
                f"{len(high)} of {len(self.converted)} layers have an error high enough to ruin "
                f"the model (up to {worst.error:.0%}, in {worst.name}). Their weights were not "
                "trained to be ternary: use more bases, smaller groups or calibration"
            )
        elif clipped := [layer for layer in fitted if layer.group_size == "matrix"]:
            found.append(
                f"{len(clipped)} layers were fitted with one scale per matrix, which clips the "
                "largest weights and can ruin the model even at a low error: use groups"
            )
        if calibrated and _bits_per_weight(calibrated) < _FEW_CALIBRATED_BITS:
            found.append(
                f"at {_bits_per_weight(calibrated):.2f} bits a weight the error is high enough to "
                "ruin a model that was not trained to be ternary, even with calibration"
            )
        if not (self.converted or self.embeddings or self.packed_before):
            found.append("no layer was converted: " + "; ".join(self._skipped_by_reason()))
        return found

    def to_dict(self) -> dict[str, Any]:
        return {
            "lossless": self.lossless,
            "bits_per_weight": self.bits_per_weight,
            "converted_share": self.converted_share,
            "total_parameters": self.total_parameters,
            "converted": [asdict(layer) | {"lossless": layer.lossless} for layer in self.converted],
            "skipped": [asdict(layer) for layer in self.skipped],
            "left_behind": [asdict(tensor) for tensor in self.left_behind],
            "warnings": self.warnings,
        } | ({"embeddings": list(map(asdict, self.embeddings))} if self.embeddings else {})

    def summary(self) -> str:
        """Everything but the table of layers and the warnings."""
        fitted = [layer for layer in self.converted if not layer.lossless]
        lines = [
            f"Converted {len(self.converted)} layers, {self.converted_share:.1%} of all "
            f"parameters, at {self.bits_per_weight:.2f} bits a weight."
        ]
        if exact := len(self.converted) - len(fitted):
            lines.append(f"Packed without loss: {exact} layers that were already ternary.")
        if fitted:
            worst = max(fitted, key=lambda layer: layer.error)
            mean = sum(layer.error for layer in fitted) / len(fitted)
            calibrated = any(layer.output_error is not None for layer in fitted)
            lines.append(
                f"Fitted{' with calibration' if calibrated else ''}, with some loss: "
                f"{len(fitted)} layers, mean weight error {mean:.3f}, "
                f"worst {worst.error:.3f} ({worst.name})."
            )
        for layer in self.embeddings:
            form = "int8" if layer.group_size == Int8Tensor.group_size else "ternary"
            loss = "without loss" if layer.lossless else f"with an error of {layer.error:.4f}"
            lines.append(f"Packed {layer.name} {list(layer.shape)} as {form}, {loss}.")
        lines += [f"Skipped {line}" for line in self._skipped_by_reason()]
        if left := self.left_behind:
            share = _weights(left) / self.total_parameters
            names = some_of([f"{t.name} {list(t.shape)}" for t in left], _MOST_LISTED)
            lines.append(f"Large tensors left in floats, {share:.1%} of all parameters: {names}")
        return "\n".join(lines)

    def table(self) -> str:
        header = ["layer", "shape", "bases", "scales", "activations", "bits", "error"]
        calibrated = any(layer.output_error is not None for layer in self.converted)
        rows = [
            [
                layer.name,
                "{} x {}".format(*layer.shape),
                str(layer.bases),
                str(layer.group_size),
                layer.activations,
                f"{layer.bits_per_weight:.2f}",
                "exact" if layer.lossless else f"{layer.error:.4f}",
                "" if layer.output_error is None else f"{layer.output_error:.4f}",
            ][: len(header) + calibrated]
            for layer in self.converted
        ]
        return format_table(header + ["output error"] * calibrated, rows)

    def __str__(self) -> str:
        table = [self.table(), ""] if self.converted else []
        return "\n".join([*table, self.summary(), *(f"Warning: {w}" for w in self.warnings)])

    def __repr__(self) -> str:
        return self.summary()

    def _skipped_by_reason(self) -> list[str]:
        names = defaultdict(list)
        for layer in self.skipped:
            names[layer.reason].append(layer.name)
        return [f"{some_of(group, _MOST_LISTED)}: {reason}" for reason, group in names.items()]


def _weights(items: Sequence[LayerReport | DenseTensor]) -> int:
    return sum(item.weights for item in items)


def _bits_per_weight(layers: list[LayerReport]) -> float:
    bits = sum(round(layer.bits_per_weight * layer.weights) for layer in layers)
    return bits / max(_weights(layers), 1)
