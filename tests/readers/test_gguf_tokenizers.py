import json

import pytest
from checkpoint_fixtures import command
from published import qwen35, qwen35_parts, transformers, with_ternary, write_gguf
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers

import bitlinear

TEXTS = [
    "def area(r):\n    return r * r  # 12345.6\n",
    "She'll say 'remember the river', WON'T she?\r\n\r\n",
    "नमस्ते दुनिया, สวัสดีครับ, cafe\u0301 ½ x² 你好 🙂",
]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n<think>\n"
    "{% if enable_thinking is defined and enable_thinking is false %}{{ '\\n</think>\\n\\n' }}"
    "{% endif %}"
)


def falcon():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(r"[\p{P}$+<=>^~|`]+"), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False),
            pre_tokenizers.Digits(individual_digits=True),
        ]
    )
    return tokenizer


def vocabulary_of(pipeline, control=(), user_defined=()):
    """Trains `pipeline`'s model on whole texts, so that only the split keeps merges apart."""
    unsplit = Tokenizer(models.BPE())
    unsplit.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    unsplit.train_from_iterator(
        TEXTS, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False)
    )
    pipeline.model = unsplit.model
    bpe = json.loads(unsplit.to_str())["model"]
    tokens = sorted(bpe["vocab"], key=bpe["vocab"].get)
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.tokens": [*tokens, *control, *user_defined],
        "tokenizer.ggml.token_type": [1] * len(tokens)
        + [3] * len(control)
        + [4] * len(user_defined),
        "tokenizer.ggml.merges": [" ".join(pair) for pair in bpe["merges"]],
    }


@pytest.mark.parametrize(
    ("rule", "reference"),
    [
        ("qwen35", lambda: transformers.Qwen3_5Tokenizer().backend_tokenizer),
        ("qwen2", lambda: transformers.Qwen2Tokenizer().backend_tokenizer),
        ("falcon_e", falcon),
        ("falcon3", falcon),
    ],
)
def test_text_is_split_by_the_named_rule(tmp_path, rule, reference):
    reference = reference()
    metadata = vocabulary_of(reference) | {"tokenizer.ggml.pre": rule}
    tokenizer = bitlinear.load_tokenizer(write_gguf(tmp_path / "m.gguf", "llama", metadata, {}))
    for text in TEXTS:
        assert tokenizer(text).input_ids == reference.encode(text).ids


@pytest.mark.parametrize(
    ("key", "value"),
    [("pre", "tekken"), ("remove_extra_whitespaces", True), ("add_space_prefix", True)],
)
def test_a_step_that_we_lack_is_refused_by_name(tmp_path, key, value):
    metadata = vocabulary_of(falcon()) | {
        "tokenizer.ggml.pre": "gpt-2",
        f"tokenizer.ggml.{key}": value,
    }
    with pytest.raises(ValueError, match=f"tokenizer.ggml.{key}"):
        bitlinear.load_tokenizer(write_gguf(tmp_path / "m.gguf", "llama", metadata, {}))


def test_the_template_of_bitnet_cpps_converter_is_replaced(tmp_path):
    metadata = vocabulary_of(falcon(), ["<|begin_of_text|>", "<|eot_id|>"])
    bos = len(metadata["tokenizer.ggml.tokens"]) - 2
    metadata["tokenizer.ggml.bos_token_id"] = bos
    metadata["tokenizer.chat_template"] = "Human: {{ messages[-1].content }}\n\nBITNETAssistant: "
    tokenizer = bitlinear.load_tokenizer(write_gguf(tmp_path / "m.gguf", "bitnet-25", metadata, {}))
    turns = {"system": "Be brief.", "user": " A river?\n", "assistant": "Nile"}
    chat = [{"role": role, "content": content} for role, content in turns.items()]
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True).input_ids
    assert tokenizer.decode(ids) == (
        "<|begin_of_text|>System: Be brief.<|eot_id|>User: A river?<|eot_id|>"
        "Assistant: Nile<|eot_id|>Assistant: "
    )


def test_a_bonsai_2_file_answers_and_stops_at_a_marker_that_it_does_not_list(tmp_path):
    markers = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    vocabulary = vocabulary_of(falcon(), markers, ["<think>", "</think>"])
    tokens = vocabulary["tokenizer.ggml.tokens"]
    end_of_text, _, end_of_turn = map(tokens.index, markers)
    model = qwen35(vocab_size=len(tokens), tied=True)
    metadata, *rest = qwen35_parts(model, with_ternary(model, r"_proj\.|embed"), "PQ2_0", 128)
    metadata |= vocabulary | {"tokenizer.chat_template": CHATML, "tokenizer.ggml.pre": "qwen35"}
    metadata["tokenizer.ggml.eos_token_id"] = end_of_text
    path = write_gguf(tmp_path / "m.gguf", "qwen35", metadata, *rest)
    assert command("pack", path, tmp_path / "packed") == 0
    chat = [{"role": "user", "content": "a river"}]
    for source in (path, tmp_path / "packed"):
        assert bitlinear.load(source).generation_config.eos_token_id == [end_of_text, end_of_turn]
        tokenizer = bitlinear.load_tokenizer(source)
        plain = tokenizer.apply_chat_template(chat, enable_thinking=False).input_ids
        assert [tokens[i] for i in plain if len(tokens[i]) > 6][-2:] == ["<think>", "</think>"]
    prompt = tokenizer.apply_chat_template(chat, return_tensors="pt").input_ids
    expected = model.generate(prompt, max_new_tokens=6, eos_token_id=[end_of_text, end_of_turn])
    options = ("--max-new-tokens", 6, "--device", "cpu", "--json", tmp_path / "answer.json")
    assert command("generate", path, "a river", *options) == 0
    answer = json.loads((tmp_path / "answer.json").read_text())
    assert answer["token_ids"] == expected[0, prompt.shape[1] :].tolist()
