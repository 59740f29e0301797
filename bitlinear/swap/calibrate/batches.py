"""The inputs that a user gives for calibration or comparison, and what a model makes of them."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields, is_dataclass
from inspect import signature
from itertools import chain, groupby
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from bitlinear.packing import ceil_div
from bitlinear.swap.roles import is_transformers_model

# Calibration is quickest when every batch can wait at each layer in a thread of its own.
_FEW_BATCHES = 16
# The gradient needs several copies of a batch's logits.
_MOST_TOKENS = 2048


@dataclass(frozen=True)
class Batch:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def mask(self) -> torch.Tensor | None:
        """True for the tokens that are not padding, if any are."""
        mask = self.kwargs.get("attention_mask")
        is_padded = isinstance(mask, torch.Tensor) and mask.dim() == 2 and not mask.all()
        return mask.bool() if mask is not None and is_padded else None

    def run(self, model: nn.Module) -> Any:
        """Call `model`, with tensors moved to its device and floats cast to its dtype."""
        device = next(chain(model.parameters(), model.buffers())).device
        dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), None)

        def place(tensor: torch.Tensor) -> torch.Tensor:
            cast = dtype if tensor.is_floating_point() else None
            # A copy, since models may work in place and each batch is used several times.
            return tensor.detach().to(device, cast, copy=True)

        args, kwargs = tree_map_only(torch.Tensor, place, (self.args, self.kwargs))
        if is_transformers_model(model):
            parameters = signature(model.forward).parameters
            if "use_cache" in parameters:
                kwargs.setdefault("use_cache", False)
            if "decoder_input_ids" in parameters and not _feeds_decoder(args, kwargs):
                raise ValueError(
                    f"{type(model).__name__} has a decoder: each batch must be a dict with "
                    "decoder_input_ids or labels as well as the encoder's input"
                )
        return model(*args, **kwargs)


def as_batches(inputs: Any, option: str) -> list[Batch]:
    """One batch or an iterable of them; each is a tensor, a tuple of arguments or a dict."""
    if isinstance(inputs, torch.Tensor | Mapping):
        inputs = [inputs]
    if isinstance(inputs, str | bytes) or not isinstance(inputs, Iterable):
        raise TypeError(_wrong_kind(option, inputs))
    batches = []
    for item in inputs:
        if isinstance(item, Batch):
            batches.append(item)
        elif isinstance(item, torch.Tensor):
            batches.append(Batch((item,), {}))
        elif isinstance(item, Mapping):
            batches.append(Batch((), dict(item)))
        elif isinstance(item, tuple | list) and not all(isinstance(x, int | str) for x in item):
            batches.append(Batch(tuple(item), {}))
        else:
            raise TypeError(_wrong_kind(option, item))
    if not batches:
        raise ValueError(f"{option} holds no batches")
    return batches


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Turn dropout and the like off for a while."""
    training = [module for module in model.modules() if module.training]
    try:
        model.eval()
        yield
    finally:
        for module in training:
            module.training = True


def rebatched(batches: list[Batch]) -> list[Batch]:
    """The same samples in a few even batches. Only for models that take the batch axis first."""
    result = []
    for layout, run in groupby(map(with_batch_axis, batches), layout_of):
        alike = list(run)
        if layout is None:
            result += alike
            continue
        columns = values_of(joined(alike))
        count = ceil_div(_FEW_BATCHES * len(alike), len(batches))
        if not columns[0].is_floating_point():
            count = max(count, ceil_div(columns[0].numel(), _MOST_TOKENS))
        for values in zip(*(column.chunk(count) for column in columns), strict=True):
            result.append(_holding(values, alike[0]))
    return result


def joined(alike: list[Batch]) -> Batch:
    """One batch of all the samples in batches of one layout."""
    columns = zip(*map(values_of, alike), strict=True)
    return _holding(tuple(map(torch.cat, columns)), alike[0])


def float_outputs(output: Any) -> list[torch.Tensor]:
    """A model's float outputs other than a loss. The main one, its logits if any, comes first."""
    found = list(dict.fromkeys(_float_tensors(output)))
    if not found:
        raise ValueError(f"the model's output, a {type(output).__name__}, holds no float tensor")
    return [tensor for tensor in found if tensor.dim()] or found


def has_logits(output: Any) -> bool:
    """Whether the main output scores classes, so that a softmax over its last axis makes sense."""
    logits = _logits(output)
    return isinstance(logits, torch.Tensor) and logits.dim() in (2, 3) and logits.shape[-1] > 1


def _float_tensors(output: Any) -> list[torch.Tensor]:
    if isinstance(output, torch.Tensor):
        return [output] if output.is_floating_point() else []
    if isinstance(output, Mapping):
        items = list(output.values())
    elif is_dataclass(output):
        items = [getattr(output, field.name) for field in fields(output)]
    else:
        items = list(output) if isinstance(output, tuple | list) else []
    if (logits := _logits(output)) is not None:
        items.insert(0, logits)
    return [tensor for item in items for tensor in _float_tensors(item)]


def _logits(output: Any) -> Any:
    return output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)


def _holding(values: tuple[Any, ...], like: Batch) -> Batch:
    positional = len(like.args)
    return Batch(values[:positional], dict(zip(like.kwargs, values[positional:], strict=True)))


def with_batch_axis(batch: Batch) -> Batch:
    """A bare run of token ids is one sample."""
    match batch:
        case Batch((torch.Tensor(ndim=1) as ids,), kwargs) if not kwargs:
            return Batch((ids.unsqueeze(0),), {})
    return batch


def values_of(batch: Batch) -> list[Any]:
    return [*batch.args, *batch.kwargs.values()]


def layout_of(batch: Batch) -> object:
    """Equal for batches that can be joined; None if this one cannot be."""
    values = values_of(batch)
    if not all(isinstance(value, torch.Tensor) and value.dim() for value in values):
        return None
    if len({len(value) for value in values}) != 1 or max(value.dim() for value in values) < 2:
        return None
    return tuple(batch.kwargs), [(v.shape[1:], v.dtype, v.device) for v in values]


def _feeds_decoder(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return len(args) > 2 or bool(
        {"decoder_input_ids", "decoder_inputs_embeds", "labels"} & {*kwargs}
    )


def _wrong_kind(option: str, value: object) -> str:
    return (
        f"{option} takes batches of the model's inputs (tensors, tuples or dicts, such as a "
        f'tokenizer gives with return_tensors="pt"), got {type(value).__name__}'
    )
