"""Our decode loop in the place of transformers', so that `model.generate` is fast too.

transformers' `generate` reads its arguments as ever, and ends in `GenerationMixin._sample`. That
method is wrapped once for all models. Nothing is kept on a model, so copies and pickles work alike.
"""

import functools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import torch

from bitlinear.backends.decoder import Sampling, Unsupported
from bitlinear.decoding import inspection
from bitlinear.decoding.processors import as_sampling, transformers_name
from bitlinear.decoding.request import Request, Streamer, new_seed
from bitlinear.decoding.runner import NoGain, runner_of

_GENERATION = "transformers.generation.utils"
_CACHES = ("cache", "past_key_values", "cache_params")
_USUAL_INPUTS = {"attention_mask", "position_ids", "use_cache", "logits_to_keep", *_CACHES}
_HOST_CRITERIA = ("StopStringCriteria", "MaxTimeCriteria")  # they take tokens on any device


@dataclass
class _Call:
    may_be_fast: bool
    reached_the_loop: bool = False


_call: ContextVar[_Call | None] = ContextVar("bitlinear.generate", default=None)


@contextmanager
def on_behalf_of_generate(model: Any, may_be_fast: bool) -> Iterator[None]:
    """Around the `model.generate` that `bitlinear.generate` calls, which ignores the switch."""
    call = _Call(may_be_fast)
    token = _call.set(call)
    try:
        yield
    finally:
        _call.reset(token)
    if may_be_fast and not call.reached_the_loop:
        reason = Unsupported("the fast path has no beams (num_beams) or other ways to search")
        runner_of(model).report(reason)


def install() -> None:
    mixin = sys.modules[_GENERATION].GenerationMixin
    theirs = mixin._sample

    @functools.wraps(theirs)
    def _sample(model: Any, *args: Any, **kwargs: Any) -> Any:
        call = _call.get()
        if call is not None and call.reached_the_loop:
            call = None  # a callback has made a request of its own
        if call is not None:
            call.reached_the_loop = True
        if call.may_be_fast if call else _is_switched_on(model):
            try:
                if type(model)._sample is not mixin._sample:
                    raise NoGain(f"{type(model).__name__} has a loop of its own")
                return _sample_fast(model, *args, **kwargs)
            except Unsupported as reason:
                if call or not isinstance(reason, NoGain):
                    runner_of(model).report(reason)
        return theirs(model, *args, **kwargs)

    mixin._sample = _sample


def _is_switched_on(model: Any) -> bool:
    default = os.environ.get("BITLINEAR_FAST_GENERATE") != "0"
    return getattr(model, "fast_generate", default) and inspection.is_packed(model)


