"""What happens to a model's layers during `from_pretrained`.

transformers and accelerate place a tensor by its attribute name, and offload only parameters. So
while they work, a packed layer is the model's own linear module, with the codes and scales put in
as parameters. It becomes a BitLinear, with its values checked, when they are done.
"""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from bitlinear.backends.base import Activations
from bitlinear.checkpoints.binding.matching import check_target
from bitlinear.checkpoints.binding.naming import Naming, split_key
from bitlinear.checkpoints.binding.skeleton import planned_dtypes
from bitlinear.checkpoints.readers import native
from bitlinear.checkpoints.storage.files import open_safetensors
from bitlinear.checkpoints.storage.manifest import Manifest, about
from bitlinear.checkpoints.storage.stored import StoredTensor
from bitlinear.fitting import DEFAULT_BASES, DEFAULT_GROUP_SIZE, pack, relative_error
from bitlinear.layer import BitLinear
from bitlinear.offloading import offloading_hooks
from bitlinear.packing import PackedTensor
from bitlinear.record import LayerRecord
from bitlinear.swap import (
    Format,
    LayerReport,
    Overrides,
    Report,
    replace_module,
    resolve_formats,
    select_layers,
)
from bitlinear.text import some_of


class _Loading:
    def __init__(self, model: Any) -> None:
        self.model = model
        self.records: dict[str, LayerRecord] = {}
        self.same_as: dict[str, str] = {}  # a shared layer's other names
        self.dtypes = {name: parameter.dtype for name, parameter in model.named_parameters()}
        self.dtypes |= planned_dtypes(model, torch.get_default_dtype())

    def swap_layers(self, codes: str, scale_dtypes: Mapping[str, torch.dtype]) -> None:
        layers = {}
        for name, record in self.records.items():
            module = self.model.get_submodule(name)
            stored = getattr(module, codes), module.scales.to(scale_dtypes[name])
            with about(f"layer {name}"):
                layers[name] = BitLinear(
                    PackedTensor(*stored, record.shape, record.group_size),
                    module.bias,
                    record.activations,
                    input_transform=getattr(module, "input_transform", None),
                    dtype=self.dtypes[f"{name}.weight"],
                )
                _replace(self.model, name, layers[name])
        for name, first in self.same_as.items():
            if first in layers:
                self.model.set_submodule(name, layers[first])


class LoadPacked(_Loading):
    """Loading a folder in our format."""

    def __init__(self, model: Any, manifest: Manifest, files: list[Path]) -> None:
        super().__init__(model)
        if not files:
            raise ValueError("a packed model loads from its folder, not from a state_dict")
        stored = {key: t for file in files for key, t in open_safetensors(file).items()}
        floats = native.read({}, manifest, stored).tensors
        tensors = native.with_shared(stored, manifest)
        naming = Naming(model)
        provided = naming.translate(floats)[0]
        modules = dict(model.named_modules(remove_duplicate=False))
        self.scale_dtypes = {}
        for layer, record in manifest.layers.items():
            name = naming.module_name(layer)
            if name is None:
                raise ValueError(
                    f"transformers would rearrange the codes of {layer}: use bitlinear.load"
                )
            if name not in modules:
                continue  # part of another head, which transformers reports as unexpected
            if shared := manifest.shared.get(f"{layer}.weight"):
                self._share(name, str(naming.module_name(split_key(shared)[0])), modules)
                continue
            check_target(model, name, record)
            _prepare(modules[name], layer, record, tensors)
            # Under its module's name, because a bias may be stored fused with its neighbours'.
            if modules[name].bias is not None and f"{name}.bias" not in provided:
                raise ValueError(f"the tensor {layer}.bias is missing")
            self.records[name], self.scale_dtypes[name] = record, tensors[f"{layer}.scales"].dtype
        keys, ties = model.state_dict(), model.all_tied_weights_keys
        for pair in manifest.shared.items():
            alias, source = map(naming.module_key, pair)
            if alias in keys and source in keys and alias not in ties and source not in ties:
                ties[alias] = source

    def finish(self) -> None:
        self.swap_layers("weight", self.scale_dtypes)
        # transformers 5.17 leaves renamed tensors of a quantized model in their stored dtype.
        for name, parameter in self.model.named_parameters():
            if parameter.is_floating_point():
                layer = f"{split_key(name)[0]}.weight"
                dtype = self.dtypes.get(name) or self.dtypes.get(layer, parameter.dtype)
                parameter.data = parameter.data.to(dtype)

    def _share(self, name: str, first: str, modules: dict[str, Any]) -> None:
        self.same_as[name] = first
        if modules[name] is not modules.get(first):
            _stop_expecting(modules[name], "weight")
            _stop_expecting(modules[name], "bias")


