"""transformers' logits processors as the settings of our sampler, and our penalties as one."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from bitlinear.backends.decoder import Sampling
from bitlinear.backends.torch_decoder.sampling import penalized

# Our sampler's settings that transformers' generation configs lack.
OWN_PENALTIES = ("presence_penalty", "frequency_penalty", "penalty_window")
PENALTIES = ("repetition_penalty", *OWN_PENALTIES)
_ALWAYS = (1 << 31) - 1
# By class: the attribute, which is also Sampling's field. The sampler applies them in this order.
FILTERS = {
    "TemperatureLogitsWarper": "temperature",
    "TopKLogitsWarper": "top_k",
    "TopPLogitsWarper": "top_p",
    "MinPLogitsWarper": "min_p",
}


class Penalties:
    """The penalties of `sampling`, after `prompts` that are padded with -1."""

    def __init__(self, sampling: Sampling, prompts: torch.Tensor) -> None:
        self.sampling, self.prompts = sampling, prompts

    def history(self, ids: torch.Tensor) -> torch.Tensor:
        prompts = self.prompts.repeat_interleave(len(ids) // len(self.prompts), dim=0)
        return torch.cat([prompts.to(ids.device), ids[:, prompts.shape[1] :]], dim=1)

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        width, end = self.prompts.shape[1], ids.shape[1]
        return penalized(scores, self.history(ids), width, end, self.sampling)


def fields_of(sampling: Sampling, names: Iterable[str]) -> dict[str, Any]:
    return {name: getattr(sampling, name) for name in names}


def transformers_name(part: object) -> str:
    """Of the class of a processor or criterion, or "" for a subclass or a look-alike."""
    kind = type(part)
    return kind.__name__ if kind.__module__.startswith("transformers.generation.") else ""


def as_sampling(
    processors: Sequence[Any], sampling: Sampling, ids: torch.Tensor, vocabulary: int
) -> tuple[Sampling, torch.Tensor | None] | None:
    """`sampling` with the processors' work, and what its penalties see; None if it cannot do it."""
    history, bans = None, dict[int, int]()
    filters_left = list(FILTERS) if sampling.temperature else []
    filtered = False
    for processor in processors:
        name = transformers_name(processor)
        if name in filters_left and _filters_as_usual(processor):
            filters_left, filtered = filters_left[filters_left.index(name) + 1 :], True
            sampling = sampling._replace(**{FILTERS[name]: getattr(processor, FILTERS[name])})
        elif filtered:
            return None
        elif type(processor) is Penalties and history is None:
            sampling = sampling._replace(**fields_of(processor.sampling, PENALTIES))
            history = processor.history(ids)
        elif name == "RepetitionPenaltyLogitsProcessor" and history is None:
            sampling = sampling._replace(repetition_penalty=processor.penalty)
            skipped = processor.prompt_ignore_length
            skipped = torch.as_tensor(0 if skipped is None else skipped).cpu().view(-1, 1)
            if skipped.max() > ids.shape[1]:
                return None
            history = ids.masked_fill(torch.arange(ids.shape[1], device="cpu") < skipped, -1)
        elif (found := _bans(name, processor, ids.shape[1])) is not None:
            tokens, count = found
            if not all(0 <= token < vocabulary for token in tokens):
                return None
            bans |= {token: max(bans.get(token, 0), count) for token in tokens if count > 0}
        else:
            return None
    return sampling._replace(bans=tuple(bans.items())), history


def _filters_as_usual(warper: Any) -> bool:
    keeps_one = getattr(warper, "min_tokens_to_keep", 1) == 1 and getattr(warper, "top_p", 1) > 0
    return keeps_one and getattr(warper, "filter_value", -torch.inf) == -torch.inf


def _bans(name: str, processor: Any, width: int) -> tuple[Iterable[int], int] | None:
    """The tokens that the processor forbids, and for how many new tokens."""
    if name == "SuppressTokensLogitsProcessor":
        return processor.suppress_tokens.tolist(), _ALWAYS
    if name == "SuppressTokensAtBeginLogitsProcessor" and processor.begin_index == width:
        return processor.begin_suppress_tokens.tolist(), 1
    if name == "MinLengthLogitsProcessor":
        return processor.eos_token_id.flatten().tolist(), processor.min_length - width
    if name == "MinNewTokensLengthLogitsProcessor":
        count = processor.min_new_tokens + processor.prompt_length_to_skip - width
        return processor.eos_token_id.flatten().tolist(), count
    if name == "NoBadWordsLogitsProcessor" and all(len(w) == 1 for w in processor.sequence_bias):
        return [int(word[0]) for word in processor.sequence_bias], _ALWAYS
    return None
