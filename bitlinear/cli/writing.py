"""What the commands that write a model's folder share."""

import argparse
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bitlinear.checkpoints.storage.ownership import weight_files
from bitlinear.cli.output import write_json
from bitlinear.swap import Report


def add_source_and_out(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", metavar="SOURCE", help="a safetensors or GGUF file, a folder or a hub id"
    )
    parser.add_argument("out", metavar="OUT", type=Path, help="the folder to write")
    parser.add_argument("--force", action="store_true", help="replace the model in OUT")


@contextmanager
def terminating_like_ctrl_c() -> Iterator[None]:
    """So that `kill` also removes the partial output."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def summarize(args: argparse.Namespace, report: Report) -> str:
    """The lines to print once `args.out` is written. Writes the JSON too, if that was asked for."""
    size = sum(path.stat().st_size for path in weight_files(args.out.expanduser()))
    write_json(
        args.json, {"source": args.source, "out": str(args.out), "bytes": size} | report.to_dict()
    )
    return f"{report.summary()}\nWrote {args.out}: {size / 1e6:,.1f} MB."
