"""The optimisers' step, against torch's optimisers used in the plain way."""

import copy

import torch
from torch import nn

import bitlinear
from bitlinear.training.latent import LatentLinear
from bitlinear.training.method import Method, Stage
from bitlinear.training.updates import Updates


def latent_layer(features, width, device):
    weight = torch.randn(features, width, device=device)
    fitted = bitlinear.BitLinear(bitlinear.pack(weight, 1, 64))
    return LatentLinear(fitted, weight, weight.new_zeros(()))


def test_stacked_latents_move_as_under_muon(device):
    layers = nn.ModuleList(latent_layer(features, 64, device) for features in (32, 96, 32, 32))
    twins = [copy.deepcopy(layer.latents) for layer in layers]
    starts = [twin.detach().clone() for twin in twins]
    method = Method(0.1, muon=True, betas=(0.9, 0.95), muon_momentum=0.5)
    updates = Updates(layers, [*layers], method)
    muon = torch.optim.Muon(twins, 0.05, 0, momentum=0.5, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        for layer, twin in zip(layers, twins, strict=True):
            twin.grad = torch.randn_like(twin) / 1000  # too small to be clipped
            layer.latents.grad += twin.grad
        updates.apply(Stage(rate=0.5, softness=0.99, guidance=0, dampening=0))
        muon.step()
    for layer, twin, start in zip(layers, twins, starts, strict=True):
        assert (layer.latents - twin).norm() < 0.05 * (twin - start).norm()  # Muon is in bfloat16
        assert not layer.latents.grad.any()
