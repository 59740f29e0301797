"""CUDA graphs of one model. They never run at the same time, so they share their memory."""

from collections.abc import Callable
from weakref import WeakSet

import torch

from bitlinear.backends.decoder import Result


class Graphs:
    def __init__(self) -> None:
        self._living: WeakSet[torch.cuda.CUDAGraph] = WeakSet()

    def capture(self, work: Callable[[], Result]) -> Callable[[], Result]:
        """The result of a replay is good until the next replay of any of the graphs."""
        work()  # a trial, which compiles the kernels
        graph, sibling = torch.cuda.CUDAGraph(), next(iter(self._living), None)
        pool = None if sibling is None else sibling.pool()
        with torch.cuda.graph(graph, pool, torch.cuda.Stream(), capture_error_mode="thread_local"):
            result = work()
        self._living.add(graph)

        def replay() -> Result:
            graph.replay()
            return result

        return replay
