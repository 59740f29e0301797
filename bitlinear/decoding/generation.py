"""`generate`: check the request, then run it directly or through transformers' `generate`."""

from collections.abc import Mapping
from typing import Any

import torch

from bitlinear.backends.decoder import Unsupported
from bitlinear.decoding import arguments
from bitlinear.decoding.arguments import EndTokens
from bitlinear.decoding.processors import FILTERS, PENALTIES, Penalties, fields_of
from bitlinear.decoding.request import Request, Streamer
from bitlinear.decoding.runner import runner_of
from bitlinear.decoding.transformers_loop import on_behalf_of_generate

# Settings that change no token: always, and at these values.
_HARMLESS = {"bos_token_id", "use_cache", "cache_implementation"}
_HARMLESS |= {"output_attentions", "output_hidden_states", "output_scores", "output_logits"}
_NEUTRAL = {"num_beams": 1, "num_return_sequences": 1, "min_length": 0, "no_repeat_ngram_size": 0}
_NEUTRAL |= {"return_dict_in_generate": False}
# Settings of the model's generation config that a Request has taken in or replaced.
_TAKEN = {"do_sample", *FILTERS.values(), *PENALTIES}
_TAKEN |= {"max_length", "max_new_tokens", "eos_token_id", "pad_token_id"}


class _Default(int):
    """Yields to a length in other settings, which the same number as an argument does not."""


_NEW_TOKENS = _Default(128)


def generate(
    model: Any,
    input_ids: torch.Tensor,
    max_new_tokens: int = _NEW_TOKENS,
    *,
    attention_mask: torch.Tensor | None = None,
    do_sample: bool | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    eos_token_id: EndTokens = "model",
    pad_token_id: int | None = None,
    streamer: Streamer | None = None,
    **options: Any,
) -> torch.Tensor:
    """Each prompt followed by its new tokens, `[sequences, tokens]` on the prompts' device.

    Greedy, unless `do_sample`, `temperature`, `top_k`, `top_p` or a `generation_config` asks for
    sampling.
    attention_mask: 0 at the padding of unequal prompts, on either side.
    eos_token_id: one or several tokens that end a sequence, or None to go on regardless.
    options: `presence_penalty`, `frequency_penalty`, `penalty_window`, and any others of
        transformers' `generate`.
    """
    settings = options | {"do_sample": do_sample, "temperature": temperature, "top_k": top_k}
    settings |= {"top_p": top_p, "seed": seed, "pad_token_id": pad_token_id}
    if max_new_tokens is not _NEW_TOKENS:
        settings["max_new_tokens"] = max_new_tokens
    if not (isinstance(eos_token_id, str) and eos_token_id == "model"):
        settings["eos_token_id"] = () if eos_token_id is None else eos_token_id
    return run(model, input_ids, attention_mask, settings, streamer).to(input_ids.device)


def run(
    model: Any,
    input_ids: torch.Tensor,
    attention_mask: torch.Tensor | None,
    settings: Mapping[str, Any],
    streamer: Streamer | None,
    lasting: int | None = None,
) -> torch.Tensor:
    """`generate` with its settings by name, and the result on the CPU."""
    model = getattr(model, "_orig_mod", model)  # torch.compile's wrapper
    if not hasattr(model, "generate"):
        raise TypeError(
            f"generate needs a transformers model that generates, got {type(model).__name__}"
        )
    if streamer is not None and not (hasattr(streamer, "put") and hasattr(streamer, "end")):
        raise TypeError(f"streamer needs the methods put and end, got {type(streamer).__name__}")
    defaults = arguments.settings_of(model.generation_config)
    options = {name: value for name, value in settings.items() if value is not None}
    if options.get("return_dict_in_generate"):
        raise ValueError("generate returns only token ids: call model.generate for other outputs")
    if (config := options.pop("generation_config", None)) is not None:
        options = arguments.with_config(options, config, defaults)
    ids, mask = arguments.checked_prompts(model, input_ids, attention_mask)
    request = Request(
        ids,
        mask,
        arguments.take_new_tokens(options, ids.shape[1], _NEW_TOKENS),
        arguments.take_sampling(options, defaults),
        *arguments.take_ending(options, defaults),
        streamer,
        lasting=lasting,
    )
    arguments.check_length(model, request)
    # None turns off what the model's generation config asks for, as it does in transformers.
    options |= {k: None for k in defaults.keys() - _TAKEN if settings.get(k, ...) is None}
    inherited = {name: value for name, value in defaults.items() if name not in _TAKEN}
    try:
        if not request.max_new_tokens:
            return ids.clone()
        if streamer is not None and not model.config.is_encoder_decoder:
            streamer.put(ids)
        if all(_changes_nothing(*setting) for setting in (inherited | options).items()):
            try:
                return torch.cat([ids, runner_of(model).run(model, request)], dim=1)
            except Unsupported as reason:
                runner_of(model).report(reason)
                return _through_transformers(model, request, options, may_be_fast=False)
        return _through_transformers(model, request, options, may_be_fast=True)
    finally:
        if streamer is not None:
            streamer.end()


def _changes_nothing(name: str, value: Any) -> bool:
    return name in _HARMLESS or value is None or (name in _NEUTRAL and _NEUTRAL[name] == value)


def _through_transformers(
    model: Any, request: Request, options: dict[str, Any], may_be_fast: bool
) -> torch.Tensor:
    """transformers reads the options, and its loop may then hand the steps back to ours."""
    seq2seq, sampling, device = model.config.is_encoder_decoder, request.sampling, model.device
    prompts, mask = request.aligned("right" if seq2seq else "left")
    settings: dict[str, Any] = {
        "max_new_tokens": request.max_new_tokens,
        "eos_token_id": list(request.end_tokens) or None,
        "pad_token_id": request.pad_token,
        "do_sample": sampling.temperature > 0,
        "repetition_penalty": sampling.repetition_penalty,
    }
    if sampling.temperature:
        settings |= fields_of(sampling, FILTERS.values())
    if sampling.presence_penalty or sampling.frequency_penalty or sampling.penalty_window:
        start = prompts.new_full((len(prompts), 1), -1) if seq2seq else prompts.where(mask, -1)
        others = options.get("logits_processor") or ()
        options = options | {"logits_processor": [Penalties(sampling, start), *others]}
        settings["repetition_penalty"] = 1.0
    gpus = [device] if device.type == "cuda" else []
    with (
        torch.random.fork_rng(gpus, enabled=sampling.temperature > 0),
        on_behalf_of_generate(model, may_be_fast),
    ):
        if sampling.temperature:
            torch.default_generator.manual_seed(sampling.seed)
            for gpu in gpus:
                torch.cuda.default_generators[gpu.index].manual_seed(sampling.seed)
        ids: torch.Tensor = model.generate(
            input_ids=prompts.to(device),
            attention_mask=mask.to(device, torch.int64),
            streamer=None if request.streamer is None else _NewTokens(request.streamer, seq2seq),
            **settings | options | {"return_dict_in_generate": False},
        ).cpu()
    if seq2seq:  # its output is not a continuation
        return ids
    given = request.input_ids.repeat_interleave(len(ids) // len(prompts), dim=0)
    return torch.cat([given, ids[:, prompts.shape[1] :]], dim=1)


class _NewTokens:
    """Keeps from a streamer the prompt and the end, which `run` gives it."""

    def __init__(self, streamer: Streamer, passes: bool) -> None:
        self.streamer, self.passes = streamer, passes

    def put(self, value: torch.Tensor) -> None:
        if self.passes:
            self.streamer.put(value)
        self.passes = True

    def end(self) -> None:
        pass
