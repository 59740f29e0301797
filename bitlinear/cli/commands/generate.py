"""Continue a prompt, or answer it if the model has a chat template."""

import argparse
import sys
import time

import torch

from bitlinear.checkpoints import load, load_tokenizer
from bitlinear.checkpoints.storage.extras import require
from bitlinear.cli.fit_options import default_device
from bitlinear.cli.output import add_json_option, write_json
from bitlinear.decoding import generate


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", help="a packed or ternary model: a folder, a .gguf file or a hub id"
    )
    parser.add_argument("prompt", help="the text, or - to read it from standard input")
    parser.add_argument("--max-new-tokens", type=int, default=256, metavar="N")
    parser.add_argument("--temperature", type=float, help="sample; the default is greedy")
    parser.add_argument("--top-k", type=int)
    parser.add_argument("--top-p", type=float)
    parser.add_argument("--seed", type=int)
    template = parser.add_mutually_exclusive_group()
    template.add_argument("--system", metavar="TEXT", help="a system message for the chat template")
    template.add_argument("--raw", action="store_true", help="do not apply the chat template")
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")
    parser.add_argument(
        "--dtype", choices=["float16", "bfloat16", "float32"], help="default: the checkpoint's"
    )
    add_json_option(parser)


def run(args: argparse.Namespace) -> None:
    transformers = require("transformers", "generating text")
    tokenizer = load_tokenizer(args.source)
    text = sys.stdin.read() if args.prompt == "-" else args.prompt
    if args.system and not tokenizer.chat_template:
        raise ValueError(f"--system needs a chat template, and {args.source} has none")
    chat = tokenizer.chat_template and not args.raw
    if chat:
        roles = [("system", args.system)] * bool(args.system) + [("user", text)]
        messages = [{"role": role, "content": content} for role, content in roles]
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    prompt = tokenizer(text, add_special_tokens=not chat).input_ids
    if not prompt:
        raise ValueError("the prompt is empty")

    dtype = args.dtype and getattr(torch, args.dtype)
    model = load(args.source, device=args.device or default_device(), dtype=dtype)
    if not model.can_generate():
        raise ValueError(
            f"{args.source} holds a {type(model).__name__}, which does not generate text"
        )
    # Some chat models name the token that ends a turn only in their tokenizer.
    known = model.generation_config.eos_token_id
    ends = {*(known if isinstance(known, list) else [known]), tokenizer.eos_token_id} - {None}
    start = time.perf_counter()
    ids = generate(
        model,
        torch.tensor([prompt]),
        args.max_new_tokens,
        temperature=args.temperature,
        top_k=args.top_k,
        top_p=args.top_p,
        seed=args.seed,
        eos_token_id=sorted(ends),
        streamer=transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True),
    )
    seconds = time.perf_counter() - start
    new = ids[0, 1 if model.config.is_encoder_decoder else len(prompt) :].tolist()
    print(
        f"{len(new)} tokens in {seconds:.2f} s, start-up of the kernels included", file=sys.stderr
    )
    answer = tokenizer.decode(new, skip_special_tokens=True)
    report = {"text": answer, "token_ids": new, "prompt_tokens": len(prompt), "seconds": seconds}
    write_json(args.json, report)
