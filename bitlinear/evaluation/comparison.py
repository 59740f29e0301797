"""Measuring several versions of one model under the same conditions."""

import gc
import math
import tempfile
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from bitlinear.benchmark.timing import processor_name
from bitlinear.checkpoints import load, open_checkpoint
from bitlinear.checkpoints.inputs import read_batches
from bitlinear.checkpoints.loading import load_as_stored
from bitlinear.checkpoints.readers.tokenizer import tokenizer_if_any
from bitlinear.checkpoints.storage.stored import dtype_name
from bitlinear.decoding import SlowGenerationWarning
from bitlinear.evaluation import gguf_baselines, inputs, latency
from bitlinear.evaluation.accuracy import Accuracy, Reference
from bitlinear.evaluation.baselines import DenseTwin, Int4Linear, int4_layers, unpack_layers
from bitlinear.evaluation.plan import Plan, Setting, scales_name
from bitlinear.evaluation.results import Comparison, LayerError, Result
from bitlinear.fitting import is_ternary, relative_error
from bitlinear.grouped import GroupedLinear
from bitlinear.int8 import Int8Tensor
from bitlinear.layer import BitLinear
from bitlinear.packed_module import PackedModule
from bitlinear.swap import convert, select_layers
from bitlinear.swap.calibrate.batches import Batch
from bitlinear.swap.calibrate.calibration import Calibration
from bitlinear.swap.calibrate.sampling import (
    CALIBRATION_WINDOWS,
    is_causal_language_model,
    own_text,
)
from bitlinear.swap.replace import standing_in
from bitlinear.swap.report import ReportWarning
from bitlinear.swap.roles import token_embeddings
from bitlinear.transforms import Hadamard


def compare(plan: Plan) -> Comparison:
    with tempfile.TemporaryDirectory(prefix="bitlinear-") as folder, torch.no_grad():
        return _Comparer(plan, Path(folder)).run()


