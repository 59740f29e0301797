"""Talk with a model over several turns."""

import argparse
import sys
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from bitlinear.checkpoints import load_tokenizer
from bitlinear.cli import generating
from bitlinear.cli.output import add_json_option, write_json
from bitlinear.decoding.conversation import Answer, ContextFull, Conversation

_HELP = "Ctrl-C ends an answer. /clear starts again, and /exit or the end of input ends the chat."
_ENDINGS = {"length": ", cut off at the limit", "interrupted": ", interrupted", "end token": ""}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    generating.add_source(parser)
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    generating.add_options(
        parser,
        4096,
        sampling="what the model recommends",
        dtype="bfloat16",
    )
    add_json_option(parser)


def run(args: argparse.Namespace) -> None:
    settings = generating.settings(args)
    tokenizer = load_tokenizer(args.source)
    if not tokenizer.chat_template:
        raise ValueError(f"{args.source} has no chat template: use `bitlinear generate`")
    thinking = generating.thinking(args, tokenizer)
    model = generating.load_model(args, usual=torch.bfloat16)
    conversation = Conversation(model, tokenizer, settings, args.system, thinking)
    print(f"{_describe(conversation.settings)}. {_HELP}", file=sys.stderr)

    turns = []
    try:
        while (text := _next_message()) not in (None, "/exit"):
            if text == "/clear":
                conversation.clear()
            elif text:
                try:
                    answer = conversation.ask(text, generating.printer(tokenizer))
                except ContextFull as error:
                    print(f"{error}: shorten the message, or /clear", file=sys.stderr)
                    continue
                turns.append(_report(text, answer))
    finally:
        if turns:
            write_json(args.json, {"turns": turns})


def _next_message() -> str | None:
    interactive = sys.stdin.isatty()
    if interactive:
        with suppress(ImportError):  # Windows edits lines without it
            import readline  # noqa: F401
    try:
        return generating.read_input(partial(input, "\n> " if interactive else "")).strip()
    except EOFError:
        return None


def _describe(settings: dict[str, Any]) -> str:
    hidden = ("eos_token_id", "max_new_tokens", "do_sample")
    shown = [f"{k.replace('_', ' ')} {v:g}" for k, v in settings.items() if k not in hidden]
    return f"Sampling: {', '.join(shown) or 'greedy'}"


def _report(message: str, answer: Answer) -> dict[str, Any]:
    print(
        f"[{len(answer.token_ids)} tokens, {answer.tokens_per_second:.1f} tokens/s, the first "
        f"after {answer.first_token_seconds:.2f} s{_ENDINGS[answer.ending]}]",
        file=sys.stderr,
    )
    facts = ("text", "token_ids", "prompt_tokens", "ending", "tokens_per_second")
    return {"message": message} | {name: getattr(answer, name) for name in facts}
