"""A model's tensors as our format stores them."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from bitlinear.checkpoints.binding.naming import Naming, split_key
from bitlinear.checkpoints.storage.manifest import QUANT_METHOD, TRANSFORM, Manifest, about
from bitlinear.offloading import offloading_hooks
from bitlinear.packed_module import PackedModule
from bitlinear.record import LayerRecord
from bitlinear.swap.roles import unwrapped
from bitlinear.text import some_of
from bitlinear.transforms import InputTransform


@contextmanager
def without_wrappers(model: nn.Module, keys: Collection[str] = ()) -> Iterator[nn.Module]:
    """The model, with it and its parts taken out of torch.compile and DataParallel for a while.

    A wrapper stays if it shows in one of `keys`, as it may in those that the first release wrote.
    """
    swaps = []

    def visit(module: nn.Module, prefix: str) -> nn.Module:
        if unwrapped(module) is not module:
            inside = "_orig_mod" if "_orig_mod" in module._modules else "module"
            if not any(key.startswith(f"{prefix}{inside}.") for key in keys):
                return visit(module.get_submodule(inside), prefix)
        for name, child in list(module._modules.items()):
            if child is not None and (inner := visit(child, f"{prefix}{name}.")) is not child:
                module._modules[name] = inner
                swaps.append((module, name, child, inner))
        return module

    try:
        yield visit(model, "")
    finally:
        for owner, name, wrapper, inner in swaps:
            if owner._modules[name] is inner:  # or a packed layer has taken its place
                owner._modules[name] = wrapper


def packed_layers(model: nn.Module) -> dict[str, PackedModule]:
    modules = model.named_modules(remove_duplicate=False)
    return {name: module for name, module in modules if isinstance(module, PackedModule)}


def stored_state(
    model: nn.Module, rebuilt: nn.Module | None
) -> tuple[dict[str, torch.Tensor], Manifest]:
    """The model's tensors under their names on disk, each once, and the record of its layers.

    `rebuilt` is the model as a loader will build it. Where that has a plain tensor and `model`
    computes one, as after pruning, the result is stored too.
    """
    layers = packed_layers(model)
    check_is_storable(model)
    naming = Naming(model)
    names = {name: naming.disk_name(name) for name in layers}
    if rearranged := [name for name, stored in names.items() if stored is None]:
        raise ValueError(
            f"transformers rearranges the weights of {some_of(rearranged)} when it loads them, "
            "which would scramble packed codes: convert the model with these layers in `skip`"
        )

    def disk_key(key: str) -> str:
        layer, part = split_key(key, layers)
        return naming.disk_key(key) if layer is None else f"{names[layer]}.{part}"

    manifest = Manifest({str(names[name]): layer.record() for name, layer in layers.items()})
    state = model.state_dict(keep_vars=True)
    expected = state.keys() if rebuilt is None else rebuilt.state_dict().keys()
    state |= _computed(model, [key for key in expected if key not in state and key not in layers])
    declared_ties = getattr(model, "all_tied_weights_keys", None) or {}

    def rank(key: str) -> tuple[bool, bool]:
        """A shared tensor is stored under the name that a loader looks for first."""
        layer = split_key(key, layers)[0]
        if layer is not None:
            return False, f"{layer}.weight" in declared_ties
        return key not in expected, key in declared_ties

    first_keys: dict[object, str] = {}
    tensors, floats = {}, {}
    for key in sorted(state, key=rank):
        if not isinstance(state[key], torch.Tensor):
            raise ValueError(f"{key} is a {type(state[key]).__name__}, and only tensors are stored")
        layer, part = split_key(key, layers)
        identity = _identity(state[key]) if layer is None else _part_identity(layers[layer], part)
        first = first_keys.setdefault(identity, key)
        if first != key and layer is None and naming.module_key(disk_key(key)) is None:
            first = key  # rearranged on loading, so there is no stored tensor to share
        if first != key:
            manifest.shared[disk_key(key)] = disk_key(first)
        elif layer is not None:
            tensors[disk_key(key)] = _values(model, key, state[key])
        else:
            floats[key] = _values(model, key, state[key])
    for name, record in manifest.layers.items():
        if f"{name}.weight" in tensors:
            with about(f"layer {name}"):
                record.matrix(tensors[f"{name}.weight"], tensors[f"{name}.scales"])
    sources = set(manifest.shared.values())
    tensors |= {disk_key(key): floats.pop(key) for key in list(floats) if disk_key(key) in sources}
    return naming.restore(floats) | tensors, manifest


def apart(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """For safetensors' own writer, which refuses tensors that share memory."""
    firsts: dict[object, str] = {}
    return {
        key: t
        if firsts.setdefault((t.device, t.untyped_storage().data_ptr()), key) == key
        else t.clone()
        for key, t in tensors.items()
    }


