"""`generate`: check the request, then take the fast path or hand it to transformers."""

import threading
import warnings
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch

from bitlinear.backends import dispatch, registry
from bitlinear.backends.base import BackendUnavailable
from bitlinear.decoding import request as requests
from bitlinear.decoding.description import Unsupported, describe
from bitlinear.decoding.engine import Engine
from bitlinear.decoding.loop import DecodeLoop
from bitlinear.decoding.request import EndTokens, Request, Streamer

_CAPACITY_STEP = 512

# Settings of a generation config that our own arguments replace, or that change no token.
_REPLACED = {
    *("do_sample", "temperature", "top_k", "top_p", "max_length", "max_new_tokens"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "use_cache", "cache_implementation"),
    *("output_attentions", "output_hidden_states", "transformers_version", "_from_model_config"),
}
_NEUTRAL = {"repetition_penalty": 1, "num_beams": 1, "min_length": 0, "no_repeat_ngram_size": 0}


class SlowGenerationWarning(RuntimeWarning):
    """`generate` went through transformers' loop."""


@dataclass
class _ModelState:
    loop: DecodeLoop | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)
    reported: set[str] = field(default_factory=set)


_states: WeakKeyDictionary[Any, _ModelState] = WeakKeyDictionary()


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

    state = _states.setdefault(model, _ModelState())
    try:
        _check_options(model, options)
        with state.lock:
            ids = _generate_fast(model, request, state)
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
    if dispatch.observers:
        raise Unsupported("debug mode is on")


def _generate_fast(model: Any, request: Request, state: _ModelState) -> torch.Tensor:
    decoder = describe(model, request.positions)
    if decoder.device.type != "cuda":
        state.loop = None
        raise Unsupported(
            f"the fast path needs a CUDA device, and the model is on {decoder.device}"
        )
    try:
        registry.fused_backend(decoder.device)
    except BackendUnavailable as error:
        raise Unsupported(str(error)) from error
    from bitlinear.backends.cuda.runtime import Gpu  # imports CuPy

    batch = len(request.input_ids)
    # The state outlives this call, so it must not be made of inference tensors.
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cuda", enabled=False),
        torch.cuda.device(decoder.device),
    ):
        if state.loop is None or not state.loop.engine.serves(decoder, batch, request.positions):
            state.loop = None  # frees the old cache first
            wanted = -(-request.positions // _CAPACITY_STEP) * _CAPACITY_STEP
            capacity = min(wanted, model.config.max_position_embeddings)
            state.loop = DecodeLoop(Engine(decoder, Gpu(decoder.device.index), batch, capacity))
        if request.streamer is not None:
            request.streamer.put(request.input_ids)
        try:
            return torch.cat([request.input_ids, state.loop.run(request)], dim=1)
        finally:
            # Steps that were queued ahead must end before the caller may change the weights.
            torch.cuda.current_stream().synchronize()
            if request.streamer is not None:
                request.streamer.end()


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
        "do_sample": request.sampling is not None,
        "return_dict_in_generate": False,
    }
    seed = None
    if request.sampling is not None:
        settings["temperature"], settings["top_k"], settings["top_p"], seed = request.sampling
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
