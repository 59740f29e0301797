"""load, load_into and load_tokenizer."""

import tempfile
import warnings
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from bitlinear.backends.base import Activations
from bitlinear.checkpoints.binding.filling import fill
from bitlinear.checkpoints.binding.matching import Match, match
from bitlinear.checkpoints.binding.skeleton import UnknownArchitecture, build_skeleton
from bitlinear.checkpoints.hf.registration import enable_save_pretrained
from bitlinear.checkpoints.readers import open_checkpoint
from bitlinear.checkpoints.storage import gguf_file
from bitlinear.checkpoints.storage.extras import require
from bitlinear.checkpoints.storage.files import CONFIG_NAME, GENERATION_NAME
from bitlinear.checkpoints.storage.folders import copy_companions, copy_plain, marked_encoding
from bitlinear.checkpoints.storage.heap import trimming
from bitlinear.checkpoints.storage.sources import Source, find_weights
from bitlinear.checkpoints.storage.stored import MODEL_DTYPES, Checkpoint, StoredLayer
from bitlinear.fitting import pack_if_exact
from bitlinear.packing import PackedTensor
from bitlinear.record import LayerRecord, check_choice
from bitlinear.swap import select_layers
from bitlinear.text import some_of

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

Device = torch.device | str | int


def load(
    source: Source,
    device: Device | None = None,
    dtype: torch.dtype | None = None,
    activations: Activations | None = None,
    *,
    mesh: "DeviceMesh | None" = None,
) -> Any:
    """A transformers model with BitLinear layers, from a folder, a GGUF file or a hub id.

    Takes our format and every ternary one that we know, always without loss.
    dtype: of all that is not packed; by default the checkpoint's.
    activations: by default those that each layer was saved or trained with.
    mesh: load only this rank's share of a Llama-family model, by default onto the mesh's device.
    """
    if isinstance(dtype, str):
        dtype = None if dtype == "auto" else MODEL_DTYPES.get(dtype, dtype)
    if dtype is not None and dtype not in MODEL_DTYPES.values():
        raise ValueError(f"dtype must be torch.{', '.join(MODEL_DTYPES)} or None, got {dtype!r}")
    if device is None:
        device = getattr(mesh, "device_type", None)
    place = _check_options(device, activations)
    checkpoint = open_checkpoint(source)
    try:
        model = _empty_model(checkpoint, dtype)
    except UnknownArchitecture as error:
        raise ValueError(
            f"cannot build the model in {source}: {error}. "
            "Build it yourself and call bitlinear.load_into(model, source)"
        ) from None
    found = _match_packed(model, checkpoint)
    if mesh is None:
        fill(model, found, place, activations)
    else:
        from bitlinear.checkpoints.binding.sharding import (
            Sharding,  # torch.distributed is slow to import
        )

        sharding = Sharding(model, found, mesh)
        fill(model, sharding.narrowed(), place, activations)
        sharding.connect()
    enable_save_pretrained(model)
    quantization = model.hf_quantizer.quantization_config
    if checkpoint.manifest is not None:
        # The folder's own record, so that writing the config back there does no harm.
        quantization = quantization.from_dict(checkpoint.manifest.to_json())
    model.config.quantization_config = quantization
    model.name_or_path = model.config.name_or_path = str(checkpoint.path)
    return model.eval()


