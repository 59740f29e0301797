"""What the `generate` and `chat` commands share."""

import argparse
import io
import sys
from typing import Any

import torch

from bitlinear.checkpoints import load
from bitlinear.checkpoints.storage.extras import require
from bitlinear.cli.fit_options import default_device
from bitlinear.decoding import arguments

_SAMPLING = {
    "temperature": (float, "0 is greedy"),
    "top_k": (int, "0 for no limit"),
    "top_p": (float, None),
    "min_p": (float, None),
    "repetition_penalty": (float, None),
    "presence_penalty": (float, None),
    "frequency_penalty": (float, None),
    "penalty_window": (int, "penalties see only so many of the latest tokens; 0 for all"),
    "seed": (int, None),
}


def add_source(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", help="a packed or ternary model: a folder, a .gguf file or a hub id"
    )


def add_options(
    parser: argparse.ArgumentParser, new_tokens: int, sampling: str, dtype: str
) -> None:
    """`sampling` and `dtype` describe the defaults."""
    parser.add_argument(
        "--max-new-tokens", type=int, default=new_tokens, metavar="N", help=f"default: {new_tokens}"
    )
    parser.add_argument(
        "--thinking", choices=["on", "off"], help="default: that of the model's chat template"
    )
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")
    parser.add_argument(
        "--dtype", choices=["float16", "bfloat16", "float32"], help=f"default: {dtype}"
    )
    parser.add_argument(
        "--activations", choices=["float", "int8"], help="default: those of the checkpoint"
    )
    group = parser.add_argument_group("sampling", f"The default is {sampling}.")
    for name, (kind, meaning) in _SAMPLING.items():
        option = "--" + name.replace("_", "-")
        group.add_argument(option, type=kind, metavar="N" if kind is int else "X", help=meaning)


def settings(args: argparse.Namespace) -> dict[str, Any]:
    """Checked now, not after the model has loaded."""
    given = {name: getattr(args, name) for name in (*_SAMPLING, "max_new_tokens")}
    given = {name: value for name, value in given.items() if value is not None}
    if "min_p" in given:
        given["do_sample"] = True
    arguments.take_new_tokens(dict(given), 0, 0), arguments.take_sampling(given | {"seed": 0}, {})
    return given


def thinking(args: argparse.Namespace, tokenizer: Any) -> bool | None:
    if args.thinking is None:
        return None
    if "enable_thinking" not in str(tokenizer.chat_template):
        raise ValueError(f"--thinking needs a switch that the template of {args.source} lacks")
    return bool(args.thinking == "on")


def load_model(args: argparse.Namespace, usual: torch.dtype | None = None) -> Any:
    device = args.device or default_device()
    dtype = getattr(torch, args.dtype) if args.dtype else usual
    model = load(args.source, device=device, dtype=dtype, activations=args.activations)
    if not model.can_generate():
        raise ValueError(
            f"{args.source} holds a {type(model).__name__}, which does not generate text"
        )
    return model


def printer(tokenizer: Any) -> Any:
    transformers = require("transformers", "generating text")
    return transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)


def read_input(read: Any) -> str:
    """`read()` from standard input. What is piped is UTF-8 if it can be, whatever the console."""
    stdin = sys.stdin
    if not isinstance(stdin, io.TextIOWrapper) or stdin.isatty():
        return str(read())
    if stdin.errors != "surrogateescape":
        stdin.reconfigure(errors="surrogateescape")
    raw = read().encode(stdin.encoding, "surrogateescape")
    try:
        return str(raw.decode("utf-8-sig"))
    except UnicodeDecodeError:
        return str(raw.decode(stdin.encoding))
