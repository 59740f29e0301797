"""From the user's files to batches of a model's inputs."""

from inspect import signature
from pathlib import Path
from typing import Any

import torch

from bitlinear.checkpoints.storage.files import open_safetensors
from bitlinear.corpus import read_text
from bitlinear.swap.calibrate.batches import Batch
from bitlinear.swap.calibrate.sampling import (
    WINDOW,
    context_length,
    is_causal_language_model,
)

_FEWEST_TOKENS = 32
# Enough for any tokenizer, so that only the start of a huge file is read.
_CHARACTERS_PER_TOKEN = 256
_SAMPLES_PER_BATCH = 4


def read_batches(path: Path, model: Any, tokenizer: Any, windows: int) -> list[Batch]:
    """A .safetensors file of the model's arguments, or else text."""
    if path.suffix == ".safetensors":
        return tensor_batches(path, model)
    text = read_text(path, windows * WINDOW * _CHARACTERS_PER_TOKEN)
    return text_batches(text, str(path), model, tokenizer, windows)


def text_batches(
    text: str, name: str, model: Any, tokenizer: Any, windows: int, length: int = WINDOW
) -> list[Batch]:
    """The first `windows` runs of tokens, each with the special tokens that the model expects."""
    if model.main_input_name != "input_ids":
        raise ValueError(
            f"{type(model).__name__} takes {model.main_input_name}, not text: "
            "give its inputs as a .safetensors file"
        )
    if tokenizer is None:
        raise ValueError(
            f"the model has no tokenizer to read {name} with: give input_ids as a .safetensors file"
        )
    tokens = _first_tokens(text, tokenizer, windows * WINDOW)
    if len(tokens) < _FEWEST_TOKENS:
        raise ValueError(
            f"{name} is too short: it has {len(tokens)} tokens, and at least {_FEWEST_TOKENS} "
            "are needed"
        )
    before, after = _special_tokens(tokenizer)
    after = [] if is_causal_language_model(model) else after
    room = context_length(model, min(length, tokenizer.model_max_length)) - len(before + after)
    starts = range(0, max(len(tokens) - room, 0) + 1, room)[:windows]
    ids = torch.tensor([before + tokens[start : start + room] + after for start in starts])
    _check_tokens(ids, name, model)
    return token_batches(ids, model)


def token_batches(ids: torch.Tensor, model: Any) -> list[Batch]:
    arguments = {"input_ids": ids}
    if "decoder_input_ids" in signature(model.forward).parameters:
        start = getattr(model.config, "decoder_start_token_id", None) or 0
        arguments["decoder_input_ids"] = torch.nn.functional.pad(ids[:, :-1], (1, 0), value=start)
    return _split(arguments, 1)


def tensor_batches(path: Path, model: Any) -> list[Batch]:
    """Tensors named as the model's arguments, with the samples along the first axis."""
    arguments = {name: stored.read() for name, stored in open_safetensors(path).items()}
    accepted = signature(model.forward).parameters
    if not arguments or any(name not in accepted for name in arguments):
        raise ValueError(
            f"{path} holds {sorted(arguments)}, but its tensors must be named as the arguments of "
            f"{type(model).__name__}, such as {model.main_input_name}"
        )
    counts = {name: len(tensor) if tensor.dim() else 0 for name, tensor in arguments.items()}
    if len(set(counts.values())) != 1 or not all(counts.values()):
        raise ValueError(f"the tensors in {path} must hold the same samples, got lengths {counts}")
    for name, tensor in arguments.items():
        if not tensor.isfinite().all():
            raise ValueError(f"{name} in {path} contains NaN or Inf")
    if "input_ids" in arguments:
        _check_tokens(arguments["input_ids"], str(path), model)
    return _split(arguments, 1 if is_causal_language_model(model) else _SAMPLES_PER_BATCH)


def _first_tokens(text: str, tokenizer: Any, count: int) -> list[int]:
    """At least `count` if there are so many. A tokenizer needs hundreds of bytes a character."""
    # A cut can change the tokens just before it, so some are left to spare.
    wanted = count + WINDOW
    characters = 4 * wanted
    while True:
        tokens = tokenizer(text[:characters], add_special_tokens=False, verbose=False)["input_ids"]
        if len(tokens) >= wanted or characters >= len(text):
            return tokens
        characters += characters // 2


def _split(arguments: dict[str, torch.Tensor], size: int) -> list[Batch]:
    parts = zip(*(tensor.split(size) for tensor in arguments.values()), strict=True)
    return [Batch((), dict(zip(arguments, values, strict=True))) for values in parts]


def _special_tokens(tokenizer: Any) -> tuple[list[int], list[int]]:
    """What the tokenizer puts before and after a text."""
    marked = tokenizer("a", return_special_tokens_mask=True)
    ids, own = (
        marked["input_ids"],
        [i for i, s in enumerate(marked["special_tokens_mask"]) if not s],
    )
    return (ids[: own[0]], ids[own[-1] + 1 :]) if own else ([], [])


def _check_tokens(ids: torch.Tensor, name: str, model: Any) -> None:
    if ids.dim() != 2 or ids.dtype not in (torch.int32, torch.int64) or ids.shape[1] < 2:
        raise ValueError(f"input_ids in {name} must be integers [samples, 2 or more tokens]")
    if ids.shape[1] > context_length(model, ids.shape[1]):
        raise ValueError(f"{name} has {ids.shape[1]} tokens a sample, more than the model takes")
    size = getattr(model.config.get_text_config(), "vocab_size", None)
    if size and (ids.min() < 0 or ids.max() >= size):
        raise ValueError(f"{name} has tokens outside the model's vocabulary of {size}")
