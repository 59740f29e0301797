"""`generate` as a user calls it: on the CPU through transformers, on the GPU by the fast path."""

import copy
import gc
import json
import warnings
import weakref
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tiny_decoders import make_engine, tiny_model, tiny_tokenizer

import bitlinear
from bitlinear.backends import registry
from bitlinear.backends.decoder import Sampling, Sequences, Unsupported
from bitlinear.backends.torch_decoder import TorchOps
from bitlinear.cli import main
from bitlinear.decoding import SlowGenerationWarning, description, engine, inspection, loop
from bitlinear.decoding.processors import as_sampling
from bitlinear.decoding.request import Request
from bitlinear.decoding.runner import runner_of

pytestmark = [pytest.mark.filterwarnings("ignore:.*ruin"), pytest.mark.usefixtures("small_chunks")]


@pytest.fixture
def model(device):
    model = tiny_model("llama", device)
    with warnings.catch_warnings():
        warnings.simplefilter("error", SlowGenerationWarning)
        yield model


@torch.no_grad()
def greedy(model, prompt, count):
    """A whole forward pass for each token."""
    ids = list(prompt)
    for _ in range(count):
        ids.append(int(model(torch.tensor([ids], device=model.device)).logits[0, -1].argmax()))
    return ids[len(prompt) :]


def engine_of(model):
    (engine,) = runner_of(model).engines.by_batch.values()
    return engine


class Recorder(list):
    def put(self, value):
        self.append(value.tolist())

    def end(self):
        self.append("end")


def test_greedy_is_the_default_and_the_model_stays_as_it_was(model):
    model.generation_config.do_sample, model.generation_config.temperature = True, 0.6
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    prompt = [5, 17, 120, 3]
    for count in (0, 1, 2, 9):
        ids = bitlinear.generate(model, torch.tensor([prompt]), count)
        assert ids.tolist() == [prompt + greedy(model, prompt, count)]
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_unequal_prompts_with_padding_on_either_side(model):
    ids = torch.tensor([[-1, -1, 8, 9], [4, 5, 6, 7], [30, 999, 999, 999]], device=model.device)
    mask = (ids >= 0) & (ids < 200)
    result = bitlinear.generate(model, ids, 6, attention_mask=mask.long())
    assert result.device == ids.device and torch.equal(result[:, :4], ids)
    for row, kept, new in zip(ids, mask, result[:, 4:], strict=True):
        assert new.tolist() == greedy(model, row[kept].tolist(), 6)


def test_end_tokens_padding_and_streaming(model):
    prompts = [[5, 17], [80, 3]]
    first, second = (greedy(model, prompt, 12) for prompt in prompts)
    model.generation_config.eos_token_id = ends = [first[1], second[6]]
    stops = [1 + min(new.index(end) for end in ends if end in new) for new in (first, second)]
    assert stops[0] != stops[1]
    streamed = Recorder()
    ids = bitlinear.generate(model, torch.tensor(prompts), 12, pad_token_id=199, streamer=streamed)
    for row, new, stop in zip(ids, (first, second), stops, strict=True):
        assert row[2:].tolist() == new[:stop] + [199] * (max(stops) - stop)
    assert streamed == [prompts, *ids[:, 2:].T.tolist(), "end"]
    assert bitlinear.generate(model, torch.tensor(prompts), 12, eos_token_id=None).shape == (2, 14)


@pytest.mark.parametrize("options", [{"temperature": 2.0}, {"top_k": 20, "top_p": 0.9}])
def test_a_seed_repeats_a_sample_and_spares_the_global_generator(model, options):
    prompt, state = torch.tensor([[5, 17]]), torch.get_rng_state()
    one, again, other = (
        bitlinear.generate(model, prompt, 20, seed=s, **options) for s in (1, 1, 2)
    )
    assert torch.equal(one, again) and not torch.equal(one, other)
    assert torch.equal(torch.get_rng_state(), state)
    assert not torch.equal(*(bitlinear.generate(model, prompt, 20, **options) for _ in range(2)))
    assert torch.equal(
        bitlinear.generate(model, prompt, 5, top_k=1), bitlinear.generate(model, prompt, 5)
    )


