"""`distill`: training a ternary student against the float model."""

from bitlinear.training.distillation import distill
from bitlinear.training.report import DistillReport

__all__ = ["DistillReport", "distill"]
