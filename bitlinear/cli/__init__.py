"""The `bitlinear` command."""

import argparse
import importlib
import io
import os
import pkgutil
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress

from bitlinear import __version__
from bitlinear.cli import commands
from bitlinear.cli.output import check_outputs

# What bad input, a missing library or a full device raises. Anything else is a bug of ours, and
# keeps its traceback.
_USER_ERRORS = (OSError, ValueError, RuntimeError, ImportError, MemoryError, FloatingPointError)
_INTERRUPTED = 130


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="bitlinear", description="Ternary linear layers.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for _, name, _ in pkgutil.iter_modules(commands.__path__):
        module = importlib.import_module(f"{commands.__name__}.{name}")
        command = subparsers.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    # A console in cp1252 or ASCII must not cost a result that it cannot show.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            with suppress(OSError):  # its descriptor has been redirected under it
                stream.reconfigure(errors="backslashreplace")
    args = build_parser().parse_args(argv)
    original_format = warnings.formatwarning
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        check_outputs(args)
        return args.run(args) or 0
    except KeyboardInterrupt:
        print(f"bitlinear {args.command}: interrupted", file=sys.stderr)
        return _INTERRUPTED
    except _USER_ERRORS as error:
        if os.environ.get("BITLINEAR_TRACEBACK") == "1":
            raise
        print(f"bitlinear {args.command}: error: {error}", file=sys.stderr)
        return 1
    finally:
        warnings.formatwarning = original_format