def _sample_fast(
    model: Any,
    input_ids: torch.Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    synced_gpus: bool = False,
    streamer: Streamer | None = None,
    tokenizer: Any = None,  # was for the stop strings
    **inputs: Any,
) -> Any:
    config, ids = generation_config, input_ids.to("cpu", torch.int64)
    _check_settings(model, config, synced_gpus)
    mask = _checked_inputs(model, ids, inputs)
    keeps_scores = config.return_dict_in_generate and config.output_scores
    keeps_logits = config.return_dict_in_generate and config.output_logits
    all_scores: list[torch.Tensor] = []
    all_logits: list[torch.Tensor] = []

    def process(tokens: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        logits = logits.to(input_ids.device)
        scores: torch.Tensor = logits_processor(tokens.contiguous().to(input_ids.device), logits)
        all_logits.extend([logits] if keeps_logits else [])
        all_scores.extend([scores] if keeps_scores else [])
        return scores

    total, ends, stop = _ending(
        stopping_criteria, input_ids.device, lambda: tuple(all_scores) if keeps_scores else None
    )
    pads = any(hasattr(criterion, "eos_token_id") for criterion in stopping_criteria)
    sampling = Sampling(1.0, seed=new_seed()) if config.do_sample else Sampling()
    pad = int(config._pad_token_tensor) if pads else None
    count = max(total - ids.shape[1], 1)
    request = Request(ids, mask, count, sampling, ends, pad, streamer, process, stop)
    vocabulary = inspection.text_config(model).vocab_size
    own = as_sampling(logits_processor, sampling, ids, vocabulary)
    if own is not None and not (keeps_scores or keeps_logits):
        request = replace(request, sampling=own[0], history=own[1], process=None)

    new = runner_of(model).run(model, request)
    if streamer is not None:
        streamer.end()
    sequences = torch.cat([input_ids, new.to(input_ids.device)], dim=1)
    if not config.return_dict_in_generate:
        return sequences
    return sys.modules[_GENERATION].GenerateDecoderOnlyOutput(
        sequences=sequences,
        scores=tuple(all_scores) or None,
        logits=tuple(all_logits) or None,
        **_filled_cache(model, sequences[:, :-1], mask, inputs),
    )


def _check_settings(model: Any, config: Any, synced_gpus: bool) -> None:
    if model.config.is_encoder_decoder or config.is_assistant:
        raise NoGain("the model has an encoder, or assists another")
    if synced_gpus:
        raise Unsupported("the fast path has no option synced_gpus")
    for name in ("output_attentions", "output_hidden_states"):
        if getattr(config, name) and config.return_dict_in_generate:
            raise Unsupported(f"the fast path has no option {name}")
    if config.cache_implementation not in (None, "dynamic", "static"):
        raise Unsupported(f"the fast path has no {config.cache_implementation} cache")


def _checked_inputs(model: Any, ids: torch.Tensor, inputs: dict[str, Any]) -> torch.Tensor:
    """The mask, if the model's inputs are no more than prompts with padding on the left."""
    for name, value in inputs.items():
        unusual = name not in _USUAL_INPUTS or getattr(value, "_is_user_defined", False)
        absent = value is None or (isinstance(value, dict) and not value)
        if unusual and not absent and not name.startswith("output_"):
            raise Unsupported(f"the fast path does not take {name}")
    given = inputs.get("attention_mask")
    mask = torch.ones_like(ids, dtype=torch.bool) if given is None else given.cpu().bool()
    if mask.shape != ids.shape or not ids.numel() or not mask[:, -1].all():
        raise Unsupported("the prompts are empty or padded on the right")
    if (mask[:, :-1] > mask[:, 1:]).any():
        raise Unsupported("attention_mask hides tokens inside a prompt")
    positions = inputs.get("position_ids")
    if positions is not None and ((positions.cpu() != mask.cumsum(dim=1) - 1) & mask).any():
        raise Unsupported("the fast path does not take position_ids")
    if ((ids < 0) | (ids >= model.get_input_embeddings().weight.shape[0])).any():
        raise Unsupported("a token is outside the vocabulary")
    return mask


def _ending(
    criteria: Sequence[Any], device: torch.device, scores: Callable[[], object]
) -> tuple[int, tuple[int, ...], Callable[[torch.Tensor], torch.Tensor] | None]:
    """The most tokens in all, the end tokens, and a test for the other criteria."""
    totals, ends, others = [], [], []
    for criterion in criteria:
        name = transformers_name(criterion)
        if name == "MaxLengthCriteria":
            totals.append(criterion.max_length)
        elif name == "EosTokenCriteria":
            ends += criterion.eos_token_id.flatten().tolist()
        else:
            others.append((criterion, "cpu" if name in _HOST_CRITERIA else device))
    if not totals:
        raise Unsupported("the request has no limit on its length")

    def stop(ids: torch.Tensor) -> torch.Tensor:
        ended = ids.new_zeros(len(ids), dtype=torch.bool)
        for criterion, where in others:
            ended = ended | torch.as_tensor(criterion(ids.contiguous().to(where), scores())).cpu()
        return ended

    return min(totals), tuple(ends), stop if others else None


def _filled_cache(
    model: Any, ids: torch.Tensor, mask: torch.Tensor, inputs: dict[str, Any]
) -> dict[str, Any]:
    """transformers returns a cache to go on from. One forward pass makes it."""
    names = [name for name in _CACHES if inputs.get(name) is not None]
    if not names:
        return {}
    mask = torch.nn.functional.pad(mask, (0, ids.shape[1] - mask.shape[1]), value=True)
    inputs = inputs | {"attention_mask": mask.to(model.device, torch.int64)}
    if "position_ids" in inputs:
        inputs["position_ids"] = (inputs["attention_mask"].cumsum(dim=1) - 1).clamp(min=0)
    model(input_ids=ids.to(model.device), **inputs)
    fields = sys.modules[_GENERATION].GenerateDecoderOnlyOutput.__dataclass_fields__
    return {next(name for name in _CACHES if name in fields): inputs[names[0]]}
