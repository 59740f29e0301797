"""The mean input of each layer, around which its student is trained."""

from collections import Counter
from functools import partial

import torch
from torch import nn

from bitlinear.swap import Candidate
from bitlinear.swap.calibrate.batches import Batch


@torch.no_grad()
def mean_inputs(
    teacher: nn.Module, layers: list[Candidate], batches: list[Batch]
) -> dict[Candidate, torch.Tensor]:
    """Of the layers that the batches reach, and that have a bias of their own to take it up."""
    modules = {layer: teacher.get_submodule(layer.name) for layer in layers}
    owners = Counter(each for module in teacher.modules() for each in module.parameters(False))
    means: dict[Candidate, list[torch.Tensor]] = {}

    def record(layer: Candidate, _: nn.Module, args: tuple[torch.Tensor, ...]) -> None:
        if args and args[0].numel():
            rows = args[0].reshape(-1, args[0].shape[-1])
            means.setdefault(layer, []).append(rows.float().mean(dim=0))

    hooks = [
        module.register_forward_pre_hook(partial(record, layer))
        for layer, module in modules.items()
        if owners[module.bias] == 1  # type: ignore[index]
    ]
    try:
        for batch in batches:
            batch.run(teacher)
    finally:
        for hook in hooks:
            hook.remove()
    return {layer: torch.stack(each).mean(dim=0) for layer, each in means.items()}
