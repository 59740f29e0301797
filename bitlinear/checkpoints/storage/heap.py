"""Keeping peak memory near the size of what is kept."""

import ctypes
import sys
from collections.abc import Iterable, Iterator
from typing import TypeVar

_Item = TypeVar("_Item")

_LAYERS_BETWEEN_TRIMS = 14


def trimming(layers: Iterable[_Item]) -> Iterator[_Item]:
    """Iterate, now and then giving freed memory back to the system.

    glibc holds on to the temporaries that lie between lasting tensors, and seldom reuses them. Over
    a whole model that can add a third to the peak.
    """
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
    for count, layer in enumerate(layers, start=1):
        yield layer
        if trim is not None and count % _LAYERS_BETWEEN_TRIMS == 0:
            trim(ctypes.c_size_t(0))
