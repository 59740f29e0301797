"""The operations that keep no state."""

import torch
import torch.nn.functional as F

from bitlinear.backends import dispatch, optional
from bitlinear.backends.base import Activations
from bitlinear.backends.decoder import (
    Embedding,
    Experts,
    Gate,
    Linear,
    Norm,
    Prologue,
    Rotation,
    Unsupported,
)
from bitlinear.int8 import Matrix


def rms_norm(x: torch.Tensor, norm: Norm) -> torch.Tensor:
    """In float32."""
    return F.rms_norm(x.float(), x.shape[-1:], norm.weight.float() + norm.offset, norm.eps)


def gated(x: torch.Tensor, up: torch.Tensor, gate: Gate | None) -> torch.Tensor:
    """In float32."""
    return (F.silu(x.float()) if gate == "silu" else x.float().relu().square()) * up


def prologue(work: Prologue, dtype: torch.dtype) -> torch.Tensor:
    x = work.x if work.pending is None else work.x.add_(work.pending)
    if work.up is not None:
        x = gated(x, work.up, work.gate)
    return (x if work.norm is None else rms_norm(x, work.norm)).to(dtype)


def transform(step: Rotation | Norm | None, x: torch.Tensor) -> torch.Tensor:
    if isinstance(step, Rotation):
        return optional.rotate(x, step.signs, step.block_size, False, "auto")
    return x if step is None else rms_norm(x, step).to(x.dtype)


def linear(layer: Linear, x: torch.Tensor) -> torch.Tensor:
    x, weight = transform(layer.transform, x), layer.weight
    if isinstance(weight, torch.Tensor):
        out = F.linear(x, weight, layer.bias)
    else:
        settings = _settings(weight, layer.activations)
        out = dispatch.linear(x, weight.data, weight.scales, layer.bias, settings)
    return out if layer.scale == 1 else out.mul_(layer.scale)


def embed(table: Embedding, tokens: torch.Tensor) -> torch.Tensor:
    weight, tokens = table.weight, tokens.clamp(min=0)
    if isinstance(weight, torch.Tensor):
        rows = F.embedding(tokens, weight).float()
    else:
        rows = optional.look_up(
            tokens, weight.data, weight.scales, torch.float32, _settings(weight)
        )
    if rotation := table.rotation:
        rows = optional.rotate(rows, rotation.signs, rotation.block_size, True, "auto")
    return rows if table.scale == 1 else rows.mul_(table.scale)


def experts(spec: Experts, x: torch.Tensor) -> torch.Tensor:
    shares, choices = linear(spec.router, x).float().softmax(dim=1).topk(spec.active)
    if spec.renormalize:
        shares /= shares.sum(dim=1, keepdim=True)
    gate, up = _grouped(spec.gate_up, spec.count, x, choices).flatten(0, 1).chunk(2, dim=1)
    inner = gated(gate, up, spec.gate).to(x.dtype)
    out = _grouped(spec.down, spec.count, inner, choices.view(-1, 1)).view(*choices.shape, -1)
    return (out * shares[:, :, None]).sum(dim=1).to(x.dtype)


def _grouped(layer: Linear, count: int, x: torch.Tensor, choices: torch.Tensor) -> torch.Tensor:
    """`out[row, k]` is the product of `x[row]` with the expert `choices[row, k]`."""
    x, weight = transform(layer.transform, x), layer.weight
    if not isinstance(weight, torch.Tensor):
        settings = _settings(weight, layer.activations)
        return optional.grouped_linear(x, choices, weight.data, weight.scales, count, settings)
    if not x.is_cpu:
        raise Unsupported("the experts are not packed")
    out = x.new_empty(*choices.shape, len(weight) // count)
    for index in choices.unique().tolist():
        rows, places = (choices == index).nonzero(as_tuple=True)
        out[rows, places] = F.linear(x[rows], weight.chunk(count)[index])
    return out


def _settings(weight: Matrix, activations: Activations = "float") -> dispatch.Settings:
    return dispatch.Settings(weight.shape[1], weight.group_size, activations, "auto")
