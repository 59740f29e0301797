"""The sampler's state, and its launch."""

from collections.abc import Callable, Hashable

import torch
import torch.nn.functional as F

from bitlinear.backends.cpu.decoder.recorder import Recorder
from bitlinear.backends.cpu.kernels.sampling import (
    FLOAT_SETTINGS,
    SETTINGS,
    Choose,
)
from bitlinear.backends.cpu.program import as_word
from bitlinear.backends.decoder import DecoderOps, Linear, Prologue, Sampling, Sequences


class CpuSampler:
    def __init__(
        self, ops: DecoderOps, recorder: Recorder, sequences: Sequences, vocabulary: int
    ) -> None:
        self.ops, self.recorder, self.sequences = ops, recorder, sequences
        self.kernel, tokens = Choose(vocabulary), sequences.tokens
        self.settings, self.counts = tokens.new_zeros(len(SETTINGS)), torch.zeros_like(tokens)
        self.tallies = tokens.new_zeros(len(tokens), vocabulary, dtype=torch.int32)

    def start(self, sampling: Sampling, prompts: torch.Tensor, new_tokens: int) -> Hashable:
        additive = sampling.presence_penalty or sampling.frequency_penalty
        penalizes = bool(additive) or sampling.repetition_penalty != 1
        self.history = F.pad(prompts, (0, new_tokens)).contiguous() if penalizes else prompts[:, :0]
        # The kernel indexes the logits by these tokens.
        self.history.masked_fill_(self.history >= self.kernel.vocabulary, -1)
        bans = [ban for ban in sampling.bans if 0 <= ban[0] < self.kernel.vocabulary]
        self.bans, room = self.counts.new_tensor(bans), self.history.shape[1]
        values = sampling._asdict() | {
            name: float(getattr(sampling, name)) for name in FLOAT_SETTINGS
        }
        if sampling.temperature:  # float32 must not turn it into 0 or infinity
            values["temperature"] = min(max(values["temperature"], 1e-30), 1e30)
        values |= {"history": self.history, "room": room, "prompt_width": prompts.shape[1]}
        values |= {
            "window": sampling.penalty_window or room,
            "bans": self.bans,
            "ban_count": len(self.bans),
        }
        self.settings.copy_(self.settings.new_tensor([as_word(values[name]) for name in SETTINGS]))
        self.counts.zero_()
        return None

    def sample(self, head: Linear, prologue: Prologue) -> None:
        self.choose(self.ops.project([head], prologue)[0])

    def choose(self, logits: torch.Tensor) -> None:
        if logits.shape != self.tallies.shape:
            raise ValueError(f"logits must be {list(self.tallies.shape)}, got {list(logits.shape)}")
        with self.recorder.launching() as launcher:
            launcher.program.add(
                self.kernel,
                len(logits),
                self.kernel.scratch_bytes,
                work=logits[1:].numel(),
                logits=logits.float().contiguous(),
                settings=self.settings,
                tallies=self.tallies,
                counts=self.counts,
                tokens=self.sequences.tokens,
                positions=self.sequences.positions,
            )

    def fetch(self) -> Callable[[], list[int]]:
        return self.sequences.tokens.tolist().copy
