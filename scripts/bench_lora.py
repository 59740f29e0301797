"""Time a LoRA step on a packed model and on its bfloat16 twin, with random weights, on a GPU."""

import argparse
import statistics
from functools import partial
from typing import Any

import peft
import torch

from bitlinear.benchmark import random_models
from bitlinear.benchmark.workloads import LayerFormat
from bitlinear.timing import synchronized_clock

GPU = torch.device("cuda")


def measure(model: Any, tokens: int, checkpointing: bool) -> str:
    """The median of five steps after two: forward, backward and AdamW."""
    if checkpointing:
        model.gradient_checkpointing_enable()
    tuned = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear")).train()
    optimizer = torch.optim.AdamW([p for p in tuned.parameters() if p.requires_grad], fused=True)
    ids, times = torch.randint(model.config.vocab_size, (1, tokens), device=GPU), []
    torch.cuda.reset_peak_memory_stats()
    for _ in range(7):
        start = synchronized_clock(GPU)
        tuned(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        times.append(synchronized_clock(GPU) - start)
    peak = torch.cuda.max_memory_allocated()
    return f"{1e3 * statistics.median(times[2:]):.0f} ms, {peak / 1e9:.1f} GB at the peak"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="llama-8b", help="a preset or a transformers config")
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--checkpointing", action="store_true")
    args = parser.parse_args()
    dense = partial(torch.nn.Linear, bias=False, dtype=random_models.DTYPE)
    for name, build in {
        "one base, groups of 128": partial(
            random_models.packed_model, layer_format=LayerFormat(1, 128, "float")
        ),
        "bfloat16": partial(random_models.model_of, make_layer=lambda out, in_: dense(in_, out)),
    }.items():
        figures = measure(build(args.model, device=GPU), args.tokens, args.checkpointing)
        print(f"{name}: {figures}", flush=True)


if __name__ == "__main__":
    main()