class PackOnLoad(_Loading):
    """Packing a float model one weight at a time. transformers calls `convert` with each."""

    def __init__(
        self,
        model: Any,
        default: Format,
        activations: Activations,
        skip: list[str],
        include: list[str],
        overrides: Overrides,
    ) -> None:
        super().__init__(model)
        selection = select_layers(model, skip, include)
        formats = resolve_formats([layer.names for layer in selection.layers], default, overrides)
        self.activations, self.skipped = activations, selection.skipped
        self.reports: list[LayerReport] = []
        self.waiting = {
            f"{layer.name}.weight": (layer, format)
            for layer, format in zip(selection.layers, formats, strict=True)
        }
        self.scale_dtypes: dict[str, torch.dtype] = {}

    def packs(self, key: str) -> bool:
        return key in self.waiting

    def bytes_per_weight(self, key: str) -> float:
        """For planning a device map, before it is known whether the weight is ternary."""
        bases, group_size = self.waiting[key][1]
        group_size = DEFAULT_GROUP_SIZE if group_size == "auto" else group_size
        bits = 2 + (16 / group_size if isinstance(group_size, int) else 0)
        return (DEFAULT_BASES if bases == "auto" else bases) * bits / 8

    def convert(
        self, tensors: dict[str, Any], missing_keys: set[str], **context: Any
    ) -> dict[str, Any]:
        results = {key: value for key, value in tensors.items() if not self.packs(key)}
        for key in tensors.keys() - results.keys():
            layer, format = self.waiting[key]
            weight = layer.oriented(
                tensors[key][0] if isinstance(tensors[key], list) else tensors[key]
            )
            if tuple(weight.shape) != layer.shape:
                raise ValueError(f"{key} has shape {list(weight.shape)}, not {list(layer.shape)}")
            packed = pack(weight, *format, name=key)
            error = relative_error(weight, packed)
            self.reports.append(LayerReport.of(layer.name, packed, self.activations, error))
            self.records[layer.name] = LayerRecord(
                layer.shape, packed.bases, packed.group_size, self.activations
            )
            self.scale_dtypes[layer.name] = packed.scales.dtype
            self.same_as |= dict.fromkeys(layer.names[1:], layer.name)
            # Not under `weight`: disk offload would look for that in the float checkpoint.
            _stop_expecting(layer.module, "weight")
            missing_keys.discard(key)
            for part, tensor in (("codes", packed.data), ("scales", packed.scales)):
                _expect(layer.module, part, tensor)
                results[f"{layer.name}.{part}"] = tensor
        return results

    def finish(self) -> None:
        self.swap_layers("codes", self.scale_dtypes)
        absent = [
            layer.name for layer, _ in self.waiting.values() if layer.name not in self.records
        ]
        notes = [f"not in the checkpoint, so left in floats: {some_of(absent)}"] if absent else []
        for message in Report.of(self.model, self.reports, self.skipped, notes).warnings:
            warnings.warn(message, stacklevel=6)


def _replace(model: nn.Module, name: str, layer: BitLinear) -> None:
    """Put `layer` in, and have it offloaded if the module that it replaces was."""
    hooks = offloading_hooks(getattr(model.get_submodule(name), "_hf_hook", None))
    homes = [hook.original_devices["scales"] for hook in hooks]
    for hook in hooks:
        hook.offload_buffers = True  # or it would try to move them to the GPU now
    replace_module(model, [name], layer)
    packed = layer.packed
    for hook, home in zip(hooks, homes, strict=True):
        # Where the tensors return to if the hook is removed.
        hook.original_devices = dict.fromkeys(hook.original_devices, home)
        scales = hook.weights_map["scales"].to(packed.scales.dtype)
        # Built only for its check of the values, which the layer on the meta device has not had.
        PackedTensor(hook.weights_map["codes"], scales, packed.shape, packed.group_size)


def _prepare(
    module: Any, layer: str, record: LayerRecord, tensors: dict[str, StoredTensor]
) -> None:
    for part in ("weight", "scales"):
        _expect(module, part, tensors[f"{layer}.{part}"])
    module._is_hf_initialized = True
    if (transform := record.new_transform()) is not None:
        module.input_transform = transform
    for part, expected in module.state_dict().items():
        stored = tensors.get(f"{layer}.{part}")
        if stored is None and part != "bias":
            raise ValueError(f"the tensor {layer}.{part} is missing")
        if stored is not None and stored.shape != expected.shape:
            raise ValueError(f"{layer}.{part} is {stored.describe()}, not {list(expected.shape)}")


def _expect(module: nn.Module, name: str, like: torch.Tensor | StoredTensor) -> None:
    parameter = nn.Parameter(torch.empty(like.shape, dtype=like.dtype, device="meta"), False)
    parameter._is_hf_initialized = True  # type: ignore[attr-defined]
    module.register_parameter(name, parameter)


def _stop_expecting(module: nn.Module, name: str) -> None:
    """Take a parameter out of the state dict. The attribute stays, for the model's initialiser."""
    if (parameter := module._parameters.pop(name, None)) is not None:
        vars(module)[name] = torch.empty_like(parameter, device="meta")
    module._is_hf_initialized = True  # type: ignore[assignment]
