"""distill(): check the request, gather samples, train, and put the result in the model."""

import math
import os
import time
from collections.abc import Iterable
from dataclasses import replace
from numbers import Integral, Real
from typing import Any

import torch
from torch import nn
from torch.utils._triton import has_triton

from bitlinear.checkpoints.loading import Device, usable_device
from bitlinear.fitting import relative_error
from bitlinear.layer import BitLinear
from bitlinear.packed_module import PackedModule
from bitlinear.packing import GroupSize
from bitlinear.swap import Candidate, LayerReport, Recipe, convert
from bitlinear.swap.calibrate.batches import Batch, as_batches
from bitlinear.swap.calibrate.sampling import WINDOW, context_length, is_causal_language_model
from bitlinear.swap.recipe import Embeddings
from bitlinear.swap.roles import is_transformers_model, unwrapped
from bitlinear.training.data import Samples
from bitlinear.training.loop import Progress, Training
from bitlinear.training.memory import plan_memory
from bitlinear.training.method import choose_method
from bitlinear.training.own_text import own_text
from bitlinear.training.ranks import Ranks
from bitlinear.training.report import DistillReport
from bitlinear.training.resuming import StateFile, fingerprint
from bitlinear.training.student import Student, teacher_of

_SAMPLING_SHARE = 0.15
_CENTRING_BATCHES = 8
# A GPU needs this many to outweigh the update of the weights. A CPU gains more from many steps.
_BATCH_TOKENS = {"cuda": 16384, "cpu": 1024}
_MOST_BATCH_TOKENS = {"cuda": 16384, "cpu": 4096}
_MOST_SAMPLED_ROWS = {"cuda": 4096, "cpu": 32}
# Compiling takes about half a minute.
_FEWEST_COMPILED_MINUTES = 2


