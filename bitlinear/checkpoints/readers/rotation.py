"""PrismML's Hadamard rotation: what its three containers share, and `hadamard_packing.json`."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch

from bitlinear.checkpoints.storage.files import read_json
from bitlinear.checkpoints.storage.manifest import about
from bitlinear.checkpoints.storage.stored import Checkpoint, StoredTensor

_LINEAR, _LOOKUP = "fold-before-matmul", "inverse-after-lookup"


def choice(fields: Mapping[str, Any], key: str, known: Collection[Any], default: Any = None) -> Any:
    value = fields.get(key, default)
    if not any(type(value) is type(option) and value == option for option in known):
        raise ValueError(f"{key} is {value!r:.60}, and we know only {', '.join(map(repr, known))}")
    return value


def sign_vector(key: str, values: Any, width: int) -> StoredTensor:
    if (
        not isinstance(values, list)
        or len(values) != width
        or any(v not in (1, -1) for v in values)
    ):
        raise ValueError(f"{key} must hold {width} signs, each +1 or -1, for the width {width}")
    return StoredTensor.holding(torch.tensor(values, dtype=torch.int8, device="cpu"))


def rotate_by_width(
    checkpoint: Checkpoint, name: str, block_size: int, signs: dict[int, StoredTensor] | None
) -> None:
    """Signs belong to a width, not to a module. None stands for all +1."""
    layer, weight = checkpoint.layers.get(name), checkpoint.tensors.get(f"{name}.weight")
    shape = layer.record.shape if layer else weight.shape if weight else ()
    own = signs.get(shape[1]) if signs is not None and len(shape) == 2 else None
    if own is None and signs is not None and len(shape) == 2:
        raise ValueError(f"{name} is rotated, but there are no signs for its width of {shape[1]}")
    checkpoint.rotate(name, block_size, own)


def check_tied_output(declared: bool, rotates_embedding: bool, has_head: bool) -> None:
    """A head that shares a rotated embedding is rotated too, and files have to say so."""
    if declared and has_head:
        raise ValueError("tied_output is set, but the head has a weight of its own")
    if declared and not rotates_embedding:
        raise ValueError("tied_output is set, but the embedding is not listed as rotated")
    if rotates_embedding and not has_head and not declared:
        raise ValueError("the head shares the rotated embedding, but tied_output is not set")


def apply_packing(checkpoint: Checkpoint, path: Path) -> None:
    fields = read_json(path)
    with about(path):
        version = choice(fields, "schema_version", (1, 2, 3))
        choice(fields, "kind", ("hadamard-weight-fold",))
        choice(fields, "status", ("requires-matching-runtime",))
        transform, entries = fields.get("transform"), fields.get("tensors")
        if not isinstance(transform, dict):
            raise ValueError(f"transform must be a JSON object, got {transform!r:.60}")
        if not entries or not isinstance(entries, list) or set(map(type, entries)) != {dict}:
            raise ValueError("tensors must list the rotated weights, as JSON objects")
        with about("transform"):
            choice(transform, "name", ("normalized-signed-sylvester-walsh-hadamard",))
            is_signed = choice(transform, "sign_mode", ("identity", "explicit")) == "explicit"
        signs = _signs_by_width(fields.get("signs")) if is_signed else None
        lookups = []
        for entry in entries:
            name = str(entry.get("name")).removesuffix(".weight")
            if name.startswith("mtp."):
                continue  # the draft block, which plain decoding skips
            with about(entry.get("name")):
                choice(entry, "axis", (-1,))
                is_lookup = choice(entry, "role", (_LINEAR, _LOOKUP), _LINEAR) == _LOOKUP
                if is_lookup != name.endswith("embed_tokens"):
                    raise ValueError(f"the role {_LOOKUP} is for the embedding, and for no other")
            rotate_by_width(checkpoint, name, transform.get("block_size", 0), signs)
            lookups += [name] * is_lookup
        tied = choice(fields, "tied_output", (False, True) if version == 3 else (False,), False)
        names = [*checkpoint.layers, *(key.removesuffix(".weight") for key in checkpoint.tensors)]
        has_head = any(name.endswith("lm_head") for name in names)
        check_tied_output(tied, bool(lookups), has_head)


def _signs_by_width(signs: Any) -> dict[int, StoredTensor]:
    if not isinstance(signs, dict) or not all(width.isdecimal() for width in signs):
        raise ValueError("signs must map each width to its list of signs")
    return {int(width): sign_vector("signs", row, int(width)) for width, row in signs.items()}
