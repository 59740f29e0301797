"""`generate`: check the request, then take the fast path or hand it to transformers."""

import warnings
from typing import Any

import torch

from bitlinear.backends.decoder import Unsupported
from bitlinear.decoding import request as requests
from bitlinear.decoding.request import EndTokens, Request, Streamer
from bitlinear.decoding.runner import runner_of

# Settings of a generation config that our own arguments replace, or that change no token.
_REPLACED = {
    *("do_sample", "temperature", "top_k", "top_p", "max_length", "max_new_tokens"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "use_cache", "cache_implementation"),
    *("output_attentions", "output_hidden_states", "transformers_version", "_from_model_config"),
}
_NEUTRAL = {"repetition_penalty": 1, "num_beams": 1, "min_length": 0, "no_repeat_ngram_size": 0}


class SlowGenerationWarning(RuntimeWarning):
    """`generate` went through transformers' loop."""


def generate(
    model: Any,
    input_ids: torch.Tensor,
    max_new_tokens: int = 128,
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

    Greedy, unless `do_sample`, `temperature`, `top_k` or `top_p` asks for sampling.
    attention_mask: 0 at the padding of unequal prompts, on either side.
    eos_token_id: one or several tokens that end a sequence, or None to go on regardless.
    options: any others of transformers' `generate`, which then serves the request.
    """
    if not hasattr(model, "generate"):
        raise TypeError(
            f"generate needs a transformers model that generates, got {type(model).__name__}"
        )
    request = Request(
        *requests.checked_prompts(model, input_ids, attention_mask),
        max_new_tokens,
        requests.checked_sampling(do_sample, temperature, top_k, top_p, seed),
        *requests.checked_ending(model, eos_token_id, pad_token_id),
        streamer,
    )
    requests.check_length(model, request)
    if not max_new_tokens:
        if streamer is not None:
            streamer.end()
        return request.input_ids.to(input_ids.device, copy=True)

    state = runner_of(model)
    try:
        _check_options(model, options)
        ids = torch.cat([request.input_ids, state.run(model, request)], dim=1)
    except Unsupported as reason:
        if str(reason) not in state.reported:
            state.reported.add(str(reason))
            message = f"bitlinear.generate is using transformers' slower loop: {reason}"
            warnings.warn(message, SlowGenerationWarning, stacklevel=2)
        ids = _generate_with_transformers(model, request, options)
    return ids.to(input_ids.device)


def _check_options(model: Any, options: dict[str, Any]) -> None:
    for name, value in (model.generation_config.to_diff_dict() | options).items():
        if not (name in _REPLACED or value is None or _NEUTRAL.get(name, ...) == value):
            raise Unsupported(f"the fast path has no option {name}")


def _generate_with_transformers(
    model: Any, request: Request, options: dict[str, Any]
) -> torch.Tensor:
    if options.get("return_dict_in_generate"):
        raise ValueError("generate returns only token ids: call model.generate for other outputs")
    seq2seq = model.config.is_encoder_decoder
    prompts, mask = request.aligned("right" if seq2seq else "left")
    settings: dict[str, Any] = {
        "max_new_tokens": request.max_new_tokens,
        "eos_token_id": list(request.end_tokens) or None,
        "pad_token_id": request.pad_token,
        "do_sample": request.sampling.temperature > 0,
        "return_dict_in_generate": False,
    }
    seed = None
    if request.sampling.temperature:
        settings["temperature"], settings["top_k"], settings["top_p"] = request.sampling[:3]
        seed = request.sampling.seed
    device = model.device
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus, enabled=seed is not None):
        if seed is not None:
            for generator in (
                torch.default_generator,
                *(torch.cuda.default_generators[gpu.index] for gpu in gpus),
            ):
                generator.manual_seed(seed)
        ids: torch.Tensor = model.generate(
            prompts.to(device),
            attention_mask=mask.to(device, torch.int64),
            streamer=request.streamer,
            **settings | options,
        ).cpu()
    if seq2seq:  # its output is not a continuation
        return ids
    given = request.input_ids.repeat_interleave(len(ids) // len(prompts), dim=0)
    return torch.cat([given, ids[:, prompts.shape[1] :]], dim=1)
