"""The arguments of `generate`, checked before any work starts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import torch

from bitlinear.backends.decoder import Sampling

EndTokens = int | Sequence[int] | Literal["model"] | None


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
    pad_token: int
    streamer: Streamer | None

    @property
    def lengths(self) -> torch.Tensor:
        return self.mask.sum(dim=1)

    @property
    def positions(self) -> int:
        """The length of the longest sequence at the end."""
        return int(self.lengths.max()) + self.max_new_tokens

    def aligned(self, padding: Literal["left", "right"]) -> tuple[torch.Tensor, torch.Tensor]:
        """The prompts and their mask, with as little padding as possible and all on one side."""
        width = int(self.lengths.max())
        order = self.mask.to(torch.int8).argsort(dim=1, descending=padding == "right", stable=True)
        order = order[:, :width] if padding == "right" else order[:, -width:]
        mask = self.mask.gather(1, order)
        return self.input_ids.gather(1, order) * mask, mask


def checked_prompts(
    model: Any, input_ids: torch.Tensor, attention_mask: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    if not isinstance(input_ids, torch.Tensor) or input_ids.dtype not in (torch.int32, torch.int64):
        found = getattr(input_ids, "dtype", type(input_ids).__name__)
        raise TypeError(f"input_ids must be a tensor of integer token ids, got {found}")
    if input_ids.dim() != 2 or not input_ids.numel():
        raise ValueError(
            f"input_ids must be [sequences, tokens] and not empty, got {tuple(input_ids.shape)}"
        )
    ids = input_ids.to("cpu", torch.int64)
    mask = torch.ones_like(ids) if attention_mask is None else attention_mask.cpu()
    if mask.shape != ids.shape or not ((mask == 0) | (mask == 1)).all():
        raise ValueError(f"attention_mask must hold 0 and 1, in the shape {tuple(ids.shape)}")
    mask = mask.bool()
    if not mask.any(dim=1).all():
        raise ValueError("attention_mask hides all the tokens of a sequence")
    vocabulary = model.get_input_embeddings().weight.shape[0]
    outside = ids[mask & ((ids < 0) | (ids >= vocabulary))]
    if len(outside):
        raise ValueError(f"token id {int(outside[0])} is outside the vocabulary of {vocabulary}")
    return ids, mask


def checked_sampling(
    do_sample: bool | None,
    temperature: float | None,
    top_k: int | None,
    top_p: float | None,
    seed: int | None,
) -> Sampling:
    if temperature is not None and not 0 <= temperature < float("inf"):
        raise ValueError(f"temperature must be 0 or more, got {temperature}")
    if top_k is not None and (type(top_k) is not int or top_k < 0):
        raise ValueError(f"top_k must be a whole number, 0 for no limit, got {top_k}")
    if top_p is not None and not 0 < top_p <= 1:
        raise ValueError(f"top_p must be above 0 and at most 1, got {top_p}")
    if do_sample is None:
        do_sample = (temperature, top_k, top_p) != (None, None, None)
    if not do_sample or temperature == 0:
        return Sampling()
    seed = int(torch.randint(1 << 62, ())) if seed is None else seed
    return Sampling(float(temperature or 1), top_k or 0, float(top_p or 1), seed=seed)


def checked_ending(
    model: Any, eos_token_id: EndTokens, pad_token_id: int | None
) -> tuple[tuple[int, ...], int]:
    """The tokens that end a sequence, and the one that fills its row afterwards."""
    defaults = model.generation_config
    chosen: Any = defaults.eos_token_id if isinstance(eos_token_id, str) else eos_token_id
    ends = () if chosen is None else tuple(torch.as_tensor(chosen).flatten().tolist())
    pads = (pad_token_id, defaults.pad_token_id, *ends, 0)
    return ends, next(pad for pad in pads if pad is not None)


def check_length(model: Any, request: Request) -> None:
    if type(request.max_new_tokens) is not int or request.max_new_tokens < 0:
        raise ValueError(f"max_new_tokens must be 0 or more, got {request.max_new_tokens!r}")
    limit = context_limit(model.config)
    if limit and not model.config.is_encoder_decoder and request.positions > limit:
        prompt = request.positions - request.max_new_tokens
        raise ValueError(
            f"a prompt of {prompt} tokens and max_new_tokens={request.max_new_tokens} need "
            f"{request.positions} positions, and the model's context limit is {limit}"
        )


def context_limit(config: Any) -> int | None:
    config = config.get_text_config(decoder=True)
    limit = getattr(config, "max_position_embeddings", None)
    rope = getattr(config, "rope_parameters", None) or {}
    # Dynamic scaling exists to go past the length that the config states.
    return int(limit * rope["factor"]) if limit and rope.get("rope_type") == "dynamic" else limit
