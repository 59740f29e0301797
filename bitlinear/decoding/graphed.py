"""For a model without a fused decoder: a static cache, and transformers' own step captured."""

import inspect
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from bitlinear.backends.decoder import DecoderOps, Sequences, Unsupported
from bitlinear.decoding.request import Request

_LEAST_CAPACITY = 256
_TRIAL_MASK = (0, 1, 1, 1, 1, 1)  # a padded prompt, then the steps
_TRIAL_STEPS = 3
_MOST_TRIAL_ERROR = 0.1  # relative: above the noise of 16 bits, below that of a wrong mask
_CACHES = ("cache", "past_key_values", "cache_params")  # its name differs between versions


class GraphedModel:
    """Implements `loop.Stepper`. Prompts are padded on the left, and run as plain torch."""

    def __init__(self, reference: "weakref.ref[Any]", ops: DecoderOps, batch: int) -> None:
        self.model, self.ops, self.batch = reference, ops, batch
        model: Any = reference()
        self.parameters = inspect.signature(model.forward).parameters.keys()
        if model.config.is_encoder_decoder or not self.parameters & set(_CACHES):
            raise Unsupported("it takes no static cache")
        if not model._can_compile_fullgraph or not model._supports_default_dynamic_cache():
            raise Unsupported("transformers does not run it with a static cache")
        if model.config._attn_implementation not in ("sdpa", "eager"):
            raise Unsupported(f"its attention is {model.config._attn_implementation}")
        if len({tensor.device for tensor in (*model.parameters(), *model.buffers())}) > 1:
            raise Unsupported("the model is spread over several devices")
        tokens = torch.zeros(batch, dtype=torch.int64, device=model.device)
        self.sequences = Sequences(tokens, tokens.clone())
        self.capacity = self.length = 0
        self.sampler: Any = None

    def reserve(self, positions: int, most: int = 0) -> None:
        """A step attends over the whole capacity, so that shrinks too between requests."""
        capacity = max(1 << (positions - 1).bit_length(), _LEAST_CAPACITY) if positions else 0
        if capacity <= self.capacity <= 2 * capacity:
            return
        running = self.length and self.capacity < capacity  # then the tokens are read again
        earlier = (self.ids[:, : self.length], self.mask[:, : self.length]) if running else None
        self.capacity = self.length = 0
        self.cache: Any = None
        self.replay: Callable[[], torch.Tensor] | None = None
        if not capacity:
            return
        sequences = self.sequences
        saved = sequences.tokens.clone(), sequences.positions.clone()
        try:
            self._capture(capacity)
        except (Unsupported, torch.OutOfMemoryError):
            raise
        except Exception as error:  # whatever a model makes of inputs that it does not expect
            raise Unsupported(f"{type(error).__name__}: {error}".splitlines()[0]) from error
        self.capacity, self.length = capacity, 0
        if earlier:
            self._prefill(*earlier)
        sequences.tokens.copy_(saved[0]), sequences.positions.copy_(saved[1])

    def stepper(self, key: tuple[bool, Hashable], position: int) -> Callable[[], Any]:
        return (lambda: self.sample(self._step())) if key[0] else self._step

    def tries_step(self, key: tuple[bool, Hashable]) -> bool:
        return False

    def read(self, request: Request) -> torch.Tensor:
        spare = (0, 0, 0, self.batch - len(request.input_ids))
        prompts, mask = request.aligned("left")
        device = self.ids.device
        return self._prefill(
            F.pad(prompts, spare).to(device), F.pad(mask, spare, value=1).to(device)
        )

    def sample(self, state: torch.Tensor) -> None:
        self.sampler.choose(state)

    def logits(self, state: torch.Tensor) -> torch.Tensor:
        return state

    def finish(self, request: Request, new: torch.Tensor) -> None:
        self.length = 0

    def _step(self) -> torch.Tensor:
        self.ids[:, self.length] = self.sequences.tokens
        self.length += 1
        assert self.replay is not None
        return self.replay()

    def _prefill(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        self.length = ids.shape[1]
        self.ids[:, : self.length] = ids
        # The causal mask hides the positions that are still to come.
        self.mask.fill_(1)[:, : self.length] = mask
        positions = _positions(mask)
        self.sequences.positions.copy_(positions[:, -1])
        self.cache.reset()
        return self._forward(ids.clamp(min=0), self.mask[:, : self.length], positions)

    def _forward(
        self, ids: torch.Tensor, mask: torch.Tensor, positions: torch.Tensor, cached: bool = True
    ) -> torch.Tensor:
        inputs = {"attention_mask": mask, "position_ids": positions, "logits_to_keep": 1}
        if cached:
            inputs[next(name for name in _CACHES if name in self.parameters)] = self.cache
        inputs = {name: value for name, value in inputs.items() if name in self.parameters}
        model: Any = self.model()
        with _ScalarsOnDevice():
            logits: torch.Tensor = model(ids, use_cache=cached, return_dict=True, **inputs).logits
        return logits[:, -1].contiguous()

    def _forward_step(self) -> torch.Tensor:
        tokens, positions = self.sequences.tokens.clamp(min=0), self.sequences.positions
        return self._forward(tokens[:, None], self.mask, positions[:, None].clone())

    def _capture(self, capacity: int) -> None:
        self.cache = _static_cache(self.model(), capacity)
        self.ids = self.sequences.tokens.new_zeros(self.batch, capacity)
        self.mask = torch.ones_like(self.ids)
        expected = self._trial(self._forward_step)
        with _NeverWaiting():  # a capture that fails can leave the device's state unusable
            self._forward_step()
        whole = self._forward(*self._trial_inputs(), cached=False).float()
        if (expected[-1] - whole).norm() > _MOST_TRIAL_ERROR * whole.norm():
            raise Unsupported("it computes something else with a static cache")
        this = weakref.proxy(self)
        replay = self.ops.capture(lambda: this._forward_step())
        # A graph replays none of the step's Python, such as a count that is kept in an int.
        if not torch.allclose(self._trial(replay), expected, 1e-2, 1e-2, equal_nan=True):
            raise Unsupported("it keeps state outside its tensors")
        self.replay = replay
        self.sampler = self.sampler or self.ops.sampler(self.sequences, expected.shape[-1])

    def _trial(self, step: Callable[[], torch.Tensor]) -> torch.Tensor:
        ids, mask, _ = self._trial_inputs()
        self._prefill(ids[:, :-_TRIAL_STEPS], mask[:, :-_TRIAL_STEPS])
        logits = []
        for tokens in ids[:, -_TRIAL_STEPS:].T:
            self.sequences.tokens.copy_(tokens), self.sequences.positions.add_(1)
            logits.append(step().to(torch.float32, copy=True))
        return torch.stack(logits)

    def _trial_inputs(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        mask = self.ids.new_tensor(_TRIAL_MASK).repeat(self.batch, 1)
        return mask.cumsum(dim=1), mask, _positions(mask)


def _positions(mask: torch.Tensor) -> torch.Tensor:
    return (mask.cumsum(dim=1) - 1).clamp(min=0)


def _static_cache(model: Any, capacity: int) -> Any:
    from transformers.cache_utils import StaticCache, StaticLayer

    cache = StaticCache(model.config, capacity)
    for index, layer in enumerate(cache.layers):
        # A sliding layer counts its tokens in Python. With a full one the mask makes the window.
        if type(layer).__name__ == "StaticSlidingWindowLayer":
            cache.layers[index] = StaticLayer(capacity)
        elif getattr(layer, "is_sliding", False) or "Compressed" in type(layer).__name__:
            raise Unsupported(f"its cache has a {type(layer).__name__}")
    return cache


class _ScalarsOnDevice(TorchFunctionMode):
    """`torch.tensor(0.0, device=...)` is a copy from the host, which a graph cannot hold."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.tensor and args and isinstance(args[0], int | float):
            return torch.full((), *args, **kwargs or {})
        return func(*args, **kwargs or {})


class _NeverWaiting(TorchDispatchMode):
    """Refuses the operations that make the host wait for the device."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        aten = torch.ops.aten
        if func in (aten.index.Tensor, aten.index_put.default, aten.index_put_.default):
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        elif func is aten.lift_fresh.default:
            waits = args[0].dim() > 0 or not args[0].is_cpu
        else:
            waits = bool(
                {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*func.tags}
            )
        result = None if waits else func(*args, **kwargs or {})
        if func is aten._to_copy.default or func is aten.copy_.default:
            waits = result.device != args[func is aten.copy_.default].device  # type: ignore[union-attr]
        if waits:
            raise Unsupported(f"it waits for the device in {func}")
        return result
