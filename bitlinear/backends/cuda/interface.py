"""What planning and launching need from a GPU. The tests supply an emulated one."""

from collections.abc import Callable
from typing import NamedTuple, Protocol


class Hardware(NamedTuple):
    capability: tuple[int, int]
    num_sms: int
    shared_bytes: int  # the most that one block may use

    @property
    def is_hopper(self) -> bool:
        return self.capability == (9, 0)

    def max_exclusive_blocks(self, cluster_size: int) -> int:
        """About how many blocks, in clusters of `cluster_size`, can have an SM each.

        A cluster of more than two lies within one group of 16 or so, and some are in no such group.
        """
        if cluster_size <= 2:
            return self.num_sms
        groups, rest = divmod(self.num_sms * 10 // 11, 16)
        return max(groups * (16 // cluster_size) + rest // cluster_size, 1) * cluster_size


# For planning and compiling where the GPU is absent.
KNOWN_HARDWARE = {
    "a100": Hardware((8, 0), 108, 163 << 10),
    "rtx4090": Hardware((8, 9), 128, 99 << 10),
    "h100": Hardware((9, 0), 132, 227 << 10),
    "b200": Hardware((10, 0), 148, 227 << 10),
    "rtx5090": Hardware((12, 0), 170, 99 << 10),
}


class Kernel(NamedTuple):
    name: str
    source: str
    threads: int
    shared_bytes: int
    arguments: str  # a `struct` format: the first parameter, then any tensor maps
    cluster_size: int = 1  # blocks in a cluster
    exclusive_sm: bool = False  # whether each block gets its own SM, where there are enough
    overlaps: bool = True  # whether it may start while the previous kernel still runs


# launch(blocks, *arguments)
Launch = Callable[..., None]


class Device(Protocol):
    hardware: Hardware

    def load(self, kernel: Kernel) -> Launch:
        """Compile the kernel, or find it in the cache."""

    def tensor_map(self, address: int, rows: int, row_bytes: int, box_rows: int) -> bytes:
        """Describe a matrix to TMA, in swizzled boxes that are 128 bytes wide."""
