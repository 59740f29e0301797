"""Write a packed or ternary checkpoint as a plain Hugging Face folder of floats."""

import argparse
from dataclasses import asdict

from bitlinear.checkpoints.storage.ownership import weight_files
from bitlinear.checkpoints.storage.stored import MODEL_DTYPES
from bitlinear.checkpoints.unpacking import unpack_checkpoint
from bitlinear.cli.output import add_json_option, write_json
from bitlinear.cli.writing import add_source_and_out, terminating_like_ctrl_c


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_and_out(parser)
    parser.add_argument(
        "--dtype",
        choices=["float16", "bfloat16", "float32"],
        help="default: the checkpoint's, which for GGUF is float32",
    )
    add_json_option(parser)


def run(args: argparse.Namespace) -> None:
    with terminating_like_ctrl_c():
        report = unpack_checkpoint(
            args.source,
            args.out,
            dtype=MODEL_DTYPES.get(args.dtype),
            force=args.force,
            progress=True,
        )
    size = sum(path.stat().st_size for path in weight_files(args.out.expanduser()))
    write_json(
        args.json, {"source": args.source, "out": str(args.out), "bytes": size} | asdict(report)
    )
    rotations = f", with {report.rotations} rotations folded in" if report.rotations else ""
    print(f"Unpacked {report.layers} matrices to {report.dtype}{rotations}.")
    if report.rounding_error:
        print(
            f"Rounding to {report.dtype} changed a matrix by up to {report.rounding_error:.1e} of "
            "its norm: --dtype float32 avoids that."
        )
    for note in report.notes:
        print(f"Note: {note}.")
    print(f"Wrote {args.out}: {size / 1e6:,.1f} MB.")
