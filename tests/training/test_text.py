"""The text that a student gets: sampled by its teacher, or cut from the user's."""

import random
from types import SimpleNamespace

import pytest
import torch

from bitlinear.backends import cpu
from bitlinear.backends.decoder import Unsupported
from bitlinear.backends.torch_decoder import TorchOps
from bitlinear.decoding.float_sampler import FloatSampler
from bitlinear.swap.calibrate.batches import Batch
from bitlinear.training import own_text
from bitlinear.training.encoder_text import RunningText

tiny_models = pytest.importorskip("tiny_models")

FIRST, LAST = 1, 2


@torch.no_grad()
def test_the_fused_decoder_samples_a_float_models_distribution(device, monkeypatch):
    monkeypatch.setattr(cpu, "decoder_ops", TorchOps)
    model = tiny_models.tiny_model("llama")
    for parameter in model.model.layers.parameters():
        parameter.normal_(std=0.3)
    model.lm_head.weight.normal_(std=0.2)
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    starts = torch.randint(model.config.vocab_size, (300, 1))
    sampler = FloatSampler(model.to(device, dtype), len(starts), 24)
    ids = sampler(starts, seed=1)
    assert ids.shape == (300, 24) and torch.equal(ids[:, :1], starts)
    assert torch.equal(ids, sampler(starts, seed=1)) and not torch.equal(ids, sampler(starts, 2))
    # Only for samples of the model itself is the mean surprise its entropy.
    log_p = model.to("cpu", torch.float64)(ids).logits[:, :-1].log_softmax(-1)
    excess = log_p.gather(2, ids[:, 1:, None])[..., 0] - (log_p.exp() * log_p).sum(-1)
    assert excess.mean().abs() < 4 * excess.std() / excess.numel() ** 0.5


def test_a_gpu_that_samples_without_the_fused_decoder_says_why(monkeypatch):
    def refuses(*args):
        raise Unsupported("its attention has sinks")

    monkeypatch.setattr(own_text, "FloatSampler", refuses)
    monkeypatch.setattr(own_text, "sample_tokens", lambda *args: torch.zeros(2, 8))
    teacher, notes = SimpleNamespace(device=torch.device("cuda")), []
    next(own_text._rounds(teacher, 2, 8, random.Random(0), notes))
    assert notes == ["transformers' slower loop sampled the text: its attention has sinks"]


def padded_texts(lengths, left=False):
    """Their inner tokens count up from 3, across the texts."""
    tokens = iter(range(3, 10_000))
    rows = [torch.tensor([FIRST, *(next(tokens) for _ in range(n)), LAST]) for n in lengths]
    ids = torch.nn.utils.rnn.pad_sequence(rows, True, padding_side="left" if left else "right")
    return Batch((), {"input_ids": ids, "attention_mask": (ids > 0).long()})


@pytest.mark.parametrize("left", [False, True])
def test_cuts_are_runs_of_the_text_between_its_special_tokens(left):
    text = RunningText.of([padded_texts([5, 40, 1, 20], left)])
    assert text.lengths == [16, 32]
    ids = text.cut(500, 32, random.Random(0)).kwargs["input_ids"]
    assert (ids[:, 0] == FIRST).all() and (ids[:, -1] == LAST).all()
    assert (ids[:, 1:-1].diff() == 1).all()
    assert set(ids[:, 1:-1].flatten().tolist()) == set(range(3, 3 + 66))


@pytest.mark.parametrize("name", ["token_type_ids", "position_ids", "input_ids"])
def test_samples_that_are_not_plain_texts_stay_whole(name):
    batch = padded_texts([30, 30])
    batch.kwargs[name] = torch.arange(64).view(2, 32)
    assert RunningText.of([batch]) is None
