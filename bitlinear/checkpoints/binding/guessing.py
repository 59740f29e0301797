"""Which tensors are the weights of linear layers, when there is no model to ask."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from bitlinear.checkpoints.storage.stored import MODEL_DTYPES, StoredTensor
from bitlinear.swap import SkippedLayer
from bitlinear.swap.patterns import matching

# Judged by the last part of the name that is not an index.
_NOT_LINEAR = {
    "named like an embedding": re.compile(
        r"\w*embed(ding)?s?(_(?!proj)\w+)?|(\w+_)?(emb\w?|table)|wte|wpe|shared|codebook"
        r"|tok(ens?)?|pos(itions?)?|\w*attention_bias\w*"
    ),
    "named like an output head": re.compile(r"(\w+_)?head|classifier|score|qa_outputs"),
    "named like a router": re.compile(r"router"),
    "named like a norm": re.compile(r"\w*norm\w*|ln(_\w+)?"),
}


@dataclass(frozen=True)
class Guess:
    layers: list[str]
    transposed: set[str]  # stored as [in, out], as in GPT-2
    skipped: list[SkippedLayer]


def guess_layers(
    tensors: Mapping[str, StoredTensor],
    skip: str | Iterable[str] = (),
    include: str | Iterable[str] = (),
    transposed: Iterable[str] | None = None,
) -> Guess:
    """Every float matrix named `X.weight`, unless `X` is named like something else."""
    matrices = {
        key.removesuffix(".weight"): tensor.shape
        for key, tensor in tensors.items()
        if key.endswith(".weight")
        and len(tensor.shape) == 2
        and all(tensor.shape)
        and tensor.dtype in MODEL_DTYPES.values()
    }
    unwanted, wanted = matching(skip, matrices, "skip"), matching(include, matrices, "include")
    layers, skipped = [], []
    for name in matrices:
        reason = None if name in wanted else _other_role(name)
        if reason := "matches a skip pattern" if name in unwanted else reason:
            skipped.append(SkippedLayer(name, reason))
        else:
            layers.append(name)
    if transposed is not None:
        return Guess(layers, matching(transposed, layers, "transposed"), skipped)
    return Guess(layers, _stored_transposed(layers, tensors), skipped)


def _stored_transposed(layers: list[str], tensors: Mapping[str, StoredTensor]) -> set[str]:
    """Conv1D always has a bias, which shows its output axis. Square layers follow the others."""
    shown, square = {}, set()
    for name in layers:
        rows, columns = tensors[f"{name}.weight"].shape
        if (bias := tensors.get(f"{name}.bias")) is None:
            continue
        if rows == columns:
            square.add(name)
        else:
            shown[name] = bias.shape == (columns,)
    transposed = {name for name, is_transposed in shown.items() if is_transposed}
    return transposed | square if shown and all(shown.values()) else transposed


def _other_role(name: str) -> str | None:
    if name == "output":
        return "named like an output head"
    last = next((part for part in reversed(name.lower().split(".")) if not part.isdigit()), "")
    return next((role for role, pattern in _NOT_LINEAR.items() if pattern.fullmatch(last)), None)
