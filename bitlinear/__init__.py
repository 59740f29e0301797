"""Fast ternary (1.58-bit) linear layers for PyTorch."""

from bitlinear.crosscheck import debug
from bitlinear.fitting import pack
from bitlinear.layer import BitLinear
from bitlinear.packing import PackedTensor

__all__ = ["BitLinear", "PackedTensor", "debug", "pack"]
