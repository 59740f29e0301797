"""Loading one rank's share of a Llama-family model."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement
from torch.distributed.tensor.parallel import PrepareModuleInput, parallelize_module

from bitlinear.architectures import ARCHITECTURES, Half
from bitlinear.checkpoints.binding.matching import Match
from bitlinear.checkpoints.storage.stored import StoredLayer, StoredTensor
from bitlinear.packing import GroupSize, PackedTensor
from bitlinear.parallel import ColwiseParallel, RowwiseParallel
from bitlinear.parallel.collectives import largest
from bitlinear.parallel.shards import BY_FEATURES, WHOLE, Layouts, ShardedBitLinear
from bitlinear.parallel.styles import check_mesh
from bitlinear.splits import Split

_MODEL_TYPES = [name for name, architecture in ARCHITECTURES.items() if architecture.shards]


class _Placed(NamedTuple):
    split: Split
    layouts: Layouts


class Sharding:
    """How each projection of `model` splits over `mesh`. Made before any value is read."""

    def __init__(self, model: Any, found: Match, mesh: DeviceMesh) -> None:
        check_mesh(mesh)
        if model.config.model_type not in _MODEL_TYPES:
            raise ValueError(
                f"only {', '.join(_MODEL_TYPES)} models load sharded, not "
                f"{model.config.model_type}: load it whole, and split it with bitlinear.parallel"
            )
        self._model, self._found, self._mesh = model, found, mesh
        self._layers: dict[str, _Placed] = {}
        self._norms_to_gather_for: list[str] = []
        architecture = ARCHITECTURES[model.config.model_type]
        # Where the heads do not divide, the weights still do, and each rank attends with all heads.
        heads = WHOLE if model.config.num_key_value_heads % mesh.size() else BY_FEATURES
        for name, _ in model.named_modules():
            for half, between in ((architecture.attention, heads), (architecture.mlp, BY_FEATURES)):
                if name.rpartition(".")[2] == half.name:
                    self._plan(name, half, between)

    def _plan(self, name: str, half: Half, between: Placement) -> None:
        for opener in half.inputs:
            self._place(f"{name}.{opener}", Layouts(WHOLE, between))
        if between == BY_FEATURES and half.inner_norm:
            self._norms_to_gather_for.append(f"{name}.{half.inner_norm}")
            between = WHOLE
        self._place(f"{name}.{half.output}", Layouts(between, WHOLE), prefer_inputs=True)

    def _place(self, name: str, layouts: Layouts, prefer_inputs: bool = False) -> None:
        linear, stored = self._model.get_submodule(name), self._found.layers.get(name)
        if stored is not None and stored.record.weights != "ternary":
            raise ValueError(f"{name} is {stored.record.weights}, and only ternary layers split")
        shape = (linear.out_features, linear.in_features)
        group_size: GroupSize = "row" if stored is None else stored.record.group_size
        split = Split("outputs", shape, group_size, self._mesh.get_local_rank(), self._mesh.size())
        by_inputs = split._replace(axis="inputs")
        # Splitting a closing layer by its outputs costs one more exchange, but cuts no group.
        if prefer_inputs and (by_inputs.is_possible or not split.is_possible):
            split = by_inputs
        split.check(name)
        self._layers[name] = _Placed(split, layouts)

    def narrowed(self) -> Match:
        """The checkpoint with this rank's shares in place of the packed layers."""
        layers, tensors = dict(self._found.layers), dict(self._found.tensors)
        for name in self._layers.keys() & layers.keys():
            split = self._layers[name].split
            layers[name] = replace(layers[name], read=partial(_read_share, layers[name], split))
            linear = self._model.get_submodule(name)
            if linear.bias is not None and split.bias is not None:
                linear.bias = nn.Parameter(split.bias.of(linear.bias))
                key = f"{name}.bias"
                tensors[key] = StoredTensor.holding(split.bias.of(tensors[key].read()))
        return replace(self._found, layers=layers, tensors=tensors)

    def connect(self) -> None:
        """Once the model is filled, add the exchanges between the ranks."""
        model, mesh = self._model, self._mesh
        for name, (split, layouts) in self._layers.items():
            layer = model.get_submodule(name)
            if name in self._found.layers:
                # A foreign format's scales may have turned out coarser than its header said.
                split = split._replace(group_size=layer.packed.group_size)
                ShardedBitLinear.take_over(layer, split, mesh, layouts)
            else:
                kind = ColwiseParallel if split.axis == "outputs" else RowwiseParallel
                style = kind(input_layouts=layouts.input, output_layouts=layouts.output)
                parallelize_module(layer, mesh, style, src_data_rank=None)
        gather = PrepareModuleInput(
            input_layouts=BY_FEATURES, desired_input_layouts=WHOLE, use_local_output=True
        )
        for name in self._norms_to_gather_for:
            parallelize_module(model.get_submodule(name), mesh, gather)
        model.get_input_embeddings().register_forward_pre_hook(partial(_check_same_tokens, mesh))


def _read_share(layer: StoredLayer, split: Split, device: torch.device) -> PackedTensor:
    if layer.read_share is not None:
        return layer.read_share(split)
    whole = cast(PackedTensor, layer.read(device))
    return split._replace(group_size=whole.group_size).of(whole)


def _check_same_tokens(mesh: DeviceMesh, module: nn.Module, inputs: tuple[torch.Tensor]) -> None:
    """Ranks that sample with seeds of their own part ways, and would add up unrelated parts."""
    ids = inputs[0].flatten()
    if torch.compiler.is_compiling() or (ids.is_cuda and torch.cuda.is_current_stream_capturing()):
        return
    places = torch.arange(1, len(ids) + 1, device=ids.device)
    checksum = ((ids + 1) * (ids + places) * places).sum()
    highest, negated_lowest = largest(torch.stack([checksum, -checksum]), mesh).tolist()
    if highest != -negated_lowest:
        raise RuntimeError(
            "the ranks of a sharded model were given different tokens: give each the same input, "
            "and before sampling the same seed"
        )
