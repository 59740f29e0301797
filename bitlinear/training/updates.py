"""From gradients to new parameters, by torch's optimisers."""

import math
import warnings
from collections import defaultdict
from functools import partial
from typing import Any

import torch
from torch import nn

from bitlinear.training.latent import LatentLinear
from bitlinear.training.method import Method, Stage

_FLOAT_RATE = 0.25  # of a float tensor over its own size, against that of the latents
_SMALLEST_SIZE = 0.02
_MOST_STACKED_WEIGHTS = 1 << 25  # Muon makes several copies of a stack


class Updates:
    """The gradients keep their memory, where a CUDA graph adds to them, and start at zero."""

    def __init__(self, model: nn.Module, layers: list[LatentLinear], method: Method) -> None:
        self._parameters, self._layers, self._rate = [*model.parameters()], layers, method.rate
        alike = _alike(layers) if method.muon else []
        self._stacks = [_Stack(members, method.muon_momentum) for members in alike]
        stacked = {latents for stack in self._stacks for latents in stack.members}
        for parameter in (each for each in self._parameters if each not in stacked):
            parameter.grad = torch.zeros_like(parameter)
        self.gradients: list[Any] = [each.grad for each in self._parameters if each not in stacked]
        self.gradients += [stack.gradients for stack in self._stacks]
        groups = self._other_groups(model, method)
        if not method.muon:
            groups.append({"params": [layer.latents for layer in layers], "peak_lr": self._rate})
        self._adam = torch.optim.Adam(groups, betas=method.betas, fused=True)

    @torch.no_grad()
    def apply(self, stage: Stage) -> None:
        norm = nn.utils.get_total_norm(self.gradients)
        torch._foreach_mul_(self.gradients, norm.clamp(min=1).reciprocal())
        for group in self._adam.param_groups:
            group["lr"] = stage.rate * group["peak_lr"]
        self._adam.step()
        for stack in self._stacks:
            stack.step(stage.rate * self._rate)
        if stage.dampening:
            for layer in self._layers:
                layer.dampen(min(stage.dampening * stage.rate * self._rate, 1))
        # Further out, a latent would take too long to come back.
        limit = (self._layers[0].top_level + 0.5) / (1 - stage.softness)
        for each in self._stacks or self._layers:
            each.latents.clamp_(-limit, limit)
        torch._foreach_zero_(self.gradients)

    def state_dict(self) -> dict[str, Any]:
        return {"adam": self._adam.state_dict(), "muon": [each.momenta for each in self._stacks]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._adam.load_state_dict(state["adam"])
        for stack, momenta in zip(self._stacks, state["muon"], strict=True):
            stack.momenta.copy_(momenta)

    def _other_groups(self, model: nn.Module, method: Method) -> list[dict[str, Any]]:
        gains = [layer.log_gains for layer in self._layers]
        by_rate = defaultdict(list, {method.scale_rate * self._rate: [*gains]})
        known = {*gains, *(layer.latents for layer in self._layers)}
        tables = {each.weight for each in model.modules() if isinstance(each, nn.Embedding)}
        for parameter in (each for each in self._parameters if each not in known):
            size = max(float(parameter.detach().square().mean().sqrt()), _SMALLEST_SIZE)
            rate = _FLOAT_RATE * self._rate * 2 ** round(math.log2(size))
            by_rate[rate * method.embedding_rate if parameter in tables else rate].append(parameter)
        return [{"params": members, "peak_lr": peak} for peak, members in by_rate.items()]


class _Stack:
    """Latents of one shape in one tensor. Muon makes 35 launches for a matrix, or for a stack."""

    def __init__(self, members: list[nn.Parameter], momentum: float) -> None:
        self._momentum = momentum
        self.members, self.latents = members, torch.stack([each.detach() for each in members])
        self.gradients, self.momenta = (torch.zeros_like(self.latents) for _ in range(2))
        for member, latents, gradient in zip(members, self.latents, self.gradients, strict=True):
            member.data = latents
            member.grad = gradient

    def step(self, rate: float) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*batching rule for aten::lerp")
            torch.vmap(partial(self._step_one, rate))(self.latents, self.gradients, self.momenta)

    def _step_one(
        self, rate: float, latents: torch.Tensor, gradient: torch.Tensor, buffer: torch.Tensor
    ) -> tuple[()]:
        latents.grad = gradient
        muon = torch.optim.Muon(
            [latents], rate, weight_decay=0, momentum=self._momentum, adjust_lr_fn="match_rms_adamw"
        )
        muon.state[latents]["momentum_buffer"] = buffer
        muon.step()
        return ()


def _alike(layers: list[LatentLinear]) -> list[list[nn.Parameter]]:
    by_shape = defaultdict(list)
    for layer in layers:
        by_shape[layer.latents.shape].append(layer.latents)
    stacks = []
    for shape, members in by_shape.items():
        most = max(_MOST_STACKED_WEIGHTS // shape.numel(), 1)
        stacks += [members[first : first + most] for first in range(0, len(members), most)]
    return stacks
