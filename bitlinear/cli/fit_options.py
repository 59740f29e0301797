"""The options that say how to fit a model."""

import argparse
import math
from pathlib import Path
from typing import Any, get_args

import torch

from bitlinear.backends.base import Activations
from bitlinear.fitting import BasesChoice, GroupSizeChoice, check_format
from bitlinear.swap.recipe import Embeddings, Recipe


def add_fit_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("fitting")
    group.add_argument("--bases", type=bases_choice, default="auto", help="1 to 4, or auto")
    group.add_argument(
        "--group-size",
        type=group_size_choice,
        default="auto",
        help="weights per scale: a multiple of 64, row, matrix or auto",
    )
    group.add_argument(
        "--activations", choices=get_args(Activations), help="default: as the model was trained"
    )
    group.add_argument(
        "--rotate",
        action="store_true",
        help="fit each layer behind a Hadamard rotation of its input, which lowers the error",
    )
    group.add_argument(
        "--embeddings",
        choices=get_args(Embeddings),
        help="also pack the token embedding and the head, tied or not",
    )
    add_selection_options(group)
    group.add_argument(
        "--layer",
        type=layer_override,
        action="append",
        default=[],
        metavar="PATTERN=BASES[:GROUP]",
        help="the format of some layers, as in down_proj=4:128 or q_proj=:row; repeatable",
    )
    group.add_argument(
        "--bits",
        type=bit_budget,
        help="a budget of bits per weight, scales included, spent where it helps most",
    )
    add_calibration_option(group)


def add_selection_options(parser: argparse._ActionsContainer) -> None:
    for option, purpose in (
        ("--skip", "layers to leave in floats"),
        ("--include", "output heads, routers and float experts to fit all the same"),
    ):
        parser.add_argument(
            option, action="append", default=[], metavar="PATTERN", help=f"{purpose}; repeatable"
        )


def add_calibration_option(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--calibration",
        type=input_path,
        metavar="FILE",
        help="text, or a .safetensors file of model inputs, to fit the layers to; "
        "without it a language model with a bit budget samples its own text",
    )


def recipe_of(args: argparse.Namespace) -> Recipe:
    names = ("bases", "group_size", "activations", "skip", "include", "rotate", "embeddings")
    return Recipe(**{name: getattr(args, name) for name in names}, overrides=args.layer)


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def bases_choice(text: str) -> BasesChoice:
    return _checked(_number_or_word(text), "auto")[0]


def group_size_choice(text: str) -> GroupSizeChoice:
    return _checked("auto", _number_or_word(text))[1]


def layer_override(text: str) -> tuple[str, dict[str, Any]]:
    pattern, _, format = text.rpartition("=")
    bases, _, group_size = format.partition(":")
    if not pattern or not (bases or group_size):
        raise argparse.ArgumentTypeError(f"expected PATTERN=BASES[:GROUP], got {text!r}")
    fields: dict[str, Any] = {"bases": bases_choice(bases)} if bases else {}
    return pattern, fields | ({"group_size": group_size_choice(group_size)} if group_size else {})


def bit_budget(text: str) -> float:
    try:
        bits = float(text)
    except ValueError:
        bits = math.nan
    if not 2 <= bits < math.inf:
        raise argparse.ArgumentTypeError(f"bits must be a number from 2 up, got {text!r}")
    return bits


def input_path(text: str) -> Path:
    path = Path(text).expanduser()
    if not path.exists() or path.is_dir():
        raise argparse.ArgumentTypeError(f"{path} is not a file")
    return path


def _number_or_word(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


def _checked(bases: Any, group_size: Any) -> tuple[BasesChoice, GroupSizeChoice]:
    try:
        check_format(bases, group_size)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return bases, group_size
