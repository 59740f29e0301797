"""A text's vector, from a decoder that was trained to embed texts."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence


@torch.no_grad()
def embed(
    model: Any, tokenizer: Any, texts: str | Iterable[str], *, batch_size: int = 32
) -> torch.Tensor:
    """The last token's state, L2-normalised, as bitnet-embedding defines a text's vector.

    Returns float32 `[texts, hidden]` on the model's device, or `[hidden]` for one string.
    """
    if isinstance(texts, str):
        return embed(model, tokenizer, [texts])[0]
    if not any(getattr(module, "is_causal", False) for module in model.modules()):
        raise ValueError(f"embed pools a decoder's last token, and {type(model).__name__} has none")
    if batch_size < 1:
        raise ValueError(f"batch_size must be at least 1, got {batch_size}")
    rows = [torch.tensor(tokenizer(text).input_ids) for text in texts]
    limit = model.config.max_position_embeddings
    for index, row in enumerate(rows):
        if not 0 < len(row) <= limit:
            raise ValueError(
                f"text {index} has {len(row)} tokens, and the model takes 1 to {limit}"
            )
    vectors = torch.empty(len(rows), model.config.hidden_size, device=model.device)
    order = sorted(range(len(rows)), key=lambda index: len(rows[index]))
    for start in range(0, len(order), batch_size):
        chosen = order[start : start + batch_size]
        # No token attends to those after it, so padding on the right needs no mask.
        ids = pad_sequence([rows[index] for index in chosen], batch_first=True).to(model.device)
        states = model.base_model(ids, use_cache=False).last_hidden_state
        last = [len(rows[index]) - 1 for index in chosen]
        vectors[chosen] = states[list(range(len(chosen))), last].float()
    return F.normalize(vectors, dim=-1)
