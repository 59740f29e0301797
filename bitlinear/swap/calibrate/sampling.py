"""Text that a language model writes itself, for when the user has none."""

from typing import Any

import torch
from torch import nn

from bitlinear.swap.calibrate.batches import Batch, evaluating

WINDOW = 512
CALIBRATION_WINDOWS = 32

_ROWS_AT_ONCE = 32


def is_causal_language_model(model: nn.Module) -> bool:
    can_generate = getattr(model, "can_generate", None)
    return (
        can_generate is not None
        and can_generate()
        and not model.config.is_encoder_decoder  # type: ignore[union-attr]
        and model.main_input_name == "input_ids"
    )


def context_length(model: Any, wanted: int) -> int:
    """`wanted`, or as many tokens as the model has positions for."""
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return min(wanted, limit) if isinstance(limit, int) and limit > 0 else wanted


def own_text(model: nn.Module) -> list[Batch]:
    """Calibration batches that the model samples itself."""
    if not is_causal_language_model(model):
        raise ValueError(
            f"a bit budget needs calibration data: {type(model).__name__} is not a transformers "
            "causal language model, so it cannot sample its own"
        )
    tokens = sample_tokens(model, CALIBRATION_WINDOWS, context_length(model, WINDOW), seed=0)
    return [Batch((), {"input_ids": row}) for row in tokens.split(1)]


def first_tokens(model: Any, count: int, generator: torch.Generator) -> torch.Tensor:
    """Half start as documents do, and half anywhere, as a window of a longer text does."""
    vocabulary = model.config.get_text_config().vocab_size
    starts = torch.randint(vocabulary, (count, 1), generator=generator, device="cpu")
    if model.generation_config.bos_token_id in range(vocabulary):
        starts[::2] = model.generation_config.bos_token_id
    return starts


def sample_tokens(
    model: Any, count: int, length: int, seed: int, rows_at_once: int = _ROWS_AT_ONCE
) -> torch.Tensor:
    """`[count, length]` tokens from the model's unaltered distribution, the same on every call."""
    from transformers import GenerationConfig

    own_settings, device = model.generation_config, model.device
    gpus = [device] if device.type == "cuda" else []
    try:
        with torch.random.fork_rng(gpus), torch.no_grad(), evaluating(model):
            torch.default_generator.manual_seed(seed)
            for gpu in gpus:
                torch.cuda.default_generators[gpu.index].manual_seed(seed)
            starts = first_tokens(model, count, torch.default_generator).to(device)
            # A checkpoint's own settings would narrow the distribution, or end the text early.
            model.generation_config = GenerationConfig(
                do_sample=True, top_k=0, max_length=length, pad_token_id=0, use_cache=True
            )
            parts = [
                model.generate(part, attention_mask=torch.ones_like(part))
                for part in starts.split(rows_at_once)
            ]
    finally:
        model.generation_config = own_settings
    return torch.cat(parts).cpu()
