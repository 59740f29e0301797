"""What `generate` keeps for a model between calls."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch

from bitlinear.backends import dispatch, registry
from bitlinear.backends.base import BackendUnavailable
from bitlinear.backends.decoder import Unsupported
from bitlinear.backends.fallback import without_autocast
from bitlinear.decoding import description, inspection, loop
from bitlinear.decoding.engine import Engine
from bitlinear.decoding.request import Request


class Runner:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.reported: set[str] = set()
        self.fingerprint: list[object] = []
        self.engines: dict[int, Engine] = {}

    def run(self, model: Any, request: Request) -> torch.Tensor:
        if dispatch.observers:
            raise Unsupported("debug mode is on")
        with self.lock, _outliving():
            fingerprint = inspection.fingerprint(model)
            if fingerprint != self.fingerprint:
                self.fingerprint, self.engines = [], {}
                inspection.check_modules(model)
                self.decoder = decoder = description.describe(model)
                try:
                    backend: Any = registry.fused_backend(decoder.device)
                except BackendUnavailable as error:
                    raise Unsupported(str(error)) from error
                if not hasattr(backend, "decoder_ops"):
                    raise Unsupported("the fast path needs a CUDA device")
                self.ops = backend.decoder_ops(decoder.device, decoder.dtype, decoder.stages())
                self.fingerprint = fingerprint
            description.check_length(model, request.positions)
            batch = len(request.input_ids)
            with self.ops.running(), without_autocast(self.decoder.device):
                if batch not in self.engines:
                    self.engines.clear()
                    self.engines[batch] = Engine(self.decoder, self.ops, batch)
                if request.streamer is not None:
                    request.streamer.put(request.input_ids)
                try:
                    return loop.run(self.engines[batch], request)
                finally:
                    if request.streamer is not None:
                        request.streamer.end()


_runners: WeakKeyDictionary[Any, Runner] = WeakKeyDictionary()


def runner_of(model: Any) -> Runner:
    return _runners.get(model) or _runners.setdefault(model, Runner())


@contextmanager
def _outliving() -> Iterator[None]:
    """The state outlives the call, so it must not be made of inference tensors."""
    with torch.inference_mode(False), torch.no_grad():
        yield
