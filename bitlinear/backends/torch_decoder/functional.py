"""The operations that keep no state."""

from dataclasses import replace

import torch
import torch.nn.functional as F

from bitlinear.backends import dispatch
from bitlinear.backends.decoder import Embedding, Experts, Gate, Linear, Norm, Prologue, Rotation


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
        return dispatch.hadamard(x, step.signs, step.block_size, False)
    return x if step is None else rms_norm(x, step).to(x.dtype)


def linear(layer: Linear, x: torch.Tensor) -> torch.Tensor:
    x, weight = transform(layer.transform, x), layer.weight
    if isinstance(weight, torch.Tensor):
        out = F.linear(x, weight, layer.bias)
    else:
        settings = dispatch.Settings(weight.shape[1], weight.group_size, layer.activations, "auto")
        out = dispatch.linear(x, weight.data, weight.scales, layer.bias, settings)
    return out if layer.scale == 1 else out.mul_(layer.scale)


def embed(table: Embedding, tokens: torch.Tensor) -> torch.Tensor:
    weight, tokens = table.weight, tokens.clamp(min=0)
    if isinstance(weight, torch.Tensor):
        rows = F.embedding(tokens, weight).float()
    else:
        rows = weight.rows(tokens).unpack()
    if table.rotation is not None:
        rows = dispatch.hadamard(rows, table.rotation.signs, table.rotation.block_size, True)
    return rows if table.scale == 1 else rows.mul_(table.scale)


def experts(spec: Experts, x: torch.Tensor) -> torch.Tensor:
    shares, choices = linear(spec.router, x).float().softmax(dim=1).topk(spec.active)
    if spec.renormalize:
        shares /= shares.sum(dim=1, keepdim=True)
    total = torch.zeros_like(x, dtype=torch.float32)
    for index in choices.unique().tolist():
        rows, places = (choices == index).nonzero(as_tuple=True)
        gate, up = linear(_expert(spec.gate_up, index, spec.count), x[rows]).chunk(2, dim=1)
        out = linear(_expert(spec.down, index, spec.count), gated(gate, up, spec.gate).to(x.dtype))
        total.index_add_(0, rows, out * shares[rows, places, None])
    return total.to(x.dtype)


def _expert(stacked: Linear, index: int, count: int) -> Linear:
    weight = stacked.weight
    rows = slice(index * weight.shape[0] // count, (index + 1) * weight.shape[0] // count)
    share = weight[rows] if isinstance(weight, torch.Tensor) else weight.rows(rows)
    return replace(stacked, weight=share)
