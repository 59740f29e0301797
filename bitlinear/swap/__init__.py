"""Swapping a model's linear layers for BitLinear."""

from bitlinear.swap.conversion import convert
from bitlinear.swap.patterns import Format, Overrides, resolve_formats
from bitlinear.swap.replace import replace_module
from bitlinear.swap.report import DenseTensor, LayerReport, Report, SkippedLayer
from bitlinear.swap.selection import Candidate, Selection, select_layers

__all__ = [
    "Candidate",
    "DenseTensor",
    "Format",
    "LayerReport",
    "Overrides",
    "Report",
    "Selection",
    "SkippedLayer",
    "convert",
    "replace_module",
    "resolve_formats",
    "select_layers",
]
