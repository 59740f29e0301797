"""Wall time of a whole model, and a sample of what it writes."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from inspect import signature
from typing import Any

import torch

from bitlinear.decoding import generate
from bitlinear.packed_module import PackedModule
from bitlinear.swap.calibrate.batches import Batch
from bitlinear.swap.calibrate.sampling import context_length
from bitlinear.timing import synchronized_clock

PREFILL_TOKENS = 256
DECODE_TOKENS = 16

_DECODE_PROMPT = 16
_GENERATED_TOKENS = 64
_REPEATS = 3


@dataclass(frozen=True)
class Latency:
    """In ms. Causal language models have a prefill and a time per token; others a forward pass."""

    prefill_ms: float | None = None
    decode_ms: float | None = None
    forward_ms: float | None = None
    tokens_per_second: float | None = None


@torch.no_grad()
def forward_latency(model: Any, batch: Batch, device: torch.device) -> Latency:
    return Latency(forward_ms=_median_ms(lambda: batch.run(model), device))


@torch.no_grad()
def generation_latency(model: Any, device: torch.device) -> Latency:
    """The times are through transformers, so that every kind of layer has the same work around it.

    The rate of a packed model is that of `generate`.
    """
    vocabulary = model.config.get_text_config().vocab_size
    length = context_length(model, PREFILL_TOKENS)
    prompt = torch.arange(length, device=device).remainder(vocabulary).unsqueeze(0)
    last_only = {"logits_to_keep": 1}
    options = last_only if last_only.keys() <= signature(model.forward).parameters.keys() else {}
    prefill = _median_ms(lambda: model(prompt, **options), device)

    stamps = _Stamps(device)
    start = prompt[:, : min(_DECODE_PROMPT, length // 2)]
    steps = min(DECODE_TOKENS, length // 2)
    model.fast_generate = False
    for _ in range(_REPEATS):
        _greedy(model, start, steps, min_new_tokens=steps, streamer=stamps)
    del model.fast_generate
    step_ms = own_step_ms = 1e3 * statistics.median(stamps.steps)
    if any(isinstance(module, PackedModule) for module in model.modules()):
        count = min(_GENERATED_TOKENS, length // 2)
        call = partial(generate, model, start, count, eos_token_id=None)
        own_step_ms = _median_ms(call, device) / count
    return Latency(prefill, step_ms, tokens_per_second=1e3 / own_step_ms)


@torch.no_grad()
def sample_output(
    model: Any, tokenizer: Any, prompt: str, tokens: int, device: torch.device
) -> str:
    """The greedy answer to `prompt`, asked through the chat template if there is one."""
    if tokenizer.chat_template:
        ids = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, return_dict=True
        )["input_ids"]
    else:
        ids = tokenizer(prompt)["input_ids"]
    room = context_length(model, len(ids) + tokens) - len(ids)
    if not ids or room < 1:
        raise ValueError(f"the prompt has {len(ids)} tokens, which leaves no room for an answer")
    written = _greedy(model, torch.tensor([ids], device=device), room)
    return tokenizer.decode(written[0, len(ids) :], skip_special_tokens=True)


class _Stamps:
    """A streamer that keeps the time between generated tokens."""

    def __init__(self, device: torch.device) -> None:
        self.steps: list[float] = []
        self._device = device
        self._times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self._times.append(synchronized_clock(self._device))

    def end(self) -> None:
        # The first call brings the prompt, and the second ends its prefill.
        self.steps += [b - a for a, b in zip(self._times[1:], self._times[2:], strict=False)]
        self._times = []


def _greedy(model: Any, prompt: torch.Tensor, tokens: int, **options: Any) -> torch.Tensor:
    return model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=tokens,
        do_sample=False,
        num_beams=1,
        use_cache=True,
        pad_token_id=0,
        **options,
    )


def _median_ms(call: Callable[[], object], device: torch.device) -> float:
    call()  # compiles what has not run yet
    times = []
    for _ in range(_REPEATS):
        start = synchronized_clock(device)
        call()
        times.append(synchronized_clock(device) - start)
    return 1e3 * statistics.median(times)
