"""The docs' own commands for lm-evaluation-harness and `transformers serve`."""

import json
import math
import shlex
import subprocess
import sys

import pytest
import torch
from examples import fenced
from servers import client_of, free_port

import bitlinear

tiny_models = pytest.importorskip("tiny_models")

TEXT = "The quick brown fox"


def documented(word):
    lines = "".join(fenced("docs/integrations.md", "sh")).replace("\\\n", " ").splitlines()
    (line,) = (line for line in lines if line.startswith("python -") and word in line)
    return [sys.executable, *shlex.split(line)[1:]]


@pytest.fixture
def packed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    model, tokenizer = tiny_models.tiny_model("llama"), tiny_models.byte_tokenizer()
    tokenizer.chat_template, tokenizer.eos_token = "{{ messages[-1].content }}", "!"
    bitlinear.convert(model, rotate=True, embeddings="int8")
    bitlinear.save(model, "packed", tokenizer)
    return model, tokenizer


def test_the_harness_scores_a_packed_folder(packed, tmp_path):
    pytest.importorskip("lm_eval")
    (tmp_path / "data.jsonl").write_text(json.dumps({"text": TEXT}))
    task = {
        "task": "own",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "data.jsonl"}},
        "test_split": "test",
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "{{text}}",
        "metric_list": [{"metric": "byte_perplexity"}],
    }
    (tmp_path / "own.yaml").write_text(json.dumps(task))
    command = [*documented("lm_eval")[:-1], "own.yaml", "--device", "cpu", "--output_path", "out"]
    subprocess.run(command, check=True)

    (results,) = (tmp_path / "out").rglob("results*.json")
    model, tokenizer = packed
    ids = torch.tensor([[tokenizer.eos_token_id, *tokenizer(TEXT).input_ids]])
    found = json.loads(results.read_text())["results"]["own"]["byte_perplexity,none"]
    assert found == pytest.approx(math.exp(model(ids, labels=ids).loss.item()), rel=1e-4)


def test_transformers_serves_a_packed_folder(packed):
    for library in ("fastapi", "uvicorn", "openai"):
        pytest.importorskip(library)
    port = free_port()
    with client_of([*documented("serve")[:-1], str(port)], port) as client:
        answer = client.chat.completions.create(
            model="packed",
            messages=[{"role": "user", "content": TEXT}],
            max_tokens=8,
            temperature=0,
        )
    model, tokenizer = packed
    ids = tokenizer(TEXT, return_tensors="pt").input_ids
    wanted = tokenizer.decode(bitlinear.generate(model, ids, 8)[0, ids.shape[1] :], True)
    assert answer.choices[0].message.content.strip() == wanted.strip()
