"""A packed layer in a form that can be trained: latent floats, rounded straight through."""

from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import nn

from bitlinear.fitting.levels import nearest_trits
from bitlinear.fitting.measure import grouped
from bitlinear.layer import BitLinear
from bitlinear.packing import PackedTensor
from bitlinear.transforms import Hadamard

# At a threshold, 0.5, the first step would undo half of a calibrated fit's choices.
_FURTHEST_FROM_LEVEL = 0.3


class LatentLinear(nn.Module):
    """Computes what `packed_layer()` does, and passes gradients to the latents and the scales.

    Latents are in units of the distance between levels, so one learning rate suits every model.
    They keep the thresholds of the first fit while the scales move. `softness` is the share of the
    rounding that is left undone: at 1 this is the float layer.
    """

    first_scales: torch.Tensor
    unit: torch.Tensor
    centre: torch.Tensor | None
    output_at_centre: torch.Tensor

    def __init__(self, fitted: BitLinear, weight: torch.Tensor, softness: torch.Tensor) -> None:
        super().__init__()
        packed = fitted.packed
        self.out_features, self.in_features = packed.shape
        self.group_size, self.scale_dtype = packed.group_size, packed.scales.dtype
        self.rotation, self.trained_bias = fitted.input_transform, fitted.bias
        self.register_buffer("centre", None, persistent=False)
        top_level = (3**packed.bases - 1) // 2
        self.softness, self.top_level = softness, top_level
        scales = packed.scales.float().unsqueeze(-1)
        unit = scales.abs().sum(dim=0) / top_level
        self.register_buffer("first_scales", scales, persistent=False)
        self.register_buffer("unit", unit.where(unit > 0, 1.0), persistent=False)
        weight = weight.detach().to(packed.device, torch.float32)
        if self.rotation is not None:
            weight = self.rotation(weight)  # orthogonal, so rows turn as inputs do
        # Two calls of the rotation's kernel for each layer would keep a GPU waiting for the host.
        self._hadamard = None
        if weight.is_cuda and isinstance(self.rotation, Hadamard):
            self._hadamard = _hadamard(self.rotation.block_size, weight.device)
        self.latents = nn.Parameter((grouped(weight, self.group_size) / self.unit).flatten(1))
        self.log_gains = nn.Parameter(torch.zeros_like(scales))

    @torch.no_grad()
    def centre_on(self, mean_input: torch.Tensor, weight: torch.Tensor) -> None:
        """Give the float `weight`'s output for `mean_input`, whichever trits flip. Needs a bias."""
        self.centre = mean_input.bfloat16().float()  # which autocast does not round
        output = weight.to(self.centre) @ self.centre
        self.register_buffer("output_at_centre", output, persistent=False)

    @torch.no_grad()
    def dampen(self, share: float) -> None:
        """Move the latents this share of the way to their levels."""
        levels = self._trits()
        if len(levels) > 1:
            levels = (levels * self.first_scales).sum(dim=0) / self.unit
        self.latents.lerp_(levels.view_as(self.latents), share)

    @torch.no_grad()
    def keep_trits(self, packed: PackedTensor) -> None:
        """Move the latents to round as `packed` did, which was not always to the nearest level."""
        levels = grouped(packed.unpack().float(), self.group_size) / self.unit
        latents = self._grouped_latents()
        offsets = (latents - levels).clamp(-_FURTHEST_FROM_LEVEL, _FURTHEST_FROM_LEVEL)
        latents.copy_(levels)
        wanted = self._trits()
        latents += offsets
        # The levels of two bases can lie closer together than that.
        latents.copy_(latents.where((self._trits() == wanted).all(dim=0), levels))

    @property
    def weight(self) -> torch.Tensor:
        latents = self._grouped_latents()
        scales = self.first_scales * self.log_gains.exp()
        scales = scales + (scales.to(self.scale_dtype) - scales).detach()
        weight = (self._trits() * scales).sum(dim=0)
        weight = weight + self.softness * (latents.detach() * self.unit - weight)
        weight = weight + (latents - latents.detach()) * self.unit
        weight = weight.flatten(1)[:, : self.in_features]
        # A batch has far more inputs than the layer has rows, so the weight is what gets rotated.
        if self.rotation is None:
            return weight
        if self._hadamard is None:
            return self.rotation.fold_into(weight)
        blocks = weight.reshape(-1, len(self._hadamard)) @ self._hadamard
        return blocks.view_as(weight) * (self.rotation.signs * len(self._hadamard) ** -0.5)

    @property
    def bias(self) -> torch.Tensor | None:
        if self.centre is None:
            return self.trained_bias
        return self._centred_bias() - (self.weight * self.centre).sum(dim=1)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if self.centre is None:
            return F.linear(input, self.weight, self.trained_bias)
        centred = input - self.centre.to(input.dtype)
        return F.linear(centred, self.weight, self._centred_bias())

    @torch.no_grad()
    def packed_layer(self, replaces: torch.Tensor, bias: torch.Tensor | None) -> BitLinear:
        """On the device and in the dtype of the weight that it `replaces`."""
        trits = self._trits().flatten(2)[..., : self.in_features].to(torch.int8)
        scales = (self.first_scales * self.log_gains.exp()).squeeze(-1).to(self.scale_dtype)
        packed = PackedTensor.from_ternary(trits, scales, self.group_size).to(replaces.device)
        rotation = None if self.rotation is None else self.rotation.to(replaces.device)
        return BitLinear(packed, bias, input_transform=rotation, dtype=replaces.dtype)

    def _centred_bias(self) -> torch.Tensor:
        assert self.trained_bias is not None
        return self.trained_bias + self.output_at_centre

    def _grouped_latents(self) -> torch.Tensor:
        return self.latents.unflatten(1, (self.unit.shape[1], -1))

    def _trits(self) -> torch.Tensor:
        """`[bases, out, groups, group]`"""
        latents = self._grouped_latents().detach()
        if len(self.first_scales) == 1:
            return latents.round().clamp(-1, 1).unsqueeze(0)
        ratios = (self.first_scales / self.unit).flatten(1).T
        return nearest_trits(latents.flatten(0, 1), ratios).unflatten(1, latents.shape[:2])


@lru_cache(maxsize=8)
def _hadamard(size: int, device: torch.device) -> torch.Tensor:
    """Of +1 and -1, which autocast does not round."""
    return Hadamard(size, size).to(device)(torch.eye(size, device=device)).sign()
