"""A checkpoint's tokenizer."""

import tempfile
from pathlib import Path
from typing import Any

from bitlinear.checkpoints.storage.extras import require
from bitlinear.checkpoints.storage.files import CONFIG_NAME
from bitlinear.checkpoints.storage.folders import copy_companions, copy_plain, marked_encoding
from bitlinear.checkpoints.storage.gguf_file import GgufFile
from bitlinear.checkpoints.storage.sources import Source, find_tokenizer
from bitlinear.checkpoints.storage.staging import read_whole


def load_tokenizer(source: Source) -> Any:
    """The tokenizer of a folder or hub id, or the one inside a GGUF file. Fetches no weights."""
    tokenizer = tokenizer_if_any(source)
    if tokenizer is None:
        raise ValueError(f"{source} has no tokenizer")
    return tokenizer


def tokenizer_if_any(source: Source) -> Any:
    require("transformers", "loading a tokenizer")
    found = find_tokenizer(source)
    if isinstance(found, GgufFile):
        from bitlinear.checkpoints.readers.gguf.tokenizer import build_tokenizer, has_tokenizer

        return build_tokenizer(found) if has_tokenizer(found) else None
    return read_whole(found, lambda: _from_folder(found))


def _from_folder(folder: Path) -> Any:
    from transformers import AutoTokenizer

    # Given no files, transformers makes up a tokenizer with an empty vocabulary.
    if not any(next(folder.glob(name), None) for name in ("tokenizer*", "vocab*", "*.model")):
        return None
    if not any(marked_encoding(path) for path in folder.iterdir() if path.is_file()):
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    with tempfile.TemporaryDirectory() as plain:
        copy_companions(folder, Path(plain))
        if (folder / CONFIG_NAME).is_file():
            copy_plain(folder / CONFIG_NAME, Path(plain, CONFIG_NAME))
        return AutoTokenizer.from_pretrained(plain, trust_remote_code=False)
