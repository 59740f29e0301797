"""Pack a checkpoint: without loss if it is ternary, otherwise by fitting."""

import argparse
import shlex
import sys
from collections.abc import Iterator
from typing import Any

from bitlinear.checkpoints.calibrated import pack_calibrated
from bitlinear.checkpoints.packer import pack_checkpoint
from bitlinear.checkpoints.storage.stored import MODEL_DTYPES
from bitlinear.cli import fit_options
from bitlinear.cli.output import add_json_option
from bitlinear.cli.writing import add_source_and_out, summarize, terminating_like_ctrl_c
from bitlinear.swap import Report

_SUMMARY_LINES = 20
_FEWEST_USEFUL_BITS = 4.5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_and_out(parser)
    parser.add_argument(
        "--dtype",
        choices=["float16", "bfloat16", "float32"],
        help="of the tensors that stay in floats; default: as they are",
    )
    parser.add_argument("--device", help="where to fit; default: the GPU if there is one")
    parser.add_argument(
        "--transposed",
        action="append",
        metavar="PATTERN",
        help="in a model of unknown architecture, the layers stored as [in, out]; repeatable",
    )
    parser.add_argument("--layers", action="store_true", help="list every layer, with its error")
    add_json_option(parser)
    fit_options.add_fit_options(parser)


def run(args: argparse.Namespace) -> None:
    with terminating_like_ctrl_c():
        report = _pack(args)
    summary = summarize(args, report).splitlines()
    if args.layers:
        print(report.table(), end="\n\n")
    elif len(summary) > _SUMMARY_LINES:
        summary[_SUMMARY_LINES - 3 : -2] = ["..."]
    print(*summary, sep="\n")
    print("", *_next_steps(args, report), sep="\n", flush=True)
    for message in report.warnings:
        print(f"warning: {message}", file=sys.stderr)


def _pack(args: argparse.Namespace) -> Report:
    options: dict[str, Any] = {
        "recipe": fit_options.recipe_of(args),
        "dtype": MODEL_DTYPES.get(args.dtype),
        "device": args.device or fit_options.default_device(),
        "force": args.force,
        "progress": True,
    }
    if args.calibration is None and args.bits is None:
        return pack_checkpoint(args.source, args.out, transposed=args.transposed, **options)
    if args.transposed:
        raise ValueError("--transposed is for unknown architectures, which cannot be calibrated")
    return pack_calibrated(
        args.source, args.out, calibration=args.calibration, bits=args.bits, **options
    )


def _next_steps(args: argparse.Namespace, report: Report) -> Iterator[str]:
    source, out = shlex.quote(args.source), shlex.quote(str(args.out))
    if not args.layers:
        yield "--layers lists every layer, with its format and error."
    if all(layer.lossless for layer in report.converted):
        return
    yield f"See what the fit cost:  bitlinear compare {source} {out}"
    if not args.rotate or args.bits is None:
        bits = args.bits or max(round(report.bits_per_weight, 2), _FEWEST_USEFUL_BITS)
        yield "The recommended recipe fits closer for its size:"
        yield f"  bitlinear pack {source} {out} --force --rotate --embeddings int8 --bits {bits:g}"
        yield "Leave out --embeddings for a model that takes no tokens. Add --calibration FILE with"
        yield "inputs like your own; only a causal language model can do without, on its own text."
