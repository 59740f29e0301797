"""A chat of several turns, each of which goes on from the state that the one before left."""

import time
from dataclasses import dataclass, field
from typing import Any

import torch

from bitlinear.decoding import arguments, generation
from bitlinear.decoding.engine import common_length
from bitlinear.decoding.processors import OWN_PENALTIES
from bitlinear.decoding.request import Streamer


@dataclass
class Answer:
    """Also the streamer that collects it."""

    prompt_tokens: int
    listener: Streamer | None
    token_ids: list[int] = field(default_factory=list)
    text: str = ""
    ending: str = "length"  # or "end token", "interrupted"
    _times: list[float] = field(default_factory=list)

    def put(self, value: torch.Tensor) -> None:
        if self._times:  # the first call brings the prompt
            self.token_ids += value.tolist()
        self._times.append(time.perf_counter())
        if self.listener is not None:
            self.listener.put(value)

    def end(self) -> None:
        if self.listener is not None:
            self.listener.end()

    @property
    def first_token_seconds(self) -> float:
        return self._times[1] - self._times[0] if self.token_ids else 0.0

    @property
    def tokens_per_second(self) -> float:
        """From the first token on, unless that is the only one."""
        times = self._times[len(self.token_ids) > 1 :]
        return (len(times) - 1) / (times[-1] - times[0]) if len(times) > 1 else 0.0


class Conversation:
    """`settings` are those of `generate`, over the sampling that the model recommends."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        settings: dict[str, Any],
        system: str | None = None,
        thinking: bool | None = None,
    ) -> None:
        self.model, self.tokenizer, self.thinking = model, tokenizer, thinking
        self.settings: dict[str, Any] = {"eos_token_id": end_tokens(model, tokenizer)}
        self.settings |= recommended_sampling(model, thinking) | settings
        self.opening = opening(system)
        self.messages = list(self.opening)

    def clear(self) -> None:
        self.messages = list(self.opening)

    def ask(self, text: str, streamer: Streamer | None = None) -> Answer:
        """Ctrl-C ends the answer, of which the conversation keeps what there is."""
        messages = [*self.messages, {"role": "user", "content": text}]
        prompt = chat_tokens(self.tokenizer, messages, self.thinking)
        # Templates write a past answer differently from how they open a new one.
        asked = chat_tokens(self.tokenizer, messages, self.thinking, add_generation_prompt=False)
        lasting = common_length(prompt, asked)
        settings = dict(self.settings)
        if limit := arguments.context_limit(self.model):
            if len(prompt) >= limit:
                raise ContextFull(f"{len(prompt)} tokens leave no room in a context of {limit}")
            settings["max_new_tokens"] = min(settings["max_new_tokens"], limit - len(prompt))
        answer = Answer(len(prompt), streamer)
        try:
            generation.run(self.model, torch.tensor([prompt]), None, settings, answer, lasting)
        except KeyboardInterrupt:
            answer.ending = "interrupted"
        said = answer.token_ids
        if said and said[-1] in settings["eos_token_id"]:
            answer.ending, said = "end token", said[:-1]
        answer.text = self.tokenizer.decode(said, skip_special_tokens=True)
        if answer.token_ids:
            self.messages = [*messages, {"role": "assistant", "content": answer.text}]
        return answer


class ContextFull(ValueError):
    """The conversation is as it was before the message."""


def opening(system: str | None) -> list[dict[str, str]]:
    return [{"role": "system", "content": system}] if system else []


def chat_tokens(
    tokenizer: Any,
    messages: list[dict[str, str]],
    thinking: bool | None,
    add_generation_prompt: bool = True,
) -> list[int]:
    from jinja2 import TemplateError

    switch = {} if thinking is None else {"enable_thinking": thinking}
    try:
        text = tokenizer.apply_chat_template(
            messages, add_generation_prompt=add_generation_prompt, tokenize=False, **switch
        )
    except TemplateError as error:
        raise ValueError(f"the chat template refuses these messages: {error}") from error
    ids: list[int] = tokenizer(text, add_special_tokens=False).input_ids
    return ids


def end_tokens(model: Any, tokenizer: Any) -> list[int]:
    """Some chat models name the token that ends a turn only in their tokenizer."""
    known = model.generation_config.eos_token_id
    return sorted(
        {*(known if isinstance(known, list) else [known]), tokenizer.eos_token_id} - {None}
    )


def recommended_sampling(model: Any, thinking: bool | None) -> dict[str, Any]:
    """What the model's family recommends, else its generation config; greedy if neither samples."""
    names = ["recommended_sampling_without_thinking"] * (thinking is False)
    for name in (*names, "recommended_sampling"):
        if settings := getattr(model.config, name, None):
            return dict(settings)
    stored = arguments.settings_of(model.generation_config)
    if not stored.get("do_sample"):
        return {}
    filters = {name: stored.get(name, usual) for name, usual in arguments.USUAL_SAMPLING.items()}
    return filters | {name: stored[name] for name in OWN_PENALTIES if name in stored}
