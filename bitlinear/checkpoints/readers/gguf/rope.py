"""GGUF's RoPE keys and tensors as transformers' `rope_parameters`."""

import math
from typing import Any

import torch

from bitlinear.checkpoints.readers.gguf.settings import Settings

FREQUENCIES = "rope_freqs.weight"
LONG_AND_SHORT = {
    "rope_factors_long.weight": "long_factor",
    "rope_factors_short.weight": "short_factor",
}

_LLAMA3_BANDS = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}


def rope_parameters(
    settings: Settings, width: int, context: int, factors: dict[str, torch.Tensor]
) -> dict[str, Any]:
    """`width` is the rotary part of a head; `factors` are the tensors named above."""
    for name, values in factors.items():
        if values.shape != (width // 2,) or not (values.isfinite() & (values > 0)).all():
            raise ValueError(f"{name} must be {width // 2} positive numbers")
    theta = settings.number("rope.freq_base", 10000.0)
    kind = settings.get("rope.scaling.type", str, "linear")
    old_factor = settings.get("rope.scale_linear", float)
    factor = settings.get("rope.scaling.factor", float) or old_factor
    original = settings.get("rope.scaling.original_context_length", int) or context
    betas = {
        beta: settings.number(f"rope.scaling.yarn_{beta}")
        for beta in ("beta_fast", "beta_slow")
        if f"rope.scaling.yarn_{beta}" in settings
    }
    is_scaled = kind != "none" and factor not in (None, 0, 1)
    if kind not in ("none", "linear", "yarn", "longrope") or (
        is_scaled and (factors or factor < 0 or kind == "longrope")
    ):
        raise settings.error("rope.scaling", f"of this kind ({kind}, {factor}) is not supported")
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": theta}
    if factors.keys() == {FREQUENCIES}:
        return rope | _from_frequencies(factors[FREQUENCIES].double(), theta, context)
    if factors or kind == "longrope":
        return rope | _long_rope(settings, factors, context, original)
    if is_scaled:
        rope |= {"rope_type": kind, "factor": factor}
    if is_scaled and kind == "yarn":
        rope |= {"original_max_position_embeddings": original, **betas}
    return rope


def _long_rope(
    settings: Settings, factors: dict[str, torch.Tensor], context: int, original: int
) -> dict[str, Any]:
    if factors.keys() != LONG_AND_SHORT.keys():
        raise ValueError(f"LongRoPE needs {' and '.join(LONG_AND_SHORT)}, and no {FREQUENCIES}")
    rope = {
        "rope_type": "longrope",
        "factor": max(1.0, context / original),
        "original_max_position_embeddings": original,
        **{LONG_AND_SHORT[name]: values.tolist() for name, values in factors.items()},
    }
    if "rope.scaling.attn_factor" in settings:
        rope["attention_factor"] = settings.number("rope.scaling.attn_factor")
    return rope


def _from_frequencies(factors: torch.Tensor, theta: float, context: int) -> dict[str, Any]:
    """The file stores what each frequency is divided by; transformers wants the rule behind it."""
    if (factors == 1).all():
        return {}
    low, high = _LLAMA3_BANDS.values()
    largest = float(factors.max())
    wavelengths = (
        2 * math.pi * theta ** (torch.arange(len(factors), device="cpu").double() / len(factors))
    )
    for original in (8192, *(2**power for power in range(4, 21))):
        unscaled_share = ((original / wavelengths - low) / (high - low)).clamp(0, 1)
        expected = 1 / ((1 - unscaled_share) / largest + unscaled_share)
        if torch.allclose(expected, factors, rtol=1e-5, atol=0):
            return {
                "rope_type": "llama3",
                "factor": largest,
                "original_max_position_embeddings": original,
                **_LLAMA3_BANDS,
            }
    # This type takes any list of factors.
    return {
        "rope_type": "longrope",
        "short_factor": factors.tolist(),
        "long_factor": factors.tolist(),
        "factor": 1.0,
        "attention_factor": 1.0,
        "original_max_position_embeddings": context,
    }
