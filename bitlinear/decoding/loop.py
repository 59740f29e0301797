"""The decode loop: replay one captured step for each token, and read the tokens a little behind."""

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F

from bitlinear.decoding.engine import Engine
from bitlinear.decoding.request import Request
from bitlinear.decoding.sampling import Mode, Sampler

# Steps that are queued while the host looks at an earlier one. They keep the GPU busy, and are
# wasted when all sequences have ended.
_STEPS_AHEAD = 3
# Short prompts take longer to launch than to run, so they are padded to one of these lengths and
# replayed from a graph too.
_GRAPHED_LENGTHS = (64, 256)
_MOST_GRAPHED_ROWS = 1024


class DecodeLoop:
    def __init__(self, engine: Engine) -> None:
        device = engine.decoder.device
        self.engine, self.sampler = engine, Sampler(device)
        self.on_gpu = device.type == "cuda"  # the tests also run this on emulated kernels
        self.tokens = torch.zeros(engine.batch, dtype=torch.int64, device=device)
        shape = (_STEPS_AHEAD + 1, engine.batch)
        self.mailboxes = torch.empty(shape, dtype=torch.int64, device="cpu", pin_memory=self.on_gpu)
        self.lengths = torch.ones_like(self.tokens)
        self.steps: dict[Mode, Callable[[], torch.Tensor]] = {}
        self.prefills: dict[int, tuple[torch.Tensor, Callable[[], torch.Tensor]]] = {}

    def run(self, request: Request) -> torch.Tensor:
        """The new tokens, on the CPU."""
        ended = [False] * self.engine.batch
        columns: list[list[int]] = []
        for tokens in self._tokens(request):
            column = [
                request.pad_token if over else token
                for token, over in zip(tokens, ended, strict=True)
            ]
            if any(token < 0 and not over for token, over in zip(tokens, ended, strict=True)):
                raise FloatingPointError(
                    f"the logits of new token {len(columns) + 1} are NaN or Inf; if the model is "
                    "in float16, try bfloat16"
                )
            columns.append(column)
            if request.streamer is not None:
                request.streamer.put(torch.tensor(column, device="cpu"))
            ended = [
                over or token in request.end_tokens
                for token, over in zip(tokens, ended, strict=True)
            ]
            if all(ended):
                break
        return torch.tensor(columns, device="cpu").T

    def _tokens(self, request: Request) -> Iterator[list[int]]:
        step = self._prepare_step(request)
        self.tokens.copy_(self.sampler(self._prefill(request)))
        queued: deque[tuple[torch.Tensor, torch.cuda.Event | None]] = deque()
        for index in range(request.max_new_tokens + _STEPS_AHEAD):
            if index < request.max_new_tokens:
                if index:
                    step()
                mailbox = self.mailboxes[index % len(self.mailboxes)].copy_(
                    self.tokens, non_blocking=True
                )
                queued.append(
                    (mailbox, torch.cuda.current_stream().record_event() if self.on_gpu else None)
                )
            if index >= _STEPS_AHEAD:
                mailbox, arrival = queued.popleft()
                if arrival is not None:
                    arrival.synchronize()
                yield mailbox.tolist()

    def _prefill(self, request: Request) -> torch.Tensor:
        prompts, _ = request.aligned("right")
        self.lengths.copy_(request.lengths)
        batch, width = prompts.shape
        longest = min(self.engine.capacity, _MOST_GRAPHED_ROWS // batch)
        length = next((each for each in _GRAPHED_LENGTHS if width <= each <= longest), None)
        if length is None or not self.on_gpu:
            return self.engine.prefill(prompts.to(self.tokens.device), self.lengths)
        if length not in self.prefills:
            padded = self.tokens.new_zeros(batch, length)
            self.prefills[length] = (
                padded,
                self._capture(partial(self.engine.prefill, padded, self.lengths)),
            )
        padded, replay = self.prefills[length]
        padded.copy_(F.pad(prompts, (0, length - width)))
        return replay()

    def _step(self) -> torch.Tensor:
        return self.tokens.copy_(self.sampler(self.engine.step(self.tokens.clamp(min=0))))

    def _prepare_step(self, request: Request) -> Callable[[], torch.Tensor]:
        self.sampler.configure(request.sampling)
        mode = self.sampler.mode
        if mode not in self.steps and self.on_gpu:
            # What the trial step writes to the cache, the prompt overwrites.
            self.engine.attention.positions.zero_()
            self.steps[mode] = self._capture(self._step, self.sampler.generator)
            self.sampler.configure(request.sampling)  # the trial drew random numbers
        return self.steps.get(mode, self._step)

    @staticmethod
    def _capture(
        work: Callable[[], torch.Tensor], generator: torch.Generator | None = None
    ) -> Callable[[], torch.Tensor]:
        work()  # a trial, which compiles the kernels
        graph = torch.cuda.CUDAGraph()
        if generator is not None:
            graph.register_generator_state(generator)
        with torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
            result = work()

        def replay() -> torch.Tensor:
            graph.replay()
            return result

        return replay