def check_is_storable(model: nn.Module) -> None:
    layers = packed_layers(model)
    if isinstance(model, PackedModule):
        raise TypeError("a lone layer has no name to be stored under: wrap it in nn.Sequential")
    if not layers:
        raise ValueError(f"{type(model).__name__} has no BitLinear: call bitlinear.convert first")
    if sharded := [name for name, layer in layers.items() if hasattr(layer, "mesh")]:
        raise ValueError(
            f"this rank holds only a share of {some_of(sharded)}: save the model before it is "
            "split, or give its state dict to torch.distributed.checkpoint"
        )
    for name, layer in layers.items():
        _check_record_says_all(name, layer)
    if (quantizer := getattr(model, "hf_quantizer", None)) is not None:
        method = quantizer.quantization_config.quant_method
        if method != QUANT_METHOD:
            raise ValueError(
                f"the model still has layers quantized by {getattr(method, 'value', method)!r}, "
                "and a checkpoint has one quant_method: convert them too"
            )


def _check_record_says_all(name: str, layer: PackedModule) -> None:
    transform = layer.input_transform
    with about(f"layer {name}"):
        if not isinstance(transform, InputTransform | None):
            raise ValueError(f"no checkpoint can record its input_transform, {transform}")
        # A packed embedding inherits from the model's own class, which the model supplies again.
        for module in (transform,) if layer.kind == "embedding" else (layer, transform):
            for method in ("forward", "multiply"):
                author = getattr(getattr(type(module), method, None), "__module__", "bitlinear.")
                if not author.startswith("bitlinear."):
                    raise ValueError(f"it would load without {type(module).__name__}.{method}")
        LayerRecord.from_json(layer.record().to_json())


@torch.no_grad()
def _computed(model: nn.Module, keys: list[str]) -> dict[str, torch.Tensor]:
    values = {}
    modules = dict(model.named_modules(remove_duplicate=False))
    for key in keys:
        owner, _, name = key.rpartition(".")
        if (module := modules.get(owner)) is None:
            continue
        # The attribute that these hooks set is stale between a change and the next call.
        hooks: Any = module._forward_pre_hooks.values()
        value = getattr(module, name, None)
        for hook in hooks:
            if isinstance(hook, BasePruningMethod) and hook._tensor_name == name:
                value = hook.apply_mask(module)
            elif isinstance(hook, WeightNorm) and hook.name == name:
                value = hook.compute_weight(module)
            elif isinstance(hook, SpectralNorm) and hook.name == name:
                value = hook.compute_weight(module, do_power_iteration=False)
        if isinstance(value, torch.Tensor):
            values[key] = value
    return values


def _part_identity(layer: PackedModule, part: str) -> object:
    if part in ("weight", "scales") or part.startswith(TRANSFORM):
        return id(layer.codes), id(layer.scales), id(layer.input_transform), part
    return id(layer), part


def _identity(tensor: torch.Tensor) -> object:
    if tensor.is_meta or not tensor.numel() or tensor.layout != torch.strided:
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _values(model: nn.Module, key: str, tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_meta:
        return tensor.detach()
    owner, _, attribute = key.rpartition(".")
    for hook in offloading_hooks(getattr(model.get_submodule(owner), "_hf_hook", None)):
        return hook.weights_map[attribute].to("cpu", tensor.dtype)
    raise ValueError(f"{key} is on the meta device and has no values to save")