@pytest.mark.parametrize("settings", [(0.7, 0, 1.0), (1.5, 5, 1.0), (1.0, 0, 0.6), (2.0, 8, 0.8)])
def test_samples_follow_transformers_distribution(device, settings):
    temperature, top_k, top_p = settings
    scores = logits = torch.randn(1, 12, device=device) * 2
    for warper in (
        transformers.TemperatureLogitsWarper(temperature),
        transformers.TopKLogitsWarper(top_k or 12),
        transformers.TopPLogitsWarper(top_p),
    ):
        scores = warper(None, scores)
    count = 4000
    tokens = torch.zeros(count, dtype=torch.int64, device=device)
    sampler = TorchOps(device, torch.float32).sampler(Sequences(tokens, tokens.clone()), 12)
    sampler.start(Sampling(*settings), torch.zeros(count, 1, dtype=torch.int64), 25)
    shares = torch.zeros(12, device=device)
    for _ in range(25):
        sampler.choose(logits.expand(count, 12))
        shares += tokens.bincount(minlength=12) / 100_000
    torch.testing.assert_close(shares, scores.softmax(-1)[0], atol=6e-3, rtol=0)
    assert not shares[scores[0].isinf()].any()


@given(
    penalty=st.sampled_from([0.7, 1.0, 1.3]),
    temperature=st.floats(0.2, 3),
    top_k=st.integers(1, 60),
    top_p=st.floats(0.05, 1),
    min_p=st.floats(0, 0.5),
    seed=st.integers(0, 1000),
)
def test_processors_become_settings_with_their_distribution(
    penalty, temperature, top_k, top_p, min_p, seed
):
    torch.manual_seed(seed)
    ids, logits = torch.randint(50, (3, 9)), torch.randn(3, 50) * 3
    theirs = transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(penalty),
            transformers.NoBadWordsLogitsProcessor([[3], [4]]),
            transformers.MinNewTokensLengthLogitsProcessor(9, 1, [7]),
            transformers.TemperatureLogitsWarper(temperature),
            transformers.TopKLogitsWarper(top_k),
            transformers.TopPLogitsWarper(top_p),
            transformers.MinPLogitsWarper(min_p),
        ]
    )
    sampler = TorchOps(ids.device, logits.dtype).sampler(Sequences(ids[:, 0], ids[:, 1]), 50)
    sampler.start(*as_sampling(theirs, Sampling(1.0), ids, 50), 1)
    torch.testing.assert_close(sampler.scores(logits).softmax(1), theirs(ids, logits).softmax(1))
    assert as_sampling(theirs[::-1], Sampling(1.0), ids, 50) is None


