"""The arguments of `generate`, checked before any work starts."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch

from bitlinear.backends.decoder import Sampling
from bitlinear.decoding.inspection import text_config
from bitlinear.decoding.processors import OWN_PENALTIES
from bitlinear.decoding.request import Request, new_seed

EndTokens = int | Sequence[int] | Literal["model"] | None

# What transformers samples with where no generation config says otherwise.
USUAL_SAMPLING: dict[str, Any] = {"temperature": 1.0, "top_k": 50, "top_p": 1.0}
_BOOKKEEPING = ("transformers_version", "_from_model_config", "_commit_hash")


def settings_of(config: Any) -> dict[str, Any]:
    """What a generation config sets, of all that transformers or our sampler knows."""
    from transformers import GenerationConfig

    if not isinstance(config, GenerationConfig):
        raise TypeError(
            f"generation_config must be a GenerationConfig, got {type(config).__name__}"
        )
    given = {k: v for k, v in vars(config).items() if v is not None and k not in _BOOKKEEPING}
    known = {*vars(GenerationConfig()), *OWN_PENALTIES} if given else set()
    return {name: value for name, value in given.items() if name in known and name[0] != "_"}


def with_config(given: dict[str, Any], config: Any, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """In transformers' order: arguments, the config that was passed, the model's `defaults`."""
    if given.keys() & USUAL_SAMPLING.keys():
        given = {"do_sample": True} | given
    lengths = ("max_new_tokens", "max_length")
    merged = USUAL_SAMPLING | {"do_sample": False}
    merged |= {name: defaults[name] for name in (*merged, *lengths) if name in defaults}
    for settings in (settings_of(config), given):
        if settings.keys() & lengths:  # either replaces both
            merged = {name: value for name, value in merged.items() if name not in lengths}
        merged |= settings
    return merged


def checked_prompts(
    model: Any, input_ids: torch.Tensor, attention_mask: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    if not isinstance(input_ids, torch.Tensor) or input_ids.dtype not in (torch.int32, torch.int64):
        found = getattr(input_ids, "dtype", type(input_ids).__name__)
        raise TypeError(f"input_ids must be a tensor of integer token ids, got {found}")
    if input_ids.dim() != 2 or not input_ids.numel():
        raise ValueError(
            f"input_ids must be [sequences, tokens] and not empty, got {tuple(input_ids.shape)}"
        )
    ids = input_ids.to("cpu", torch.int64)
    mask = _checked_mask(attention_mask, ids)
    vocabulary = model.get_input_embeddings().weight.shape[0]
    outside = ids[mask & ((ids < 0) | (ids >= vocabulary))]
    if len(outside):
        raise ValueError(f"token id {int(outside[0])} is outside the vocabulary of {vocabulary}")
    return ids, mask


def _checked_mask(mask: torch.Tensor | None, ids: torch.Tensor) -> torch.Tensor:
    if mask is None:
        return torch.ones_like(ids, dtype=torch.bool)
    if not isinstance(mask, torch.Tensor):
        raise TypeError(f"attention_mask must be a tensor, got {type(mask).__name__}")
    mask = mask.cpu()
    if mask.shape != ids.shape or not ((mask == 0) | (mask == 1)).all():
        raise ValueError(f"attention_mask must hold 0 and 1, in the shape {tuple(ids.shape)}")
    if not mask.bool().any(dim=1).all():
        raise ValueError("attention_mask hides all the tokens of a sequence")
    return mask.bool()


def take_new_tokens(settings: dict[str, Any], width: int, default: int) -> int:
    count, total = settings.pop("max_new_tokens", None), settings.pop("max_length", None)
    if count is None and total is not None:
        count = _whole("max_length", total) - width
        if count <= 0:
            raise ValueError(f"max_length={total} leaves no room after a prompt of {width} tokens")
    return _whole("max_new_tokens", default if count is None else count)


def take_sampling(settings: dict[str, Any], defaults: Mapping[str, Any]) -> Sampling:
    """Of the model's `defaults`, only min-p and the repetition penalty count."""
    asked = bool(settings.keys() & USUAL_SAMPLING.keys())
    do_sample, seed = settings.pop("do_sample", asked), settings.pop("seed", None)
    if do_sample not in (False, True):
        raise TypeError(f"do_sample must be True or False, got {do_sample!r}")

    def take(name: str, neutral: float) -> tuple[str, Any]:
        inherited = name in ("min_p", "repetition_penalty")
        return name, settings.pop(name, defaults.get(name, neutral) if inherited else neutral)

    filters: dict[str, Any] = {
        "temperature": _number(*take("temperature", 1), "0 or more", lambda value: value >= 0),
        "top_k": _whole(*take("top_k", 0)),
        "top_p": _number(*take("top_p", 1), "above 0 and at most 1", lambda value: 0 < value <= 1),
        "min_p": _number(*take("min_p", 0), "from 0 to 1", lambda value: 0 <= value <= 1),
    }
    greedy = Sampling(
        repetition_penalty=_number(*take("repetition_penalty", 1), "above 0", lambda v: v > 0),
        presence_penalty=_number(*take("presence_penalty", 0)),
        frequency_penalty=_number(*take("frequency_penalty", 0)),
        penalty_window=_whole(*take("penalty_window", 0)),
    )
    seed = seed if seed is None else _whole("seed", seed, least=None) % (1 << 63)
    if not do_sample or not filters["temperature"]:
        return greedy
    return greedy._replace(**filters, seed=new_seed() if seed is None else seed)


