"""The `prism.hadamard.*` keys of Bonsai 2."""

from dataclasses import dataclass
from typing import Any

from bitlinear.checkpoints.readers.rotation import check_tied_output, choice, sign_vector
from bitlinear.checkpoints.storage.gguf_file import GgufFile
from bitlinear.checkpoints.storage.manifest import about
from bitlinear.checkpoints.storage.stored import StoredTensor

PREFIX = "prism.hadamard."
_EMBEDDING = "token_embd.weight"
_KEYS = {
    "version",
    "block_size",
    "transform",
    "axis",
    "sign_mode",
    "sign_widths",
    "sign_values",
    "weight_names",
    "inverse_weight_names",
    "tied_output",
    "gdn_v_grouped",
}


@dataclass(frozen=True)
class Rotation:
    block_size: int
    signs: dict[int, StoredTensor] | None  # by width
    names: list[str]  # of the rotated tensors, the embedding included
    grouped_value_heads: bool  # a rotated ssm_out has its columns in transformers' order


def is_rotated(file: GgufFile) -> bool:
    return any(key.startswith(PREFIX) for key in file.metadata)


def read_rotation(file: GgufFile) -> Rotation:
    def get(key: str, kind: type, default: Any = None) -> Any:
        return file.get(PREFIX + key, kind, default)

    for key in file.metadata:
        if key.startswith(PREFIX) and key.removeprefix(PREFIX) not in _KEYS:
            raise ValueError(f"{key} is a setting of the rotation that we don't know")
    version = choice(file.metadata, f"{PREFIX}version", (1, 2))
    choice(file.metadata, f"{PREFIX}transform", ("normalized-sylvester-walsh-hadamard",))
    choice(file.metadata, f"{PREFIX}axis", ("input-last-dimension",))
    mode = choice(file.metadata, f"{PREFIX}sign_mode", ("identity", "explicit"))
    block_size = get("block_size", int, 0)
    if block_size < 1 or block_size & (block_size - 1):
        raise ValueError(f"{PREFIX}block_size must be a power of two, got {block_size}")
    linear, inverse = get("weight_names", list), get("inverse_weight_names", list, [])
    if not linear or _EMBEDDING in linear or any(type(name) is not str for name in linear):
        raise ValueError(f"{PREFIX}weight_names must name the rotated linear layers")
    if inverse not in ([], [_EMBEDDING]):
        raise ValueError(
            f"{PREFIX}inverse_weight_names may hold only {_EMBEDDING}: {inverse!r:.80}"
        )
    tied = get("tied_output", bool, False)
    if tied != (version == 2):
        raise ValueError(f"{PREFIX}tied_output must be true in version 2, and only there")
    with about(PREFIX.rstrip(".")):
        check_tied_output(tied, bool(inverse), "output.weight" in file.tensors)
    signs = None
    if mode == "explicit":
        signs = _signs_by_width(get("sign_widths", list), get("sign_values", list, []))
    return Rotation(block_size, signs, linear + inverse, get("gdn_v_grouped", bool, False))


def _signs_by_width(widths: list[Any] | None, values: list[Any]) -> dict[int, StoredTensor]:
    if not widths or any(type(n) is not int or n < 1 for n in widths):
        raise ValueError(f"{PREFIX}sign_widths must be a list of widths, got {widths!r:.60}")
    if len(set(widths)) < len(widths):
        raise ValueError(f"{PREFIX}sign_widths holds a width twice")
    if sum(widths) != len(values):
        raise ValueError(
            f"{PREFIX}sign_values has {len(values):,} signs, and sign_widths needs {sum(widths):,}"
        )
    signs, start = {}, 0
    for width in widths:
        signs[width] = sign_vector(f"{PREFIX}sign_values", values[start : start + width], width)
        start += width
    return signs
