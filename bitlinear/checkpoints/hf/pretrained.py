"""What happens to a model's layers during `from_pretrained`.

transformers and accelerate place a tensor by its attribute name, and offload only parameters. So
while they work, a packed layer is a plain module with the codes and scales put in as parameters:
the model's own, or a new one for some experts. It is swapped, its values checked, at the end.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from bitlinear.checkpoints.binding import targets
from bitlinear.checkpoints.binding.filling import load_transform
from bitlinear.checkpoints.binding.naming import Naming
from bitlinear.checkpoints.binding.skeleton import planned_dtypes
from bitlinear.checkpoints.readers import native
from bitlinear.checkpoints.storage.files import file_version
from bitlinear.checkpoints.storage.manifest import TRANSFORM, Manifest, about, transform_tensors
from bitlinear.checkpoints.storage.stored import StoredTensor
from bitlinear.offloading import offloading_hooks
from bitlinear.packed_module import PackedModule
from bitlinear.record import LayerRecord
from bitlinear.swap import keep_resizable, module_for, replace_module
from bitlinear.swap.replace import install
from bitlinear.transforms import InputTransform


@dataclass
class Pending:
    """A layer whose codes and scales are parameters of `holder` for now."""

    record: LayerRecord
    holder: Any
    weight: nn.Parameter  # the float one, on the meta device
    scale_dtype: torch.dtype
    transform: InputTransform | None = None
    tied_to: str | None = None


class Loading:
    codes_name: str

    def __init__(self, model: Any) -> None:
        self.model = model
        self.pending: dict[str, Pending] = {}
        self.same_as: dict[str, str] = {}  # a shared layer's other names
        parameters = model.named_parameters(remove_duplicate=False)
        self.dtypes = {name: parameter.dtype for name, parameter in parameters}
        self.dtypes |= planned_dtypes(model, torch.get_default_dtype())
        vars(model).update(initialize_weights=self._initialize, _adjust_bias=self._adjust_bias)

    def hold(self, name: str, record: LayerRecord, scale_dtype: torch.dtype) -> Pending:
        """Make the module that takes the layer's tensors. It no longer expects a float weight."""
        weight = targets.weight_of(self.model, name)
        if record.kind == "experts":
            install(self.model, [name], nn.Module())
        holder = self.model.get_submodule(name)
        stop_expecting(holder, "weight")
        self.pending[name] = Pending(record, holder, weight, scale_dtype)
        return self.pending[name]

    def finish(self) -> None:
        del self.model.initialize_weights, self.model._adjust_bias
        layers = {name: self._build(name, layer) for name, layer in self.pending.items()}
        for name, layer in layers.items():
            pending = self.pending[name]
            source = layers.get(pending.tied_to or "")
            # Not in the constructor, which would take it to the meta device with offloaded codes.
            transform = self.pending[pending.tied_to or name].transform
            hooks = offloading_hooks(getattr(pending.holder, "_hf_hook", None))
            if source is not None and not hooks and source.codes.device == layer.codes.device:
                layer.tie_to(source)
                source.input_transform = transform
            elif source is not None:
                transform = copy.deepcopy(transform)
            if transform is not None and not hasattr(transform, "_hf_hook"):
                transform.to(hooks[0].execution_device if hooks else layer.codes.device)
            layer.input_transform = transform
            with about(f"layer {name}"):
                _replace(self.model, name, layer, hooks)
        for name, first in self.same_as.items():
            install(self.model, [name], layers[first])
        keep_resizable(self.model)

    def _build(self, name: str, layer: Pending) -> PackedModule:
        codes, scales = getattr(layer.holder, self.codes_name), layer.holder.scales
        dtype = self.dtypes.get(name) or self.dtypes[f"{name}.weight"]
        with about(f"layer {name}"), self._as_floats({name: layer}):
            matrix = layer.record.matrix(codes, scales.to(layer.scale_dtype))
            replaces = targets.replaced_module(self.model, name, layer.record)
            return module_for(layer.record, matrix, replaces, dtype=dtype)

    def _initialize(self) -> None:
        """A model's initialiser computes its buffers, sometimes from a layer's dtype or shape."""
        with self._as_floats(self.pending):
            type(self.model).initialize_weights(self.model)

    @contextmanager
    def _as_floats(self, layers: dict[str, Pending]) -> Iterator[None]:
        held = {name: layer.holder._parameters for name, layer in layers.items()}
        try:
            for name, layer in layers.items():
                layer.weight._is_hf_initialized = True  # type: ignore[attr-defined]
                if layer.record.kind == "experts":
                    install(self.model, [name], layer.weight)
                else:
                    rest = {
                        k: p
                        for k, p in held[name].items()
                        if k not in ("weight", "codes", "scales")
                    }
                    layer.holder._parameters = {"weight": layer.weight} | rest
            yield
        finally:
            for name, layer in layers.items():
                layer.holder._parameters = held[name]
                if layer.record.kind == "experts":
                    install(self.model, [name], layer.holder)

    def _adjust_bias(self, head: nn.Module, source: torch.Tensor) -> None:
        """transformers would cut a tied head's bias to the length of the codes' first axis."""
        if not any(head is layer.holder for layer in self.pending.values()):
            type(self.model)._adjust_bias(self.model, head, source)

    def forget_ties_of(self, name: str) -> None:
        ties = self.model.all_tied_weights_keys
        for pair in list(ties.items()):
            if f"{name}.weight" in pair:
                del ties[pair[0]]


