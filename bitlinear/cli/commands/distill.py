"""Train a ternary copy of a float model to give the same outputs, and write it packed."""

import argparse
import sys
from pathlib import Path

from bitlinear.cli import fit_options
from bitlinear.cli.output import add_json_option
from bitlinear.cli.writing import summarize, terminating_like_ctrl_c
from bitlinear.training.checkpoint import distill_checkpoint


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a folder or a hub id")
    parser.add_argument("out", metavar="OUT", type=Path, help="the folder to write")
    parser.add_argument("--force", action="store_true", help="replace the model in OUT")
    parser.add_argument("--device", help="where to train; default: the GPU if there is one")
    add_json_option(parser)

    group = parser.add_argument_group("training (after a kill, the same command goes on)")
    group.add_argument(
        "--data",
        type=fit_options.input_path,
        metavar="FILE",
        help="text, or a .safetensors file of model inputs; "
        "without it a language model samples its own text",
    )
    group.add_argument("--minutes", type=float, default=5, help="default: %(default)s")
    group.add_argument(
        "--calibrate", action="store_true", help="start from a calibrated fit: for short runs"
    )
    group.add_argument("--steps", type=int, help="fit the schedule to this many, not to the time")
    group.add_argument("--learning-rate", type=float, metavar="RATE", help="default: by the model")
    group.add_argument("--seed", type=int, default=0)

    group = parser.add_argument_group("format")
    group.add_argument("--bases", type=int, default=1, help="1, the default, or 2")
    group.add_argument(
        "--group-size",
        type=fit_options.group_size_choice,
        default=64,
        help="weights per scale: a multiple of 64, or row (default: %(default)s)",
    )
    group.add_argument("--no-rotate", action="store_true", help="leave out the Hadamard rotation")
    group.add_argument("--embeddings", choices=["int8"], help="pack the embedding and the head too")
    group.add_argument(
        "--skip",
        action="append",
        default=[],
        metavar="PATTERN",
        help="layers to leave in floats; repeatable",
    )


def run(args: argparse.Namespace) -> None:
    names = (
        "bases",
        "group_size",
        "embeddings",
        "skip",
        "calibrate",
        "steps",
        "learning_rate",
        "seed",
        "device",
    )
    options = {name: getattr(args, name) for name in names} | {"rotate": not args.no_rotate}
    with terminating_like_ctrl_c():
        report = distill_checkpoint(
            args.source, args.out, args.data, args.minutes, args.force, **options
        )
    if report is None:
        return
    print(summarize(args, report), flush=True)
    for message in report.warnings:
        print(f"warning: {message}", file=sys.stderr)
