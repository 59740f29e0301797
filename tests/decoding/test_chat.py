"""Conversations, and the `chat` command."""

import io
import json

import pytest
import torch
from tiny_decoders import tiny_model, tiny_tokenizer

import bitlinear
from bitlinear.cli import generating, main
from bitlinear.decoding.conversation import Conversation
from bitlinear.decoding.engine import Engine

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*ruin", "error::bitlinear.SlowGenerationWarning"),
    pytest.mark.usefixtures("small_chunks"),
]

PLAIN = "{% for m in messages %}w1 {{ m.content }} {% endfor %}{{ 'w1' * add_generation_prompt }}"
# Like Qwen's, it opens a new answer with tokens that a past one lacks.
THINKING = (
    PLAIN + "{% if add_generation_prompt %} w2{{ ' w3' * (enable_thinking is false) }}{% endif %}"
)


def tokenizer_with(template):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template
    return tokenizer


def fresh_answer(model, tokenizer, messages, count, **switches):
    """By transformers' loop, from nothing."""
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt", **switches
    )
    model.fast_generate = False
    ids = model.generate(
        inputs["input_ids"].to(model.device), max_new_tokens=count, do_sample=False
    )
    return ids[0, -count:].tolist()


@pytest.fixture
def starts(monkeypatch):
    """The position from which each part of a prompt was read."""
    found, prefill = [], Engine.prefill
    monkeypatch.setattr(Engine, "prefill", lambda *args: (found.append(args[3]), prefill(*args)))
    return found


@pytest.mark.parametrize(
    ("architecture", "template", "kept"),
    [("qwen2", PLAIN, 10), ("qwen2", THINKING, 6), ("qwen3_5_text", THINKING, 5)],
)
def test_later_turns_reuse_the_state_and_equal_a_fresh_run(
    device, starts, architecture, template, kept
):
    model, tokenizer = tiny_model(architecture, device), tokenizer_with(template)
    chat = Conversation(model, tokenizer, {"max_new_tokens": 5}, system="w9")
    for turn, text in enumerate(["w7 w8", "w20 w21 w22", "w30"]):
        starts.clear()
        answer = chat.ask(text)
        assert answer.token_ids == fresh_answer(model, tokenizer, chat.messages[:-1], 5)
        assert starts[0] == kept * turn if turn < 2 else starts[0] > kept

    bitlinear.generate(model, torch.tensor([[50] * 30]), 2)  # takes the state away
    assert chat.ask("w4").token_ids == fresh_answer(model, tokenizer, chat.messages[:-1], 5)
    chat.clear()
    assert chat.ask("w4").token_ids == fresh_answer(model, tokenizer, chat.messages[:2], 5)


@pytest.fixture
def chat(tmp_path, monkeypatch):
    model, tokenizer = (
        tiny_model("qwen3_5_text", max_position_embeddings=40),
        tokenizer_with(THINKING),
    )

    def run(lines, *options):
        bitlinear.save(model, tmp_path / "model", tokenizer)
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(lines.encode()), "cp1252"))
        words = ["chat", tmp_path / "model", "--device", "cpu", "--json", tmp_path / "out.json"]
        assert (
            main([*map(str, words), "--max-new-tokens", "4", "--dtype", "float32", *options]) == 0
        )
        return json.loads((tmp_path / "out.json").read_text())["turns"]

    run.model, run.tokenizer = model, tokenizer
    return run


def test_the_command_streams_turns_and_reports_speed(chat, capsys):
    lines = "w7\n\n" + "w5 " * 50 + "\nw8 é→\n/clear\nw7\n/exit\nw6\n"
    first, second, again = chat(lines, "--system", "w9", "--thinking", "off")
    said = [("system", "w9"), ("user", "w7"), ("assistant", first["text"]), ("user", "w8 é→")]
    messages = [{"role": role, "content": content} for role, content in said]
    expected = fresh_answer(chat.model, chat.tokenizer, messages, 4, enable_thinking=False)
    assert (second["message"], second["token_ids"]) == ("w8 é→", expected)
    assert again["token_ids"] == first["token_ids"]
    printed = capsys.readouterr()
    assert printed.out.splitlines() == [turn["text"] for turn in (first, second, again)]
    assert printed.err.count("tokens/s") == 3 and "no room in a context of 40" in printed.err


def test_ctrl_c_ends_the_answer_and_not_the_chat(chat, monkeypatch, starts):
    class Impatient:
        calls = 0

        def put(self, value):
            Impatient.calls += 1
            if Impatient.calls == 3:
                raise KeyboardInterrupt

        def end(self):
            pass

    monkeypatch.setattr(generating, "printer", lambda tokenizer: Impatient())
    first, second = chat("w7\nw8\n")
    assert (first["ending"], len(first["token_ids"])) == ("interrupted", 2)
    said = [("user", "w7"), ("assistant", first["text"]), ("user", "w8")]
    messages = [{"role": role, "content": content} for role, content in said]
    assert second["token_ids"] == fresh_answer(chat.model, chat.tokenizer, messages, 4)
    assert starts.count(0) == 1


def test_the_recommended_sampling_is_the_default(chat, capsys):
    def tokens(*options):
        return chat("w7\n", "--seed", "1", *options)[0]["token_ids"]

    greedy = tokens()
    chat.model.generation_config.update(do_sample=True, temperature=5.0)
    assert tokens() == tokens("--temperature", "5", "--top-k", "50") != greedy
    assert tokens("--temperature", "0") == greedy
    chat.model.config.recommended_sampling = {"temperature": 4.0, "top_k": 1}
    chat.model.config.recommended_sampling_without_thinking = {"temperature": 3.0}
    assert tokens() == greedy
    tokens("--thinking", "off")
    assert "temperature 3" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("template", "options", "message"),
    [
        (None, [], "no chat template"),
        (PLAIN, ["--thinking", "off"], "--thinking needs"),
        (PLAIN, ["--top-p", "2"], "top_p"),
        ("{{ raise_exception('No system role') }}", ["--system", "w1"], "No system role"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, capsys, monkeypatch, template, options, message):
    monkeypatch.setattr("sys.stdin", io.StringIO("w7\n"))
    bitlinear.save(tiny_model("qwen2"), tmp_path, tokenizer_with(template))
    assert main(["chat", str(tmp_path), *options]) == 1
    assert message in capsys.readouterr().err
