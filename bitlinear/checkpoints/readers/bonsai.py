"""How PrismML says to sample from its Bonsai models."""

from typing import Any

_WIDTH_OF_27B = 5120


def recommended_sampling(config: dict[str, Any], rotated: bool) -> dict[str, Any]:
    """Entries for the config of a Bonsai model. Only the second generation is `rotated`."""

    def sampling(temperature: float, top_p: float, **others: float) -> dict[str, float]:
        return {"temperature": temperature, "top_k": 20, "top_p": top_p, **others}

    if config["model_type"] == "qwen3" and not rotated:
        return {"recommended_sampling": sampling(0.5, 0.85)}
    if config["model_type"] != "qwen3_5_text":
        return {}
    if not rotated:
        return {"recommended_sampling": sampling(0.7, 0.95)}
    if config.get("hidden_size") == _WIDTH_OF_27B:
        thinking, window = sampling(1.0, 0.95, min_p=0.05), {}
    else:
        thinking, window = sampling(1.0, 0.95, presence_penalty=1.0), {"penalty_window": 64}
    return {
        "recommended_sampling": thinking | window,
        "recommended_sampling_without_thinking": sampling(0.7, 0.8, presence_penalty=1.5) | window,
    }