class _Comparer:
    def __init__(self, plan: Plan, folder: Path) -> None:
        self.plan, self.device = plan, plan.device
        self.checkpoint = open_checkpoint(plan.source)
        self.packed_bytes = {source: open_checkpoint(source).nbytes for source in plan.packed}
        if self.checkpoint.layers and set(plan.settings) - {Setting()}:
            raise ValueError(f"{plan.source} is packed already, so there are no settings to try")
        # Most CPUs are very slow in 16 bits, which would flatter the packed model.
        on_cpu = self.device.type == "cpu"
        self.dtype = plan.dtype or (torch.float32 if on_cpu else self.checkpoint.dtype)
        self.model = load_as_stored(self.checkpoint, self.device, self.dtype)
        self.tokenizer = tokenizer_if_any(self.checkpoint.path)
        self.causal = is_causal_language_model(self.model)
        self.writes = self.causal and self.tokenizer is not None and plan.new_tokens > 0
        self.candidates = select_layers(self.model, plan.skip, plan.include).layers
        self.linears = select_layers(self.model).layers
        unpack_layers(self.model)
        self.batches, self.origin = self._test_batches()
        self.calibration = self._calibration()
        plan.announce("Measuring the original")
        self.reference = Reference(self.model, self.batches, folder)

    def run(self) -> Comparison:
        plan = self.plan
        results = [self._original()]
        is_ordinary = not self.checkpoint.layers and not all(
            is_ternary(candidate.weight) for candidate in self.candidates
        )
        if plan.int4 and is_ordinary:
            results.append(self._int4(None))
            if self.calibration is not None:
                results.append(self._int4(self.calibration))
            if find_spec("gguf"):
                results += map(self._gguf, gguf_baselines.FORMATS)
            else:
                formats = " and ".join(gguf_baselines.FORMATS)
                results[0].notes.append(f"to compare with {formats} too, pip install gguf")
        results += [self._stored(source, source) for source in plan.packed]
        for setting in dict.fromkeys(plan.settings):
            if self.checkpoint.layers:
                results.append(self._stored(plan.source, "packed"))
            else:
                results.append(self._converted(setting))
        prompt = plan.prompt if self.writes else None
        return Comparison(plan.source, self._conditions(), prompt, results)

    def _calibration(self) -> Calibration | None:
        """One for all settings, which then share its sensitivities."""
        if not any(setting.calibrated for setting in self.plan.settings):
            return None
        if (path := self.plan.calibration) is not None:
            batches = read_batches(path, self.model, self.tokenizer, CALIBRATION_WINDOWS)
        else:
            self.plan.announce("Sampling text to calibrate on")
            batches = own_text(self.model)
        return Calibration(self.model, self.candidates, batches, self.device)

    def _test_batches(self) -> tuple[list[Batch], str]:
        plan = self.plan
        if plan.data is None:
            if self.causal:
                plan.announce("Sampling text to test on")
            return inputs.default_batches(self.model, self.tokenizer, plan.windows)
        origin = str(plan.data)
        if plan.calibration is not None and plan.data.samefile(plan.calibration):
            origin += ", which is also the calibration data and flatters calibrated fits"
        return read_batches(plan.data, self.model, self.tokenizer, plan.windows), origin

    def _original(self) -> Result:
        stored_bits = 8 * self.checkpoint.dtype.itemsize
        notes = []
        if self.checkpoint.layers:
            notes.append(f"the source is ternary; here it is unpacked to {dtype_name(self.dtype)}")
        file_bytes = self._file_bytes(self.model)
        result = self._measure(
            self.model, "original", "original", stored_bits, file_bytes, self.reference.accuracy
        )
        return replace(result, notes=notes)

    def _int4(self, calibration: Calibration | None) -> Result:
        name = "int4" if calibration is None else "int4, calibrated"
        self.plan.announce(f"Fitting and measuring {name}")
        start = time.perf_counter()
        layers = int4_layers(self.candidates, calibration)
        seconds = time.perf_counter() - start
        weights = sum(math.prod(candidate.shape) for candidate in layers)
        bits = 8 * sum(layer.nbytes for layer in layers.values()) / weights
        with standing_in(self.model, layers):
            accuracy, sample = self.reference.measure(self.model), self._sample(self.model)
            result = Result(
                name,
                "int4",
                bits,
                self._file_bytes(self.model),
                _weight_bytes(self.model),
                accuracy,
                latency.Latency(),
                sample,
                seconds,
                [LayerError(c.name, "int4, groups of 64", x.error) for c, x in layers.items()],
            )
            try:
                for layer in layers.values():
                    layer.use_kernel()
            except RuntimeError as error:
                return replace(result, notes=[f"not timed, for want of torch's kernel: {error}"])
            return replace(result, latency=self._latency(self.model))

    def _gguf(self, format: str) -> Result:
        self.plan.announce(f"Rounding to and measuring {format}")
        has_tokens = bool(token_embeddings(self.model))
        selection = select_layers(self.model, self.plan.skip, self.plan.include, has_tokens)
        embeddings = selection.embeddings
        with gguf_baselines.rounded_to(format, self.candidates, embeddings) as rounded:
            accuracy, sample = self.reference.measure(self.model), self._sample(self.model)
        width = self.checkpoint.dtype.itemsize
        saved = {c: width * math.prod(c.shape) - each.nbytes for c, each in rounded.items()}
        weights = sum(math.prod(candidate.shape) for candidate in self.candidates)
        bits = 8 * (width - sum(saved.get(candidate, 0) for candidate in self.candidates) / weights)
        size = self._file_bytes(self.model) - sum(saved.values())
        errors = [
            LayerError(c.name, format, rounded[c].error) for c in self.candidates if c in saved
        ]
        untimed = latency.Latency()
        return Result(format, "gguf", bits, size, size, accuracy, untimed, sample, layers=errors)

    def _stored(self, source: str, name: str) -> Result:
        self.plan.announce(f"Measuring {name}")
        model = load(source, self.device, self.dtype)
        if type(model) is not type(self.model):
            raise ValueError(
                f"{source} is a {type(model).__name__}, "
                f"but {self.plan.source} is a {type(self.model).__name__}"
            )
        modules = dict(self.model.named_modules())
        originals = {name: getattr(module, "weight", None) for name, module in modules.items()}
        originals |= {candidate.name: candidate.weight for candidate in self.linears}
        layers = {n: m for n, m in model.named_modules() if isinstance(m, BitLinear)}
        errors = []
        for layer_name, layer in layers.items():
            weight = originals.get(layer_name)
            if weight is None or weight.shape != layer.packed.shape:
                raise ValueError(
                    f"{source} was not packed from {self.plan.source}, "
                    f"which has no {tuple(layer.packed.shape)} layer {layer_name}"
                )
            is_twin = isinstance(modules[layer_name], DenseTwin)  # whose weight is rotated already
            if isinstance(layer.input_transform, Hadamard) and not is_twin:
                weight = layer.input_transform(weight.float())
            error = relative_error(weight, layer.packed)
            errors.append(LayerError(layer_name, _format_name(layer), error))
        file_bytes = self.packed_bytes.get(source, self.checkpoint.nbytes)
        result = self._measure(model, name, "bitlinear", _bits(model), file_bytes)
        return replace(result, layers=errors)

    def _converted(self, setting: Setting) -> Result:
        self.plan.announce(f"Fitting and measuring {setting}")
        start = time.perf_counter()
        with _undoing_swaps(self.model):
            with warnings.catch_warnings(action="ignore", category=ReportWarning):
                report = convert(
                    self.model,
                    setting.bases,
                    setting.group_size,
                    setting.activations,
                    self.plan.skip,
                    include=self.plan.include,
                    calibration=self.calibration if setting.calibrated else None,
                    bits=setting.bits,
                    device=self.device,
                    rotate=setting.rotate,
                    embeddings=setting.embeddings,
                )
            seconds = time.perf_counter() - start
            errors = [
                LayerError(r.name, _format_name(self.model.get_submodule(r.name)), r.error)
                for r in report.converted
            ]
            bits, file_bytes = _bits(self.model), self._file_bytes(self.model)
            result = self._measure(self.model, str(setting), "bitlinear", bits, file_bytes)
        notes = report.warnings + result.notes
        return replace(result, fit_seconds=seconds, layers=errors, notes=notes)

    def _measure(
        self,
        model: nn.Module,
        name: str,
        kind: Literal["original", "bitlinear"],
        bits: float,
        file_bytes: int,
        accuracy: Accuracy | None = None,
    ) -> Result:
        accuracy = accuracy or self.reference.measure(model)
        broken = any(math.isnan(value) for value in vars(accuracy).values() if value is not None)
        timed, sample = latency.Latency(), None
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always", SlowGenerationWarning)
            if not broken:  # `generate` refuses such logits
                timed, sample = self._latency(model), self._sample(model)
        notes = ["its output holds NaN or Inf"] * broken + [str(each.message) for each in said]
        return Result(
            name,
            kind,
            bits,
            file_bytes,
            _weight_bytes(model),
            accuracy,
            timed,
            sample,
            notes=[*dict.fromkeys(notes)],
        )

    def _latency(self, model: nn.Module) -> latency.Latency:
        gc.collect()
        if self.causal:
            return latency.generation_latency(model, self.device)
        return latency.forward_latency(model, self.batches[0], self.device)

    def _sample(self, model: nn.Module) -> str | None:
        if not self.writes:
            return None
        prompt, tokens = self.plan.prompt, self.plan.new_tokens
        return latency.sample_output(model, self.tokenizer, prompt, tokens, self.device)

    def _file_bytes(self, model: nn.Module) -> int:
        """What its tensors would take on disk, with the floats in the source's dtype."""
        return _weight_bytes(model, self.checkpoint.dtype)

    def _conditions(self) -> dict[str, str]:
        if self.device.type == "cuda":
            machine = torch.cuda.get_device_name(self.device)
        elif self.device.type == "cpu":
            threads = torch.get_num_threads()
            machine = f"{processor_name()}, {threads} thread{'s' * (threads > 1)}"
        else:
            machine = str(self.device)
        conditions = {
            "machine": f"{machine}, {dtype_name(self.dtype)}, torch {torch.__version__}",
            "tested on": f"{_extent(self.batches)} from {self.origin}",
        }
        if self.calibration is not None:
            origin = self.plan.calibration or "the original's own text"
            conditions["calibrated on"] = f"{_extent(self.calibration.batches)} from {origin}"
        timed = f"one batch of {_extent(self.batches[:1])}"
        if self.causal:
            tokens = latency.context_length(self.model, latency.PREFILL_TOKENS)
            timed = f"a prefill of {tokens} tokens and decoding, one sequence, in transformers"
            timed += "; tokens/s of packed models by bitlinear.generate"
        return conditions | {"timed on": timed}


