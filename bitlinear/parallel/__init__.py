"""Tensor parallelism: styles for `torch.distributed.tensor.parallel.parallelize_module`."""

from bitlinear.parallel.styles import ColwiseParallel, RowwiseParallel

__all__ = ["ColwiseParallel", "RowwiseParallel"]
