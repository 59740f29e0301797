"""Choosing tokens on the GPU, and reading them while later steps run."""

import math
import struct
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache, partial
from typing import ClassVar

import torch
import torch.nn.functional as F

from bitlinear.backends.cuda.decoder.body import Body, addresses
from bitlinear.backends.cuda.decoder.head import Head, Screen
from bitlinear.backends.cuda.interface import Device, Launch
from bitlinear.backends.decoder import DecoderOps, Linear, Prologue, Sampling, Sequences
from bitlinear.packing import FLOAT_DTYPES, ceil_div

# Steps that are queued while the host looks at an earlier one. They keep the GPU busy, and are
# wasted when all sequences have ended.
STEPS_AHEAD = 3

# From kernels/sampling/scores.cuh.
_BANNED, _IN_PROMPT = 1 << 30, 1 << 29
_SETTINGS = struct.Struct("3Q6f4if4x")
_TOP_K_WORD = 12  # of the settings
_MOST_SEGMENTS = 512
_SEGMENT_WARPS = 8


@dataclass(frozen=True, kw_only=True)
class _Scores(Body):
    operands: ClassVar[str] = "8Q2i"

    logit: torch.dtype
    vocabulary: int
    segment: int


@dataclass(frozen=True, kw_only=True)
class SampleSegments(_Scores):
    header: ClassVar[str] = "sampling/segments"


@dataclass(frozen=True, kw_only=True)
class SampleDraw(_Scores):
    header: ClassVar[str] = "sampling/draw"
    triggers: ClassVar[bool] = False  # the mixers read the positions without waiting

    def shared_bytes(self) -> int:
        return 6 << 10


class CudaSampler:
    def __init__(
        self,
        ops: DecoderOps,
        gpu: Device,
        sequences: Sequences,
        vocabulary: int,
        head: Head | None = None,
    ) -> None:
        self._head, self._screens = head, False
        self.ops, self.sequences, self.vocabulary = ops, sequences, vocabulary
        tokens, self.rows = sequences.tokens, len(sequences.tokens)
        segment = 128 * ceil_div(vocabulary, 128 * _MOST_SEGMENTS)
        segments = ceil_div(vocabulary, segment)
        self._segment_blocks = ceil_div(self.rows * segments, _SEGMENT_WARPS)
        self._launches = cache(partial(_load, gpu, vocabulary, segment))

        zeros = partial(tokens.new_zeros, dtype=torch.int32)
        self.marks, self._marked = zeros(self.rows, vocabulary), False
        self._segments = zeros(self.rows, segments, 4)
        # The settings and each row's count of steps, so that one copy starts a request.
        self._request = zeros(_SETTINGS.size // 4 + self.rows)
        self._history = self._bans = zeros(0)
        # The kernel stores here itself, which spares a copy between two graphs.
        self._host_tokens = torch.empty(
            STEPS_AHEAD + 1, self.rows, dtype=torch.int64, device="cpu", pin_memory=tokens.is_cuda
        )
        self._fetched = 0

    def start(self, sampling: Sampling, prompts: torch.Tensor, new_tokens: int) -> Hashable:
        penalties = (
            sampling.repetition_penalty,
            sampling.presence_penalty,
            sampling.frequency_penalty,
        )
        penalizes = penalties != (1, 0, 0)
        window = sampling.penalty_window * (sampling.penalty_window < prompts.shape[1] + new_tokens)
        bans = [(token, min(steps, _BANNED)) for token, steps in sampling.bans if steps]
        if self._marked:
            self.marks.zero_()
        self._marked = penalizes or bool(bans)
        if penalizes:
            self._mark_prompts(prompts, window)
        if bans:
            self._bans = self.marks.new_tensor(bans)
            self.marks[:, self._bans[:, 0]] += _BANNED

        settings = _SETTINGS.pack(
            sampling.seed,
            *addresses(self._history, self._bans),
            sampling.temperature
            and min(max(math.log2(math.e) / sampling.temperature, 1e-30), 1e30),
            sampling.top_p,
            -sampling.temperature * math.log(sampling.min_p) if sampling.min_p else math.inf,
            *penalties,
            sampling.top_k * (sampling.top_k < self.vocabulary),
            window,
            len(bans),
            penalizes,
            1 / sampling.repetition_penalty,
        )
        request = torch.frombuffer(bytearray(settings + bytes(4 * self.rows)), dtype=torch.int32)
        self._request.copy_(request, non_blocking=True)
        self._fetched = 0
        keep = sampling.top_k or (self.vocabulary if sampling.temperature else 1)
        self._screens = (
            new_tokens > 1 and self._head is not None and self._head.start(self.rows, keep)
        )
        return self._screens

    def sample(self, head: Linear, prologue: Prologue) -> None:
        if self._screens and self._head is not None:
            screen = Screen(self._request[_TOP_K_WORD], self.marks)
            self.choose(self._head.screened_logits(prologue, screen))
        else:
            self.choose(self.ops.project([head], prologue)[0])

    def choose(self, logits: torch.Tensor) -> None:
        if logits.shape != self.marks.shape:
            raise ValueError(f"scores must be {tuple(self.marks.shape)}, got {tuple(logits.shape)}")
        logits = (logits if logits.dtype in FLOAT_DTYPES else logits.float()).contiguous()
        steps = self._request[-self.rows :]
        operands = (
            *addresses(logits, self.marks, self._segments, self._request, steps),
            *addresses(self.sequences.tokens, self.sequences.positions, self._host_tokens),
            self.rows,
            len(self._host_tokens),
        )
        sum_up, draw = self._launches(logits.dtype)
        sum_up(self._segment_blocks, *operands)
        draw(self.rows, *operands)

    def fetch(self) -> Callable[[], list[int]]:
        tokens = self._host_tokens[self._fetched % len(self._host_tokens)]
        self._fetched += 1
        if not self.marks.is_cuda:
            return tokens.tolist
        arrival = torch.cuda.current_stream().record_event()

        def wait() -> list[int]:
            arrival.synchronize()
            return tokens.tolist()

        return wait

    def _mark_prompts(self, prompts: torch.Tensor, window: int) -> None:
        prompts = prompts.where(prompts < self.vocabulary, -1)  # an embedding may have more rows
        if window:
            prompts = F.pad(prompts, (window - prompts.shape[1], 0), value=-1)
            # A token of the prompt leaves the window with its last occurrence.
            ordered, places = prompts.sort(dim=1, stable=True)
            last = F.pad(ordered[:, :-1] != ordered[:, 1:], (0, 1), value=True) & (ordered >= 0)
            history = prompts.scatter(1, places, (ordered + _IN_PROMPT).where(last, -1))
            self._history = history.to(self.marks).contiguous()
        firsts = torch.arange(self.rows, device="cpu")[:, None] * self.vocabulary
        seen = (firsts + prompts)[prompts >= 0]
        self.marks.view(-1).index_fill_(0, seen.to(self.marks.device), _IN_PROMPT)


def _load(gpu: Device, vocabulary: int, segment: int, dtype: torch.dtype) -> tuple[Launch, Launch]:
    owners = 32 * ceil_div(vocabulary, 32 * segment)
    sum_up, draw = (
        body(logit=dtype, vocabulary=vocabulary, segment=segment, threads=threads).kernel()
        for body, threads in ((SampleSegments, 32 * _SEGMENT_WARPS), (SampleDraw, owners))
    )
    return gpu.load(sum_up), gpu.load(draw)
