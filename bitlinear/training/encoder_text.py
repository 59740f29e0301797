"""More samples for a text encoder than it was given. Its teacher labels any input."""

import random
from typing import NamedTuple, Self

import torch

from bitlinear.swap.calibrate.batches import Batch

# A long text, with this many tokens for each in the vocabulary, lacks few words.
_LONG_TEXT = 30
_MOST_SWAPPED, _MOST_SWAPPED_IN_LONG_TEXT = 0.8, 0.3
# A short text's vector is the hardest to match, and a batch of them has the most vectors.
_CUT_LENGTHS = (16, 32, 64, 128)


class RunningText(NamedTuple):
    """The tokens of all samples in a row, without the special ones at their ends."""

    tokens: torch.Tensor
    ends: tuple[int, int]
    lengths: list[int]

    @classmethod
    def of(cls, batches: list[Batch]) -> Self | None:
        """None unless each sample is one text, and all start and end with the same two tokens."""
        runs, ends, longest = [], set(), 0
        for batch in batches:
            ids, mask = _ids_of(batch), batch.mask
            others = batch.kwargs.keys() - {"input_ids", "attention_mask", "token_type_ids"}
            segments = batch.kwargs.get("token_type_ids")
            if ids is None or others or batch.args[1:] or (segments is not None and segments.any()):
                return None
            ids = ids.cpu()
            real = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.cpu()
            places = real.cumsum(dim=1) * real
            first, last = places == 1, real & (places == real.sum(dim=1, keepdim=True))
            ends |= {*zip(ids[first].tolist(), ids[last].tolist(), strict=True)}
            runs.append(ids[real & ~first & ~last].long())
            longest = max(longest, ids.shape[1])
        tokens = torch.cat(runs)
        lengths = [length for length in _CUT_LENGTHS if length <= min(longest, len(tokens))]
        return cls(tokens, ends.pop(), lengths) if len(ends) == 1 and lengths else None

    def cut(self, rows: int, length: int, draw: random.Random) -> Batch:
        starts = torch.tensor(draw.choices(range(len(self.tokens) - length + 3), k=rows))
        ids = self.tokens.new_empty(rows, length)
        ids[:, 1:-1] = self.tokens.unfold(0, length - 2, 1)[starts]
        ids[:, 0], ids[:, -1] = self.ends
        return Batch((), {"input_ids": ids})


def swap_some_tokens(batch: Batch, vocabulary: int, text_tokens: int, seed: int) -> None:
    """For random ones, which teaches the words that a small text lacks."""
    if (ids := _ids_of(batch)) is None:
        return
    generator = torch.Generator().manual_seed(seed)
    inner = ids[:, 1:-1]  # the ends are special tokens
    most = _MOST_SWAPPED if text_tokens < _LONG_TEXT * vocabulary else _MOST_SWAPPED_IN_LONG_TEXT
    shares = most * torch.rand(len(ids), 1, generator=generator).square()
    swapped = (torch.rand(inner.shape, generator=generator) < shares).to(ids.device)
    inner[swapped] = torch.randint(vocabulary, inner.shape, generator=generator).to(ids)[swapped]


def _ids_of(batch: Batch) -> torch.Tensor | None:
    ids = batch.kwargs.get("input_ids", batch.args[0] if batch.args else None)
    is_text = isinstance(ids, torch.Tensor) and not ids.is_floating_point() and ids.dim() == 2
    return ids if is_text else None
