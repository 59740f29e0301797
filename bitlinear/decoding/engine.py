"""A decoder's forward pass over a backend's operations, for prompts and for one new token."""

import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F

from bitlinear.backends.decoder import Chunk, DecoderOps, Experts, Mixer, Prologue, Sequences
from bitlinear.decoding.description import Decoder
from bitlinear.decoding.request import Request
from bitlinear.packing import ceil_div

_CAPACITY_STEP = 512
_MOST_KEPT_POSITIONS = 16384  # a larger KV cache is not kept from whatever the caller does next
# The rows of a chunk of the prompts. Its activations take memory in proportion.
_MOST_EAGER_ROWS = 512
_MOST_CAPTURED_ROWS = 2048
_CAPTURED_WIDTHS = 6  # each half of the one before


class Snapshot(NamedTuple):
    """The recurrent state after `length` tokens. The KV cache needs no copy to go back there."""

    length: int
    tensors: list[torch.Tensor]


class Engine:
    """Implements `loop.Stepper`. It holds the sequences' state and the captured work."""

    def __init__(self, decoder: Decoder, ops: DecoderOps, batch: int) -> None:
        self.decoder, self.ops, self.batch, self.capacity = decoder, ops, batch, 0
        zeros = partial(torch.zeros, dtype=torch.int64, device=decoder.device)
        self.sequences = Sequences(zeros(batch), zeros(batch))
        self.mixers = ops.mixers([block.mixer for block in decoder.blocks], self.sequences)
        vocabulary, hidden_size = decoder.head.weight.shape
        self.sampler = ops.sampler(self.sequences, vocabulary)
        # The residual stream at the end of each prompt.
        self.hidden = zeros(batch, hidden_size, dtype=torch.float32)
        self._steps: dict[Hashable, Callable[[], torch.Tensor | None]] = {}
        self._chunks: dict[int, tuple[torch.Tensor, Callable[[], None]]] = {}
        self._grows = True  # whether room can be added without a trial step
        # What a conversation's last request left: the tokens that were read, and a way back.
        self._held: list[int] = []
        self._snapshot = Snapshot(0, [])

    def reserve(self, positions: int, most: int = 0) -> None:
        positions = positions if self._grows else max(positions, most)
        if 0 < positions <= self.capacity or positions == self.capacity:
            return
        if not positions:
            self._held, self._snapshot = [], Snapshot(0, [])
        capacity = ceil_div(positions, _CAPACITY_STEP) * _CAPACITY_STEP
        self.capacity = -1  # if memory runs out half way, the next call begins again
        if False in [mixer.reserve(capacity) for mixer in self.mixers]:
            self._steps, self._chunks, self._grows = {}, {}, not self._captures
        self.capacity = capacity
        self.reserve(positions, most)

    def stepper(
        self, key: tuple[bool, Hashable], position: int
    ) -> Callable[[], torch.Tensor | None]:
        if key not in self._steps:
            this = weakref.proxy(self)  # a cycle would keep the weights until the next collection
            finish = Engine.sample if key[0] else Engine.logits

            def work() -> torch.Tensor | None:
                return finish(this, this.step())

            if self._captures:
                self.sequences.positions.fill_(position)
                self._capture_chunks(work)
                self.sequences.positions.fill_(position)
            self._steps[key] = self.ops.capture(work)
        return self._steps[key]

    def tries_step(self, key: tuple[bool, Hashable]) -> bool:
        return self._captures and key not in self._steps

    def read(self, request: Request) -> Prologue:
        spare = self.batch - len(request.input_ids)
        prompts = F.pad(request.aligned("right")[0], (0, 0, 0, spare))
        lengths = F.pad(request.lengths, (0, spare), value=1)
        held, self._held, start = self._held, [], 0
        if request.lasting is not None:
            start = self._resume(held, prompts[0].tolist())
            lasting = min(request.lasting, request.longest - 1)
            if self._recurrent() and lasting > start:
                self.prefill(prompts, lengths.clamp(max=lasting), start)
                start = lasting
            self._snapshot = Snapshot(start, [tensor.clone() for tensor in self._recurrent()])
        self.prefill(prompts, lengths, start)
        if request.lasting is not None:
            self._held = prompts[0].tolist()
        return self.after_prompts()

    def finish(self, request: Request, new: torch.Tensor) -> None:
        if request.lasting is not None:
            self._held += new[0, :-1].tolist()
        elif self._grows and self.batch * self.capacity > _MOST_KEPT_POSITIONS:
            self.reserve(0)

    def prefill(self, prompts: torch.Tensor, lengths: torch.Tensor, start: int = 0) -> None:
        """Read `prompts [batch, width]` from position `start` on. They are padded on the right."""
        for width in _chunk_widths(int(lengths.max()) - start, self.batch, self._captures):
            tokens = prompts[:, start : start + width]
            real = (lengths - start).clamp(0, width)
            parts = [
                torch.full_like(real, start),
                real,
                F.pad(tokens, (0, width - tokens.shape[1])),
            ]
            self._read_chunk(width, torch.cat([part.flatten() for part in parts]))
            start += width
        self.sequences.positions.copy_(lengths - 1, non_blocking=True)

    def after_prompts(self) -> Prologue:
        return Prologue(self.hidden, self.decoder.final_norm)

    def step(self) -> Prologue:
        """Read the sequences' tokens. Can be captured."""
        return self._blocks(self.sequences.tokens, lambda mixer, inputs: mixer.step(inputs))

    def sample(self, state: Prologue) -> None:
        self.sampler.sample(self.decoder.head, state)

    def logits(self, state: Prologue) -> torch.Tensor:
        return self.ops.project([self.decoder.head], state)[0]

    def _resume(self, held: list[int], prompt: list[int]) -> int:
        """Go back to as long a start of the prompt as the state allows, and return its length."""
        common = common_length(held, prompt[:-1])
        if not self._recurrent():
            return common
        if not 0 < self._snapshot.length <= common:
            return 0
        for tensor, saved in zip(self._recurrent(), self._snapshot.tensors, strict=True):
            tensor.copy_(saved)
        return self._snapshot.length

    def _recurrent(self) -> list[torch.Tensor]:
        return [tensor for mixer in self.mixers for tensor in mixer.recurrent]

    @property
    def _captures(self) -> bool:
        return self.ops.steps_ahead > 0

    def _read_chunk(self, width: int, numbers: torch.Tensor) -> None:
        """`numbers` holds the starts, the lengths and the tokens, so that they travel together."""
        if not self._captures:
            self._chunk(numbers.to(self.decoder.device))
            return
        self._capture_chunks()
        inputs, replay = self._chunks[width]
        inputs.copy_(numbers, non_blocking=True)
        replay()

    def _capture_chunks(self, *coming: Callable[[], object]) -> None:
        """All widths at once, so that no later prompt waits. The narrow reuse the wide's memory."""
        if self._chunks:
            return
        inputs = {}
        for width in _captured_widths(self.batch):
            # With lengths of 0 a trial leaves the state as it is.
            inputs[width] = self.sequences.tokens.new_zeros(self.batch * (2 + width))
            inputs[width][: self.batch] = 1
        works = {width: partial(self._chunk, numbers) for width, numbers in inputs.items()}
        self.ops.compile_ahead([*works.values(), *coming])
        self._chunks = {width: (inputs[width], self.ops.capture(works[width])) for width in works}

    def _chunk(self, numbers: torch.Tensor) -> None:
        starts, lengths, tokens = numbers.tensor_split([self.batch, 2 * self.batch])
        chunk = Chunk(starts, lengths)
        tokens = tokens.clone()  # aligned
        with self.ops.deferring():
            state = self._blocks(tokens, lambda mixer, inputs: mixer.prefill(inputs, chunk))
        first = torch.arange(0, len(tokens), len(tokens) // self.batch, device=tokens.device)
        last = first + (lengths - 1).clamp(min=0)
        hidden = state.x[last] if state.pending is None else state.x[last] + state.pending[last]
        torch.where(lengths[:, None] > 0, hidden, self.hidden, out=self.hidden)

    def _blocks(
        self, tokens: torch.Tensor, mix: Callable[[Mixer, Sequence[torch.Tensor]], torch.Tensor]
    ) -> Prologue:
        """The head's input."""
        ops, pending = self.ops, None
        residual = ops.embed(self.decoder.embedding, tokens)
        for block, mixer in zip(self.decoder.blocks, self.mixers, strict=True):
            normed = Prologue(residual, block.mixer_norm, pending=pending)
            mixed = mix(mixer, ops.project(block.inputs, normed))
            pending = ops.add_to(residual, block.output, Prologue(mixed, block.inner_norm))
            normed = Prologue(residual, block.mlp_norm, pending=pending)
            if isinstance(block.mlp, Experts):
                pending = ops.add_experts(block.mlp, normed)
            else:
                pending = ops.add_mlp(*block.mlp, normed)
        return Prologue(residual, self.decoder.final_norm, pending=pending)


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    """How many tokens the two start with alike."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


def _captured_widths(batch: int) -> list[int]:
    """Powers of two, the widest first."""
    widest = 1 << max(_MOST_CAPTURED_ROWS // batch, 1).bit_length() - 1
    return [widest >> half for half in range(_CAPTURED_WIDTHS) if widest >> half]


def _chunk_widths(length: int, batch: int, captured: bool) -> Iterator[int]:
    widths = _captured_widths(batch)
    while length > 0:
        if captured:
            width = min((each for each in widths if each >= length), default=widths[0])
            # From here on a chunk's time follows its rows, so two beat one with much padding.
            if width * batch > 512 and 4 * length <= 3 * width:
                width //= 2
        else:
            width = min(length, max(_MOST_EAGER_ROWS // batch, 1))
        yield width
        length -= width
