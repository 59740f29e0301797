"""Time vLLM's decoding of a model with random weights, on a GPU, and check its tokens.

A figure is the faster of two calls, for 64-token prompts and 256 new tokens, less the time of the
same call for one new token.
"""

import argparse
import json
import tempfile
import time
from typing import Any

import torch
import vllm

import bitlinear
from bitlinear.benchmark import random_models, workloads

PROMPT, NEW, BATCHES = 64, 256, (1, 64)


def start_engine(folder: str, args: argparse.Namespace) -> Any:
    options = json.loads(args.options)
    if args.format == "bfloat16":
        folder, options["load_format"] = str(workloads.presets()[args.model]), "dummy"
    else:
        layer_format = workloads.LayerFormat.parse(args.format)
        model = random_models.packed_model(args.model, layer_format, torch.device("cuda"))
        bitlinear.save(model, folder)
        del model
        torch.cuda.empty_cache()
    sizes = {"max_model_len": PROMPT + NEW, "max_num_seqs": max(BATCHES)}
    return vllm.LLM(folder, skip_tokenizer_init=True, dtype="bfloat16", **sizes | options)


def generate(llm: Any, sequences: int, tokens: int) -> tuple[float, torch.Tensor]:
    """The seconds that it took, and the last sequence."""
    prompts = [
        {"prompt_token_ids": ids} for ids in torch.randint(999, (sequences, PROMPT)).tolist()
    ]
    sampling = vllm.SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
    start = time.perf_counter()
    last = llm.generate(prompts, sampling, use_tqdm=False)[-1]
    seconds = time.perf_counter() - start
    return seconds, torch.tensor([*last.prompt_token_ids, *last.outputs[0].token_ids])


@torch.no_grad()
def agreement(folder: str, ids: torch.Tensor) -> str:
    """Random weights give many near-ties, so a token's rank says more than equality does."""
    ids = ids.cuda()
    logits = bitlinear.load(folder, "cuda")(ids[None]).logits[0, PROMPT - 1 : -1]
    ranks = (logits > logits.gather(1, ids[PROMPT:, None])).sum(dim=1)
    return f"{(ranks == 0).float().mean():.0%} are our first choice, the worst is {ranks.max() + 1}"


def report(llm: Any, folder: str, args: argparse.Namespace) -> None:
    for sequences in BATCHES:
        first = min(generate(llm, sequences, 1)[0] for _ in range(2))
        whole, ids = min((generate(llm, sequences, NEW) for _ in range(2)), key=lambda run: run[0])
        checked = "" if args.format == "bfloat16" else f"; {agreement(folder, ids)}"
        rate = sequences * (NEW - 1) / (whole - first)
        print(f"{args.model} {args.format}, {sequences}: {rate:,.0f} tokens/s{checked}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a preset of `bitlinear bench`")
    parser.add_argument("format", help="bfloat16, or a format of `bitlinear bench`, as b1-int8")
    parser.add_argument("--options", default="{}", help="more arguments of vllm.LLM, as JSON")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        report(start_engine(folder, args), folder, args)


if __name__ == "__main__":
    main()
