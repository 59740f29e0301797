"""The sampling kernels against transformers' processors and the plain torch sampler."""

import pytest
import torch
import transformers
from forced import BFLOAT, FLOAT

from bitlinear.backends.cuda.decoder.sampling import CudaSampler
from bitlinear.backends.decoder import Sampling, Sequences
from bitlinear.backends.torch_decoder.sampling import TorchSampler

SMALL, LARGE = 701, 248320
FILTERS = {
    "temperature": Sampling(0.7),
    "top-k": Sampling(1.5, top_k=5),
    "top-k past the segments": Sampling(2.0, top_k=1100),
    "top-p": Sampling(1.0, top_p=0.6),
    "min-p": Sampling(1.0, min_p=0.2),
    "all": Sampling(0.9, 20, 0.8, 0.05, repetition_penalty=1.3),
}


def new_sequences(device, rows):
    return Sequences(*torch.zeros(2, rows, dtype=torch.int64, device=device))


def started(target, sampling, prompts, vocabulary, new_tokens=100):
    sampler = CudaSampler(None, target.gpu, new_sequences(target.device, len(prompts)), vocabulary)
    sampler.start(sampling, prompts, new_tokens)
    return sampler


def choose(sampler, logits):
    sampler.choose(logits.to(sampler.marks.device))
    tokens = sampler.fetch()()
    assert tokens == sampler.sequences.tokens.tolist()
    return tokens


def transformers_probabilities(sampling, prompt, logits):
    processors = [
        transformers.RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty)),
        transformers.TemperatureLogitsWarper(sampling.temperature),
        transformers.TopKLogitsWarper(sampling.top_k or logits.shape[1]),
        transformers.TopPLogitsWarper(sampling.top_p),
        transformers.MinPLogitsWarper(sampling.min_p),
    ]
    return transformers.LogitsProcessorList(processors)(prompt, logits.double()).softmax(dim=1)[0]


def check_distribution(target, sampling, vocabulary, rows, requests):
    logits = 3 * torch.randn(1, vocabulary)
    prompt = logits.topk(6).indices[:, ::2]
    expected = transformers_probabilities(sampling, prompt, logits)
    prompts, logits = prompt.expand(rows, -1), logits.to(target.device).expand(rows, -1)
    sampler, drawn = started(target, sampling, prompts, vocabulary), []
    for seed in range(requests):
        sampler.start(sampling._replace(seed=seed), prompts, 1)
        drawn += choose(sampler, logits)
    counts = torch.tensor(drawn).bincount(minlength=vocabulary)
    assert counts[expected == 0].sum() == 0
    # Pearson's test, with the unlikely tokens in one class.
    expected *= len(drawn)
    likely = expected >= 5
    seen, due = (torch.cat([x[likely], x[~likely].sum()[None]]) for x in (counts, expected))
    statistic = ((seen - due).square() / due.clamp(min=1)).sum()
    assert torch.special.gammaincc(likely.sum() / 2, statistic / 2) > 1e-4


@pytest.mark.parametrize("name", ["temperature", "top-p", "all"])
def test_draws_have_transformers_distribution(emulated, name):
    check_distribution(emulated, FILTERS[name], SMALL, rows=50, requests=4)


@pytest.mark.gpu
@pytest.mark.parametrize("vocabulary", [SMALL, LARGE])
@pytest.mark.parametrize("name", FILTERS)
def test_many_draws_have_transformers_distribution(real, name, vocabulary):
    check_distribution(real, FILTERS[name], vocabulary, rows=250, requests=80)


