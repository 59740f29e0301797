"""Running a model on all calibration batches at once, stopping at each layer in turn.

A layer is fitted to inputs that already went through the packed layers before it, so every batch
must wait at that layer until it is fitted. Each forward pass therefore gets a thread, used as a
coroutine: only one ever runs. That needs no knowledge of the model's structure, runs it once per
batch, and holds only the activations that are alive at the current layer.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

_current = threading.local()


class _Abandoned(BaseException):
    """Unwinds a forward pass, past any `except Exception` in the model."""


class PausedForward:
    """One forward pass that can be paused. `waiting` is the layer it stopped at, with its input."""

    def __init__(self, forward: Callable[[], object], packed: bool) -> None:
        self.packed = packed
        self.waiting: tuple[int, torch.Tensor] | None = None
        self._forward = forward
        self._error: BaseException | None = None
        self._abandoned = False
        self._resumed, self._paused = threading.Semaphore(0), threading.Semaphore(0)
        self._stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def advance(self) -> None:
        """Run until the next `wait_at`, or to the end."""
        self.waiting = None
        self._resumed.release()
        self._paused.acquire()
        if self._error is not None:
            raise self._error

    def wait_at(self, layer: int, x: torch.Tensor) -> None:
        if not self._abandoned:
            self.waiting = layer, x
            self._paused.release()
            self._resumed.acquire()
        if self._abandoned:
            raise _Abandoned

    def rows_at(self, layer: int) -> torch.Tensor | None:
        """The input as `[rows, in]`, if it waits at `layer`."""
        if self.waiting is None or self.waiting[0] != layer:
            return None
        return self.waiting[1].reshape(-1, self.waiting[1].shape[-1])

    def abandon(self) -> None:
        self._abandoned = True
        self._resumed.release()
        self._thread.join()
        self.waiting = None

    def _run(self) -> None:
        self._resumed.acquire()
        try:
            if not self._abandoned:
                _current.paused = self
                if self._stream is not None:
                    torch.cuda.set_stream(self._stream)
                with torch.no_grad():
                    self._forward()
        except _Abandoned:
            pass
        except BaseException as error:
            self._error = error
        finally:
            self._paused.release()


def current_forward() -> PausedForward | None:
    return getattr(_current, "paused", None)


@contextmanager
def paused_forwards() -> Iterator[list[PausedForward]]:
    """A list to put them in; they are all ended on the way out."""
    forwards: list[PausedForward] = []
    try:
        yield forwards
    finally:
        for paused in forwards:
            paused.abandon()


def stops(forwards: Sequence[PausedForward]) -> Iterator[int]:
    """Yield each layer that forward passes wait at, then let those go on.

    A router sends them different ways. Serving the lowest layer first lets them meet again.
    """
    ready = list(forwards)
    while True:
        for paused in ready:
            paused.advance()
        waiting = [(paused.waiting[0], paused) for paused in forwards if paused.waiting]
        if not waiting:
            return
        layer = min(index for index, _ in waiting)
        ready = [paused for index, paused in waiting if index == layer]
        yield layer