class LoadPacked(Loading):
    """Loading a folder in our format."""

    codes_name = "weight"

    def __init__(self, model: Any, manifest: Manifest, files: list[Path]) -> None:
        if not files:
            raise ValueError("a packed model loads from its folder, not from a state_dict")
        super().__init__(model)
        self._versions = {file: file_version(file) for file in files}
        stored = native.open_files(files)
        tensors = native.with_shared(stored, manifest)
        naming = Naming(model)
        provided = naming.translate(native.read({}, manifest, stored).tensors)[0]
        names = {layer: naming.module_name(layer) for layer in manifest.layers}
        if rearranged := [layer for layer, name in names.items() if name is None]:
            raise ValueError(
                f"transformers would rearrange the codes of {rearranged[0]}: use bitlinear.load"
            )
        # The others are parts of another head, which transformers reports as unexpected.
        layers = {
            str(name): layer
            for layer, name in names.items()
            if targets.find(model, str(name)) is not None
        }
        records = {name: manifest.layers[layer] for name, layer in layers.items()}
        sources = targets.tied_layers(model, layers, provided)
        records |= {
            n: targets.tied_record(model, n, records[first]) for n, first in sources.items()
        }
        for name, layer in layers.items():
            if first := manifest.shared.get(f"{layer}.weight"):
                sources[name] = _source(name, names.get(first.removesuffix(".weight")), records)
        for name, record in records.items():
            targets.check_target(model, name, record)
        targets.check_experts(model, records)
        for name in sorted(records, key=sources.__contains__):
            first = sources.get(name, name)
            self.forget_ties_of(name)
            has_own_bias = f"{layers.get(name)}.bias" not in manifest.shared
            if first != name and self._is_same_layer(name, first, records, has_own_bias):
                continue
            self._prepare(name, records[name], layers[first], tensors, first)
            # Under its module's name, because a bias may be stored fused with its neighbours'.
            has_bias = getattr(self.pending[name].holder, "bias", None) is not None
            if has_bias and not _is_provided(model, f"{name}.bias", provided):
                raise ValueError(f"the tensor {layers.get(name, name)}.bias is missing")
        self._declare_ties(manifest, naming)

    def finish(self) -> None:
        if changed := [f for f, version in self._versions.items() if file_version(f) != version]:
            raise OSError(f"{changed[0]} was replaced while it was being read: try again")
        for name, layer in self.pending.items():
            if layer.transform is not None:
                del layer.holder.input_transform
                _check_transform(name, layer.transform)
        super().finish()
        # transformers 5.17 leaves renamed tensors of a quantized model in their stored dtype.
        for name, parameter in self.model.named_parameters():
            if parameter.is_floating_point():
                weight = f"{name.partition(f'.{TRANSFORM}')[0]}.weight"
                dtype = self.dtypes.get(name) or self.dtypes.get(weight, parameter.dtype)
                parameter.data = parameter.data.to(dtype)

    def _is_same_layer(
        self, name: str, first: str, records: dict[str, LayerRecord], has_own_bias: bool
    ) -> bool:
        """If the two are one module, see to it that they will be."""
        module = targets.find(self.model, name)
        if module is not self.pending[first].holder:
            has_own_bias &= getattr(module, "bias", None) is not None
            if records[name] != records[first] or records[name].kind != "linear" or has_own_bias:
                return False
            stop_expecting(module, "weight")
            stop_expecting(module, "bias")
        self.same_as[name] = first
        return True

    def _prepare(
        self,
        name: str,
        record: LayerRecord,
        layer: str,
        tensors: dict[str, StoredTensor],
        first: str,
    ) -> None:
        pending = self.hold(name, record, tensors[f"{layer}.scales"].dtype)
        for part in ("weight", "scales"):
            expect(pending.holder, part, tensors[f"{layer}.{part}"])
        if first != name:
            pending.tied_to = first
        elif (transform := record.new_transform()) is not None:
            pending.transform = pending.holder.input_transform = transform
        bias = getattr(pending.holder, "bias", None) if first == name else None
        for part, like in (transform_tensors(record) | {"bias": bias}).items():
            stored = tensors.get(f"{layer}.{part}")
            if stored is None and part != "bias":
                raise ValueError(f"the tensor {layer}.{part} is missing")
            if stored is not None and like is not None and stored.shape != like.shape:
                raise ValueError(f"{layer}.{part} is {stored.describe()}, not {list(like.shape)}")

    def _declare_ties(self, manifest: Manifest, naming: Naming) -> None:
        keys, ties = self.model.state_dict(), self.model.all_tied_weights_keys
        for name, layer in self.pending.items():
            if layer.tied_to is not None:
                ties |= {f"{name}.{p}": f"{layer.tied_to}.{p}" for p in ("weight", "scales")}
        for pair in manifest.shared.items():
            alias, source = map(naming.module_key, pair)
            is_new = alias not in ties and source not in ties
            if alias in keys and source in keys and is_new and not self._is_shared_module(alias):
                ties[alias] = source

    def _is_shared_module(self, key: Any) -> bool:
        return any(key.startswith(f"{name}.") for name in self.same_as)


