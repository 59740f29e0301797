"""What calibration learns about a layer's inputs."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import torch


class GptqFactors(NamedTuple):
    """How to round the inputs one after another, each making up for the errors before it.

    Counted in `order`, input i aims at `w[i] + sum over j < i of carry[j, i] * (w[j] - q[j])`.
    Missing that aim by e adds `importance * e^2` to the mean squared error of the output;
    `importance` is in the layer's own order.
    """

    order: torch.Tensor
    carry: torch.Tensor
    importance: torch.Tensor


class InputStatistics:
    """Sums over calibration rows: `x` as the packed model gives it, `x0` as the original does.

    Many of the correlations in a few thousand rows are chance, and a fit that trusts them does
    worse on other data than one that ignores them all. So each use damps them, and the more so the
    fewer rows there are for each input.
    """

    def __init__(
        self,
        in_features: int,
        device: torch.device,
        rotation: Callable[[torch.Tensor], torch.Tensor] | None = None,
    ) -> None:
        """Rounding is for inputs after the orthogonal `rotation`; the sums are from before it."""
        self.rotation = rotation
        self.hessian = torch.zeros(in_features, in_features, dtype=torch.float32, device=device)
        self.drift: torch.Tensor | None = None
        self._total_weight = self._rows = self._squared_rows = 0.0

    def add(
        self,
        x: torch.Tensor,
        x0: torch.Tensor | None = None,
        sample_weights: torch.Tensor | None = None,
    ) -> None:
        """Add `x.T @ x` to `hessian` and `(x0 - x).T @ x` to `drift`. Weights are around 1."""
        x = x.to(self.hessian)
        sample_weights = x.new_ones(len(x)) if sample_weights is None else sample_weights.to(x)
        weighted = x * sample_weights.unsqueeze(1)
        self.hessian.addmm_(x.T, weighted)
        self._total_weight += float(sample_weights.sum())
        shares = sample_weights.clamp(max=1)
        self._rows += float(shares.sum())
        self._squared_rows += float(shares.square().sum())
        if x0 is not None:
            if self.drift is None:
                self.drift = torch.zeros_like(self.hessian)
            self.drift.addmm_((x0.to(x) - x).T, weighted)

    def rotated(self, rows: torch.Tensor) -> torch.Tensor:
        return rows if self.rotation is None else self.rotation(rows)

    def damped_hessian(self) -> torch.Tensor:
        """Of the rotated inputs, as rounding uses it."""
        # Damped first: a rotation spreads the strongest inputs over all of their blocks.
        hessian = self._damped(self.hessian.clone(), 0.05 + 0.5 * self._scarcity)
        return self.rotated(self.rotated(hessian).T).T

    @cached_property
    def gptq_factors(self) -> GptqFactors:
        """Strong inputs go first, while there are others left to make up for them."""
        hessian = self.damped_hessian()
        backwards = hessian.diagonal().argsort(stable=True)
        hessian = hessian[backwards.unsqueeze(1), backwards]
        upper = torch.linalg.cholesky(hessian).flip(0, 1)
        order, pivots = backwards.flip(0), upper.diagonal().clone()
        importance = torch.empty_like(pivots).index_copy_(0, order, pivots.square())
        return GptqFactors(order, upper.div_(pivots), importance / self._total_weight)

    def corrected(self, weight: torch.Tensor) -> torch.Tensor:
        """The matrix that makes from `x` what is nearest to the output of `weight` on `x0`."""
        if self.drift is None:
            return weight
        factor = torch.linalg.cholesky(
            self._damped(self.hessian.clone(), 0.05 + 8 * self._scarcity)
        )
        return weight + torch.cholesky_solve((weight @ self.drift).T, factor).T

    def output_error(self, weight: torch.Tensor, fitted: torch.Tensor) -> float:
        """`|x @ (fitted - weight).T| / |x @ weight.T|`."""
        error, total = (((part @ self.hessian) * part).sum() for part in (fitted - weight, weight))
        return float((error.clamp(min=0) / total).sqrt()) if total > 0 else 0.0

    @property
    def _scarcity(self) -> float:
        """Inputs per row. A row that hardly matters, such as padding, hardly counts."""
        return len(self.hessian) * self._squared_rows / self._rows**2

    def _damped(self, hessian: torch.Tensor, share: float) -> torch.Tensor:
        # Mostly by each input's own strength: a few inputs can be thousands of times the others,
        # and a share of the mean would drown those.
        strength = hessian.diagonal()
        strength += share * strength + 0.001 * (1 + 10 * self._scarcity) * strength.mean()
        return hessian
