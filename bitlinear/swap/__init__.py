"""Swapping a model's float layers for packed ones, and back."""

from bitlinear.swap.candidates import Candidate
from bitlinear.swap.conversion import convert
from bitlinear.swap.dequantizing import dequantize
from bitlinear.swap.patterns import Format, Overrides, resolve_formats
from bitlinear.swap.recipe import LayerRecipe, PackedLayer, Recipe, pack_layer
from bitlinear.swap.replace import module_for, replace_module
from bitlinear.swap.report import DenseTensor, LayerReport, Report, SkippedLayer
from bitlinear.swap.resizing import keep_resizable
from bitlinear.swap.selection import Selection, select_layers

__all__ = [
    "Candidate",
    "DenseTensor",
    "Format",
    "LayerRecipe",
    "LayerReport",
    "Overrides",
    "PackedLayer",
    "Recipe",
    "Report",
    "Selection",
    "SkippedLayer",
    "convert",
    "dequantize",
    "keep_resizable",
    "module_for",
    "pack_layer",
    "replace_module",
    "resolve_formats",
    "select_layers",
]