def distill(
    model: nn.Module,
    data: Any = None,
    bases: int = 1,
    minutes: float = 5,
    *,
    group_size: GroupSize = 64,
    rotate: bool = True,
    skip: str | Iterable[str] = (),
    embeddings: Embeddings | None = None,
    calibrate: bool = False,
    steps: int | None = None,
    learning_rate: float | None = None,
    seed: int = 0,
    resume: str | os.PathLike[str] | None = None,
    device: Device | None = None,
    progress: bool = True,
) -> DistillReport:
    """Pack a float model in place, training it to give the outputs that it gave before.

    If this raises, nothing has changed.

    data: batches of the model's inputs, as `convert` takes for calibration. Without any, a causal
        language model samples text for itself.
    minutes: until the training ends, sampling and compiling included.
    calibrate: start from a calibrated fit, which a short training cannot make up for. It takes
        its time out of `minutes`, and is never cut short.
    steps: fit the schedule to this many steps and not to the time, so that a run repeats.
    resume: a file that keeps the state of the training. The same call goes on from it.
    device: where to train; the model stays where it is. By default the GPU if there is one.
    """
    start = time.monotonic()
    _check_options(bases, minutes, group_size, steps, learning_rate)
    batches = [] if data is None else as_batches(data, "data")
    model = unwrapped(model)
    _check_model(model, batches)
    recipe = Recipe(bases, group_size, skip=skip, rotate=rotate, embeddings=embeddings)
    selection, skip = recipe.select(model), recipe.skip
    layers = [layer for layer in selection.layers if layer.kind in ("linear", "conv1d")]
    if not layers:
        raise ValueError(f"{type(model).__name__} has no float linear layer to distill")
    place = _training_device(model, device)
    ranks = Ranks(place)
    shown = progress and ranks.index == 0
    samples = _given_samples(model, batches, seed) if batches else None
    longest = samples.longest if samples else context_length(model, WINDOW)
    compiled = place.type == "cuda" and minutes >= _FEWEST_COMPILED_MINUTES and has_triton()
    room = plan_memory(model, layers, place, longest, ranks, compiled)
    method = choose_method(_generates(model), place.type == "cuda", calibrate)
    method = replace(method, rate=learning_rate or method.rate)

    options = {"bases": bases, "group_size": group_size, "rotate": rotate, "skip": skip}
    state_file, state = None, None
    if resume is not None:
        settings = options | {"method": method, "seed": seed, "device": place.type}
        settings["calibrate"] = calibrate
        state_file = StateFile(resume, fingerprint(model, batches, settings))
        state = state_file.read()

    with torch.inference_mode(False), torch.enable_grad():
        teacher, done, text = teacher_of(model, place), Progress(), []
        notes: list[str] = []
        if state is not None:
            done, text = Progress(**state["done"]), state["text"]
        elif samples is None:
            rows = min(_MOST_SAMPLED_ROWS[place.type], max(room.sampled_tokens // longest, 1))
            seconds = 0.0 if steps else _SAMPLING_SHARE * 60 * minutes
            text = own_text(teacher, seconds, rows, seed, ranks, shown, notes)
        samples = samples or Samples([Batch((), {"input_ids": ids}) for ids in text], True, seed)
        calibration = samples.for_calibration() if calibrate and state is None else None
        options["progress"] = shown and calibration is not None
        student = Student(model, teacher, layers, place, method, calibration, **options)
        if method.centred:
            student.centre(samples.for_calibration()[:_CENTRING_BATCHES])
        if state is not None:
            student.load_state_dict(state["student"])
        elif calibrate or method.centred:  # whose sums need not round alike on every rank
            ranks.copy_from_first(student.tensors().values())
        del state
        if compiled:
            student.compile()
        # A graph keeps its activations beside those of the passes that run without one.
        if place.type == "cuda" and room.tokens >= 2 * _BATCH_TOKENS["cuda"]:
            student.capture()
        gpus = ranks.count if place.type == "cuda" else 1
        most = min(_MOST_BATCH_TOKENS[place.type] * gpus, room.tokens * ranks.count)
        Training(
            student,
            samples,
            ranks,
            (_BATCH_TOKENS[place.type] * gpus, most),
            60 * minutes,
            steps,
            start - done.seconds,
            done,
            state_file,
            {"text": text},
        ).run(shown)

    reports = [_layer_report(*pair) for pair in student.move_into(model).items()]
    tables = convert(model, skip=skip, embeddings=embeddings).embeddings if embeddings else []
    report = DistillReport.of(model, reports, selection.skipped, notes + student.notes, tables)
    return replace(report, history=done.history, held_out=samples.held_out)


def _layer_report(candidate: Candidate, layer: BitLinear) -> LayerReport:
    weight = candidate.weight.detach()
    if layer.input_transform is not None:
        weight = layer.input_transform(weight.float())
    return LayerReport.of(
        candidate.name, layer.packed, "float", relative_error(weight, layer.packed)
    )


def _generates(model: Any) -> bool:
    return is_transformers_model(model) and model.can_generate()


def _given_samples(model: Any, batches: list[Batch], seed: int) -> Samples:
    if not is_transformers_model(model):
        return Samples(batches, False, seed)
    is_text_encoder = model.main_input_name == "input_ids" and not model.can_generate()
    vocabulary = getattr(model.config, "vocab_size", 0) if is_text_encoder else 0
    return Samples(batches, True, seed, vocabulary)


def _check_options(
    bases: int, minutes: float, group_size: GroupSize, steps: int | None, rate: float | None
) -> None:
    if bases not in (1, 2):
        raise ValueError(
            f"distill trains 1 or 2 bases, got {bases!r}: with more, calibration is as good"
        )
    for name, value in (("minutes", minutes), ("learning_rate", 1 if rate is None else rate)):
        if not (isinstance(value, Real) and 0 < value < math.inf):
            raise ValueError(f"{name} must be a positive number, got {value!r}")
    if steps is not None and not (isinstance(steps, Integral) and steps > 0):
        raise ValueError(f"steps must be a positive whole number, got {steps!r}")
    if group_size == "matrix":
        raise ValueError('distill learns a scale for each group or "row", not for the "matrix"')


def _check_model(model: nn.Module, batches: list[Batch]) -> None:
    if any(isinstance(module, PackedModule) for module in model.modules()):
        raise ValueError("the model is packed already: distill needs the float one as its teacher")
    if any(parameter.is_meta for parameter in model.parameters()):
        raise ValueError("distill needs all the weights in memory, not offloaded")
    if not batches and not is_causal_language_model(model):
        raise ValueError(
            f"distill needs data: {type(model).__name__} is not a transformers causal language "
            "model, so it cannot sample its own"
        )


def _training_device(model: nn.Module, device: Device | None) -> torch.device:
    home = next(model.parameters()).device
    if device is None:
        device = home if home.type == "cuda" else "cuda" if torch.cuda.is_available() else "cpu"
    if torch.device(device) == torch.device("cuda") and "LOCAL_RANK" in os.environ:
        device = f"cuda:{os.environ['LOCAL_RANK']}"
    place = usable_device(device)
    if place.type not in _BATCH_TOKENS:
        raise ValueError(f"distill trains on a cpu or cuda device, got {place}")
    return place
