"""How much an error in each output of each layer changes what the model predicts.

To second order the KL divergence is the squared error times the Fisher information, which is the
mean squared gradient of the log-likelihood of labels drawn from the model itself. For an output
that is not logits, a random direction takes the labels' place and measures its squared error.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from bitlinear.swap.calibrate.batches import Batch, float_outputs, has_logits
from bitlinear.swap.calibrate.probe import Probe, probing
from bitlinear.swap.candidates import Candidate


@dataclass
class Sensitivity:
    """One layer's squared gradients: summed for each output, and for each row of each batch."""

    outputs: torch.Tensor
    rows: dict[int, torch.Tensor] = field(default_factory=dict)

    @classmethod
    def unknown(cls, candidate: Candidate) -> Self:
        weight = candidate.weight
        return cls(weight.new_zeros(len(weight), dtype=torch.float32))

    def relative_rows(self) -> dict[int, torch.Tensor]:
        """By batch, each row's sensitivity over the mean; empty if there is no gradient."""
        mean = float(torch.cat([*self.rows.values()]).mean()) if self.rows else 0
        return {batch: rows / mean for batch, rows in self.rows.items()} if mean else {}


def measure_sensitivity(
    model: nn.Module, candidates: Sequence[Candidate], batches: Iterable[Batch]
) -> list[Sensitivity]:
    """Raises RuntimeError if the model has no usable gradient."""
    with torch.inference_mode(False), torch.enable_grad():
        found = [Sensitivity.unknown(candidate) for candidate in candidates]
        # Asking only for this scalar's gradient reaches every layer and leaves `.grad` alone.
        anchor = torch.zeros((), device="cpu", requires_grad=True)

        def record(layer: Sensitivity, gradient: torch.Tensor) -> None:
            squares = gradient.float().square().reshape(-1, gradient.shape[-1])
            layer.outputs += squares.sum(0)
            layer.rows[number] = squares.sum(1)

        def watch(probe: Probe, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
            y = probe.original(x, bias) + anchor
            if y.requires_grad:
                y.register_hook(partial(record, found[probe.index]))
            return y

        with probing(model, candidates, watch), _recomputed_blocks(model):
            for number, batch in enumerate(batches):
                outputs, directions = _random_directions(batch.run(model), batch.mask, number)
                torch.autograd.grad(outputs, anchor, directions)
                del outputs, directions
                _compact(found, number)
    if not all(layer.outputs.isfinite().all() for layer in found):
        raise RuntimeError("its gradients hold NaN or Inf")
    return found


def _compact(found: list[Sensitivity], batch: int) -> None:
    """Small tensors left between the freed activations would pin gigabytes of the CPU's heap."""
    layers = [layer for layer in found if batch in layer.rows]
    if layers:
        rows = [layer.rows[batch].cpu() for layer in layers]
        for layer, part in zip(layers, torch.cat(rows).split([*map(len, rows)]), strict=True):
            layer.rows[batch] = part


def _random_directions(
    output: Any, mask: torch.Tensor | None, seed: int
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    outputs = [values for values in float_outputs(output) if values.requires_grad]
    if not outputs:
        raise RuntimeError("its output has no gradient")
    outputs = outputs[:1] if has_logits(output) else outputs
    directions = []
    for values in map(torch.detach, outputs):
        generator = torch.Generator(values.device).manual_seed(seed)
        direction = torch.empty_like(values, dtype=torch.float32)
        direction.uniform_(-1, 1, generator=generator).sign_()
        if has_logits(output):
            # This has the covariance of the gradient for a drawn label, and far less noise.
            roots = values.softmax(dim=-1, dtype=torch.float32).sqrt_()
            direction *= roots
            direction.addcmul_(roots.square_(), direction.sum(dim=-1, keepdim=True), value=-1)
        elif len(outputs) > 1:
            sizes = [tensor.detach().float().norm() for tensor in (outputs[0], values)]
            direction *= sizes[0] / sizes[1].clamp(min=1e-30)  # each output counts alike
        if mask is not None and mask.shape == values.shape[:-1]:
            direction *= mask.unsqueeze(-1).to(direction)
        directions.append(direction.to(values.dtype))
    return outputs, directions


@contextmanager
def _recomputed_blocks(model: nn.Module) -> Iterator[None]:
    """Keep the activations of one block at a time for the backward pass, not those of all."""
    blocks = [block for block in dict.fromkeys(_blocks(model)) if "forward" not in vars(block)]
    try:
        for block in blocks:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
        yield
    finally:
        for block in blocks:
            vars(block).pop("forward", None)


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        is_container = isinstance(child, nn.ModuleList | nn.Sequential)
        is_listed = isinstance(module, nn.ModuleList | nn.Sequential)
        if is_listed and not is_container and any(child.children()):
            yield child
        else:
            yield from _blocks(child)
