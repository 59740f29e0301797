"""Tokens a second of a whole model: real sizes, random weights, from the call to its return."""

import gc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from bitlinear.benchmark.workloads import LayerFormat, presets
from bitlinear.checkpoints.storage.extras import require
from bitlinear.decoding import generate
from bitlinear.layer import BitLinear
from bitlinear.packing import PackedTensor, scales_shape
from bitlinear.swap.replace import replace_module
from bitlinear.swap.selection import select_layers
from bitlinear.timing import synchronized_clock

_DTYPE = torch.bfloat16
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
) -> Iterator[Speed]:
    """Each request is (sequences, prompt tokens). The peers get those with the shortest prompt."""
    for layer_format in formats:
        model = random_model(source, partial(ternary_layer, layer_format), device)
        for sequences, prompt in requests:
            call = partial(generate, model, eos_token_id=None)
            yield _measure(f"bitlinear {layer_format}", model, call, sequences, prompt, new_tokens)
        del model, call
    if not peers:
        return
    shortest = min(prompt for _, prompt in requests)
    for name, make_layer in (("bf16", _dense_layer), ("BitNet layer", _transformers_layer)):
        model = random_model(source, make_layer, device)
        for sequences, prompt in requests:
            if prompt == shortest:
                count = min(new_tokens, _PEER_NEW_TOKENS)
                call = partial(_transformers_generate, model)
                yield _measure(f"transformers {name}", model, call, sequences, prompt, count)
        del model, call


def random_model(
    source: str, make_layer: Callable[[int, int], nn.Module], device: torch.device
) -> Any:
    """The model of a preset or a config, with `make_layer(out, in)` for each decoder linear."""
    transformers = require("transformers", "timing generation")
    gc.collect()
    config = transformers.AutoConfig.from_pretrained(presets().get(source, source))
    vars(config).pop("quantization_config", None)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=_DTYPE)
    layers = select_layers(model).layers
    for layer in layers:
        replace_module(model, layer.names, nn.Identity())
    model.to_empty(device=device)
    for module in model.modules():  # transformers' own initialisation also fills the rope's buffers
        model._init_weights(module)
    model.tie_weights()
    with device:
        for layer in layers:
            replace_module(model, layer.names, make_layer(*layer.shape))
    return model.eval()


def ternary_layer(layer_format: LayerFormat, out_features: int, in_features: int) -> nn.Module:
    bases, group_size, activations = layer_format
    shape = (out_features, in_features)
    trits = torch.randint(-1, 2, (bases, *shape), dtype=torch.int8)
    scales = (torch.rand(scales_shape(bases, shape, group_size)) + 0.5) / in_features**0.5
    packed = PackedTensor.from_ternary(trits, scales.half(), group_size)
    return BitLinear(packed, activations=activations, dtype=_DTYPE)


def _dense_layer(out_features: int, in_features: int) -> nn.Module:
    return nn.Linear(in_features, out_features, bias=False, dtype=_DTYPE)


def _transformers_layer(out_features: int, in_features: int) -> nn.Module:
    from transformers.integrations import bitnet

    layer = bitnet.BitLinear(in_features, out_features, bias=False, dtype=_DTYPE)
    trits = torch.randint(-1, 2, (out_features, in_features), dtype=torch.int8)
    layer.weight.copy_(bitnet.pack_weights(trits))
    layer.weight_scale.fill_(in_features**0.5)
    return layer


def _transformers_generate(model: Any, ids: torch.Tensor, count: int) -> Any:
    options = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    return model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, **options)


def _measure(
    contender: str,
    model: Any,
    call: Callable[[torch.Tensor, int], torch.Tensor],
    sequences: int,
    prompt: int,
    new_tokens: int,
) -> Speed:
    device, on_gpu = model.device, model.device.type == "cuda"
    ids = torch.randint(model.config.vocab_size, (sequences, prompt), device=device)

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
