"""A checkpoint's tokenizer."""

import tempfile
from pathlib import Path
from typing import Any

from bitlinear.checkpoints.storage.extras import require
from bitlinear.checkpoints.storage.files import CONFIG_NAME, read_json
from bitlinear.checkpoints.storage.folders import copy_companions, copy_plain, marked_encoding
from bitlinear.checkpoints.storage.gguf_file import GgufFile
from bitlinear.checkpoints.storage.sources import Source, find_tokenizer
from bitlinear.checkpoints.storage.staging import read_whole

# bitnet.cpp's converter writes a template with this word, which its model was not trained on.
_WRONG_TEMPLATE_MARK = "BITNETAssistant:"
_BITNET_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ message['role'] | capitalize }}: {{ message['content'] | trim }}<|eot_id|>"
    "{% endfor %}{% if add_generation_prompt %}Assistant: {% endif %}"
)


def load_tokenizer(source: Source) -> Any:
    """The tokenizer of a folder or hub id, or the one inside a GGUF file. Fetches no weights."""
    tokenizer = tokenizer_if_any(source)
    if tokenizer is None:
        raise ValueError(f"{source} has no tokenizer")
    return tokenizer


def tokenizer_if_any(source: Source) -> Any:
    require("transformers", "loading a tokenizer")
    found = find_tokenizer(source)
    tokenizer: Any
    if isinstance(found, GgufFile):
        from bitlinear.checkpoints.readers.gguf.tokenizer import build_tokenizer, has_tokenizer

        tokenizer = build_tokenizer(found) if has_tokenizer(found) else None
    else:
        tokenizer = read_whole(found, lambda: _from_folder(found))
    # A folder that was packed from such a file may have that template too.
    template = getattr(tokenizer, "chat_template", None)
    if _WRONG_TEMPLATE_MARK in str(template) and "<|eot_id|>" in tokenizer.get_vocab():
        tokenizer.chat_template = _BITNET_TEMPLATE
    return tokenizer


def _from_folder(folder: Path) -> Any:
    # Given no files, transformers makes up a tokenizer with an empty vocabulary.
    if not any(next(folder.glob(name), None) for name in ("tokenizer*", "vocab*", "*.model")):
        return None
    if not any(marked_encoding(path) for path in folder.iterdir() if path.is_file()):
        return _from_plain_folder(folder)
    with tempfile.TemporaryDirectory() as plain:
        copy_companions(folder, Path(plain))
        if (folder / CONFIG_NAME).is_file():
            copy_plain(folder / CONFIG_NAME, Path(plain, CONFIG_NAME))
        return _from_plain_folder(Path(plain))


def _from_plain_folder(folder: Path) -> Any:
    from transformers import CONFIG_MAPPING, AutoTokenizer, PreTrainedConfig

    # transformers would warn about a model type that it lacks, and that our readers translate.
    config = read_json(folder / CONFIG_NAME) if (folder / CONFIG_NAME).is_file() else {}
    options = {}
    if str(config.get("model_type")) not in CONFIG_MAPPING:
        blank = {"tokenizer_class": config.get("tokenizer_class")}
        options["config"] = PreTrainedConfig.from_dict(blank)
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False, **options)
    except (ImportError, OSError):
        raise
    except Exception as error:
        # A bad value, in the model's config too, shows up as whatever happens to trip on it.
        reason = " ".join(str(error).split())
        raise ValueError(f"cannot load the tokenizer ({type(error).__name__}: {reason})") from error
