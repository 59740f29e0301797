"""Forward and backward passes as CUDA graphs. A small model's would leave the GPU half idle."""

import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from bitlinear.swap.calibrate.batches import Batch, layout_of, values_of

_MOST_GRAPHS = 64

# Takes a batch and its mask, adds to the gradients, and returns the loss.
Passes = Callable[[Batch, torch.Tensor | None], torch.Tensor]


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Batch
    loss: torch.Tensor


class CapturedPasses:
    """A graph for each shape of batch. If the model allows none, a line in `notes` says so."""

    def __init__(self, blocks: list[nn.Module], device: torch.device, notes: list[str]) -> None:
        self._device, self._notes, self._stream = device, notes, torch.cuda.Stream(device)
        self._graphs: dict[Hashable, _Graph] = {}
        self._refused = False
        for block in blocks:
            block.forward = _AsRehearsed(block.forward)

    def run(self, passes: Passes, batch: Batch, kind: Hashable) -> torch.Tensor:
        """`passes` must do the same for each batch of one `kind` and shape."""
        layout, padded = layout_of(batch), batch.mask is not None
        key = (kind, repr(layout), padded, len(values_of(batch)[0]) if layout else 0)
        # Positions can pack several texts in a row, and so decide whether there is a mask.
        plain = layout is not None and len(batch.args) <= 1 and "position_ids" not in batch.kwargs
        with self._on_own_stream():
            if (known := self._graphs.get(key)) is not None:
                for place, value in zip(values_of(known.inputs), values_of(batch), strict=True):
                    place.copy_(value)
                known.graph.replay()
                return known.loss
            loss = passes(batch, batch.mask)
            if plain and not self._refused and len(self._graphs) < _MOST_GRAPHS:
                self._capture(key, passes, batch, padded)
            return loss

    def _capture(self, key: Hashable, passes: Passes, batch: Batch, padded: bool) -> None:
        given = (batch.args, batch.kwargs)
        inputs = Batch(*tree_map_only(torch.Tensor, lambda x: x.to(self._device, copy=True), given))
        graph = torch.cuda.CUDAGraph()
        pool = next((each.graph.pool() for each in self._graphs.values()), None)
        try:
            with (
                torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"),
                torch.compiler.set_stance("eager_on_recompile"),
                _never_waiting(),
            ):
                loss = passes(inputs, inputs.kwargs["attention_mask"].bool() if padded else None)
        except RuntimeError as error:
            self._refused = True
            self._notes.append(
                "the training ran without CUDA graphs, and so made fewer steps: "
                + str(error).partition("\n")[0]
            )
        else:
            self._graphs[key] = _Graph(graph, inputs, loss)

    @contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        """Autograd remembers the stream of a pass, and the default one cannot be captured."""
        outer = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(outer)
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            yield
        outer.wait_stream(self._stream)


class _AsRehearsed:
    """A block's forward, in a capture without the arguments that were None in the call before.

    transformers builds an attention mask in every capture, since it cannot look whether one is
    needed. That rules out flash attention.
    """

    def __init__(self, forward: Callable[..., Any]) -> None:
        self._forward = forward
        self._absent: set[object] = set()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.cuda.is_current_stream_capturing():
            args = tuple(None if at in self._absent else each for at, each in enumerate(args))
            kwargs |= dict.fromkeys(name for name in kwargs if name in self._absent)
        else:
            self._absent = {at for at, each in (*enumerate(args), *kwargs.items()) if each is None}
        return self._forward(*args, **kwargs)


@contextmanager
def _never_waiting() -> Iterator[None]:
    """Raises before a wait for the device, which would leave a capture broken."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
