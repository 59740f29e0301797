"""A trainable copy of a model beside a frozen one, with their optimisers."""

import copy
import math
import warnings
from collections import defaultdict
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
from bitlinear.training.latent import LatentLinear
from bitlinear.training.losses import Loss, agreement
from bitlinear.training.ranks import Ranks

# Against the latents' rate: of a scale's logarithm, and of a float tensor over its own size.
_SCALE_RATE, _FLOAT_RATE = 0.15, 0.25
_SMALLEST_SIZE = 0.02
_WARM_UP = 0.02
# Hidden states guide the student while its logits are still noise, and then only hold it back.
_GUIDED_SHARE = 0.4


class Student:
    def __init__(
        self,
        model: nn.Module,
        teacher: nn.Module,
        layers: list[Candidate],
        device: torch.device,
        learning_rate: float,
        guided: bool,
        calibration: list[Batch] | None,
        **options: Any,
    ) -> None:
        """The training starts from `convert`'s fit with `options`. `model` is left alone."""
        self.teacher, self.device, self.on_gpu = teacher, device, device.type == "cuda"
        self.model = _copy(model, device, torch.float32)
        with warnings.catch_warnings(action="ignore", category=ReportWarning):
            report = convert(self.model, calibration=calibration, device=device, **options)
        fitted, self.notes = {layer.name for layer in report.converted}, report.notes
        self.layers: dict[Candidate, LatentLinear] = {}
        for layer in layers:
            packed = self.model.get_submodule(layer.name)
            assert isinstance(packed, BitLinear) and layer.name in fitted
            self.layers[layer] = LatentLinear(packed, layer.weight)
            if calibration:
                self.layers[layer].keep_trits(packed.packed)
            replace_module(self.model, layer.names, self.layers[layer])
        self.model.requires_grad_(True)
        self.optimizers = self._optimizers(learning_rate)
        self._loss = Loss(compiled=False)
        self._guided = (
            guided
            and is_transformers_model(model)
            and "decoder_input_ids" not in signature(model.forward).parameters
        )

    def compile(self) -> None:
        """Blocks of one class share their code, unless they are given a KV cache: sample first."""
        self._loss = Loss(compiled=True)
        names = getattr(self.model, "_no_split_modules", None) or ()
        for module in (*self.teacher.modules(), *self.model.modules()):
            if type(module).__name__ in names:
                module.forward = torch.compile(module.forward)

    def step(self, batch: Batch, progress: float, ranks: Ranks) -> torch.Tensor:
        """One update, at `progress` from 0 to 1 through the schedule. Returns the loss."""
        guidance = max(1 - progress / _GUIDED_SHARE, 0) * self._guided
        if guidance:
            batch = Batch(batch.args, batch.kwargs | {"output_hidden_states": True})
        output, target, mask = self._run(batch)
        loss = self._loss.of_outputs(output, target, mask)
        guide = guidance * self._loss.of_hidden_states(output, target, mask) if guidance else 0
        del output, target
        (loss + guide).backward()

        parameters = [*self.model.parameters()]
        if ranks.count > 1:  # an expert that one rank's batch never reached has no gradient there
            for parameter in (each for each in parameters if each.grad is None):
                parameter.grad = torch.zeros_like(parameter)
        ranks.average([each.grad for each in parameters if each.grad is not None])
        nn.utils.clip_grad_norm_(parameters, 1.0)
        share = min(0.1 + progress / _WARM_UP, 1 - progress)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = share * group["peak_lr"]
            optimizer.step()
            optimizer.zero_grad()
        for layer in self.layers.values():
            layer.latents.detach().clamp_(-layer.limit, layer.limit)
        return loss.detach()

    def measure(self, batch: Batch) -> dict[str, float]:
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            return agreement(*self._run(batch))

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
            "optimizers": [optimizer.state_dict() for optimizer in self.optimizers],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, tensor in self.tensors().items():
            tensor.copy_(state["parameters"][name])
        for layer, dtype in zip(self.layers.values(), state["scale_dtypes"], strict=True):
            layer.scale_dtype = dtype
        for optimizer, saved in zip(self.optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)

    @torch.no_grad()
    def move_into(self, model: nn.Module) -> dict[Candidate, BitLinear]:
        """Give `model` the trained layers, and the float parameters that were trained with them."""
        packed = {
            candidate: layer.packed_layer(candidate.weight, candidate.module.bias)
            for candidate, layer in self.layers.items()
        }
        for candidate, layer in packed.items():
            replace_module(model, candidate.names, layer)
        for name, parameter in model.named_parameters():
            parameter.copy_(self.model.get_parameter(name))
        return packed

    def _run(self, batch: Batch) -> tuple[Any, Any, torch.Tensor | None]:
        with torch.no_grad():
            target = batch.run(self.teacher)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.on_gpu):
            output = batch.run(self.model)
        mask = batch.mask
        return output, target, None if mask is None else mask.to(self.device)

    def _optimizers(self, rate: float) -> list[torch.optim.Optimizer]:
        latents = [layer.latents for layer in self.layers.values()]
        gains = [layer.log_gains for layer in self.layers.values()]
        by_rate = defaultdict(list, {_SCALE_RATE * rate: [*gains]})
        known = {*latents, *gains}
        for parameter in (each for each in self.model.parameters() if each not in known):
            size = max(float(parameter.detach().square().mean().sqrt()), _SMALLEST_SIZE)
            by_rate[_FLOAT_RATE * rate * 2 ** round(math.log2(size))].append(parameter)
        groups = [{"params": members, "peak_lr": peak} for peak, members in by_rate.items()]
        matrices = [{"params": latents, "peak_lr": rate}]
        # Muon learns more from a token, but works in bfloat16, which most CPUs are very slow at.
        if not self.on_gpu:
            return [torch.optim.Adam(groups + matrices, betas=(0.9, 0.95), fused=True)]
        return [
            torch.optim.Adam(groups, betas=(0.9, 0.95), fused=True),
            torch.optim.Muon(matrices, weight_decay=0, adjust_lr_fn="match_rms_adamw"),
        ]


def teacher_of(model: nn.Module, device: torch.device) -> Any:
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    return _copy(model, device, dtype).requires_grad_(False)


def _copy(model: nn.Module, device: torch.device, dtype: torch.dtype) -> Any:
    """Buffers keep their dtype: RoPE's frequencies need theirs."""
    twin = copy.deepcopy(model).to(device).eval()
    for parameter in twin.parameters():
        parameter.data = parameter.data.to(dtype)
    return twin
