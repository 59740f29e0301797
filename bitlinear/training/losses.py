"""How far a student's outputs are from its teacher's."""

from typing import Any

import torch
import torch.nn.functional as F

from bitlinear.swap.calibrate.batches import float_outputs, has_logits

_POOLED_WEIGHT = 8.0


def kl_divergence(logits: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """KL(teacher || student) at each position."""
    wanted = target.float().log_softmax(dim=-1)
    # A token that both rule out has logits of minus infinity.
    terms = wanted.exp() * (wanted - logits.float().log_softmax(dim=-1))
    return terms.where(wanted > -torch.inf, 0.0).sum(dim=-1)


def relative_squared_error(states: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """At each position, so that the few with huge activations don't drown the others."""
    power = target.float().square().mean(dim=-1)
    return (states.float() - target.float()).square().mean(dim=-1) / (power + 1e-6)


class Loss:
    """KL for a model that scores classes or tokens; otherwise the error in its output."""

    def __init__(self, compiled: bool) -> None:
        # Fused, these never write the float32 copies of the logits.
        self._kl, self._error = (
            torch.compile(function) if compiled else function
            for function in (kl_divergence, relative_squared_error)
        )

    def of_outputs(self, output: Any, target: Any, mask: torch.Tensor | None) -> torch.Tensor:
        got, wanted = float_outputs(output)[0], float_outputs(target)[0]
        if has_logits(target):
            return _mean(self._kl(got, wanted), mask)
        loss = _mean(self._error(got, wanted), mask)
        if got.dim() == 3:  # a text's vector is a small remainder of its tokens' states
            pooled_error = self._error(_pooled(got, mask), _pooled(wanted, mask)).mean()
            loss = loss + _POOLED_WEIGHT * pooled_error
        pooled = getattr(target, "pooler_output", None)
        return loss if pooled is None else loss + self._error(output.pooler_output, pooled).mean()

    def of_hidden_states(self, output: Any, target: Any, mask: torch.Tensor | None) -> torch.Tensor:
        pairs = [*zip(output.hidden_states, target.hidden_states, strict=True)]
        return torch.stack([_mean(self._error(*pair), mask) for pair in pairs]).mean()


def agreement(output: Any, target: Any, mask: torch.Tensor | None) -> dict[str, float]:
    """The figures of a report."""
    got, wanted = float_outputs(output)[0].float(), float_outputs(target)[0].float()
    if has_logits(target):
        same = (got.argmax(dim=-1) == wanted.argmax(dim=-1)).float()
        figures = {"kl": kl_divergence(got, wanted), "top1": same}
        return {name: float(_mean(values, mask)) for name, values in figures.items()}
    if got.dim() == 3:
        got, wanted = _pooled(got, mask), _pooled(wanted, mask)
    return {"cosine": float(F.cosine_similarity(got, wanted, dim=-1).mean())}


def _mean(values: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
    if mask is None or mask.shape != values.shape:
        return values.mean()
    return values.where(mask, 0.0).sum() / mask.sum()


def _pooled(states: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
    if mask is None or mask.shape != states.shape[:2]:
        return states.mean(dim=1)
    return states.where(mask[..., None], 0.0).sum(dim=1) / mask.sum(dim=1, keepdim=True)