def expect(module: nn.Module, name: str, like: torch.Tensor | StoredTensor) -> None:
    parameter = nn.Parameter(torch.empty(like.shape, dtype=like.dtype, device="meta"), False)
    parameter._is_hf_initialized = True  # type: ignore[attr-defined]
    vars(module).pop(name, None)
    module.register_parameter(name, parameter)


def stop_expecting(module: nn.Module, name: str) -> None:
    """Take a parameter out of the state dict. The attribute stays, for the model's initialiser."""
    if (parameter := module._parameters.pop(name, None)) is not None:
        vars(module)[name] = torch.empty_like(parameter, device="meta")


def _source(name: str, first: str | None, records: dict[str, LayerRecord]) -> str:
    if first is None or first not in records:
        raise ValueError(f"{name} shares the matrix of a layer that this model lacks")
    if records[name].input_transform != records[first].input_transform:
        raise ValueError(f"{name} shares the matrix of {first}, but not its input_transform")
    return first


def _is_provided(model: Any, key: str, provided: dict[str, StoredTensor]) -> bool:
    return key in provided or model.all_tied_weights_keys.get(key) in provided


def _check_transform(name: str, transform: InputTransform) -> None:
    """transformers has put its tensors in without the checks of `load_state_dict`."""
    state = transform.state_dict(keep_vars=True)
    if not any(tensor.is_meta for tensor in state.values()):
        load_transform(name, transform, state)


def _replace(model: nn.Module, name: str, layer: PackedModule, hooks: list[Any]) -> None:
    """Put `layer` in, and have it offloaded if the module that it replaces was."""
    homes = [hook.original_devices["scales"] for hook in hooks]
    for hook in hooks:
        hook.offload_buffers = True  # or it would try to move them to the GPU now
    # The tensors are placed already, and accelerate would make parameters of tied buffers.
    chain = getattr(model.get_submodule(name), "_hf_hook", None)
    for hook in filter(None, getattr(chain, "hooks", [chain])):
        hook.tied_params_map, hook.tied_params_names = None, set()
    replace_module(model, [name], layer)
    for hook, home in zip(hooks, homes, strict=True):
        # Where the tensors return to if the hook is removed.
        hook.original_devices = dict.fromkeys(hook.original_devices, home)
        # The layer on the meta device has not had its values checked.
        scales = hook.weights_map["scales"].to(layer.scales.dtype)
        layer.record().matrix(hook.weights_map["codes"], scales)
