"""The files that commands write their reports to: `--json`, `--html` and `--plot`."""

import argparse
import json
import os
import secrets
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from bitlinear.checkpoints.storage.ownership import is_model_file

# For each option: the suffixes of its reports, and how one under another name starts.
_KINDS = {
    "json": ((".json",), (b"{",)),
    "html": ((".html", ".htm"), (b"<!doctype html",)),
    "plot": ((".png", ".svg", ".pdf", ".jpg", ".jpeg", ".webp", ".eps", ".ps"), (b"\x89png",)),
}
# The inputs that are not parsed as paths, because they may be hub ids.
_SOURCES = ("source", "packed", "model")


def add_json_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", type=output_path, metavar="FILE", help="also write JSON here")


def output_path(text: str) -> Path:
    """Refuses a path that can't be written now, not after the work is done."""
    path = Path(text).expanduser()
    if path.is_dir():
        raise argparse.ArgumentTypeError(f"{path} is a folder")
    if not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"the folder {path.parent} does not exist")
    return path


def check_outputs(args: argparse.Namespace) -> None:
    """Before any work, refuse a report that would replace anything but an earlier report."""
    taken = list(_inputs(args))
    for option in _KINDS:
        path = getattr(args, option, None)
        if not isinstance(path, Path) or _is_stream(path):
            continue
        if any(_is_same(path, other) for other in taken):
            raise ValueError(f"--{option} {path} would replace a file that this command uses")
        if _is_part_of_model(path, taken):
            raise ValueError(f"--{option} {path} would replace a model's file, or be read as one")
        if _holds_something_else(path, *_KINDS[option]):
            raise ValueError(f"--{option} {path} would replace a file that is not such a report")
        taken.append(path)


def write_json(path: Path | None, report: object) -> None:
    if path is not None:
        write_text(path, json.dumps(report, indent=2) + "\n")


def write_text(path: Path, text: str) -> None:
    """If this fails, an earlier report is as it was."""
    content = text.encode(errors="backslashreplace")
    path = path if _is_stream(path) else path.resolve()
    if _is_stream(path) or not os.access(path.parent, os.W_OK):
        path.write_bytes(content)
        return
    partial = path.with_name(f".bitlinear-report-{secrets.token_hex(4)}")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _inputs(args: argparse.Namespace) -> Iterator[Path]:
    for name, given in vars(args).items():
        for value in given if isinstance(given, list) else [given]:
            if value and name not in _KINDS and (name in _SOURCES or isinstance(value, Path)):
                yield Path(value).expanduser()


def _is_stream(path: Path) -> bool:
    """Such as /dev/stdout, which may lead to a file that the shell holds open."""
    return path.parent in (Path("/dev"), Path("/dev/fd")) or (path.exists() and not path.is_file())


def _is_same(first: Path, second: Path) -> bool:
    with suppress(OSError):
        return first.samefile(second)
    return first.resolve() == second.resolve()


def _is_part_of_model(path: Path, used: list[Path]) -> bool:
    # The hub's cache links a model's names to files that have other names.
    for folder in filter(Path.is_dir, used):
        if any(is_model_file(file) and _is_same(file, path) for file in folder.iterdir()):
            return True
    return any(
        is_model_file(name)
        and (name.exists() or any(_is_same(name.parent, other) for other in used))
        for name in (path, path.resolve())
    )


def _holds_something_else(path: Path, suffixes: tuple[str, ...], starts: tuple[bytes, ...]) -> bool:
    if not path.is_file() or path.resolve().suffix.lower() in suffixes:
        return False
    with path.open("rb") as file:
        start = file.read(32).lower()
    return bool(start) and not (start.startswith(starts) and path.suffix != ".jsonl")
