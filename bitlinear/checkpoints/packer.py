"""Packing a checkpoint into our format, one tensor at a time."""

import math
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from bitlinear.checkpoints.binding.floats import FloatWeight, Group, pack_group
from bitlinear.checkpoints.binding.naming import split_key
from bitlinear.checkpoints.loading import Device, usable_device
from bitlinear.checkpoints.planning import Plan, plan_packing
from bitlinear.checkpoints.readers import open_checkpoint
from bitlinear.checkpoints.readers.tokenizer import load_tokenizer
from bitlinear.checkpoints.saving import write_tokenizer
from bitlinear.checkpoints.storage import gguf_file
from bitlinear.checkpoints.storage.files import GENERATION_NAME
from bitlinear.checkpoints.storage.folders import copy_companions, copy_plain
from bitlinear.checkpoints.storage.heap import trimming
from bitlinear.checkpoints.storage.manifest import TRANSFORM, transform_tensors
from bitlinear.checkpoints.storage.progress import progress_bar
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
from bitlinear.fitting import pack, relative_error
from bitlinear.grouped import with_row_scales
from bitlinear.packing import PackedTensor
from bitlinear.record import LayerRecord
from bitlinear.swap import (
    DenseTensor,
    Format,
    LayerRecipe,
    LayerReport,
    Recipe,
    Report,
    SkippedLayer,
)
from bitlinear.swap.selection import FLOAT_EXPERTS


def pack_checkpoint(
    source: Source,
    out: str | os.PathLike[str],
    recipe: Recipe,
    *,
    transposed: Iterable[str] | None = None,
    dtype: torch.dtype | None = None,
    device: Device = "cpu",
    force: bool = False,
    progress: bool = False,
) -> Report:
    """`dtype` is that of the float tensors that stay; `device` is where fitting runs."""
    place = usable_device(device)
    with output_folder(source, out, force) as (path, folder):
        checkpoint = open_checkpoint(path)
        plan = plan_packing(checkpoint, recipe, transposed)
        report = Report([], plan.skipped, [], notes=plan.notes + copy_auxiliary_files(path, folder))
        with FolderWriter(folder) as writer, _progress_bar(plan, progress) as bar:
            _Packing(plan, writer, report, dtype, place, bar).run(recipe)
            if not writer.manifest.layers:
                reasons = "".join(f"; {layer.name}: {layer.reason}" for layer in report.skipped[:3])
                raise ValueError(f"{source} has no linear layer to pack{reasons}")
            writer.finish(output_config(checkpoint, dtype))
    return report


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
        if (settings := path / GENERATION_NAME).is_file():
            copy_plain(settings, folder / GENERATION_NAME)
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


def _progress_bar(plan: Plan, shown: bool) -> Any:
    shapes = list({layer.read: layer.record.shape for layer in plan.layers.values()}.values())
    shapes += [weight.shape for group in plan.groups for weight in group if _counts(weight, group)]
    total = sum(map(math.prod, shapes))
    return progress_bar("Packing", total, "weight", delay=0, disable=not shown)


def _counts(weight: FloatWeight, group: Group) -> bool:
    """Whether packing it is work worth showing."""
    return not weight.is_table or (weight is group[0] and not weight.recipe.only_if_exact)


