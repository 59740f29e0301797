"""What the ranks exchange, with the gradients of a loss that every rank computes alike."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement


def relaid(x: torch.Tensor, mesh: DeviceMesh, given: Placement, wanted: Placement) -> torch.Tensor:
    """This rank's part of `x` in the `wanted` layout. A DTensor knows its own."""
    if not isinstance(x, DTensor):
        if given == wanted:  # a DTensor costs the host many times what the kernel does
            return x
        x = DTensor.from_local(x, mesh, [given], run_check=False)
    return x.redistribute(placements=[wanted]).to_local()


def largest(x: torch.Tensor, mesh: DeviceMesh) -> torch.Tensor:
    return _reduced(x.detach(), mesh, dist.ReduceOp.MAX)


def summed(x: torch.Tensor, mesh: DeviceMesh) -> torch.Tensor:
    return _Sum.apply(x, mesh) if x.requires_grad else _reduced(x, mesh, dist.ReduceOp.SUM)


def shared(x: torch.Tensor, mesh: DeviceMesh) -> torch.Tensor:
    """Marks `x` as used by every rank, each of which finds only a part of its gradient."""
    return _SumGradient.apply(x, mesh) if x.requires_grad else x


def _reduced(x: torch.Tensor, mesh: DeviceMesh, operation: Any) -> torch.Tensor:
    result = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(result, operation, mesh.get_group())
    return result


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, mesh: DeviceMesh) -> torch.Tensor:
        return _reduced(x, mesh, dist.ReduceOp.SUM)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return grad, None


class _SumGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, mesh: DeviceMesh) -> torch.Tensor:
        ctx.mesh = mesh
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _reduced(grad, ctx.mesh, dist.ReduceOp.SUM), None
