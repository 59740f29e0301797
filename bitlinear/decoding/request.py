"""One call's work for the decode loop, whoever made the call."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Protocol

import torch

from bitlinear.backends.decoder import Sampling


class Streamer(Protocol):
    """transformers' streamer interface: the prompt, then each step's tokens, then the end."""

    def put(self, value: torch.Tensor) -> None: ...

    def end(self) -> None: ...


@dataclass(frozen=True)
class Request:
    input_ids: torch.Tensor  # these two on the CPU
    mask: torch.Tensor
    max_new_tokens: int
    sampling: Sampling
    end_tokens: tuple[int, ...]
    pad_token: int | None  # None lets a sequence that has ended go on beside the others
    streamer: Streamer | None  # the loop gives it the new tokens only
    # These two take all the tokens so far, on the CPU. The first changes float32 logits before the
    # sampler sees them, which keeps the host from running ahead. The second says who has ended.
    process: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] | None = None
    stop: Callable[[torch.Tensor], torch.Tensor] | None = None
    # What penalties see of the prompts, if not the real tokens; -1 is nothing.
    history: torch.Tensor | None = None
    # Set by a conversation: how many of the prompt's tokens its next prompt will start with. Such a
    # request takes over what it can of the state that the one before it left.
    lasting: int | None = None

    @cached_property
    def lengths(self) -> torch.Tensor:
        return self.mask.sum(dim=1)

    @cached_property
    def longest(self) -> int:
        return int(self.lengths.max())

    @property
    def positions(self) -> int:
        """The length of the longest sequence at the end."""
        return self.longest + self.max_new_tokens

    def aligned(self, padding: Literal["left", "right"]) -> tuple[torch.Tensor, torch.Tensor]:
        """The prompts and their mask, with as little padding as possible and all on one side."""
        if self.mask.all():
            return self.input_ids, self.mask
        order = self.mask.to(torch.int8).argsort(dim=1, descending=padding == "right", stable=True)
        order = order[:, : self.longest] if padding == "right" else order[:, -self.longest :]
        mask = self.mask.gather(1, order)
        return self.input_ids.gather(1, order) * mask, mask


def new_seed() -> int:
    """Follows torch.manual_seed, as other random operations do."""
    return int(torch.randint(1 << 62, (), device="cpu"))
