"""Measure generation on the CPU: the wait for the first token, the memory and the accuracy.

    python scripts/measure_cpu_generation.py MODEL [--text FILE]

Run it with NUMBA_CACHE_DIR set to an empty folder for a cold start, and again for a warm one.
"""

import argparse
import copy
import time
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers.modeling_utils  # noqa: F401  (counts as the interpreter's memory)

import bitlinear
from bitlinear.backends import cpu
from bitlinear.decoding.description import describe
from bitlinear.decoding.engine import Engine

PROMPT, NEW = 256, 64


def resident_mb() -> float:
    return psutil.Process().memory_info().rss / 1e6


class MemoryWatch:
    """A streamer that notes the resident memory at each token."""

    peak = 0.0

    def put(self, tokens: torch.Tensor) -> None:
        self.peak = max(self.peak, resident_mb())

    def end(self) -> None:
        pass


def measure_start_and_memory(source: str) -> Any:
    interpreter = resident_mb()
    model = bitlinear.load(source, device="cpu", dtype=torch.bfloat16)
    watch = MemoryWatch()
    for name, prompt, new in (("first token", 16, 1), (f"{PROMPT} + {NEW} tokens", PROMPT, NEW)):
        start, ids = time.perf_counter(), torch.randint(1000, (1, prompt))
        bitlinear.generate(model, ids, max_new_tokens=new, eos_token_id=None, streamer=watch)
        print(f"{name}: {time.perf_counter() - start:.2f} s")
    path = Path(source)
    stored = sum(each.stat().st_size for each in (path.iterdir() if path.is_dir() else [path]))
    print(f"resident: {watch.peak - interpreter:.0f} MB beyond the interpreter's {interpreter:.0f}")
    print(f"on disk: {stored / 1e6:.0f} MB")
    return model


def decoder_logits(model: Any, ids: torch.Tensor) -> torch.Tensor:
    """After each of the last NEW tokens, which are fed one at a time."""
    decoder = describe(model)
    engine = Engine(decoder, cpu.decoder_ops(decoder.device, decoder.dtype, ()), len(ids))
    engine.reserve(ids.shape[1])
    engine.prefill(ids, torch.full((len(ids),), PROMPT))
    logits = []
    for tokens in ids[:, PROMPT:].T:
        engine.sequences.positions.add_(1)
        engine.sequences.tokens.copy_(tokens)
        logits.append(engine.logits(engine.step()).clone())
    return torch.stack(logits, dim=1)


def measure_accuracy(model: Any, ids: torch.Tensor) -> None:
    wide = copy.deepcopy(model).float()
    reference = wide(ids, logits_to_keep=NEW).logits.log_softmax(-1)

    def report(name: str, logits: torch.Tensor) -> None:
        losses = reference.exp() * (reference - logits.float().log_softmax(-1))
        print(f"KL from float32, {name}: {losses.sum(-1).mean():.2e}")

    report("the decoder", decoder_logits(model, ids))
    report("transformers' forward", model(ids, logits_to_keep=NEW).logits)
    for layer in model.modules():
        if isinstance(layer, bitlinear.BitLinear):
            layer.activations = "int8"
    report("the decoder with int8 activations", decoder_logits(model, ids))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a GGUF file or a packed folder")
    parser.add_argument("--text", type=Path, help="also measure the accuracy, on this UTF-8 text")
    args = parser.parse_args()
    model = measure_start_and_memory(args.model)
    if args.text:
        text, count = args.text.read_text(encoding="utf-8"), 2 * (PROMPT + NEW)
        tokens = bitlinear.load_tokenizer(args.model)(text[: 10 * count]).input_ids[:count]
        measure_accuracy(model, torch.tensor(tokens).view(2, -1))


if __name__ == "__main__":
    main()
