"""Text generation: a fused decode loop for the Llama family, and transformers' for the rest."""

from bitlinear.decoding.generation import SlowGenerationWarning, generate

__all__ = ["SlowGenerationWarning", "generate"]