@pytest.mark.parametrize(
    ("ids", "options", "message"),
    [
        ([[1] * 1000], {"max_new_tokens": 25}, "1025 positions.*context limit is 1024"),
        ([[1, 200]], {}, "token id 200 is outside the vocabulary"),
        ([1, 2], {}, r"\[sequences, tokens\]"),
        ([[1.0]], {}, "integer token ids"),
        ([[1, 2]], {"attention_mask": torch.zeros(1, 2)}, "hides all"),
        ([[1, 2]], {"attention_mask": torch.ones(1, 3)}, "in the shape"),
        ([[1]], {"temperature": -1}, "temperature"),
        ([[1]], {"top_p": 0}, "top_p"),
        ([[1]], {"top_k": 1.5}, "top_k"),
        ([[1]], {"max_new_tokens": -1}, "max_new_tokens"),
        ([[1]], {"max_new_tokens": True}, "max_new_tokens"),
        ([[1, 2]], {"max_length": 2}, "no room"),
        ([[1]], {"eos_token_id": "</s>"}, "eos_token_id"),
        ([[1]], {"eos_token_id": [2.5]}, "eos_token_id"),
        ([[1]], {"pad_token_id": "0"}, "pad_token_id"),
        ([[1]], {"temperature": "0.7"}, "temperature"),
        ([[1]], {"do_sample": "no"}, "do_sample"),
        ([[1]], {"seed": 0.5}, "seed"),
        ([[1]], {"min_p": 2}, "min_p"),
        ([[1]], {"repetition_penalty": 0}, "repetition_penalty"),
        ([[1]], {"presence_penalty": float("nan")}, "presence_penalty"),
        ([[1]], {"attention_mask": [[1]]}, "attention_mask"),
        ([[1]], {"streamer": print}, "streamer"),
        ([[1]], {"generation_config": {"top_k": 1}}, "GenerationConfig"),
        ([[1]], {"temprature": 1}, "temprature"),
    ],
)
def test_bad_requests_are_refused_up_front(ids, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        bitlinear.generate(tiny_model("qwen2"), torch.tensor(ids), **options)


def test_numpy_numbers_are_numbers(model):
    prompt = torch.tensor([[5, 17]])
    ours = {"top_k": 3, "seed": 4, "eos_token_id": [7, 8], "pad_token_id": 0, "temperature": 0.5}
    theirs = {name: np.array(value)[()] for name, value in ours.items()}
    expected = bitlinear.generate(model, prompt, 6, **ours)
    assert torch.equal(bitlinear.generate(model, prompt, np.int64(6), **theirs), expected)


def test_manual_seed_repeats_from_the_first_call(model):
    samples = []
    for _ in range(2):
        torch.manual_seed(0)
        samples.append(bitlinear.generate(model, torch.tensor([[5, 17]]), 16, temperature=1.0))
    assert torch.equal(*samples)


def test_a_generation_config_counts_after_arguments_and_before_the_models(model):
    prompt, config = torch.tensor([[5, 17]]), transformers.GenerationConfig
    run, expected = partial(bitlinear.generate, model, prompt), greedy(model, [5, 17], 9)
    assert run(generation_config=config(max_new_tokens=4))[0, 2:].tolist() == expected[:4]
    assert run(generation_config=config(max_length=5))[0, 2:].tolist() == expected[:3]
    assert run(max_length=7)[0, 2:].tolist() == expected[:5]
    assert run(128, generation_config=config(max_new_tokens=4)).shape == (1, 130)
    ending = config(eos_token_id=expected[2], max_new_tokens=9)
    assert run(generation_config=ending).shape == (1, 3 + expected.index(expected[2]))
    assert run(generation_config=ending, eos_token_id=None)[0, 2:].tolist() == expected

    model.generation_config.update(do_sample=True, top_k=5, top_p=0.9)
    sampled = run(9, seed=1, temperature=3.0, top_k=5, top_p=0.9)
    assert sampled[0, 2:].tolist() != expected == run(9)[0, 2:].tolist()
    hot = config(do_sample=True, temperature=3.0)
    assert torch.equal(run(9, seed=1, generation_config=hot), sampled)
    assert run(9, generation_config=hot, do_sample=False)[0, 2:].tolist() == expected


@pytest.mark.parametrize(
    ("stated", "rope", "limit"),
    [
        (16, {"rope_type": "yarn", "original_max_position_embeddings": 16}, 64),
        (64, {"rope_type": "yarn", "original_max_position_embeddings": 16}, 64),
        (16, {"rope_type": "linear"}, 64),
    ],
)
def test_rope_scaling_extends_the_context(device, stated, rope, limit):
    rope = rope | {"rope_theta": 1e4, "factor": 4.0}
    model = tiny_model("qwen2", device, max_position_embeddings=stated, rope_parameters=rope)
    prompt = torch.randint(200, (1, limit - 2))
    assert bitlinear.generate(model, prompt, 2)[0, -2:].tolist() == greedy(
        model, *prompt.tolist(), 2
    )
    with pytest.raises(ValueError, match=f"context limit is {limit}"):
        bitlinear.generate(model, prompt, 3)


@pytest.mark.parametrize("window", [0, 4])
@pytest.mark.parametrize("route", [{}, {"no_repeat_ngram_size": 50}, {"min_new_tokens": 1}])
def test_penalties_follow_their_definition(model, window, route):
    prompt, ids = [5, 17, 5], [5, 17, 5]
    for _ in range(12):
        with torch.no_grad():
            logits = model(torch.tensor([ids], device=model.device)).logits[0, -1]
        first = max(len(ids) - window, 0) if window else 0
        for token in set(ids[first:]):
            logits[token] *= 0.5 if logits[token] < 0 else 2
        for token, count in Counter(ids[max(first, 3) :]).items():
            logits[token] -= -1.5 + 0.9 * count
        ids.append(int(logits.argmax()))
    penalties = {"repetition_penalty": 0.5, "presence_penalty": -1.5, "frequency_penalty": 0.9}
    result = bitlinear.generate(
        model, torch.tensor([prompt]), 12, penalty_window=window, **penalties, **route
    )
    assert result.tolist() == [ids]


def test_room_grows_as_tokens_come_and_much_of_it_is_given_back(model, monkeypatch):
    monkeypatch.setattr(loop, "_FIRST_ROOM", 2)
    monkeypatch.setattr(engine, "_CAPACITY_STEP", 1)
    expected = greedy(model, [5, 17], 11)
    monkeypatch.setattr(engine, "_MOST_KEPT_POSITIONS", 10)
    for _ in range(2):
        assert bitlinear.generate(model, torch.tensor([[5, 17]]), 11)[0, 2:].tolist() == expected
        assert engine_of(model).capacity == 0


def test_state_goes_with_the_model_or_its_weights(model):
    model = copy.deepcopy(model)  # the fixture holds its own
    gc.disable()
    try:
        bitlinear.generate(model, torch.tensor([[5, 17]]), 2)
        state = weakref.ref(engine_of(model))
        moved = copy.deepcopy(model)
        bitlinear.generate(moved, torch.tensor([[5, 17]]), 2)
        other = weakref.ref(engine_of(moved))
        moved.to("meta")
        del model
        assert state() is None and other() is None
    finally:
        gc.enable()


def test_new_lengths_capture_nothing_and_a_changed_model_is_noticed(model, monkeypatch):
    monkeypatch.setattr(TorchOps, "steps_ahead", 2)
    captures, ops = (
        [],
        type(registry.fused_backend(model.device).decoder_ops(model.device, model.dtype)),
    )
    capture = ops.capture
    monkeypatch.setattr(ops, "capture", lambda *args: captures.append(1) or capture(*args))

    def check(batch, length):
        ids = torch.randint(200, (batch, length))
        new = bitlinear.generate(model, ids, 3)[-1, -3:].tolist()
        assert new == greedy(model, ids[-1].tolist(), 3)

    check(3, 5)
    first = len(captures)
    check(4, 37), check(3, 1)
    assert len(captures) == first > 0
    model.model.layers[1] = tiny_model("llama", model.device).model.layers[1]
    check(3, 5)
    model.model.layers[0].register_forward_hook(lambda module, inputs, out: -out)
    with pytest.warns(SlowGenerationWarning, match="hooks"):
        check(3, 5)


@pytest.mark.parametrize("rope", [{}, {"rope_type": "dynamic", "factor": 2.0}])
def test_frequencies_that_were_edited_in_place_are_used(device, rope):
    model = tiny_model("llama", device, rope_parameters={"rope_theta": 100.0} | rope)
    ids = torch.randint(200, (1, 20))
    before = bitlinear.generate(model, ids, 8, eos_token_id=None)[0, 20:].tolist()
    model.model.rotary_emb.inv_freq.mul_(0.25)
    after = bitlinear.generate(model, ids, 8, eos_token_id=None)[0, 20:].tolist()
    assert before != after == greedy(model, ids[0].tolist(), 8)


def test_a_new_factor_for_the_logits_is_used(device):
    model, ids = tiny_model("granite", device), torch.randint(200, (1, 6))
    before = bitlinear.generate(model, ids, 3, eos_token_id=None)[0, 6:].tolist()
    model.config.logits_scaling *= -1
    after = bitlinear.generate(model, ids, 3, eos_token_id=None)[0, 6:].tolist()
    assert before != after == greedy(model, ids[0].tolist(), 3)


def test_other_models_go_through_transformers_and_say_so_once():
    config = transformers.GPT2Config(vocab_size=50, n_embd=64, n_layer=1, n_head=2)
    model = transformers.GPT2LMHeadModel(config).eval()
    bitlinear.convert(model)
    with pytest.warns(SlowGenerationWarning, match="GPT2LMHeadModel") as caught:
        results = [bitlinear.generate(model, torch.tensor([[3, 4]]), 5) for _ in range(2)]
    assert sum(issubclass(each.category, SlowGenerationWarning) for each in caught) == 1
    assert results[1][0, 2:].tolist() == greedy(model, [3, 4], 5)


def test_an_option_that_the_fast_path_lacks_is_honoured(device):
    model, prompt = tiny_model("llama", device), torch.tensor([[5, 17]], device=device)
    model.generation_config.num_beams = 3
    with pytest.warns(SlowGenerationWarning, match="num_beams"):
        ids = bitlinear.generate(model, prompt, 20)
    assert torch.equal(ids, model.generate(prompt, max_new_tokens=20, do_sample=False))


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda model: setattr(model.config, "sliding_window", 10), "sliding window"),
        (lambda model: setattr(model.model.rotary_emb, "rope_type", "longrope"), "longrope"),
        (lambda model: setattr(model.model.layers[1].mlp, "act_fn", torch.nn.GELU()), "GELU"),
        (lambda model: setattr(model.model, "norm", torch.nn.LayerNorm(128)), "LayerNorm"),
        (lambda model: model.model.layers[0].register_forward_hook(print), "hooks"),
        (lambda model: model.model.norm.half(), "torch.float16"),
        (lambda model: model.model.layers[1].to("meta"), "spread over"),
    ],
)
def test_what_the_fast_path_would_get_wrong_is_recognised(spoil, reason):
    def describe(model, length):
        inspection.check_modules(model)
        description.describe(model)
        description.check_length(model, length)

    model = tiny_model("mistral")
    model(torch.tensor([[1]]), output_hidden_states=True)
    describe(model, 20)
    spoil(model)
    with pytest.raises(Unsupported, match=reason):
        describe(model, 20)


