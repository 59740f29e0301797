"""Training from CUDA graphs, against the same steps without them."""

import pytest
import torch

from bitlinear.swap import Recipe
from bitlinear.swap.calibrate.batches import Batch
from bitlinear.training.method import choose_method
from bitlinear.training.ranks import Ranks
from bitlinear.training.student import Student, teacher_of

tiny_models = pytest.importorskip("tiny_models")

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:.*ruin")]

GPU = torch.device("cuda", 0)


def losses_and_notes(model, batches, captured):
    layers = Recipe(1, 64).select(model).layers
    options = {"bases": 1, "group_size": 64, "rotate": True}
    method = choose_method(model.can_generate(), on_gpu=True, calibrated=False)
    student = Student(model, teacher_of(model, GPU), layers, GPU, method, None, **options)
    if method.centred:
        student.centre(batches[:2])
    if captured:
        student.capture()
    steps = enumerate(batches)
    losses = [float(student.step(batch, step / len(batches), Ranks(GPU))) for step, batch in steps]
    return losses, student.notes


def random_batch(length, padded):
    inputs = {"input_ids": torch.randint(3, 256, (8, length))}
    if padded:
        inputs["attention_mask"] = (torch.arange(length) < torch.randint(2, length, (8, 1))).long()
    return Batch((), inputs)


@pytest.mark.parametrize("family", ["llama", "gpt2", "bert"])
def test_replayed_steps_equal_eager_ones(family, monkeypatch):
    model = tiny_models.tiny_model(family)
    kinds = [(16, False), (24, False), (16, True)]
    batches = [random_batch(*kind) for _ in range(7) for kind in kinds]
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda self: replays.append(replay(self)))
    (wanted, _), (got, notes) = (losses_and_notes(model, batches, each) for each in (False, True))
    assert got == pytest.approx(wanted, rel=0.02)
    graphs = len(kinds) * (2 if model.can_generate() else 1)  # with the guide and without
    assert not notes and len(replays) == len(batches) - graphs


def test_a_model_that_waits_for_the_gpu_trains_without_graphs_and_says_so():
    model = tiny_models.tiny_model("llama")
    model.model.norm.register_forward_pre_hook(lambda _, args: bool(args[0].any()) and None)
    batches = [random_batch(16, False) for _ in range(6)]
    (wanted, _), (got, notes) = (losses_and_notes(model, batches, each) for each in (False, True))
    assert got == pytest.approx(wanted, rel=0.02)
    assert len(notes) == 1 and "without CUDA graphs" in notes[0]
