"""Which files of a model's folder are its weights, and which go with them."""

import json
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

from bitlinear.checkpoints.storage.files import CONFIG_NAME, INDEX_NAME, WEIGHTS_NAME
from bitlinear.text import some_of

WEIGHT_SUFFIXES = (".gguf", ".safetensors")
PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")
ADAPTER_NAME = "adapter_config.json"
ROTATION_NAMES = ("hadamard_packing.json", "hadamard.json")

_COMPANION_SUFFIXES = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".spm", ".codes", ".py")
# Subfolders that hold a model's settings: chat templates, and sentence-transformers' 1_Pooling.
_COMPANION_FOLDER = re.compile(r"additional_chat_templates|\d+_\w+")


def choose_weights(names: Iterable[str], place: object) -> str:
    """Among the files at the top of a folder, the one to open: weights, or an index of shards."""
    names = sorted(name for name in names if "/" not in name and not name.startswith("."))
    names = [name for name in names if not re.search(r"mmproj.*\.gguf$", name)]  # a vision tower
    for usual in (WEIGHTS_NAME, INDEX_NAME):
        if usual in names:
            return usual
    for suffix in (".safetensors.index.json", *WEIGHT_SUFFIXES):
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


def copy_companions(source: Path, folder: Path) -> None:
    """Copy what goes with a model's weights: tokenizer, generation settings, licence."""
    for path in _companions(source):
        target = folder / path.relative_to(source)
        target.parent.mkdir(exist_ok=True)
        copy_plain(path, target)


def copy_plain(path: Path, target: Path) -> None:
    """transformers cannot read a file that starts with a byte order mark."""
    if encoding := marked_encoding(path):
        target.write_bytes(path.read_bytes().decode(encoding).encode())
    else:
        shutil.copyfile(path, target)


def marked_encoding(path: Path) -> str | None:
    if path.suffix not in (".json", ".jinja"):
        return None
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    return None if encoding == "utf-8" else encoding


def _companions(folder: Path) -> Iterator[Path]:
    for entry in sorted(folder.iterdir()):
        is_settings = entry.is_dir() and _COMPANION_FOLDER.fullmatch(entry.name)
        for path in sorted(entry.iterdir()) if is_settings else [entry]:
            if path.is_file() and is_companion(path.relative_to(folder).as_posix()):
                yield path


def is_companion(name: str) -> bool:
    path = PurePosixPath(name)
    if len(path.parts) > 1:
        is_settings = len(path.parts) == 2 and bool(_COMPANION_FOLDER.fullmatch(path.parts[0]))
        return is_settings and path.suffix in (*_COMPANION_SUFFIXES, ".safetensors")
    # A packed model has any rotation in its own config, and no adapter's weights.
    if name in (CONFIG_NAME, *ROTATION_NAMES, ADAPTER_NAME):
        return False
    if name.endswith(".index.json") or name.startswith("."):
        return False
    return path.suffix in _COMPANION_SUFFIXES or name.upper().startswith(("LICENSE", "NOTICE"))