@torch.no_grad()
def test_the_loop_on_emulated_kernels(emulated):
    model = tiny_model("llama")
    state = make_engine(model, emulated.gpu, 1)
    prompt = torch.tensor([[5, 17, 120, 3, 9]])
    expected = greedy(model, prompt[0].tolist(), 5)
    request = Request(prompt, prompt > 0, 5, Sampling(), (expected[3],), 0, None)
    assert loop.run(state, request).tolist() == [expected[: expected.index(expected[3]) + 1]]
    model.model.norm.weight[7] = torch.nan
    with pytest.raises(FloatingPointError, match="new token 1 are NaN"):
        loop.run(state, request)


@pytest.mark.gpu
def test_state_is_reused_follows_the_weights_and_dies_with_the_model():
    model, prompt = tiny_model("llama", "cuda"), torch.tensor([[5, 17]])
    with torch.inference_mode():
        bitlinear.generate(model, prompt, 4)
    state = weakref.ref(engine_of(model))
    model.model.layers[0].mlp.up_proj.scales.neg_()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        assert bitlinear.generate(model, prompt, 8)[0, 2:].tolist() == greedy(model, [5, 17], 8)
    assert engine_of(model) is state()

    model.model.layers[1] = tiny_model("llama", "cuda").model.layers[1]
    assert bitlinear.generate(model, prompt, 8)[0, 2:].tolist() == greedy(model, [5, 17], 8)
    for length in (64, 65, 3, 300, 256):  # around the lengths that have a graph
        ids = torch.randint(200, (1, length))
        assert bitlinear.generate(model, ids, 3)[0, -3:].tolist() == greedy(
            model, ids[0].tolist(), 3
        )
    assert bitlinear.generate(model, prompt, 1022).shape == (1, 1024)
    state = weakref.ref(engine_of(model))
    del model
    gc.collect()
    assert state() is None


