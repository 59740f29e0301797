"""Packing a checkpoint with calibration, which runs the model and so holds all of it in memory."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from bitlinear.checkpoints.inputs import read_batches
from bitlinear.checkpoints.loading import Device, load_as_stored, usable_device
from bitlinear.checkpoints.packer import copy_auxiliary_files, output_folder
from bitlinear.checkpoints.readers import open_checkpoint
from bitlinear.checkpoints.readers.tokenizer import tokenizer_if_any
from bitlinear.checkpoints.saving import write_model
from bitlinear.checkpoints.storage.sources import Source
from bitlinear.swap import Recipe, Report, convert
from bitlinear.swap.calibrate.sampling import CALIBRATION_WINDOWS
from bitlinear.swap.report import ReportWarning


def pack_calibrated(
    source: Source,
    out: str | os.PathLike[str],
    recipe: Recipe,
    *,
    calibration: Path | None,
    bits: float | None,
    dtype: torch.dtype | None,
    device: Device,
    force: bool,
    progress: bool,
) -> Report:
    """Without a `calibration` file, the model samples its own text."""
    place = usable_device(device)
    with output_folder(source, out, force) as (path, folder):
        checkpoint = open_checkpoint(path)
        if checkpoint.layers:
            raise ValueError(
                f"{source} is packed already, and needs neither --calibration nor --bits"
            )
        tokenizer = tokenizer_if_any(checkpoint.path)
        home = place if _holds(place, checkpoint.nbytes) else torch.device("cpu")
        model = load_as_stored(checkpoint, home, None)
        batches = None
        if calibration is not None:
            batches = read_batches(calibration, model, tokenizer, CALIBRATION_WINDOWS)
        with (
            _widened_on_cpu(model),
            warnings.catch_warnings(action="ignore", category=ReportWarning),
        ):
            report = convert(
                model,
                **vars(recipe),
                calibration=batches,
                bits=bits,
                device=place,
                progress=progress,
            )
        report.notes.extend(copy_auxiliary_files(path, folder))
        write_model(model, folder, dtype)
    return report


def _holds(device: torch.device, nbytes: int) -> bool:
    """Whether a model, its packed layers and the work on one of them fit on `device`."""
    return device.type != "cuda" or 2 * nbytes < torch.cuda.mem_get_info(device)[0]


@contextmanager
def _widened_on_cpu(model: Any) -> Iterator[None]:
    """Most CPUs are very slow in 16 bits."""
    narrow = {
        name: parameter.dtype
        for name, parameter in model.named_parameters()
        if parameter.is_cpu and parameter.dtype in (torch.float16, torch.bfloat16)
    }
    for name in narrow:
        model.get_parameter(name).data = model.get_parameter(name).data.float()
    yield
    for name, parameter in model.named_parameters():
        parameter.data = parameter.data.to(narrow.get(name, parameter.dtype))
