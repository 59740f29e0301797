"""torch's two styles, extended to BitLinear."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, parallel

from bitlinear.grouped import GroupedLinear
from bitlinear.layer import BitLinear
from bitlinear.packed_module import PackedModule
from bitlinear.parallel.collectives import relaid
from bitlinear.parallel.shards import WHOLE, Layouts, ShardedBitLinear
from bitlinear.splits import Axis, Split


class ColwiseParallel(parallel.ColwiseParallel):
    """Each rank computes a share of the outputs. Other modules split as in torch's own style."""

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        if isinstance(module, BitLinear):
            return _shard(module, "outputs", device_mesh, self)
        if isinstance(module, PackedModule):
            return _keep_whole(module, device_mesh, self)
        return super()._apply(module, device_mesh)


class RowwiseParallel(parallel.RowwiseParallel):
    """Each rank takes a share of the inputs. Other modules split as in torch's own style."""

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        if isinstance(module, BitLinear):
            return _shard(module, "inputs", device_mesh, self)
        if isinstance(module, PackedModule):
            return _keep_whole(module, device_mesh, self)
        return super()._apply(module, device_mesh)


def check_mesh(mesh: object) -> None:
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh must be a DeviceMesh, got {type(mesh).__name__}")
    if mesh.ndim != 1:
        raise ValueError(f'the mesh has {mesh.ndim} dimensions: pass one, as in mesh["tp"]')


def _shard(layer: BitLinear, axis: Axis, mesh: DeviceMesh, style: Any) -> BitLinear:
    check_mesh(mesh)
    if isinstance(layer, ShardedBitLinear):
        raise ValueError(f"{layer} is sharded already")
    shape, group_size = (layer.out_features, layer.in_features), layer.packed.group_size
    split = Split(axis, shape, group_size, mesh.get_local_rank(), mesh.size())
    split.check(str(layer))
    _place(layer, mesh, style)

    share = split.of(layer.packed)
    layer.codes, layer.scales = share.data, share.scales
    layer.out_features, layer.in_features = share.shape
    layer._settings = layer._settings._replace(in_features=layer.in_features)
    if layer.bias is not None and split.bias is not None:
        layer.bias = nn.Parameter(split.bias.of(layer.bias), layer.bias.requires_grad)
    layouts = Layouts(style.input_layouts[0], style.output_layouts[0], style.use_local_output)
    ShardedBitLinear.take_over(layer, split, mesh, layouts)
    return layer


def _keep_whole(module: PackedModule, mesh: DeviceMesh, style: Any) -> PackedModule:
    """An embedding or an int8 head stays whole, and takes and gives what a split one would."""
    check_mesh(mesh)
    if isinstance(module, GroupedLinear):
        raise TypeError("packed experts cannot be split over ranks")
    _place(module, mesh, style)
    given, wanted = style.input_layouts[0], style.output_layouts[0]

    def share(module: nn.Module, inputs: object, y: torch.Tensor) -> torch.Tensor:
        whole = DTensor.from_local(y, mesh, [WHOLE], run_check=False)
        output = whole.redistribute(placements=[wanted])
        return output.to_local() if style.use_local_output else output

    module.register_forward_pre_hook(lambda _, inputs: relaid(inputs[0], mesh, given, WHOLE))
    module.register_forward_hook(share)
    return module


def _place(layer: PackedModule, mesh: DeviceMesh, style: Any) -> None:
    if not layer.codes.is_meta:
        layer.to(mesh.device_type)
        if style.src_data_rank is not None:
            _copy_from_rank(layer, style.src_data_rank, mesh)


def _copy_from_rank(layer: PackedModule, source: int, mesh: DeviceMesh) -> None:
    """Ranks may have been given different values, and then one's counts, as in torch's styles."""
    tensors = [*layer.buffers(), *layer.parameters()]
    formats: list[Any] = [None] * mesh.size()
    own = f"{layer} in {[tensor.dtype for tensor in tensors]}"
    dist.all_gather_object(formats, own, mesh.get_group())
    if len(set(formats)) > 1:
        raise ValueError(f"the ranks hold this layer in different formats: {formats}")
    for tensor in tensors:
        # Into new memory, since another layer may share the old.
        tensor.data = tensor.data.clone(memory_format=torch.contiguous_format)
        dist.broadcast(tensor.data, group=mesh.get_group(), group_src=source)
