"""`model.generate` and `pipeline` on our loop, against transformers' own."""

import copy
import pickle
import warnings

import pytest
import torch
import transformers
from tiny_decoders import tiny_model, tiny_tokenizer

import bitlinear
from bitlinear.decoding import SlowGenerationWarning, loop

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*ruin", "error::bitlinear.SlowGenerationWarning"),
    pytest.mark.usefixtures("small_chunks"),
]


@pytest.fixture
def requests(monkeypatch):
    """Those that our loop has served."""
    served, run = [], loop.run

    def recording(engine, request, begun):
        new = run(engine, request, begun)
        served.append(request)
        return new

    monkeypatch.setattr(loop, "run", recording)
    return served


@pytest.fixture
def model(device):
    return tiny_model("qwen2", device)


def theirs(model, *args, **kwargs):
    model.fast_generate = False
    try:
        return model.generate(*args, **kwargs)
    finally:
        del model.fast_generate


def prompts(device):
    ids = torch.tensor([[0, 0, 8, 9], [4, 5, 6, 7], [0, 30, 31, 30]], device=device)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "pad_token_id": 0}


class StopAtLength(transformers.StoppingCriteria):
    def __call__(self, ids, scores, **kwargs):
        return torch.tensor([6, 9, 7], device=ids.device) <= ids.shape[1]


def test_options_give_transformers_tokens(model, device, requests):
    inputs = prompts(device)
    plain = theirs(model, **inputs, max_new_tokens=10)[:, 4:].tolist()
    stop, tokenizer = plain[1][3], tiny_tokenizer()
    # The options, and whether the sampler does the processors' work.
    cases = [
        ({}, True),
        ({"max_new_tokens": None, "max_length": 7}, True),
        ({"eos_token_id": [plain[0][1], stop, plain[2][5]]}, True),
        ({"eos_token_id": plain[0][1], "min_new_tokens": 3}, True),
        ({"eos_token_id": plain[0][1], "min_length": 6}, True),
        ({"repetition_penalty": 0.6}, True),
        ({"suppress_tokens": plain[0][:3], "begin_suppress_tokens": [plain[1][0]]}, True),
        ({"bad_words_ids": [[stop], [plain[0][0]]]}, True),
        ({"do_sample": True, "top_k": 1, "temperature": 0.5, "num_return_sequences": 2}, True),
        ({"stop_strings": [f"w{stop}"], "tokenizer": tokenizer, "eos_token_id": 199}, True),
        ({"stopping_criteria": [StopAtLength()]}, True),
        ({"bad_words_ids": [plain[1][2:4]]}, False),
        ({"no_repeat_ngram_size": 1}, False),
        ({"sequence_bias": [[[30, 3], 20.0]]}, False),
        ({"prefix_allowed_tokens_fn": lambda row, ids: [row + 1, len(ids)]}, False),
    ]
    for options, on_device in cases:
        options = inputs | {"max_new_tokens": 10} | options
        assert torch.equal(model.generate(**options), theirs(model, **options)), options
        assert (requests.pop().process is None) == on_device and not requests, options


def test_sampling_follows_transformers_defaults_and_seed(model, device, requests):
    model.generation_config.update(do_sample=True, temperature=0.6, min_p=0.1)
    samples = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        samples.append(model.generate(**prompts(device), top_p=0.9, max_length=24).tolist())
    assert samples[0] == samples[1] != samples[2]
    assert requests[0].sampling[:4] == (0.6, 50, 0.9, 0.1)


def test_the_dictionary_has_scores_and_a_cache_to_go_on_from(model, device, requests):
    inputs = prompts(device) | {"max_new_tokens": 4, "return_dict_in_generate": True}
    inputs |= {"output_scores": True, "output_logits": True, "repetition_penalty": 1.5}
    ours, expected = model.generate(**inputs), theirs(model, **inputs)
    assert len(requests) == 1 and type(ours) is type(expected) and ours.keys() == expected.keys()
    torch.testing.assert_close(ours[:3], expected[:3], atol=1e-4, rtol=1e-4)
    real = torch.cat([inputs["attention_mask"], ours[0].new_ones(3, 3)], dim=1)[:, None, :, None]
    for layer, other in zip(ours[3].layers, expected[3].layers, strict=True):
        torch.testing.assert_close(layer.keys * real, other.keys * real, atol=1e-4, rtol=1e-4)


