"""Choosing the next tokens on the device, in operations that a CUDA graph can replay."""

import math
from typing import Literal

import torch

from bitlinear.decoding.request import Sampling

# Each needs other operations, and so a graph of its own. Numbers change without a new graph.
Mode = Literal["greedy", "temperature", "filtered"]


class Sampler:
    def __init__(self, device: torch.device) -> None:
        self.generator = torch.Generator(device)
        self.numbers = torch.ones(3, dtype=torch.float32, device=device)
        self.mode: Mode = "greedy"

    def configure(self, sampling: Sampling | None) -> None:
        if sampling is None:
            self.mode = "greedy"
            return
        temperature, top_k, top_p, seed = sampling
        self.mode = "filtered" if top_k or top_p < 1 else "temperature"
        self.numbers.copy_(torch.tensor([temperature, top_k or torch.inf, top_p], device="cpu"))
        # Without a seed it follows torch.manual_seed, as other random operations do.
        self.generator.manual_seed(int(torch.randint(1 << 62, ())) if seed is None else seed)

    def __call__(self, logits: torch.Tensor) -> torch.Tensor:
        """A token for each row, or -1 for a row whose logits are not finite."""
        best, tokens = _row_maxima(logits)
        if self.mode != "greedy":
            tokens = self._draw(logits, best)
        return tokens.where(best.isfinite(), -1)

    def _draw(self, logits: torch.Tensor, best: torch.Tensor) -> torch.Tensor:
        temperature, top_k, top_p = self.numbers
        if self.mode == "filtered":
            logits, order = logits.sort(dim=1, descending=True, stable=True)
        weights = ((logits.float() - best[:, None]) / temperature).exp()
        if self.mode == "filtered":
            weights *= torch.arange(logits.shape[1], device=logits.device) < top_k
            through = weights.cumsum(dim=1)
            weights *= through - weights < top_p * through[:, -1:]
        # The largest weight over exponential noise is a draw in proportion to the weights.
        noise = torch.empty_like(weights).exponential_(generator=self.generator)
        _, drawn = _row_maxima(weights / noise.clamp_(min=1e-30))
        return order.gather(1, drawn[:, None])[:, 0] if self.mode == "filtered" else drawn


def _row_maxima(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """`values.max(dim=1)` in two stages, since torch gives one long row to a single block."""
    width = math.gcd(values.shape[1], 256)
    maxima, offsets = values.view(len(values), -1, width).max(dim=2)
    best, chunks = maxima.max(dim=1)
    return best, offsets.gather(1, chunks[:, None])[:, 0].add_(chunks, alpha=width)
