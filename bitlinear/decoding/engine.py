"""A decoder's forward pass over a backend's operations, for prompts and for one new token."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F

from bitlinear.backends.decoder import Chunk, DecoderOps, Experts, Mixer, Prologue, Sequences
from bitlinear.decoding.description import Decoder
from bitlinear.packing import ceil_div

_CAPACITY_STEP = 512
# The rows of a chunk of the prompts. Its activations take memory in proportion.
_MOST_EAGER_ROWS = 512
_MOST_CAPTURED_ROWS = 2048
_LEAST_CAPTURED_ROWS = 64


class Snapshot(NamedTuple):
    """The recurrent state after `length` tokens. The KV cache needs no copy to go back there."""

    length: int
    tensors: list[torch.Tensor]


class Engine:
    """Holds the state of `batch` sequences and the captured work, and no weights."""

    def __init__(self, decoder: Decoder, ops: DecoderOps, batch: int) -> None:
        self.decoder, self.ops, self.batch, self.capacity = decoder, ops, batch, 0
        zeros = partial(torch.zeros, dtype=torch.int64, device=decoder.device)
        self.sequences = Sequences(zeros(batch), zeros(batch))
        self.mixers = ops.mixers([block.mixer for block in decoder.blocks], self.sequences)
        vocabulary, hidden_size = decoder.head.weight.shape
        self.sampler = ops.sampler(self.sequences, vocabulary)
        # The residual stream at the end of each prompt.
        self.hidden = zeros(batch, hidden_size, dtype=torch.float32)
        self.steps: dict[object, Callable[[], torch.Tensor | None]] = {}
        self._chunks: dict[int, tuple[torch.Tensor, Callable[[], None]]] = {}

    def reserve(self, positions: int) -> None:
        """Make room for so many positions, or with 0 free all state."""
        if 0 < positions <= self.capacity or positions == self.capacity:
            return
        capacity = ceil_div(positions, _CAPACITY_STEP) * _CAPACITY_STEP
        self.capacity = -1  # if memory runs out half way, the next call begins again
        if False in [mixer.reserve(capacity) for mixer in self.mixers]:
            self.steps, self._chunks = {}, {}
        self.capacity = capacity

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

    def save(self, length: int) -> Snapshot:
        return Snapshot(length, [tensor.clone() for tensor in self._recurrent()])

    def restore(self, snapshot: Snapshot) -> None:
        for tensor, saved in zip(self._recurrent(), snapshot.tensors, strict=True):
            tensor.copy_(saved)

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
        if width not in self._chunks:
            # With lengths of 0 the trial leaves the state as it is.
            idle = torch.zeros_like(numbers, device=self.decoder.device)
            idle[: self.batch] = 1
            self._chunks[width] = idle, self.ops.capture(partial(self._chunk, idle))
        inputs, replay = self._chunks[width]
        inputs.copy_(numbers, non_blocking=True)
        replay()

    def _chunk(self, numbers: torch.Tensor) -> None:
        starts, lengths, tokens = numbers.tensor_split([self.batch, 2 * self.batch])
        chunk = Chunk(starts, lengths)
        # A copy of the tokens is aligned.
        state = self._blocks(tokens.clone(), lambda mixer, inputs: mixer.prefill(inputs, chunk))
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


def _chunk_widths(length: int, batch: int, captured: bool) -> Iterator[int]:
    """Captured chunks come in a few widths, all powers of two."""
    while length > 0:
        if captured:
            widest = 1 << max(_MOST_CAPTURED_ROWS // batch, 1).bit_length() - 1
            width = min(1 << (max(length, _LEAST_CAPTURED_ROWS // batch) - 1).bit_length(), widest)
            # From here on a chunk's time follows its rows, so two beat one with much padding.
            if width * batch > 512 and 4 * length <= 3 * width:
                width //= 2
        else:
            width = min(length, max(_MOST_EAGER_ROWS // batch, 1))
        yield width
        length -= width