@pytest.mark.parametrize("window", [0, 3, 9])
def test_penalties_and_bans_follow_the_reference_step_by_step(target, window):
    logits = torch.full((2, SMALL), -9.0)
    likely = torch.tensor([0, 5, 130, 131, 600, 700])
    logits[:, likely] = torch.randn(2, 6)
    prompts = torch.tensor([[-1, -1, 5, 700, 5], [0, 0, 130, 600, 0]])
    bans = ((131, 4), (600, 10**12), (0, 1))
    sampling = Sampling(0.0, 0, 1.0, 0.0, 1.4, 0.3, 0.2, window, bans)
    sampler = started(target, sampling._replace(bans=((5, 9),)), prompts.flip(0), SMALL)
    choose(sampler, logits)  # nothing of an earlier request may last
    reference = TorchSampler(None, new_sequences("cpu", 2), SMALL)
    for each in (sampler, reference):
        each.start(sampling, prompts, 24)
    for _ in range(24):
        reference.choose(logits)
        assert choose(sampler, logits) == reference.fetch()()
    assert sampler.sequences.positions.tolist() == [25, 25]


def test_odd_scores_and_tokens_stay_in_their_rows(target):
    prompts, logits = torch.tensor([[SMALL + 4], [0]]), torch.zeros(2, SMALL, dtype=torch.float64)
    logits[:, 4], logits[:, 9] = 2, 1.5
    sampler = started(target, Sampling(repetition_penalty=2.0), prompts, SMALL)
    assert choose(sampler, logits) == [4, 4]
    with pytest.raises(ValueError, match=r"scores must be \(2, 701\), got \(2, 700\)"):
        sampler.choose(logits[:, 1:])


def test_ties(target):
    logits = torch.zeros(40, SMALL)
    logits[:, [3, 200, 201, 700]] = 30
    prompts = torch.zeros(40, 1, dtype=torch.int64)
    for sampling, kept in [
        (Sampling(), {3}),
        (Sampling(1.0, top_k=2), {3, 200, 201, 700}),
        (Sampling(1.0, top_k=100, top_p=0.45), {3, 200}),
        (Sampling(1e-300, min_p=1.0), {3, 200, 201, 700}),
    ]:
        assert set(choose(started(target, sampling, prompts, SMALL), logits)) == kept


@pytest.mark.parametrize("top_k", [3, 20, 40])
def test_logits_below_the_top_k_do_not_change_a_seeded_draw(target, top_k):
    logits = torch.randn(6, SMALL)
    logits[:, :100] += 3  # the likely tokens share a segment, as in a real vocabulary
    screened = logits.where(logits >= logits.topk(top_k).values[:, -1:], -torch.inf)
    sampling, prompts = Sampling(2.0, top_k, 0.9, seed=1), torch.zeros(6, 1, dtype=torch.int64)
    full, few = (choose(started(target, sampling, prompts, SMALL), x) for x in (logits, screened))
    assert full == few
    assert screened[range(6), full].isfinite().all()


@pytest.mark.parametrize("sampling", [Sampling(), FILTERS["all"]])
def test_logits_that_are_not_finite_give_no_token(target, sampling):
    logits = torch.full((4, SMALL), -torch.inf)
    logits[:3, 650] = -1
    logits[0, 17], logits[1, 700] = -torch.nan, torch.inf
    sampler = started(target, sampling, torch.zeros(4, 1, dtype=torch.int64), SMALL)
    assert choose(sampler, logits) == [-1, -1, 650, -1]


def test_a_seed_repeats_and_rows_and_steps_differ(target):
    def draws(seed):
        prompts = torch.zeros(2, 1, dtype=torch.int64)
        sampler = started(target, Sampling(1.0, seed=seed), prompts, SMALL)
        return [token for _ in range(3) for token in choose(sampler, torch.zeros(2, SMALL))]

    assert draws(7) == draws(7)
    assert len({*draws(7), *draws(2**62)}) == 12


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BFLOAT, FLOAT])
def test_greedy_is_the_first_of_the_largest(real, dtype):
    logits = torch.randn(64, LARGE).to(dtype)
    sampler = started(real, Sampling(), torch.zeros(64, 1, dtype=torch.int64), LARGE)
    assert choose(sampler, logits) == logits.argmax(dim=1).tolist()
