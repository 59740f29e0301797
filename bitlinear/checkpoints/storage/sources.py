"""From what the user typed to files on this machine."""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bitlinear.checkpoints.storage import files, gguf_file, hub
from bitlinear.checkpoints.storage.folders import (
    PICKLE_SUFFIXES,
    WEIGHT_SUFFIXES,
    choose_weights,
    pickled,
)
from bitlinear.checkpoints.storage.staging import recover

Source = str | os.PathLike[str]


def locate(source: Source) -> Path:
    """The local file or folder that `source` names, downloaded first if it is a hub id.

    A hub id is `owner/name[/SUBFOLDER][/FILE.gguf][@REVISION]`.
    """
    address = _hub_id(source)
    return Path(source).expanduser() if address is None else hub.download(address)


@contextmanager
def locate_headers(source: Source) -> Iterator[Path]:
    """Like `locate`, but what comes from the hub may hold only the headers."""
    address = _hub_id(source)
    # Elsewhere a file with a hole takes its full size.
    if address is None or os.name != "posix":
        yield locate(source)
        return
    with tempfile.TemporaryDirectory() as folder:
        try:
            path = hub.download_headers(address, Path(folder))
        except OSError:
            if (earlier := hub.cached(address)) is None:
                raise
            path = earlier
        yield path


def find_weights(source: Source) -> tuple[Path, Path]:
    """The checkpoint's folder, or its file if that stands alone, and the file to open first."""
    path = locate(source)
    if path.is_dir():
        recover(path)
        return path, path / choose_weights((entry.name for entry in path.iterdir()), path)
    if not path.is_file():
        raise ValueError(f"{path} is neither a file nor a folder")
    if path.suffix in PICKLE_SUFFIXES and not gguf_file.is_gguf(path):
        raise pickled(path)
    if path.name == files.CONFIG_NAME:
        return find_weights(path.parent)
    is_whole_model = path.name in (files.WEIGHTS_NAME, files.INDEX_NAME)
    has_config = (path.parent / files.CONFIG_NAME).is_file()
    return path.parent if is_whole_model and has_config else path, path


def find_tokenizer(source: Source) -> Path | gguf_file.GgufFile:
    """The folder with the tokenizer's files, or the GGUF file that has it inside."""
    address = _hub_id(source)
    found = Path(source).expanduser() if address is None else hub.download_tokenizer(address)
    if isinstance(found, gguf_file.GgufFile):
        return found
    if found.is_dir():
        recover(found)
        if not hub.is_gguf_folder(entry.name for entry in found.iterdir()):
            return found
    weights = find_weights(found)[1]
    return gguf_file.open_gguf(weights) if gguf_file.is_gguf(weights) else weights.parent


def _hub_id(source: Source) -> hub.HubId | None:
    """None for a path that exists."""
    if not os.fspath(source):
        raise ValueError("the source is empty: give a file, a folder or a hub id")
    if Path(source).expanduser().exists():
        return None
    name, _, revision = os.fspath(source).partition("@")
    parts = name.split("/")
    names_file = name.endswith(WEIGHT_SUFFIXES)
    is_well_formed = (
        isinstance(source, str)
        and re.fullmatch(r"\w[\w.-]*", parts[0], re.ASCII)
        and ".." not in parts
        and (len(parts) > 2 or not names_file)
        # Below a folder of ours, it is a mistyped path.
        and (len(parts) <= 2 or names_file or not Path(parts[0]).exists())
    )
    if not is_well_formed:
        raise FileNotFoundError(f"{source} does not exist")
    file = parts.pop() if names_file else ""
    return hub.HubId("/".join(parts[:2]), "/".join(filter(None, parts[2:])), file, revision or None)
