"""What generation keeps for a model between calls, and the choice of its engine."""

import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch

from bitlinear.backends import dispatch, registry
from bitlinear.backends.base import BackendUnavailable
from bitlinear.backends.decoder import DecoderOps, Unsupported
from bitlinear.backends.fallback import without_autocast
from bitlinear.decoding import description, inspection, loop
from bitlinear.decoding.engine import Engine
from bitlinear.decoding.graphed import GraphedModel
from bitlinear.decoding.request import Request
from bitlinear.packing import ceil_div

_MOST_NEW_TOKENS = 1 << 20  # their ids get memory up front
_BATCH_STEP = 32  # up to here, batches are padded to a power of two


class SlowGenerationWarning(RuntimeWarning):
    """Generation went through transformers' loop."""


class NoGain(Unsupported):
    """Nothing that the caller of `model.generate` could change, so it is not worth a warning."""


class _Changed(Exception):
    pass


class Runner:
    """Holds no strong reference to its model, with which it dies."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._busy = False
        self._reported: set[str] = set()
        self.engines: _Engines | None = None

    def run(self, model: Any, request: Request) -> torch.Tensor:
        """The new tokens. Raises Unsupported before the first of them, if at all."""
        if dispatch.observers:
            raise Unsupported("debug mode is on")
        if request.max_new_tokens > _MOST_NEW_TOKENS:
            raise Unsupported(f"the request allows more than {_MOST_NEW_TOKENS} new tokens")
        inspection.check_methods(model)
        # The state outlives this call, so it must not be made of inference tensors.
        with self._lock, torch.inference_mode(False), torch.no_grad():
            if self._busy:
                raise Unsupported("a callback of one request has made another")
            self._busy = True
            try:
                return self._run(model, request)
            finally:
                self._busy = False

    def report(self, reason: Unsupported) -> None:
        if str(reason) not in self._reported:
            self._reported.add(str(reason))
            message = f"bitlinear.generate is using transformers' slower loop: {reason}"
            warnings.warn(message, SlowGenerationWarning, stacklevel=4)

    def _run(self, model: Any, request: Request) -> torch.Tensor:
        if self.engines is not None and self.engines.fused_and_asynchronous:
            # A fingerprint takes a millisecond, in which the device can read the prompt. If the
            # model has changed it reads the old tensors, which the description has kept alive.
            with suppress(Unsupported, _Changed):
                return self.engines.run_unless_changed(model, request)
        return self._current_engines(model).run(model, request)

    def _current_engines(self, model: Any) -> "_Engines":
        engines, fingerprint = self.engines, inspection.fingerprint(model)
        if engines is None or engines.fingerprint != fingerprint:
            engines = self.engines = None  # frees the old state first
            inspection.check_modules(model)
            if not inspection.is_packed(model):
                raise Unsupported("the model has no BitLinear layers")
            codes = next(inspection.packed_modules(model)).codes
            engines = self.engines = _Engines(model, codes.device, fingerprint)
            # The engines point at the weights, and must let go when those move or are replaced.
            self._watch = weakref.ref(codes, partial(_forget, weakref.ref(self)))
        return engines


class _Engines:
    """For one state of a model: an engine for each size of batch, of which one holds memory."""

    def __init__(self, model: Any, device: torch.device, fingerprint: list[object]) -> None:
        self.device, self.fingerprint = device, fingerprint
        try:
            backend: Any = registry.fused_backend(device)
        except BackendUnavailable as error:
            raise NoGain(str(error)) from error
        self.make_ops = partial(backend.decoder_ops, device)
        self.by_batch: dict[tuple[type, int], loop.Stepper] = {}
        # By the class of engine: its ops and what it is made from, or why there can be none.
        self.makings: dict[type, tuple[DecoderOps, object] | str] = {}

    def run(self, model: Any, request: Request) -> torch.Tensor:
        try:
            return self._run(Engine, model, request)
        except Unsupported as reason:
            unfused = str(reason)
        try:
            return self._run(GraphedModel, model, request)
        except NoGain:
            raise NoGain(unfused) from None
        except Unsupported as reason:
            raise Unsupported(f"{unfused}, and its step cannot be captured: {reason}") from reason

    @property
    def fused_and_asynchronous(self) -> bool:
        makings = self.makings.get(Engine)
        return isinstance(makings, tuple) and makings[0].steps_ahead > 0

    def run_unless_changed(self, model: Any, request: Request) -> torch.Tensor:
        def check() -> None:
            if inspection.fingerprint(model) != self.fingerprint:
                raise _Changed

        return self._run(Engine, model, request, check)

    def _run(
        self, kind: type, model: Any, request: Request, begun: Callable[[], None] | None = None
    ) -> torch.Tensor:
        with self._remembering_refusals(kind):
            ops, subject = self._makings(kind, model)
        if kind is Engine:
            description.check_length(model, request.positions)
        elif not ops.steps_ahead:
            raise NoGain("a captured step saves only launches")
        else:
            inspection.check_ropes(model, request.positions)
        batch = len(request.input_ids)
        key = (kind, _padded_batch(batch) if ops.steps_ahead else batch)
        with self._remembering_refusals(kind), ops.running(), without_autocast(self.device):
            for other in self.by_batch.keys() - {key}:
                # Unpadded batches come in too many sizes to keep them all.
                (self.by_batch[other] if ops.steps_ahead else self.by_batch.pop(other)).reserve(0)
            if key not in self.by_batch:
                self.by_batch[key] = kind(subject, ops, key[1])
            return loop.run(self.by_batch[key], request, begun)

    def _makings(self, kind: type, model: Any) -> tuple[DecoderOps, object]:
        if kind not in self.makings and kind is Engine:
            decoder = description.describe(model)
            self.makings[kind] = self.make_ops(decoder.dtype, decoder.stages()), decoder
        elif kind not in self.makings:
            self.makings[kind] = self.make_ops(model.dtype, ()), weakref.ref(model)
        makings = self.makings[kind]
        if isinstance(makings, str):
            raise Unsupported(makings)
        return makings

    @contextmanager
    def _remembering_refusals(self, kind: type) -> Iterator[None]:
        try:
            yield
        except (Unsupported, BackendUnavailable) as reason:  # a kernel may not compile
            self.makings[kind] = str(reason)
            self.by_batch = {key: each for key, each in self.by_batch.items() if key[0] is not kind}
            raise Unsupported(str(reason)) from reason


_runners: weakref.WeakKeyDictionary[Any, Runner] = weakref.WeakKeyDictionary()


def runner_of(model: Any) -> Runner:
    return _runners.get(model) or _runners.setdefault(model, Runner())


def _forget(runner: "weakref.ref[Runner]", _: object) -> None:
    if (living := runner()) is not None:
        living.engines = None


def _padded_batch(batch: int) -> int:
    return min(1 << (batch - 1).bit_length(), ceil_div(batch, _BATCH_STEP) * _BATCH_STEP)
