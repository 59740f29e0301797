"""A trainable copy of a model beside a frozen one."""

import copy
import warnings
from contextlib import nullcontext
from functools import partial
from inspect import signature
from typing import Any

import torch
from torch import nn

from bitlinear.layer import BitLinear
from bitlinear.swap import Candidate, convert
from bitlinear.swap.calibrate.batches import Batch
from bitlinear.swap.replace import replace_module
from bitlinear.swap.report import ReportWarning
from bitlinear.swap.roles import is_transformers_model
from bitlinear.training.capturing import CapturedPasses
from bitlinear.training.centring import mean_inputs
from bitlinear.training.latent import LatentLinear
from bitlinear.training.losses import Loss, agreement
from bitlinear.training.method import Method
from bitlinear.training.precision import mixed_precision
from bitlinear.training.ranks import Ranks
from bitlinear.training.updates import Updates


class Student:
    def __init__(
        self,
        model: nn.Module,
        teacher: nn.Module,
        layers: list[Candidate],
        device: torch.device,
        method: Method,
        calibration: list[Batch] | None,
        **options: Any,
    ) -> None:
        """The training starts from `convert`'s fit with `options`. `model` is left alone."""
        self.teacher, self.device, self.on_gpu = teacher, device, device.type == "cuda"
        self.model = _copy(model, device, torch.float32)
        with warnings.catch_warnings(action="ignore", category=ReportWarning):
            report = convert(self.model, calibration=calibration, device=device, **options)
        fitted, self.notes = {layer.name for layer in report.converted}, report.notes
        self._softness, self._guidance = (torch.zeros((), device=device) for _ in range(2))
        self.layers: dict[Candidate, LatentLinear] = {}
        for layer in layers:
            packed = self.model.get_submodule(layer.name)
            assert isinstance(packed, BitLinear) and layer.name in fitted
            self.layers[layer] = LatentLinear(packed, layer.weight, self._softness)
            if calibration:
                self.layers[layer].keep_trits(packed.packed)
            replace_module(self.model, layer.names, self.layers[layer])
        self.model.requires_grad_(True)
        self.updates = Updates(self.model, [*self.layers.values()], method)
        self._loss, self._method = Loss(compiled=False), method
        self._captured: CapturedPasses | None = None
        self._has_hidden_states = (
            is_transformers_model(model)
            and "decoder_input_ids" not in signature(model.forward).parameters
        )

    def centre(self, batches: list[Batch]) -> None:
        for layer, mean in mean_inputs(self.teacher, [*self.layers], batches).items():
            self.layers[layer].centre_on(mean, layer.weight)

    def compile(self) -> None:
        """Blocks of one class share their code, unless they are given a KV cache: sample first."""
        self._loss = Loss(compiled=True)
        for block in self._blocks():
            block.forward = torch.compile(block.forward)

    def capture(self) -> None:
        """Replay the passes from CUDA graphs. Comes after `compile`."""
        if blocks := self._blocks():
            self._captured = CapturedPasses(blocks, self.device, self.notes)

    def step(self, batch: Batch, progress: float, ranks: Ranks) -> torch.Tensor:
        """One update, at `progress` from 0 to 1 through the schedule. Returns the loss."""
        stage = self._method.at(progress)
        self._guidance.fill_(stage.guidance), self._softness.fill_(stage.softness)
        guided = self._has_hidden_states and stage.guidance > 0
        passes = partial(self._passes, guided)
        if self._captured is None:
            loss = passes(batch, batch.mask)
        else:
            loss = self._captured.run(passes, batch, guided)
        ranks.average(self.updates.gradients)
        self.updates.apply(stage)
        return loss

    def measure(self, batch: Batch) -> dict[str, float]:
        """Of the model as it would be packed now."""
        self._softness.zero_()
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            return agreement(*self._run(batch, batch.mask, exact=not self.on_gpu))

    def tensors(self) -> dict[str, torch.Tensor]:
        """All that the first fit and the training decide."""
        tensors = {name: each.detach() for name, each in self.model.named_parameters()}
        for candidate, layer in self.layers.items():
            tensors |= dict(layer.named_buffers(candidate.name, recurse=False))
        return tensors

    def state_dict(self) -> dict[str, Any]:
        return {
            "parameters": self.tensors(),
            "scale_dtypes": [layer.scale_dtype for layer in self.layers.values()],
            "optimizers": self.updates.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, tensor in self.tensors().items():
            tensor.copy_(state["parameters"][name])
        for layer, dtype in zip(self.layers.values(), state["scale_dtypes"], strict=True):
            layer.scale_dtype = dtype
        self.updates.load_state_dict(state["optimizers"])

    @torch.no_grad()
    def move_into(self, model: nn.Module) -> dict[Candidate, BitLinear]:
        """Give `model` the trained layers, and the float parameters that were trained with them."""
        trained: dict[str, Any] = dict(self.model.named_parameters(remove_duplicate=False))
        # A centred bias needs its layer's rotation, which packing takes to the model's device.
        for candidate, latent in self.layers.items():
            trained |= dict.fromkeys((f"{name}.bias" for name in candidate.names), latent.bias)
        packed = {
            candidate: layer.packed_layer(candidate.weight, candidate.module.bias)
            for candidate, layer in self.layers.items()
        }
        for candidate, layer in packed.items():
            replace_module(model, candidate.names, layer)
        for name, parameter in model.named_parameters():
            parameter.copy_(trained[name])
        return packed

    def _passes(self, guided: bool, batch: Batch, mask: torch.Tensor | None) -> torch.Tensor:
        if guided:
            batch = Batch(batch.args, batch.kwargs | {"output_hidden_states": True})
        output, target, mask = self._run(batch, mask, exact=False)
        loss = self._loss.of_outputs(output, target, mask)
        guide = self._guidance * self._loss.of_hidden_states(output, target, mask) if guided else 0
        del output, target
        (loss + guide).backward()
        return loss.detach()

    def _run(
        self, batch: Batch, mask: torch.Tensor | None, exact: bool
    ) -> tuple[Any, Any, torch.Tensor | None]:
        precision = nullcontext if exact else partial(mixed_precision, self.device)
        # A GPU's teacher is in bfloat16 as it is.
        with torch.no_grad(), nullcontext() if self.on_gpu else precision():
            target = batch.run(self.teacher)
        with precision():
            output = batch.run(self.model)
        return output, target, None if mask is None else mask.to(self.device)

    def _blocks(self) -> list[nn.Module]:
        names = getattr(self.model, "_no_split_modules", None) or ()
        modules = (*self.teacher.modules(), *self.model.modules())
        return [module for module in modules if type(module).__name__ in names]


def teacher_of(model: nn.Module, device: torch.device) -> Any:
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    return _copy(model, device, dtype).requires_grad_(False)


def _copy(model: nn.Module, device: torch.device, dtype: torch.dtype) -> Any:
    """Buffers keep their dtype: RoPE's frequencies need theirs."""
    twin = copy.deepcopy(model).to(device).eval()
    for parameter in twin.parameters():
        parameter.data = parameter.data.to(dtype)
    return twin
