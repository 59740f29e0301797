"""load and load_into."""

import warnings
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from bitlinear.backends.base import Activations
from bitlinear.checkpoints.binding.filling import fill
from bitlinear.checkpoints.binding.floats import (
    FloatWeight,
    exactly,
    groups_of,
    pack_group,
    table_groups,
)
from bitlinear.checkpoints.binding.matching import Match, match
from bitlinear.checkpoints.binding.skeleton import UnknownArchitecture, build_skeleton
from bitlinear.checkpoints.binding.stored_state import without_wrappers
from bitlinear.checkpoints.hf.methods import enable_save_pretrained
from bitlinear.checkpoints.readers import open_checkpoint
from bitlinear.checkpoints.storage.heap import trimming
from bitlinear.checkpoints.storage.manifest import TRANSFORM
from bitlinear.checkpoints.storage.progress import progress_bar
from bitlinear.checkpoints.storage.sources import Source
from bitlinear.checkpoints.storage.stored import (
    CPU,
    MODEL_DTYPES,
    Checkpoint,
    StoredLayer,
    StoredTensor,
)
from bitlinear.record import check_choice
from bitlinear.swap import PackedLayer, Recipe
from bitlinear.swap.recipe import Embeddings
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
    embeddings: Embeddings | None = None,
) -> Any:
    """A transformers model with BitLinear layers, from a folder, a GGUF file or a hub id.

    Takes our format and every ternary one that we know, always without loss.
    dtype: of all that is not packed; by default the checkpoint's.
    activations: by default those that each layer was saved or trained with.
    mesh: load only this rank's share of a Llama-family model, by default onto the mesh's device.
    embeddings: "int8" rounds a float token embedding and head to 8 bits, which is the one loss.
        Ternary and int8 ones stay packed in any case.
    """
    if embeddings is not None:
        check_choice("embeddings", embeddings, Embeddings)
    if isinstance(dtype, str):
        dtype = None if dtype == "auto" else MODEL_DTYPES.get(dtype, dtype)
    if dtype is not None and dtype not in MODEL_DTYPES.values():
        raise ValueError(f"dtype must be torch.{', '.join(MODEL_DTYPES)} or None, got {dtype!r}")
    if device is None:
        device = getattr(mesh, "device_type", None)
    place = _check_options(device, activations)
    checkpoint = open_checkpoint(source)
    try:
        model = build_skeleton(checkpoint, dtype)
    except UnknownArchitecture as error:
        raise ValueError(
            f"cannot build the model in {source}: {error}. "
            "Build it yourself and call bitlinear.load_into(model, source)"
        ) from None
    found = _match_packed(model, checkpoint, place if place and mesh is None else CPU, embeddings)
    if mesh is None:
        fill(model, found, place, activations)
    else:
        from bitlinear.checkpoints.binding.sharding import (
            Sharding,  # torch.distributed is slow to import
        )

        sharding = Sharding(model, found, mesh)
        fill(model, sharding.narrowed(), place, activations)
        sharding.connect()
    # The folder's own record if it has one, so that writing the config back there does no harm.
    enable_save_pretrained(model, checkpoint.manifest)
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
    checkpoint = open_checkpoint(folder)
    with without_wrappers(model, [*checkpoint.layers, *checkpoint.tensors]) as inner:
        fill(inner, _match_packed(inner, checkpoint, CPU, None), place, activations)
    return model


def load_as_stored(checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype | None) -> Any:
    """Float weights stay floats, even if ternary. Packed ones become BitLinear layers."""
    try:
        model = build_skeleton(checkpoint, dtype)
    except UnknownArchitecture as error:
        raise ValueError(
            f"this needs to run the model in {checkpoint.path}, but cannot build it: {error}"
        ) from None
    fill(model, match(model, checkpoint), device, None)
    return model.eval()


def _check_options(device: Device | None, activations: Activations | None) -> torch.device | None:
    if activations is not None:
        check_choice("activations", activations, Activations)
    return None if device is None else usable_device(device)


def usable_device(device: Device) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (AssertionError, RuntimeError) as error:
        raise ValueError(f"cannot use the device {device!r}: {error}") from error


def _match_packed(
    model: nn.Module, checkpoint: Checkpoint, device: torch.device, embeddings: Embeddings | None
) -> Match:
    """With the float weights packed that are ternary already, and those that were asked for."""
    found = match(model, checkpoint)
    if found.unused:
        warnings.warn(
            f"{type(model).__name__} has no place for {some_of(found.unused)}", stacklevel=3
        )
    is_float = not checkpoint.layers
    if is_float:
        _pack_ternary_floats(model, found, checkpoint, device)
    if is_float or embeddings is not None:
        for group in table_groups(model, Recipe(embeddings=embeddings), found):
            _take(pack_group(group, device), found)
    return found


def _pack_ternary_floats(
    model: nn.Module, found: Match, checkpoint: Checkpoint, device: torch.device
) -> None:
    """Fitting the weights that are not ternary is `pack`'s job."""
    recipe = Recipe()
    groups = groups_of(recipe.select(model), recipe, found)
    # Experts first: they are nearly all of their model, and may be all that is ternary in it.
    groups.sort(key=lambda group: group[0].recipe.kind != "experts")
    inexact: list[str] = []
    has_experts = False
    with progress_bar("Packing", sum(w.stored.nbytes for group in groups for w in group)) as bar:
        for group in trimming(groups):
            if layers := pack_group(tuple(map(exactly, group)), device):
                _take(layers, found)
                has_experts |= group[0].recipe.kind == "experts"
            else:
                inexact.append(group[0].name)
            bar.update(sum(weight.stored.nbytes for weight in group))
            # An all-zero layer or two does not make a model ternary.
            if is_ordinary := 2 * len(inexact) > len(groups) and not has_experts:
                break
    if not groups or is_ordinary:
        raise ValueError(
            f"{checkpoint.path} is an ordinary float model ({some_of(inexact)}: not ternary), and "
            "loading never loses precision. Fit it with `bitlinear pack` or bitlinear.convert"
        )
    if inexact:
        warnings.warn(f"not ternary, so left in floats: {some_of(inexact)}", stacklevel=4)


def _take(layers: dict[FloatWeight, PackedLayer], found: Match) -> None:
    """Put packed layers in the place of their float weights."""
    held: dict[int, dict[str, StoredTensor]] = {}
    for weight, (packed, transform, record, _) in layers.items():
        state = {} if transform is None else transform.state_dict(prefix=TRANSFORM)
        parts = held.setdefault(id(packed), {k: StoredTensor.holding(t) for k, t in state.items()})
        for name, key in zip(weight.names, weight.keys, strict=True):
            del found.tensors[key]
            found.layers[name] = StoredLayer(record, "floats", packed.nbytes, packed.to)
            found.tensors |= {f"{name}.{part}": tensor for part, tensor in parts.items()}
