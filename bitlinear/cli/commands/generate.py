"""Continue a prompt, or answer it if the model has a chat template."""

import argparse
import sys
import time

import torch

from bitlinear.checkpoints import load_tokenizer
from bitlinear.cli import generating
from bitlinear.cli.output import add_json_option, write_json
from bitlinear.decoding import generate
from bitlinear.decoding.conversation import chat_tokens, end_tokens, opening


def add_arguments(parser: argparse.ArgumentParser) -> None:
    generating.add_source(parser)
    parser.add_argument("prompt", help="the text, or - to read it from standard input")
    template = parser.add_mutually_exclusive_group()
    template.add_argument("--system", metavar="TEXT", help="a system message for the chat template")
    template.add_argument("--raw", action="store_true", help="do not apply the chat template")
    generating.add_options(parser, 256, sampling="greedy", dtype="the checkpoint's")
    add_json_option(parser)


def run(args: argparse.Namespace) -> None:
    settings = generating.settings(args)
    tokenizer = load_tokenizer(args.source)
    text = generating.read_input(sys.stdin.read) if args.prompt == "-" else args.prompt
    if args.system and not tokenizer.chat_template:
        raise ValueError(f"--system needs a chat template, and {args.source} has none")
    if args.raw and args.thinking:
        raise ValueError("--thinking is a switch of the chat template, which --raw skips")
    thinking = generating.thinking(args, tokenizer)
    if tokenizer.chat_template and not args.raw:
        messages = [*opening(args.system), {"role": "user", "content": text}]
        prompt = chat_tokens(tokenizer, messages, thinking)
    else:
        prompt = tokenizer(text).input_ids
    if not prompt:
        raise ValueError("the prompt is empty")

    model, streamer = generating.load_model(args), generating.printer(tokenizer)
    ends = end_tokens(model, tokenizer)
    start = time.perf_counter()
    ids = generate(model, torch.tensor([prompt]), eos_token_id=ends, streamer=streamer, **settings)
    seconds = time.perf_counter() - start
    new = ids[0, 1 if model.config.is_encoder_decoder else len(prompt) :].tolist()
    print(
        f"{len(new)} tokens in {seconds:.2f} s, start-up of the kernels included", file=sys.stderr
    )
    answer = tokenizer.decode(new, skip_special_tokens=True)
    report = {"text": answer, "token_ids": new, "prompt_tokens": len(prompt), "seconds": seconds}
    write_json(args.json, report)
