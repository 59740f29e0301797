"""From what the user typed to files on this machine."""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from types import ModuleType

from bitlinear.checkpoints.extras import require
from bitlinear.checkpoints.files import CONFIG_NAME, INDEX_NAME, WEIGHTS_NAME, read_weight_map
from bitlinear.checkpoints.stored import some_of

Source = str | os.PathLike[str]

_WEIGHT_SUFFIXES = (".gguf", ".safetensors")
PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")
_COMPANION_SUFFIXES = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".spm", ".codes", ".py")
# Subfolders that hold a model's settings: chat templates, and sentence-transformers' 1_Pooling.
_COMPANION_FOLDER = re.compile(r"additional_chat_templates|\d+_\w+")


def locate(source: Source) -> Path:
    """The local file or folder that `source` names, downloaded first if it is a hub id.

    A hub id is `owner/name`, optionally with `/FILE.gguf`, optionally with `@REVISION`.
    """
    if not os.fspath(source):
        raise ValueError("the source is empty: give a file, a folder or a hub id")
    path = Path(source).expanduser()
    if path.exists():
        return path
    parts = os.fspath(source).split("@")[0].split("/")
    is_file_name = parts[-1].endswith(_WEIGHT_SUFFIXES)
    could_be_hub_id = (
        isinstance(source, str)
        and re.fullmatch(r"\w[\w.-]*", parts[0], re.ASCII)
        and (len(parts) > 2 if is_file_name else len(parts) <= 2)
    )
    if not could_be_hub_id:
        raise FileNotFoundError(f"{source} does not exist")
    revision = os.fspath(source).partition("@")[2] or None
    return _download("/".join(parts[:2]), "/".join(parts[2:]), revision)


def choose_weights(names: Iterable[str], place: object) -> str:
    """Among the files at the top of a folder, the one to open: weights, or an index of shards."""
    names = sorted(name for name in names if "/" not in name and not name.startswith("."))
    for usual in (WEIGHTS_NAME, INDEX_NAME):
        if usual in names:
            return usual
    for suffix in (".safetensors.index.json", *_WEIGHT_SUFFIXES):
        found = [name for name in names if name.endswith(suffix)]
        if any(re.search(r"-\d+-of-\d+\.safetensors$", name) for name in found):
            raise FileNotFoundError(f"{place} has shards, but their {INDEX_NAME} is missing")
        if len(found) > 1:
            raise ValueError(f"{place} has several weight files; name one of {some_of(found)}")
        if found:
            return found[0]
    if any(name.endswith(PICKLE_SUFFIXES) for name in names):
        raise pickled(place)
    raise FileNotFoundError(f"{place} has no .safetensors or .gguf file")


def pickled(place: object) -> ValueError:
    return ValueError(
        f"{place}: the weights are pickled, and could run code when opened. "
        "Convert them to safetensors first"
    )


def companions(folder: Path) -> Iterator[Path]:
    """The files that go with a model's weights: tokenizer, generation settings, licence."""
    for entry in sorted(folder.iterdir()):
        is_settings = entry.is_dir() and _COMPANION_FOLDER.fullmatch(entry.name)
        for path in sorted(entry.iterdir()) if is_settings else [entry]:
            if path.is_file() and _is_companion(path.relative_to(folder).as_posix()):
                yield path


def _is_companion(name: str) -> bool:
    path = PurePosixPath(name)
    if len(path.parts) > 1:
        is_settings = len(path.parts) == 2 and bool(_COMPANION_FOLDER.fullmatch(path.parts[0]))
        return is_settings and path.suffix in (*_COMPANION_SUFFIXES, ".safetensors")
    if name == CONFIG_NAME or name.endswith(".index.json") or name.startswith("."):
        return False
    return path.suffix in _COMPANION_SUFFIXES or name.upper().startswith(("LICENSE", "NOTICE"))


def _download(repo: str, file: str, revision: str | None) -> Path:
    hub = require("huggingface_hub", f"{repo} is not a local path, and looking for it on the hub")
    try:
        return _download_weights(hub, repo, file, revision)
    except Exception as error:
        if type(error) in (ValueError, FileNotFoundError):
            raise
        # The client's errors are of many classes, and which ones depends on its release.
        reason = " ".join(str(error).split()) or type(error).__name__
        raise OSError(
            f"{repo} is not a local path, and fetching it from the hub failed: {reason}"
        ) from error


def _download_weights(hub: ModuleType, repo: str, file: str, revision: str | None) -> Path:
    def fetch(names: Iterable[str]) -> Path:
        patterns = [glob.escape(name) for name in names]
        return Path(hub.snapshot_download(repo, revision=revision, allow_patterns=patterns))

    if file:
        return Path(hub.hf_hub_download(repo, file, revision=revision))
    try:
        names = hub.list_repo_files(repo, revision=revision)
    except Exception:
        # Offline, an earlier download will do.
        config = hub.try_to_load_from_cache(repo, CONFIG_NAME, revision=revision)
        if not isinstance(config, str):
            raise
        return Path(config).parent
    weights = choose_weights(names, repo)
    folder = fetch([CONFIG_NAME, weights, *filter(_is_companion, names)])
    if weights.endswith(".json"):
        fetch(set(read_weight_map(folder / weights).values()))
    return folder