def test_the_command_applies_the_chat_template(tmp_path, capsys, device):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "{% for m in messages %}w1 {{ m.content }} {% endfor %}w2"
    model = tiny_model("llama")
    bitlinear.save(model, tmp_path / "model", tokenizer)
    command = ["generate", str(tmp_path / "model"), "w7 w8", "--max-new-tokens", "5"]
    command += ["--device", str(device), "--json", str(tmp_path / "out.json")]
    for flags, prompt in (
        ([], [1, 7, 8, 2]),
        (["--raw"], [7, 8]),
        (["--system", "w9"], [1, 9, 1, 7, 8, 2]),
    ):
        assert main(command + flags) == 0
        expected = greedy(model, prompt, 5)
        assert json.loads((tmp_path / "out.json").read_text())["token_ids"] == expected
        assert capsys.readouterr().out.split() == [f"w{index}" for index in expected]


def test_bench_times_generation_beside_transformers(tmp_path, capsys):
    tiny_model("bitnet").config.save_pretrained(tmp_path)
    command = [
        "bench",
        "--generate",
        "--model",
        str(tmp_path),
        "--formats",
        "b1-int8",
        "--rows",
        "2",
    ]
    command += ["--prompt-tokens", "4", "9", "--new-tokens", "8", "--device", "cpu"]
    with torch.compiler.set_stance("force_eager"):  # transformers' layer would compile itself
        assert main([*command, "--json", str(tmp_path / "out.json")]) == 0
    speeds = json.loads((tmp_path / "out.json").read_text())["generation"]
    assert [(speed["contender"], speed["prompt_tokens"]) for speed in speeds] == [
        ("bitlinear b1-int8", 4),
        ("bitlinear b1-int8", 9),
        ("transformers bf16", 4),
        ("transformers BitNet layer", 4),
    ]
    assert (
        all(speed["tokens_per_s"] > 0 for speed in speeds) and "tokens/s" in capsys.readouterr().out
    )
