"""What a GGUF file says about generating: its special tokens, and how to sample."""

from typing import Any

from bitlinear.checkpoints.readers.bonsai import recommended_sampling
from bitlinear.checkpoints.readers.gguf.rotation import is_rotated
from bitlinear.checkpoints.storage.gguf_file import GgufFile

# Many files name only one of their model's stop tokens, so llama.cpp knows these by their text.
_END_MARKERS = {
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<end_of_turn>",
}
_SAMPLING = {
    "temp": ("temperature", float),
    "top_k": ("top_k", int),
    "top_p": ("top_p", float),
    "min_p": ("min_p", float),
    "penalty_repeat": ("repetition_penalty", float),
    "penalty_last_n": ("penalty_window", int),
}


def token_ids(file: GgufFile, vocab_size: int) -> dict[str, Any]:
    def named(kind: str) -> int | None:
        index = file.get(f"tokenizer.ggml.{kind}_token_id", int)
        return index if index is not None and 0 <= index < vocab_size else None

    tokens = file.get("tokenizer.ggml.tokens", list, [])[:vocab_size]
    marked = [i for i, text in enumerate(tokens) if isinstance(text, str) and text in _END_MARKERS]
    ends = [
        i for i in dict.fromkeys([*map(named, ("eos", "eot", "eom")), *marked]) if i is not None
    ]
    return {
        "bos_token_id": named("bos"),
        "eos_token_id": ends if len(ends) > 1 else next(iter(ends), None),
        "pad_token_id": named("padding"),
    }


def sampling_settings(file: GgufFile, config: dict[str, Any]) -> dict[str, Any]:
    """The file's own recommendation, over that of its family."""
    settings = {}
    if is_rotated(file) or "bonsai" in file.get("general.name", str, "").lower():
        settings = recommended_sampling(config, is_rotated(file))
    own = {
        name: round(file.get(f"general.sampling.{key}", kind), 6)
        for key, (name, kind) in _SAMPLING.items()
        if f"general.sampling.{key}" in file.metadata
    }
    if own:
        settings["recommended_sampling"] = settings.get("recommended_sampling", {}) | own
    return settings
