"""Which files of an output folder belong to the model in it. All others are the user's."""

import hashlib
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from bitlinear.checkpoints.storage.files import (
    CONFIG_NAME,
    GENERATION_NAME,
    open_safetensors,
    read_json,
)
from bitlinear.checkpoints.storage.manifest import QUANT_METHOD, about
from bitlinear.checkpoints.storage.stored import MODEL_DTYPES
from bitlinear.text import some_of

_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
# Weights that go by a folder's config.json too, and that we never delete.
_OTHER_WEIGHTS = re.compile(
    r"(\w+_)?model([.-][\w.-]+)?\.(safetensors|bin|h5|msgpack|onnx|pt|pth|ckpt|ot)"
    r"|(consolidated|weights)[\w.-]*\.(safetensors|pth|npz)"
)
_TOKENIZER = re.compile(
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|tekken|chat_template)\.json"
    r"|vocab\.(json|txt)|merges\.txt|chat_template\.jinja|bpe\.codes|(source|target)\.spm"
    r"|(tokenizer|spiece|spm|sentencepiece(\.bpe)?|tiktoken)\.model"
)
_SETTINGS = re.compile(
    r"(generation|(video_pre|pre)?processor|audio_tokenizer|sentence_bert|quantize|(hf_)?quant)"
    r"_config\.json|(modules|config_sentence_transformers|hadamard(_packing)?)\.json"
)
# In the weights' metadata: digests of the files that came with them, where a name doesn't tell.
_RECORD = "bitlinear_files"


def is_model_file(path: Path) -> bool:
    """Whether the name is one that a model is loaded from."""
    patterns = (_WEIGHTS, _OTHER_WEIGHTS, _TOKENIZER, _SETTINGS)
    return path.name == CONFIG_NAME or any(pattern.fullmatch(path.name) for pattern in patterns)


def weight_files(folder: Path) -> list[Path]:
    return _named(folder, _WEIGHTS)


def config_in(folder: Path) -> dict[str, Any]:
    """Empty if there is none that can be read."""
    try:
        return read_json(folder / CONFIG_NAME)
    except (OSError, ValueError):
        return {}


def holds_our_model(folder: Path) -> bool:
    quantization = config_in(folder).get("quantization_config")
    return isinstance(quantization, dict) and quantization.get("quant_method") == QUANT_METHOD


def check_config_is_replaceable(folder: Path) -> None:
    """Refuse to take the place of a config.json that something else needs."""
    if not (folder / CONFIG_NAME).exists() or (holds_our_model(folder) and weight_files(folder)):
        return
    if others := [p.name for p in _named(folder, _OTHER_WEIGHTS) if not _WEIGHTS.fullmatch(p.name)]:
        raise FileExistsError(
            f"{folder} holds another model ({some_of(others)}), which would lose its "
            f"{CONFIG_NAME}: write to another folder"
        )
    if not (weight_files(folder) or holds_our_model(folder) or "model_type" in config_in(folder)):
        raise FileExistsError(
            f"{folder / CONFIG_NAME} is not a model's, and would be lost: write to another folder"
        )


def check_is_sound(new: Path, folder: Path) -> None:
    """A model with NaN in it, or a broken tokenizer, must not cost the one that is there."""
    with about(f"the model in {folder} was kept"):
        for path in filter(is_model_file, new.glob("*.json")):
            if path.name != "modules.json":  # which is a list
                read_json(path)
        for path in new.glob("*.safetensors"):
            for key, stored in open_safetensors(path).items():
                for piece in (
                    stored.pieces()
                    if stored.pieces and stored.dtype in MODEL_DTYPES.values()
                    else ()
                ):
                    extremes = torch.stack(torch.aminmax(piece))
                    # Masks and biases may hold -Inf on purpose.
                    if extremes.isnan().any() or (
                        key.endswith("weight") and extremes.isinf().any()
                    ):
                        raise ValueError(f"the new one's {key} contains NaN or Inf")


def record_of(folder: Path) -> dict[str, str]:
    """The metadata by which a later write can tell this new folder's files from the user's."""
    known = _known_files(folder)
    others = [path for path in sorted(folder.rglob("*")) if path.is_file() and path not in known]
    digests = {
        p.relative_to(folder).as_posix(): _digest(p) for p in others if p.suffix != ".partial"
    }
    return {_RECORD: json.dumps(digests)} if digests else {}


def outdated_files(folder: Path, new: Path, keep_auxiliary: bool) -> set[Path]:
    """The files in `folder` that must go when those in `new` arrive, whatever their names.

    With `keep_auxiliary` the model is a new version of the old, and keeps what it does not bring.
    """
    outdated = set(weight_files(folder))
    if outdated or (folder / CONFIG_NAME).exists():
        if not keep_auxiliary:
            return _known_files(folder) | _recorded_files(folder)
        outdated |= {folder / GENERATION_NAME}
    # Two tokenizers' files never mix.
    if _named(new, _TOKENIZER) and any(folder.glob("tokenizer*.json")):
        outdated |= _tokenizer_files(folder)
    return {path for path in outdated if path.is_file()}


def clashing_files(folder: Path, new: Path, outdated: set[Path]) -> list[Path]:
    """The files in `new` whose names the user has taken in `folder`."""
    known = _known_files(new)
    others = [path for path in sorted(new.rglob("*")) if path.is_file() and path not in known]
    places = {path: folder / path.relative_to(new) for path in others}
    return [
        path
        for path, place in places.items()
        if place.exists()
        and place not in outdated
        and (place.is_dir() or _digest(place) != _digest(path))
    ]


def _named(folder: Path, pattern: re.Pattern[str]) -> list[Path]:
    paths = sorted(folder.iterdir())
    return [path for path in paths if pattern.fullmatch(path.name) and not path.is_dir()]


def _tokenizer_files(folder: Path) -> set[Path]:
    return {*_named(folder, _TOKENIZER), *folder.glob("additional_chat_templates/*.jinja")}


def _known_files(folder: Path) -> set[Path]:
    known = {*weight_files(folder), *_named(folder, _SETTINGS), *_tokenizer_files(folder)}
    known |= set(folder.glob(CONFIG_NAME))
    # sentence-transformers keeps its pooling and projections in subfolders.
    with suppress(OSError, ValueError, TypeError, KeyError):
        listed = {module["path"] for module in json.loads((folder / "modules.json").read_bytes())}
        for part in folder.iterdir():
            if part.name in listed and part.is_dir() and not part.is_symlink():
                known |= {path for path in part.iterdir() if is_model_file(path)}
    return known


def _recorded_files(folder: Path) -> set[Path]:
    """Those that we wrote, and that the user has not changed since."""
    recorded = set()
    for weights in weight_files(folder):
        with suppress(OSError, ValueError, AttributeError, SafetensorError):
            with safe_open(weights, framework="numpy") as file:
                digests = json.loads((file.metadata() or {}).get(_RECORD, "{}"))
            for name, digest in digests.items():
                path = folder / name
                is_inside = path.parent.resolve().is_relative_to(folder)
                if is_inside and path.is_file() and _digest(path) == digest:
                    recorded.add(path)
    return recorded


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