def take_ending(
    settings: dict[str, Any], defaults: Mapping[str, Any]
) -> tuple[tuple[int, ...], int]:
    """The tokens that end a sequence, and the one that fills its row afterwards."""
    chosen = settings.pop("eos_token_id", defaults.get("eos_token_id"))
    if hasattr(chosen, "flatten"):  # an array or a tensor
        chosen = chosen.flatten().tolist()
    if not isinstance(chosen, list | tuple | set | frozenset | range):
        chosen = [] if chosen is None else [chosen]
    ends = tuple(_whole("eos_token_id", token, least=None) for token in chosen)
    pad = settings.pop("pad_token_id", defaults.get("pad_token_id", (*ends, 0)[0]))
    return ends, _whole("pad_token_id", pad, least=None)


def check_length(model: Any, request: Request) -> None:
    limit = context_limit(model)
    if limit and not model.config.is_encoder_decoder and request.positions > limit:
        raise ValueError(
            f"a prompt of {request.longest} tokens and max_new_tokens={request.max_new_tokens} "
            f"need {request.positions} positions, and the model's context limit is {limit}"
        )


def context_limit(model: Any) -> int | None:
    """RoPE scaling exists to go past a length, and a config may state either of the two."""
    config = text_config(model)
    limit = getattr(config, "max_position_embeddings", None)
    rope = getattr(config, "rope_parameters", None) or {}
    rope = rope.get("full_attention") or rope  # where each type of layer has its own
    if not limit or rope.get("rope_type", "default") == "default" or not rope.get("factor"):
        return limit
    unscaled = rope.get("original_max_position_embeddings") or limit
    return max(limit, int(unscaled * rope["factor"]))


def _whole(name: str, value: Any, least: int | None = 0) -> int:
    value = _scalar(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise WrongType(f"{name} must be a whole number, got {value!r}")
    if least is not None and int(value) < least:
        raise ValueError(f"{name} must be {least} or more, got {value}")
    return int(value)


def _number(name: str, value: Any, rule: str = "finite", obeys: Any = math.isfinite) -> float:
    value = _scalar(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise WrongType(f"{name} must be a number, got {value!r}")
    if not (math.isfinite(value) and obeys(value)):
        raise ValueError(f"{name} must be {rule}, got {value}")
    return float(value)


def _scalar(value: Any) -> Any:
    return value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else value


class WrongType(TypeError, ValueError):
    """Either may be expected of `top_k=1.5`."""
