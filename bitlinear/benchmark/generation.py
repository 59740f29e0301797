"""Tokens a second of a whole model: real sizes, random weights, from the call to its return."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from bitlinear.benchmark.random_models import DTYPE, model_of, packed_model
from bitlinear.benchmark.workloads import LayerFormat
from bitlinear.decoding import generate
from bitlinear.timing import synchronized_clock

_SAMPLING = {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.95, "min_p": 0.05}
_SAMPLING |= {"repetition_penalty": 1.1}
# transformers takes tens of times as long for a token, so it is given fewer.
_PEER_NEW_TOKENS = 32

HEADER = (
    f"{'contender':26}{'sequences':>10}{'prompt':>8}{'new':>5}{'tokens/s':>10}"
    f"{'decoding':>10}{'first call s':>14}{'peak GB':>9}"
)


@dataclass(frozen=True)
class Speed:
    contender: str
    sequences: int
    prompt_tokens: int
    new_tokens: int
    tokens_per_s: float  # of all sequences together, with the time for the prompts counted
    decoding_tokens_per_s: float  # without the time of a call that makes one token
    first_call_s: float
    peak_gb: float | None

    def __str__(self) -> str:
        peak = "-" if self.peak_gb is None else f"{self.peak_gb:.2f}"
        return (
            f"{self.contender:26}{self.sequences:10}{self.prompt_tokens:8}{self.new_tokens:5}"
            f"{self.tokens_per_s:10.1f}{self.decoding_tokens_per_s:10.1f}"
            f"{self.first_call_s:14.1f}{peak:>9}"
        )


def measure_generation(
    source: str,
    formats: Sequence[LayerFormat],
    requests: Sequence[tuple[int, int]],
    new_tokens: int,
    device: torch.device,
    peers: bool,
    sample: bool = False,
) -> Iterator[Speed]:
    """Each request is (sequences, prompt tokens). The peers get those with the shortest prompt."""
    options: dict[str, Any] = {"do_sample": False, "eos_token_id": None} | (
        _SAMPLING if sample else {}
    )
    for layer_format in formats:
        model = packed_model(source, layer_format, device)
        for sequences, prompt in requests:
            call = partial(generate, model, **options)
            yield _measure(f"bitlinear {layer_format}", model, call, sequences, prompt, new_tokens)
        del model, call
    if not peers:
        return
    shortest = min(prompt for _, prompt in requests)
    for name, make_layer in (("bf16", _dense_layer), ("BitNet layer", _transformers_layer)):
        model = model_of(source, make_layer, device)
        for sequences, prompt in requests:
            if prompt == shortest:
                count = min(new_tokens, _PEER_NEW_TOKENS)
                call = partial(_transformers_generate, model, **options)
                yield _measure(f"transformers {name}", model, call, sequences, prompt, count)
        del model, call


def _dense_layer(out_features: int, in_features: int) -> nn.Module:
    return nn.Linear(in_features, out_features, bias=False, dtype=DTYPE)


def _transformers_layer(out_features: int, in_features: int) -> nn.Module:
    from transformers.integrations import bitnet

    layer = bitnet.BitLinear(in_features, out_features, bias=False, dtype=DTYPE)
    trits = torch.randint(-1, 2, (out_features, in_features), dtype=torch.int8)
    layer.weight.copy_(bitnet.pack_weights(trits))
    layer.weight_scale.fill_(in_features**0.5)
    return layer


def _transformers_generate(model: Any, ids: torch.Tensor, count: int, **options: Any) -> Any:
    inputs = {"attention_mask": torch.ones_like(ids), "pad_token_id": 0}
    return model.generate(ids, max_new_tokens=count, **inputs, **options)


def _measure(
    contender: str,
    model: Any,
    call: Callable[[torch.Tensor, int], torch.Tensor],
    sequences: int,
    prompt: int,
    new_tokens: int,
) -> Speed:
    device, on_gpu = model.device, model.device.type == "cuda"
    ids = torch.randint(
        model.config.get_text_config().vocab_size, (sequences, prompt), device=device
    )

    def seconds(count: int) -> float:
        start = synchronized_clock(device)
        result = call(ids, count).cpu()
        elapsed = synchronized_clock(device) - start
        if result.shape != (sequences, prompt + count):
            raise RuntimeError(f"{contender} returned {tuple(result.shape)} for {count} new tokens")
        return elapsed

    if on_gpu:
        torch.cuda.reset_peak_memory_stats(device)
    first, whole, one_token = seconds(new_tokens), seconds(new_tokens), seconds(1)
    return Speed(
        contender,
        sequences,
        prompt,
        new_tokens,
        sequences * new_tokens / whole,
        sequences * (new_tokens - 1) / (whole - one_token),
        first,
        torch.cuda.max_memory_allocated(device) / 1e9 if on_gpu else None,
    )