@dataclass
class _Packing:
    """Carries out a plan, and fills in the report."""

    plan: Plan
    writer: FolderWriter
    report: Report
    dtype: torch.dtype | None
    device: torch.device
    bar: Any
    _copied: dict[str, str] = field(default_factory=dict)
    _first_keys: dict[StoredTensor, str] = field(default_factory=dict)

    def run(self, recipe: Recipe) -> None:
        plan = self.plan
        # The floats first, so that one too large for `dtype` fails before the long work.
        self._copy(plan.copied_beside(plan.destinations))
        self._add_stored_layers(recipe)
        packed: list[FloatWeight] = []
        for group in trimming(plan.groups):
            packed += self._add_group(group)
            self.bar.update(sum(math.prod(w.shape) for w in group if _counts(w, group)))
        self._copy(plan.copied_beside(packed))
        if recipe.rotate and all(layer.lossless for layer in self.report.converted):
            self.report.notes.append("nothing was rotated: only layers that are fitted gain by it")

    def _copy(self, tensors: dict[str, StoredTensor]) -> None:
        for key, stored in tensors.items():
            layer, part = split_key(key, self.plan.layers)
            if key in self._copied or (layer is not None and part.startswith(TRANSFORM)):
                continue
            first = self._copied[key] = self._first_keys.setdefault(stored, key)
            if first == key:
                self._add_tensor(key, stored)
            else:
                self.writer.manifest.shared[key] = first

    def _add_tensor(self, key: str, stored: StoredTensor) -> None:
        dtype = stored.dtype
        if dtype in MODEL_DTYPES.values():
            dtype = self.dtype or dtype
        self.writer.add_tensor(key, stored.read_as(dtype, key))
        if not key.endswith(f"{TRANSFORM}signs"):
            self.report.dense.append(DenseTensor(key, stored.shape))

    def _add_stored_layers(self, recipe: Recipe) -> None:
        layers = self.plan.layers
        if not layers:
            return
        fitted = [name for name, layer in layers.items() if not _is_table(layer, layers)]
        recipes = dict(zip(fitted, recipe.resolve((name,) for name in fitted), strict=True))
        first_names: dict[object, str] = {}
        for name, layer in trimming(layers.items()):
            record, own = layer.record, recipes.get(name, LayerRecipe(Format()))
            record = replace(record, activations=own.activations or record.activations)
            parts = {key: self.plan.tensors.get(key) for key in _transform_keys(name, record)}
            if missing := [key for key, stored in parts.items() if stored is None]:
                raise ValueError(f"the tensor {missing[0]} is missing")
            identity = (layer.read, repr(record.input_transform), *parts.values())
            if (first := first_names.setdefault(identity, name)) != name:
                self.writer.share_layer(name, first, record)
                continue
            packed, error = layer.read(self.device), 0.0
            if own.format != Format():
                weight = packed.to(self.device).unpack()
                packed = pack(weight, *own.format, name=f"{name}.weight")
                error = relative_error(weight, packed)
            if record.kind == "experts" and isinstance(packed, PackedTensor):
                packed = with_row_scales(packed)
            self.writer.add_layer(name, packed, record)
            for key in parts:
                self._add_tensor(key, self.plan.tensors[key])
            reports = self.report.converted if name in recipes else self.report.embeddings
            reports.append(LayerReport.of(name, packed, record.activations, error))
            self.bar.update(math.prod(record.shape))

    def _add_group(self, group: Group) -> Iterable[FloatWeight]:
        """Returns the weights that were packed."""
        report, first = self.report, group[0]
        # An embedding is ternary only in a model that was trained so.
        is_hopeless = first.is_table and first.recipe.only_if_exact and not report.lossless
        layers = {} if is_hopeless else pack_group(group, self.device)
        if not layers and not first.is_table:
            report.skipped.append(SkippedLayer(first.name.rpartition(".")[0], FLOAT_EXPERTS))
        first_names: dict[int, str] = {}
        for weight, (packed, transform, record, layer_report) in layers.items():
            place = self.plan.destinations[weight]
            record = replace(record, assumed_layout=place.assumed_layout)
            report.skipped[:] = [other for other in report.skipped if other.name != weight.name]
            if (owner := first_names.setdefault(id(packed), place.name)) != place.name:
                self.writer.share_layer(place.name, owner, record)
                continue
            self.writer.add_layer(place.name, packed, record)
            if transform is not None:
                for key, tensor in transform.state_dict(prefix=f"{place.name}.{TRANSFORM}").items():
                    self.writer.add_tensor(key, tensor)
            (report.embeddings if weight.is_table else report.converted).append(layer_report)
        return list(layers)


def _is_table(layer: StoredLayer, layers: dict[str, StoredLayer]) -> bool:
    """Whether it is an embedding or an int8 head, or tied to one. No format applies to those."""
    return layer.record.weights == "int8" or any(
        other.record.kind == "embedding" and other.read == layer.read for other in layers.values()
    )


def _transform_keys(name: str, record: LayerRecord) -> list[str]:
    return [f"{name}.{part}" for part in transform_tensors(record)]


def output_config(checkpoint: Checkpoint, dtype: torch.dtype | None) -> dict[str, Any]:
    config = dict(checkpoint.config)
    if "model_type" in config:
        # Without this, transformers would take the dtype of the first tensor, which may be a scale.
        config["dtype"] = dtype_name(dtype or checkpoint.dtype)
        for stale in ("torch_dtype", "transformers_weights"):
            config.pop(stale, None)
    return config
