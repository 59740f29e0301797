"""CUDA graphs of one model, and compiling their kernels side by side."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from weakref import WeakSet

import torch

from bitlinear.backends.cuda.interface import Device, Kernel, Launch
from bitlinear.backends.decoder import Result


class LazyGpu:
    """A Device that compiles each kernel at its first launch, or many at once in a rehearsal."""

    def __init__(self, gpu: Device) -> None:
        self.gpu, self.hardware, self.tensor_map = gpu, gpu.hardware, gpu.tensor_map
        self._loaded: dict[Kernel, Launch] = {}
        self._wanted: set[Kernel] | None = None

    def load(self, kernel: Kernel) -> Launch:
        def launch(*arguments: object) -> None:
            if self._wanted is not None:
                self._wanted.add(kernel)
                return
            if kernel not in self._loaded:
                self._loaded[kernel] = self.gpu.load(kernel)
            self._loaded[kernel](*arguments)

        return launch

    def rehearse(self, works: Iterable[Callable[[], object]]) -> None:
        """Run each without launching these kernels, and compile all that they asked for."""
        self._wanted = set()
        try:
            for work in works:
                work()
            missing = self._wanted - self._loaded.keys()
        finally:
            self._wanted = None
        with ThreadPoolExecutor() as pool:
            self._loaded.update(zip(missing, pool.map(self.gpu.load, missing), strict=True))


class Graphs:
    """They never run at the same time, so they share their memory."""

    def __init__(self, gpu: LazyGpu) -> None:
        self._gpu = gpu
        self._living: WeakSet[torch.cuda.CUDAGraph] = WeakSet()
        self._stream: torch.cuda.Stream | None = None

    def capture(self, work: Callable[[], Result]) -> Callable[[], Result]:
        """The result of a replay is good until the next replay of any of the graphs."""
        self._gpu.rehearse([work])
        graph, sibling = torch.cuda.CUDAGraph(), next(iter(self._living), None)
        # Memory is reused only within one stream.
        self._stream = self._stream or torch.cuda.Stream()
        pool = None if sibling is None else sibling.pool()
        with torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"):
            result = work()
        self._living.add(graph)

        def replay() -> Result:
            graph.replay()
            return result

        return replay
