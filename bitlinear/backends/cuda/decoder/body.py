"""The kernels that share kernels/decoder/entry.cu: the mixers, the sampler, small ones."""

from dataclasses import asdict, dataclass
from functools import cache, partial
from typing import ClassVar

import torch

from bitlinear.backends.cuda.interface import Kernel
from bitlinear.backends.cuda.source import kernel_source


@dataclass(frozen=True, kw_only=True)
class Body:
    """A variant of the template named like the subclass. Each field is a member of its config."""

    header: ClassVar[str]  # in kernels/
    operands: ClassVar[str]  # the `struct` format of its Operands
    triggers: ClassVar[bool] = True  # whether the next kernel may start before this one ends
    # Whether it may even before the previous one ends, so that a GEMV loads its weights meanwhile.
    triggers_first: ClassVar[bool] = False

    threads: int
    cluster_size: int = 1
    resident_blocks: int = 1  # that must fit on one SM, which caps the registers

    def shared_bytes(self) -> int:
        """The kernel asserts at compile time that this is enough."""
        return 16

    def kernel(self) -> Kernel:
        name, shared_bytes = f"bitlinear_{self.header.replace('/', '_')}", self.shared_bytes()
        cluster = f"__cluster_dims__({self.cluster_size})" if self.cluster_size > 1 else ""
        preamble = [
            f'#include "{self.header}.cuh"',
            f"using Body = {type(self).__name__}<Config>;",
            f"#define ENTRY {name}",
            f"#define CLUSTER {cluster}",
        ]
        settings = asdict(self) | {"shared_bytes": shared_bytes, "triggers": self.triggers}
        settings["triggers_first"] = self.triggers_first
        source = kernel_source("decoder/entry", settings, preamble)
        return Kernel(name, source, self.threads, shared_bytes, self.operands, self.cluster_size)


class MixerMemory:
    """Device memory that the mixers of a batch share, so that it stays in the L2 cache."""

    def __init__(self, mixers: int, device: torch.device) -> None:
        zeros = partial(torch.zeros, dtype=torch.int64, device=device)
        # One to spare for the last mixer's prefetch_next, in kernels/decoder/exchange.cuh.
        self.records = iter(zeros(mixers + 1, 4))
        self.scratch = cache(lambda variant, size: zeros(size // 8))


def padded_tile_bytes(dtype: torch.dtype, rows: int, columns: int) -> int:
    """Of a PaddedTile, in kernels/decoder/fragments.cuh."""
    return rows * (columns * dtype.itemsize + 16)


def addresses(*tensors: torch.Tensor | None) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
