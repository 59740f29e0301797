"""The decode loop: replay one captured step for each token, and read the tokens a little behind."""

from collections import deque
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F

from bitlinear.decoding.engine import Engine
from bitlinear.decoding.request import Request


def run(engine: Engine, request: Request) -> torch.Tensor:
    """The new tokens, on the CPU. The engine's batch may be larger than the request's."""
    batch = len(request.input_ids)
    ended = [False] * batch
    columns: list[list[int]] = []
    for tokens in _tokens(engine, request):
        pairs = list(zip(tokens, ended, strict=False))
        if any(token < 0 and not over for token, over in pairs):
            raise FloatingPointError(
                f"the logits of new token {len(columns) + 1} are NaN or Inf; if the model is "
                "in float16, try bfloat16"
            )
        columns.append([request.pad_token if over else token for token, over in pairs])
        if request.streamer is not None:
            request.streamer.put(torch.tensor(columns[-1], device="cpu"))
        ended = [over or token in request.end_tokens for token, over in pairs]
        if all(ended):
            break
    return torch.tensor(columns, device="cpu").T


def _tokens(engine: Engine, request: Request) -> Iterator[list[int]]:
    spare = engine.batch - len(request.input_ids)
    prompts, mask = request.aligned("left")
    history = F.pad(prompts.where(mask, -1), (0, 0, 0, spare))
    engine.reserve(request.positions)
    key = engine.sampler.start(request.sampling, history, request.max_new_tokens)
    if key not in engine.steps and request.max_new_tokens > 1:
        engine.sequences.positions.zero_()  # the prompt overwrites what a trial step writes
        engine.steps[key] = engine.ops.capture(lambda: engine.sample(engine.step()))
        engine.sampler.start(request.sampling, history, request.max_new_tokens)
    prompts = F.pad(request.aligned("right")[0], (0, 0, 0, spare))
    engine.prefill(prompts, F.pad(request.lengths, (0, spare), value=1))
    engine.sample(engine.after_prompts())

    queued: deque[Callable[[], list[int]]] = deque([engine.sampler.fetch()])
    for _ in range(request.max_new_tokens - 1):
        if len(queued) > engine.ops.steps_ahead:
            yield queued.popleft()()
        engine.steps[key]()
        queued.append(engine.sampler.fetch())
    for wait in queued:
        yield wait()
