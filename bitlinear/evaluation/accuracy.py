"""How far a model's outputs are from the original's."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import nn

from bitlinear.packing import row_slices
from bitlinear.swap.calibrate.batches import Batch, float_outputs, has_logits
from bitlinear.swap.calibrate.sampling import is_causal_language_model

_SLICE_ELEMENTS = 1 << 19


@dataclass(frozen=True)
class Accuracy:
    """`perplexity` is for causal language models, `kl` (in nats) and `top1` for any logits.

    Other outputs get `output_error`, a relative L2 distance, and their rows' mean `cosine`.
    """

    perplexity: float | None = None
    kl: float | None = None
    top1: float | None = None
    output_error: float | None = None
    cosine: float | None = None


class Reference:
    """The original's outputs. They wait in `folder`, since logits can outweigh the model."""

    def __init__(self, model: nn.Module, batches: Sequence[Batch], folder: Path) -> None:
        self._batches, self._folder = batches, folder
        self._causal = is_causal_language_model(model)
        self.accuracy = self._measure(model, record=True)

    def measure(self, model: nn.Module) -> Accuracy:
        return self._measure(model, record=False)

    @torch.no_grad()
    def _measure(self, model: nn.Module, record: bool) -> Accuracy:
        sums: dict[str, float] = defaultdict(float)
        for index, batch in enumerate(self._batches):
            output = batch.run(model)
            rows, targets = self._scored_rows(float_outputs(output)[0], batch)
            path = self._folder / f"{index}.safetensors"
            if record:
                if not rows.isfinite().all():
                    raise ValueError("the original model gives NaN or Inf: try --dtype float32")
                save_file({"rows": rows.contiguous()}, path)
            original = rows if record else load_file(path)["rows"].to(rows.device)
            if original.shape != rows.shape:
                raise ValueError(
                    f"its output is {list(rows.shape)}, but the original's {list(original.shape)}"
                )
            sums["rows"] += len(rows)
            for part in row_slices(len(rows), rows.shape[1], _SLICE_ELEMENTS):
                pair = rows[part].float(), original[part].float()
                if has_logits(output):
                    terms = _logit_terms(*pair, None if targets is None else targets[part])
                else:
                    terms = _vector_terms(*pair)
                for name, term in terms.items():
                    sums[name] += float(term.sum())
        return _from_sums(sums)

    def _scored_rows(
        self, values: torch.Tensor, batch: Batch
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The output as `[rows, width]` without padding, and each row's next token if any."""
        mask = None if batch.mask is None else batch.mask.to(values.device)
        if self._causal and "input_ids" in batch.kwargs:
            values, targets = values[:, :-1], batch.kwargs["input_ids"][:, 1:].to(values.device)
            if mask is None:
                return values.flatten(0, 1), targets.flatten().long()
            scored = mask[:, :-1] & mask[:, 1:]
            return values[scored], targets[scored].long()
        if mask is not None and mask.shape == values.shape[:-1]:
            return values[mask], None
        return torch.atleast_2d(values).flatten(0, -2), None


def _logit_terms(
    logits: torch.Tensor, original: torch.Tensor, targets: torch.Tensor | None
) -> dict[str, torch.Tensor]:
    log_q, log_p = logits.log_softmax(dim=1), original.log_softmax(dim=1)
    terms = {"top1": logits.argmax(dim=1) == original.argmax(dim=1)}
    if targets is not None:
        terms["loss"] = -log_q.gather(1, targets.unsqueeze(1))
    return terms | {"kl": (log_p - log_q).mul_(log_p.exp_())}


def _vector_terms(values: torch.Tensor, original: torch.Tensor) -> dict[str, torch.Tensor]:
    return {
        "error": (values - original).square_(),
        "energy": original.square(),
        "cosine": F.cosine_similarity(values, original),
    }


def _from_sums(sums: dict[str, float]) -> Accuracy:
    rows = sums["rows"]
    if not rows:
        raise ValueError("the inputs hold nothing but padding")
    if "kl" not in sums:
        error = math.sqrt(sums["error"] / max(sums["energy"], 1e-30))
        return Accuracy(output_error=error, cosine=sums["cosine"] / rows)
    perplexity = None
    if "loss" in sums:
        perplexity = float(torch.tensor(sums["loss"] / rows, dtype=torch.float64).exp())
    return Accuracy(perplexity, sums["kl"] / rows, sums["top1"] / rows)
