"""Distilling a checkpoint into a packed one."""

import os
from contextlib import nullcontext
from itertools import cycle
from pathlib import Path
from typing import Any

from bitlinear.checkpoints.inputs import tensor_batches, text_batches
from bitlinear.checkpoints.loading import load_as_stored
from bitlinear.checkpoints.packer import copy_auxiliary_files, output_folder
from bitlinear.checkpoints.readers import open_checkpoint
from bitlinear.checkpoints.readers.tokenizer import tokenizer_if_any
from bitlinear.checkpoints.saving import write_model
from bitlinear.checkpoints.storage.sources import Source
from bitlinear.checkpoints.storage.stored import CPU
from bitlinear.corpus import read_text
from bitlinear.swap.calibrate.batches import Batch
from bitlinear.swap.calibrate.sampling import WINDOW, is_causal_language_model
from bitlinear.training.distillation import distill
from bitlinear.training.report import DistillReport

# Tokenizing this much takes a few seconds of each minute.
_CHARACTERS_PER_MINUTE = 8 << 20
_PIECE_CHARACTERS = 1 << 15
# An encoder is used on texts from a phrase up, and must train on all of them.
_ENCODER_LENGTHS = (16, 32, 64, 128, 256, WINDOW)


def distill_checkpoint(
    source: Source, out: Path, data: Path | None, minutes: float, force: bool, **options: Any
) -> DistillReport | None:
    """`options` are `distill`'s. Of several ranks, the first writes `out` and gets the report."""
    out = out.expanduser().resolve()
    state, writes = out.with_name(f"{out.name}.distilling"), os.environ.get("RANK", "0") == "0"
    with output_folder(source, out, force) if writes else nullcontext((source, out)) as places:
        checkpoint = open_checkpoint(places[0])
        model, batches = load_as_stored(checkpoint, CPU, None), None
        if data is not None:
            batches = _read_data(data, model, tokenizer_if_any(checkpoint.path), minutes)
        report = distill(model, batches, minutes=minutes, resume=state, **options)
        if not writes:
            return None
        report.notes.extend(copy_auxiliary_files(checkpoint.path, places[1]))
        write_model(model, places[1], None)
    state.unlink()
    return report


def _read_data(path: Path, model: Any, tokenizer: Any, minutes: float) -> list[Batch]:
    if path.suffix == ".safetensors":
        return tensor_batches(path, model)
    text = read_text(path, int(max(minutes, 1) * _CHARACTERS_PER_MINUTE))
    lengths = (WINDOW,) if is_causal_language_model(model) else _ENCODER_LENGTHS
    size = min(_PIECE_CHARACTERS, max(len(text) // len(lengths), 4 * WINDOW))
    # The last piece takes what is left over, which alone might be too short.
    starts = range(0, max(len(text) - size, 0) + 1, size)
    pieces = (text[start : start + size if start != starts[-1] else None] for start in starts)
    return [
        batch
        for piece, length in zip(pieces, cycle(lengths), strict=False)
        for batch in text_batches(piece, str(path), model, tokenizer, len(piece), length)
    ]
