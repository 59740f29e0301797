"""Models that earlier releases pickled look for these classes here."""

from bitlinear.checkpoints.hf.quantizer import BitLinearConfig, BitLinearQuantizer

__all__ = ["BitLinearConfig", "BitLinearQuantizer"]
