"""The decode loop: replay one captured step for each token, and read the tokens a little behind."""

from collections import deque
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Protocol

import torch
import torch.nn.functional as F

from bitlinear.backends.base import BackendUnavailable
from bitlinear.backends.decoder import DecoderOps, Sampler, Unsupported
from bitlinear.decoding.request import Request

# Room for the new tokens grows as they come, since a request may allow many more than it makes.
_FIRST_ROOM = 1024


class Stepper(Protocol):
    """A model with the state of a batch of sequences. Only it can read what `read` returns."""

    batch: int
    ops: DecoderOps
    sampler: Sampler

    def reserve(self, positions: int, most: int = 0) -> None:
        """Make room for `positions` of the `most` that may be needed, or with 0 free all state."""

    def stepper(self, key: tuple[bool, Hashable], position: int) -> Callable[[], Any]:
        """A step. `key` is whether it samples or returns the logits, and the sampler's own key.

        A trial may spoil the sampler, the recurrent state, and the KV cache at `position`.
        """

    def tries_step(self, key: tuple[bool, Hashable]) -> bool:
        """Whether `stepper` would run a trial."""

    def read(self, request: Request) -> Any:
        """Begin with the prompts."""

    def sample(self, state: Any) -> None: ...

    def logits(self, state: Any) -> torch.Tensor: ...

    def finish(self, request: Request, new: torch.Tensor) -> None:
        """Take note of the tokens that the request made."""


def run(engine: Stepper, request: Request, begun: Callable[[], None] | None = None) -> torch.Tensor:
    """The new tokens, on the CPU. The engine's batch may be larger than the request's.

    begun: is called once the prompts are queued, and before any of the request's callbacks.
    """
    batch, width = request.input_ids.shape
    ids = F.pad(request.input_ids, (0, request.max_new_tokens))
    columns, length, ended = ids.numpy().T, width, [False] * batch
    for tokens in _committed(_tokens(engine, request, ids, begun)):
        pairs = list(zip(tokens, ended, strict=False))
        if any(token < 0 and not over for token, over in pairs):
            raise FloatingPointError(
                f"the logits of new token {length - width + 1} are NaN or Inf; if the model is "
                "in float16, try bfloat16"
            )
        pad = request.pad_token
        columns[length] = [pad if over and pad is not None else token for token, over in pairs]
        length += 1
        if request.streamer is not None:
            request.streamer.put(ids[:, length - 1].clone())
        ended = [over or token in request.end_tokens for token, over in pairs]
        if request.stop is not None:
            stopped = request.stop(ids[:, :length]).tolist()
            ended = [over or stops for over, stops in zip(ended, stopped, strict=True)]
        if all(ended):
            break
    engine.finish(request, ids[:, width:length])
    return ids[:, width:length]


def _committed(steps: Iterator[list[int]]) -> Iterator[list[int]]:
    """Once a token has been handed out, no other path can take the request over."""
    yield next(steps)
    try:
        yield from steps
    except (Unsupported, BackendUnavailable) as reason:
        raise RuntimeError(f"generation cannot go on: {reason}") from reason


def _tokens(
    engine: Stepper, request: Request, ids: torch.Tensor, begun: Callable[[], None] | None
) -> Iterator[list[int]]:
    """Each step's tokens, which the caller enters in `ids` before it asks for the next."""
    batch, width = request.input_ids.shape
    count, process = request.max_new_tokens, request.process
    room = min(_FIRST_ROOM, count)
    engine.reserve(request.longest + room, request.positions)
    key = (process is None, _start(engine, request))
    tries = count > 1 and engine.tries_step(key)
    step = engine.stepper(key, request.longest - 1) if count > 1 else None
    if tries:
        _start(engine, request)  # again, after a trial step

    def choose(logits: torch.Tensor, index: int) -> None:
        if process:
            scores = process(ids[:, : width + index], logits[:batch].to(torch.float32, copy=True))
            engine.sampler.choose(F.pad(scores.to(logits.device), (0, 0, 0, engine.batch - batch)))

    state = engine.read(request)
    if not process:
        engine.sample(state)
    if begun is not None:
        begun()
    if process:
        choose(engine.logits(state), 0)
    queued = deque([engine.sampler.fetch()])
    for index in range(1, count):
        if len(queued) > (0 if process else engine.ops.steps_ahead):
            yield queued.popleft()()
        if step is None or index == room:
            room = min(2 * room, count)
            engine.reserve(request.longest + room, request.positions)
            step = engine.stepper(key, request.longest - 1)
        choose(step(), index)
        queued.append(engine.sampler.fetch())
    for wait in queued:
        yield wait()


def _start(engine: Stepper, request: Request) -> Hashable:
    history, sampling = request.history, request.sampling
    if history is None:
        prompts, mask = request.aligned("left")
        history = prompts.where(mask, -1)
    if sampling.penalty_window >= history.shape[1] + request.max_new_tokens:
        sampling = sampling._replace(penalty_window=0)
    history = F.pad(history, (0, 0, 0, engine.batch - len(history)))
    return engine.sampler.start(sampling, history, request.max_new_tokens)