def test_a_streamer_hears_the_same(model, device, requests):
    class Recorder(list):
        def put(self, value):
            self.append(value.tolist())

        def end(self):
            self.append("end")

    ours, expected, direct = Recorder(), Recorder(), Recorder()
    inputs = prompts(device) | {"max_new_tokens": 3, "min_new_tokens": 1}
    model.generate(**inputs, streamer=ours), theirs(model, **inputs, streamer=expected)
    bitlinear.generate(model, **inputs, streamer=direct)
    assert ours == expected == direct and len(requests) == 2


def test_pipeline_takes_the_fast_path(model, requests):
    pipe = transformers.pipeline("text-generation", model, tokenizer=tiny_tokenizer())
    text = pipe("w5 w17", max_new_tokens=5, do_sample=False)
    assert len(requests) == 1
    model.fast_generate = False
    assert pipe("w5 w17", max_new_tokens=5, do_sample=False) == text and len(requests) == 1


def test_copies_are_fast_and_a_float_model_is_left_alone(tmp_path, requests, monkeypatch):
    model, ids = tiny_model("qwen2"), torch.tensor([[5, 17]])
    expected = model.generate(ids, max_new_tokens=3)
    bitlinear.save(model, tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), loaded):
        assert torch.equal(other.generate(ids, max_new_tokens=3), expected)
    assert torch.equal(bitlinear.load(tmp_path).generate(ids, max_new_tokens=3), expected)
    assert len(requests) == 5
    bitlinear.dequantize(loaded)
    loaded.generate(ids, max_new_tokens=3)
    monkeypatch.setenv("BITLINEAR_FAST_GENERATE", "0")
    assert torch.equal(model.generate(ids, max_new_tokens=3), expected) and len(requests) == 5


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"attention_mask": torch.tensor([[1, 1, 0]])}, "padded on the right"),
        ({"attention_mask": torch.tensor([[1, 0, 1]])}, "inside a prompt"),
        ({"position_ids": torch.tensor([[4, 5, 9]])}, "position_ids"),
        ({"inputs_embeds": torch.ones(1, 3, 128)}, "inputs_embeds"),
        ({"output_hidden_states": True, "return_dict_in_generate": True}, "output_hidden_states"),
    ],
)
def test_other_requests_go_to_transformers_with_one_warning(changes, reason, requests):
    model = tiny_model("qwen2")
    inputs = {"input_ids": torch.tensor([[5, 17, 3]]), "max_new_tokens": 3} | changes
    with pytest.warns(SlowGenerationWarning, match=reason):
        ours = model.generate(**inputs)
    assert torch.equal(model.generate(**inputs)[0], ours[0]) and not requests
    assert torch.equal(ours[0], theirs(model, **inputs)[0])


@pytest.mark.parametrize("kind", ["lora", "prompt"])
def test_adapters_are_not_skipped(requests, kind):
    peft = pytest.importorskip("peft")
    model, ids = tiny_model("qwen2"), torch.tensor([[5, 17]])
    before = model.generate(ids, max_new_tokens=6)
    config = peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False, lora_alpha=99)
    if kind == "prompt":
        config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        adapted = peft.get_peft_model(model, config)
        inputs = {"input_ids": ids, "attention_mask": ids > 0, "max_new_tokens": 6}
        after = [adapted.generate(**inputs) for _ in range(2)]
    (warning,) = (each for each in caught if each.category is SlowGenerationWarning)
    assert "PEFT" in str(warning.message) and len(requests) == 1
    assert not torch.equal(after[0], before)
    with pytest.warns(SlowGenerationWarning, match="PEFT"):
        assert torch.equal(bitlinear.generate(adapted, ids, 6), after[0])
