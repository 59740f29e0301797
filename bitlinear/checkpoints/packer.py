"""Packing a checkpoint into our format, one tensor at a time."""

import math
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from bitlinear.backends.base import Activations
from bitlinear.checkpoints.loading import Device, load_tokenizer, usable_device
from bitlinear.checkpoints.planning import FloatLayer, Plan, plan_packing
from bitlinear.checkpoints.readers import open_checkpoint
from bitlinear.checkpoints.saving import write_tokenizer
from bitlinear.checkpoints.storage import gguf_file
from bitlinear.checkpoints.storage.folders import copy_companions
from bitlinear.checkpoints.storage.heap import trimming
from bitlinear.checkpoints.storage.sources import Source, find_weights, locate
from bitlinear.checkpoints.storage.staging import PARTIAL, recover, staged
from bitlinear.checkpoints.storage.stored import (
    MODEL_DTYPES,
    Checkpoint,
    StoredLayer,
    StoredTensor,
    dtype_name,
)
from bitlinear.checkpoints.storage.writer import FolderWriter
from bitlinear.fitting import BasesChoice, GroupSizeChoice, pack, relative_error
from bitlinear.record import LayerRecord, check_choice
from bitlinear.swap import DenseTensor, Format, LayerReport, Overrides, Report, resolve_formats


def pack_checkpoint(
    source: Source,
    out: str | os.PathLike[str],
    *,
    bases: BasesChoice = "auto",
    group_size: GroupSizeChoice = "auto",
    activations: Activations | None = None,
    skip: str | Iterable[str] = (),
    include: str | Iterable[str] = (),
    overrides: Overrides | None = None,
    transposed: Iterable[str] | None = None,
    dtype: torch.dtype | None = None,
    device: Device = "cpu",
    force: bool = False,
    progress: bool = False,
) -> Report:
    """`dtype` is that of the float tensors that stay; `device` is where fitting runs."""
    if activations is not None:
        check_choice("activations", activations, Activations)
    place = usable_device(device)
    with output_folder(source, out, force) as (path, folder):
        checkpoint = open_checkpoint(path)
        plan = plan_packing(checkpoint, skip, include, transposed)
        names = [(name,) for name in checkpoint.layers] + [layer.names for layer in plan.floats]
        if not names:
            reasons = "".join(f"; {layer.name}: {layer.reason}" for layer in plan.skipped[:3])
            raise ValueError(f"{source} has no linear layer to pack{reasons}")
        formats = resolve_formats(names, Format(bases, group_size), overrides)
        format_of = dict(zip(names, formats, strict=True))
        plan.notes += copy_auxiliary_files(path, folder)
        with FolderWriter(folder) as writer, _progress_bar(checkpoint, plan, progress) as bar:
            dense, reports = _copy_tensors(writer, plan, dtype), []
            layers = _pack_layers(writer, checkpoint, plan, format_of, activations, place)
            for report in trimming(layers):
                reports.append(report)
                bar.update(report.weights)
            writer.finish(_config(checkpoint, dtype))
    return Report(reports, plan.skipped, dense, notes=plan.notes)


@contextmanager
def output_folder(
    source: Source, out: str | os.PathLike[str], force: bool
) -> Iterator[tuple[Path, Path]]:
    """The source on this machine, and a folder to write in that becomes `out` on success."""
    out = Path(out).expanduser().resolve()
    if Path(source).expanduser().exists():
        _check_apart(locate(source), out)
    recover(out)
    entries = list(out.iterdir()) if out.is_dir() else []
    if not force and any(not entry.name.startswith(PARTIAL) for entry in entries):
        raise FileExistsError(
            f"{out} exists and is not empty: pass --force to replace the model in it"
        )
    path = locate(source)
    _check_apart(path, out)
    with staged(out) as folder:
        yield path, folder


def copy_auxiliary_files(source: Path, folder: Path) -> list[str]:
    """Bring along the tokenizer and the like. Returns notes for the report."""
    path, weights = find_weights(source)
    if gguf_file.is_gguf(weights):
        try:
            tokenizer = load_tokenizer(weights)
        except (ValueError, ImportError) as error:
            return [f"no tokenizer was written: {error}"]
        write_tokenizer(tokenizer, folder)
    elif path.is_dir():
        copy_companions(path, folder)
    return []


def _check_apart(source: Path, out: Path) -> None:
    if not out.exists():
        return
    # The files of a folder may be links into the output.
    files = [path for path in source.iterdir() if path.is_file()] if source.is_dir() else [source]
    homes = {source, *source.resolve().parents}
    homes |= {place for f in files for place in (f, f.parent, f.resolve().parent)}
    if any(map(out.samefile, homes)):
        raise ValueError(
            f"{out} is the source or holds it, and is never overwritten: choose another output"
        )


def _progress_bar(checkpoint: Checkpoint, plan: Plan, shown: bool) -> Any:
    shapes = [layer.record.shape for layer in set(checkpoint.layers.values())]
    total = sum(map(math.prod, shapes + [layer.shape for layer in plan.floats]))
    return tqdm(desc="Packing", total=total, unit="weight", unit_scale=True, disable=not shown)


def _copy_tensors(writer: FolderWriter, plan: Plan, dtype: torch.dtype | None) -> list[DenseTensor]:
    written: dict[StoredTensor, str] = {}
    for key, stored in plan.copied.items():
        if stored in written:
            writer.manifest.shared[key] = written[stored]
            continue
        written[stored] = key
        wanted = dtype if dtype and stored.dtype in MODEL_DTYPES.values() else stored.dtype
        writer.add_tensor(key, stored.read_as(wanted, key))
    return [DenseTensor(key, stored.shape) for stored, key in written.items()]


def _pack_layers(
    writer: FolderWriter,
    checkpoint: Checkpoint,
    plan: Plan,
    formats: dict[tuple[str, ...], Format],
    activations: Activations | None,
    device: torch.device,
) -> Iterator[LayerReport]:
    written: dict[StoredLayer, str] = {}
    for name, layer in checkpoint.layers.items():
        if layer in written:
            writer.share_layer(name, written[layer])
            continue
        written[layer] = name
        packed, error = layer.read(device), 0.0
        if formats[name,] != Format():
            weight = packed.to(device).unpack()
            packed = pack(weight, *formats[name,], name=f"{name}.weight")
            error = relative_error(weight, packed)
        record = replace(layer.record, activations=activations or layer.record.activations)
        writer.add_layer(name, packed, record)
        yield LayerReport.of(name, packed, record.activations, error)
    for float_layer in plan.floats:
        yield _pack_float(
            writer, float_layer, formats[float_layer.names], activations or "float", device
        )


def _pack_float(
    writer: FolderWriter,
    layer: FloatLayer,
    format: Format,
    activations: Activations,
    device: torch.device,
) -> LayerReport:
    weight = layer.read().to(device)
    packed = pack(weight, *format, name=f"{layer.disk_name}.weight")
    record = LayerRecord(
        layer.shape, packed.bases, packed.group_size, activations, None, layer.assumed_layout
    )
    writer.add_layer(layer.disk_name, packed, record)
    return LayerReport.of(layer.names[0], packed, activations, relative_error(weight, packed))


def _config(checkpoint: Checkpoint, dtype: torch.dtype | None) -> dict[str, Any]:
    config = dict(checkpoint.config)
    if "model_type" in config:
        # Without this, transformers would take the dtype of the first tensor, which may be a scale.
        config["dtype"] = dtype_name(dtype or checkpoint.dtype)
        for stale in ("torch_dtype", "transformers_weights"):
            config.pop(stale, None)
    return config