def load_into(
    model: nn.Module,
    folder: Source,
    *,
    device: Device | None = None,
    activations: Activations | None = None,
) -> nn.Module:
    """Load a checkpoint into any torch model, swapping in BitLinear layers. Returns `model`.

    The model keeps its dtypes, and its devices unless `device` is given; what is on the meta device
    goes to the CPU. If this raises, the model is as it was.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
    place = _check_options(device, activations)
    uncompiled = getattr(model, "_orig_mod", model)
    fill(uncompiled, _match_packed(uncompiled, open_checkpoint(folder)), place, activations)
    enable_save_pretrained(uncompiled)
    return model


def load_as_stored(checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype | None) -> Any:
    """Float weights stay floats, even if ternary. Packed ones become BitLinear layers."""
    try:
        model = _empty_model(checkpoint, dtype)
    except UnknownArchitecture as error:
        raise ValueError(
            f"this needs to run the model in {checkpoint.path}, but cannot build it: {error}"
        ) from None
    fill(model, match(model, checkpoint), device, None)
    return model.eval()


def load_tokenizer(source: Source) -> Any:
    """The tokenizer of a folder or hub id, or the one inside a GGUF file."""
    transformers = require("transformers", "loading a tokenizer")
    path, weights = find_weights(source)
    if gguf_file.is_gguf(weights):
        from bitlinear.checkpoints.readers.gguf.tokenizer import build_tokenizer

        return build_tokenizer(gguf_file.open_gguf(weights))
    folder = path if path.is_dir() else path.parent
    # Given no files, transformers makes up a tokenizer with an empty vocabulary.
    if not any(next(folder.glob(name), None) for name in ("tokenizer*", "vocab*", "*.model")):
        raise ValueError(f"{source} has no tokenizer")
    if not any(marked_encoding(path) for path in folder.iterdir() if path.is_file()):
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    with tempfile.TemporaryDirectory() as plain:
        copy_companions(folder, Path(plain))
        if (folder / CONFIG_NAME).is_file():
            copy_plain(folder / CONFIG_NAME, Path(plain, CONFIG_NAME))
        return transformers.AutoTokenizer.from_pretrained(plain, trust_remote_code=False)


def tokenizer_if_any(source: Source) -> Any:
    try:
        return load_tokenizer(source)
    except ValueError as error:
        if "has no tokenizer" in str(error):
            return None
        raise


def _check_options(device: Device | None, activations: Activations | None) -> torch.device | None:
    if activations is not None:
        check_choice("activations", activations, Activations)
    return None if device is None else usable_device(device)


def usable_device(device: Device) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (AssertionError, RuntimeError) as error:
        raise ValueError(f"cannot use the device {device!r}: {error}") from error


def _empty_model(checkpoint: Checkpoint, dtype: torch.dtype | None) -> Any:
    model = build_skeleton(checkpoint, dtype)
    if model.can_generate():
        model.generation_config = _generation_config(model, checkpoint)
    return model


def _generation_config(model: Any, checkpoint: Checkpoint) -> Any:
    """Older models have their settings in config.json, and the model's config drops those."""
    kind = type(model.generation_config)
    try:
        if checkpoint.generation is not None:
            return kind.from_dict(checkpoint.generation)
        known = kind().to_dict()
        legacy = {k: v for k, v in checkpoint.config.items() if k in known and v is not None}
        return kind.from_model_config(model.config.to_dict() | legacy)
    except (TypeError, ValueError) as error:
        name = CONFIG_NAME if checkpoint.generation is None else GENERATION_NAME
        raise ValueError(f"the generation settings in {name} are not valid: {error}") from error


def _match_packed(model: nn.Module, checkpoint: Checkpoint) -> Match:
    found = match(model, checkpoint)
    if found.unused:
        warnings.warn(
            f"{type(model).__name__} has no place for {some_of(found.unused)}", stacklevel=3
        )
    return found if found.layers else _with_ternary_floats(model, found, checkpoint)


def _with_ternary_floats(model: nn.Module, found: Match, checkpoint: Checkpoint) -> Match:
    """Pack the float weights that are ternary already. Fitting the others is `pack`'s job."""
    layers, tensors = {}, dict(found.tensors)
    inexact: list[str] = []
    candidates = select_layers(model).layers
    for candidate in trimming(candidates):
        if 2 * len(inexact) > len(candidates):
            break
        key = f"{candidate.name}.weight"
        packed = pack_if_exact(candidate.oriented(tensors[key].read()), name=key)
        if packed is None:
            inexact.append(candidate.name)
            continue
        layer = _packed_layer(packed)
        for name in candidate.names:
            layers[name] = layer
            del tensors[f"{name}.weight"]
    # An all-zero layer or two does not make a model ternary.
    if len(inexact) > len(layers) or not layers:
        raise ValueError(
            f"{checkpoint.path} is an ordinary float model ({some_of(inexact)}: not ternary), and "
            "loading never loses precision. Fit it with `bitlinear pack` or bitlinear.convert"
        )
    if inexact:
        warnings.warn(f"not ternary, so left in floats: {some_of(inexact)}", stacklevel=4)
    return replace(found, layers=layers, tensors=tensors)


def _packed_layer(packed: PackedTensor) -> StoredLayer:
    record = LayerRecord((packed.shape[0], packed.shape[1]), packed.bases, packed.group_size)
    return StoredLayer(record, "ternary floats", packed.nbytes, packed.to)
