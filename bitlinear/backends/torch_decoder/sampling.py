"""Choosing the next tokens, in operations that never wait for the device."""

from collections.abc import Callable, Hashable

import torch

from bitlinear.backends.decoder import DecoderOps, Linear, Prologue, Sampling, Sequences

_LEAST_ROOM = 4096  # tokens; more room makes captured steps invalid


class TorchSampler:
    def __init__(self, ops: DecoderOps, sequences: Sequences, vocabulary: int) -> None:
        self.ops, self.sequences, self.sampling = ops, sequences, Sampling()
        tokens = sequences.tokens
        self.history = tokens.new_zeros(len(tokens), 0)
        self.prompt_width, self.count = tokens.new_zeros(1), tokens.new_zeros(1)
        self.banned_until = tokens.new_zeros(vocabulary)

    def start(self, sampling: Sampling, prompts: torch.Tensor, new_tokens: int) -> Hashable:
        batch, room = self.history.shape
        if room < prompts.shape[1] + new_tokens:
            room = max(2 * (prompts.shape[1] + new_tokens), _LEAST_ROOM)
            self.history = self.history.new_zeros(batch, room)
            self.uniforms = self.history.new_zeros(room, batch, dtype=torch.float64)
        self.sampling = sampling
        self.count.zero_()
        if self._penalizes:
            self.prompt_width.fill_(prompts.shape[1])
            self.history[:, : prompts.shape[1]] = prompts
        if sampling.bans:
            tokens, counts = self.count.new_tensor(sampling.bans).T
            self.banned_until.zero_()[tokens] = counts
        if sampling.temperature:
            generator = torch.Generator().manual_seed(sampling.seed)
            drawn = torch.empty_like(self.uniforms[:new_tokens], device="cpu")
            self.uniforms[:new_tokens] = drawn.uniform_(generator=generator)
        return sampling._replace(seed=0, bans=()), bool(sampling.bans), room

    def sample(self, head: Linear, prologue: Prologue) -> None:
        self.choose(self.ops.project([head], prologue)[0])

    def choose(self, logits: torch.Tensor) -> None:
        scores = self.scores(logits)
        best, tokens = scores.max(dim=1)
        if self.sampling.temperature:
            through = scores.softmax(dim=1).cumsum(dim=1, dtype=torch.float64)
            tokens = (through <= self.uniforms[self.count].T * through[:, -1:]).sum(dim=1)
        tokens = tokens.where(best.isfinite(), -1)
        if self._penalizes:
            self.history.index_copy_(1, self.prompt_width + self.count, tokens[:, None])
        self.sequences.tokens.copy_(tokens)
        self.sequences.positions.add_(1)
        self.count += 1

    def scores(self, logits: torch.Tensor) -> torch.Tensor:
        """What transformers' processors make of the logits."""
        sampling, scores = self.sampling, logits.float()
        if self._penalizes:
            end = self.prompt_width + self.count
            scores = penalized(scores, self.history, self.prompt_width, end, sampling)
        if sampling.bans:
            scores = scores.masked_fill(self.count < self.banned_until, -torch.inf)
        if not sampling.temperature:
            return scores
        scores = (scores - scores.amax(dim=1, keepdim=True)) / sampling.temperature
        if 0 < sampling.top_k < scores.shape[1]:
            least = scores.topk(sampling.top_k).values[:, -1:]
            scores = scores.masked_fill(scores < least, -torch.inf)
        if sampling.top_p < 1:
            shares, order = scores.softmax(dim=1).sort(dim=1, descending=True, stable=True)
            beyond = shares.cumsum(dim=1, dtype=torch.float64) - shares >= sampling.top_p
            scores = scores.masked_fill(beyond.scatter(1, order, beyond), -torch.inf)
        return scores.masked_fill(scores.exp() < sampling.min_p, -torch.inf)

    def fetch(self) -> Callable[[], list[int]]:
        return self.sequences.tokens.clone().tolist

    @property
    def _penalizes(self) -> bool:
        sampling = self.sampling
        additive = sampling.presence_penalty or sampling.frequency_penalty
        return bool(additive or sampling.repetition_penalty != 1)


def penalized(
    scores: torch.Tensor,
    history: torch.Tensor,
    prompt_width: torch.Tensor | int,
    end: torch.Tensor | int,
    sampling: Sampling,
) -> torch.Tensor:
    """`history[:, :end]` holds the prompts, padded with -1, and then the new tokens."""
    places = torch.arange(history.shape[1], device=history.device)
    seen = (places < end) & (history >= 0)
    if sampling.penalty_window:
        seen &= places >= end - sampling.penalty_window
    anywhere, new = (
        torch.zeros_like(scores).scatter_add_(1, history.clamp(min=0), which.to(scores.dtype))
        for which in (seen, seen & (places >= prompt_width))
    )
    factor = sampling.repetition_penalty
    lowered = torch.where(scores < 0, scores * factor, scores / factor)
    scores = lowered.where(anywhere > 0, scores)
    return scores - sampling.frequency_penalty * new - sampling.presence_penalty * new.sign()