@contextmanager
def _undoing_swaps(model: nn.Module) -> Iterator[None]:
    """Packed experts change their module's class and parameters, and the rest its children."""
    before = [(m, type(m), dict(m._modules), dict(m._parameters)) for m in model.modules()]
    try:
        yield
    finally:
        for module, cls, children, parameters in before:
            module.__class__ = cls
            vars(module).update(_modules=children, _parameters=parameters)


def _weight_bytes(model: nn.Module, float_dtype: torch.dtype | None = None) -> int:
    """Parameters and packed layers; other buffers are small, or made anew on loading."""
    # A tied head has its embedding's tensors.
    packed = {m.codes: m.packed.nbytes for m in model.modules() if isinstance(m, PackedModule)}
    int4 = [m.nbytes for m in model.modules() if isinstance(m, Int4Linear)]
    floats = [p.numel() * (float_dtype or p.dtype).itemsize for p in model.parameters()]
    return sum(chain(packed.values(), int4, floats))


def _bits(model: nn.Module) -> float:
    """Over the ternary layers and experts."""
    layers = [m for m in model.modules() if isinstance(m, BitLinear | GroupedLinear)]
    packed = [layer.packed for layer in layers]
    return 8 * sum(p.nbytes for p in packed) / max(sum(p.shape.numel() for p in packed), 1)


def _format_name(layer: Any) -> str:
    packed = layer.packed
    if isinstance(packed, Int8Tensor):
        return "int8"
    return f"{packed.bases} base{'s' * (packed.bases > 1)}, {scales_name(packed.group_size)}"


def _extent(batches: Sequence[Batch]) -> str:
    firsts = [b.kwargs.get("input_ids", next(chain(b.args, b.kwargs.values()))) for b in batches]
    count = sum(len(first) for first in firsts)
    if "input_ids" in batches[0].kwargs:
        return f"{count} x {firsts[0].shape[1]} tokens"
    return f"{count} sample{'s' * (count > 1)}"
