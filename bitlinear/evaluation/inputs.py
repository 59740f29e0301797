"""What a comparison runs on when the user gives no data."""

from typing import Any

from bitlinear.checkpoints.inputs import text_batches, token_batches
from bitlinear.swap.calibrate.batches import Batch
from bitlinear.swap.calibrate.sampling import (
    context_length,
    is_causal_language_model,
    sample_tokens,
)

_SAMPLED_WINDOWS, _SAMPLED_TOKENS = 8, 256
_PASSAGE = (
    "The ferry leaves the harbour at seven, unless the wind is from the north. Most of the "
    "passengers work on the mainland, and the rest are going to the market or the dentist. "
    "In 1984 a bridge was proposed, costed at twelve million, and forgotten. Is that a pity? "
    "To make bread, mix flour, water, salt and yeast, let the dough rise overnight, and bake it "
    "for forty minutes. A cell copies its genes before it divides, so that each half has a full "
    "set. The court found that the contract had never been signed, and dismissed the claim. "
    "She missed the first penalty but scored the second, and the crowd sang until midnight. "
    "If the program stops with an error, check that the file exists and that the disk is not full."
)


def default_batches(model: Any, tokenizer: Any, windows: int) -> tuple[list[Batch], str]:
    """Something to test on when the user gives nothing, and what it is."""
    if is_causal_language_model(model):
        count, length = min(windows, _SAMPLED_WINDOWS), context_length(model, _SAMPLED_TOKENS)
        # Not the seed of sampled calibration text.
        tokens = sample_tokens(model, count, length, seed=1)
        return token_batches(tokens, model), "the original's own text"
    if model.main_input_name != "input_ids" or tokenizer is None:
        raise ValueError(
            f"{type(model).__name__} needs something to run on: "
            f"give its {model.main_input_name} in a .safetensors file with --inputs"
        )
    return text_batches(_PASSAGE, "the passage", model, tokenizer, windows), "a built-in passage"
