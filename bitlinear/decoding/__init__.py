"""Text generation: a fused decoder where there is one, else a graph around transformers' step."""

from bitlinear.decoding.generation import generate
from bitlinear.decoding.runner import SlowGenerationWarning
from bitlinear.decoding.transformers_loop import install
from bitlinear.import_hooks import when_imported

__all__ = ["SlowGenerationWarning", "generate"]

when_imported("transformers.generation.utils", install)
