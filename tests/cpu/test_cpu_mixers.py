"""Attention, the delta rule and sampling, against the plain torch reference."""

import pytest
import torch
from reference import relative_error

from bitlinear.backends import cpu
from bitlinear.backends.decoder import Attention, Chunk, DeltaNet, Norm, Rope, Sampling, Sequences
from bitlinear.backends.torch_decoder import TorchOps

pytest.importorskip("numba")

CPU, VOCABULARY = torch.device("cpu"), 203


def both_ops():
    return cpu.decoder_ops(CPU, torch.float32, ()), TorchOps(CPU, torch.float32)


def new_sequences(batch):
    return Sequences(*torch.zeros(2, batch, dtype=torch.int64))


def attention():
    def table(positions):
        angles = torch.arange(positions)[:, None] * torch.linspace(0.01, 1, 10)
        return torch.cat([angles.cos(), angles.sin()], dim=1)

    norms = (Norm(torch.rand(72) + 1, 1e-3), Norm(torch.rand(72), 1e-3, offset=1.0))
    return Attention(6, 2, 72, 0.2, Rope(20, table), norms, gated=True), (2 * 6 * 72, 144, 144)


def delta_rule():
    conv, dt_bias = torch.randn(2 * 2 * 24 + 4 * 72, 4).bfloat16(), torch.tensor([-9.0, -1, 1, 25])
    spec = DeltaNet(2, 4, 24, 72, conv, torch.randn(4) - 2, dt_bias, Norm(torch.rand(72), 1e-5))
    return spec, (len(conv), 4 * 72, 4, 4)


@pytest.mark.parametrize("make", [attention, delta_rule])
def test_unequal_prompts_in_chunks_then_steps_as_the_room_grows(isa, make):
    (spec, widths), sequences = make(), new_sequences(2)
    mixers = [ops.mixers([spec], sequences)[0] for ops in both_ops()]
    chunks = [(0, [9, 9], 64), (0, [60, 31], 64), (60, [7, 0], 128)]  # the second begins anew
    for start, lengths, capacity in chunks:
        chunk = Chunk(torch.tensor([start, start]), torch.tensor(lengths))
        inputs = [torch.randn(2 * lengths[0], width) for width in widths]
        real = (torch.arange(lengths[0]) < chunk.lengths[:, None]).flatten()
        for mixer in mixers:
            mixer.reserve(capacity)
        ours, theirs = (mixer.prefill(inputs, chunk)[real] for mixer in mixers)
        assert relative_error(ours, theirs) < 1e-5
    for step in range(3):
        sequences.positions.copy_(torch.tensor([67, 31]) + step)
        inputs = [torch.randn(2, width) for width in widths]
        assert relative_error(*(mixer.step(inputs) for mixer in mixers)) < 1e-5


def samplers(sampling, prompts, new_tokens=1):
    both = [ops.sampler(new_sequences(len(prompts)), VOCABULARY) for ops in both_ops()]
    for sampler in both:
        sampler.start(sampling, prompts, new_tokens)
    return both


def chosen(sampler, logits):
    sampler.choose(logits)
    return sampler.fetch()()


@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(0.7),
        Sampling(1.5, top_k=5),
        Sampling(2.0, top_k=10**6, top_p=0.6),
        Sampling(1.0, min_p=0.2),
        Sampling(0.9, 20, 0.8, 0.05, repetition_penalty=1.3, seed=2**62),
    ],
)
def test_draws_have_the_reference_distribution(isa, sampling):
    logits = (2 * torch.randn(VOCABULARY)).expand(2000, -1)
    logits = logits.round() if sampling.top_p < 1 else logits  # with ties at the thresholds
    ours, reference = samplers(sampling, logits.topk(3).indices, new_tokens=2)
    expected = reference.scores(logits)[0].softmax(0) * len(logits)
    counts = torch.tensor(chosen(ours, logits)).bincount(minlength=VOCABULARY)
    assert not counts[expected == 0].any()
    assert ((counts - expected).abs() < 4 * expected.sqrt() + 2).all()


@pytest.mark.parametrize("window", [0, 4])
def test_penalties_and_bans_follow_the_reference(isa, window):
    logits = torch.full((2, VOCABULARY), -9.0)
    logits[:, [0, 5, 31, 32, 150, 202]] = torch.randn(2, 6)
    sampling = Sampling(0.0, 0, 1.0, 0.0, 1.5, 0.25, 0.15, window, ((32, 5), (150, 10**12)))
    ours, reference = samplers(sampling, torch.tensor([[-1, 5, 202, 5], [0, 0, 31, 150]]), 20)
    for _ in range(20):
        assert chosen(ours, logits) == chosen(reference, logits)
    assert ours.sequences.positions.tolist() == [20, 20]


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(1e-60, top_k=3, top_p=0.3)])
def test_the_first_of_equal_logits_wins_and_those_not_finite_give_no_token(isa, sampling):
    logits = torch.full((4, VOCABULARY), -torch.inf)
    logits[:3, [77, 201]] = -5.0
    logits[0, 202], logits[1, 3] = -torch.nan, torch.inf
    ours, _ = samplers(sampling, torch.zeros(4, 1, dtype=torch.int64))
    assert chosen(ours, logits) == [-1, -1, 77, -1]


def test_a_seed_repeats_and_steps_differ():
    def draws(seed):
        ours, _ = samplers(Sampling(1.0, seed=seed), torch.zeros(1, 1, dtype=torch.int64), 8)
        return [chosen(ours, torch.zeros(1, VOCABULARY))[0] for _ in range(8)]

    assert draws(3) == draws(3) != draws(4)
    assert len(set(draws(3))) > 5
