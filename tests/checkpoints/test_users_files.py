"""Writing touches only what is ours to replace, and a reader always finds one whole model."""

import io
import json
import os
import socket
import struct
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from checkpoint_fixtures import (
    assert_same_state,
    command,
    converted,
    snapshot,
    tiny_model,
    tiny_tokenizer,
)
from safetensors.torch import save_file
from torch import nn

import bitlinear
from bitlinear.checkpoints import open_checkpoint
from bitlinear.checkpoints.storage import files, staging, writer

transformers = pytest.importorskip("transformers")


def put(folder, contents):
    for name, text in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return {name: text.encode() for name, text in contents.items()}


def network():
    return nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))


@pytest.fixture
def source(tmp_path):
    tiny_model().save_pretrained(tmp_path / "source")
    tiny_tokenizer().save_pretrained(tmp_path / "source")
    return tmp_path / "source"


def test_force_replaces_all_of_the_model_and_nothing_else(source, tmp_path):
    old, out = tmp_path / "old", tmp_path / "out"
    tiny_model().save_pretrained(old)
    names = ["LICENSE", "modeling_old.py", "spiece.model", "chat_template.jinja", "notes.txt"]
    put(old, dict.fromkeys([*names, "additional_chat_templates/tools.jinja"], "old"))
    put(old, {"modules.json": '[{"path": ""}, {"path": "1_Pool"}]', "1_Pool/config.json": "{}"})
    put(source, {"train.py": "theirs"})
    assert command("pack", old, out) == command("pack", source, tmp_path / "alone") == 0
    names = ["vocab.csv", "tokenizer.py", "merges.xlsx", "2024_runs/config.json", "model.gguf"]
    mine = put(out, dict.fromkeys([*names, "notes.txt", "train.py"], "mine"))
    with pytest.warns(UserWarning, match="kept your own train.py"):
        assert command("pack", source, out, "--force") == 0
    assert snapshot(out) == snapshot(tmp_path / "alone") | mine
    assert not (out / "1_Pool").exists()


@pytest.mark.parametrize(
    "contents",
    [
        {"config.json": '{"learning_rate": 3}'},
        {"config.json": "not even JSON"},
        {"config.json": '{"model_type": "llama"}', "pytorch_model-00001-of-00002.bin": ""},
        {"config.json": '{"_class_name": "UNet"}', "diffusion_pytorch_model.safetensors": ""},
    ],
)
def test_a_config_that_something_else_needs_is_never_replaced(source, tmp_path, contents, capsys):
    before = put(tmp_path / "out", contents)
    with pytest.raises(FileExistsError):
        bitlinear.save(converted(), tmp_path / "out")
    assert command("pack", source, tmp_path / "out", "--force") == 1
    assert "config.json" in capsys.readouterr().err and snapshot(tmp_path / "out") == before


def test_a_tokenizer_stays_only_with_its_own_model(tmp_path):
    model = converted()
    model.config.save_pretrained(tmp_path)
    tiny_tokenizer(chat_template={"default": "old", "tools": "old"}).save_pretrained(tmp_path)
    for _ in range(2):
        bitlinear.save(model, tmp_path)
        assert bitlinear.load_tokenizer(tmp_path).chat_template["tools"] == "old"

    put(tmp_path, {"preprocessor_config.json": "{}"})
    resized = bitlinear.load(tmp_path)
    resized.resize_token_embeddings(70, mean_resizing=False)
    bitlinear.save(resized, tmp_path, tiny_tokenizer())
    assert bitlinear.load_tokenizer(tmp_path).chat_template is None
    assert (tmp_path / "preprocessor_config.json").exists()
    bitlinear.save(converted(tiny_model(head="Model", vocab_size=32)), tmp_path)
    assert snapshot(tmp_path).keys() == {"config.json", "model.safetensors"}


@pytest.mark.parametrize("sharded", [False, True])
def test_an_opened_checkpoint_outlives_its_replacement(tmp_path, monkeypatch, sharded):
    monkeypatch.setattr(writer, "SHARD_BYTES", 1000 if sharded else 10**9)
    first = converted(network())
    bitlinear.save(first, tmp_path)
    opened = open_checkpoint(tmp_path)
    bitlinear.save(converted(network()), tmp_path)
    assert torch.equal(opened.tensors["1.bias"].read(), first[1].bias)


@pytest.mark.parametrize("platform", ["linux", "win32"])
def test_a_file_that_changes_under_a_reader_is_an_error(tmp_path, monkeypatch, platform):
    path = tmp_path / "weights.safetensors"
    save_file({"a": torch.ones(4)}, path)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        stored = files.open_safetensors(path)["a"]
    assert stored.read().tolist() == [1] * 4
    path.write_bytes(path.read_bytes()[:-4] + bytes(4))
    os.utime(path, ns=(0, 0))
    with pytest.raises(OSError, match="rewritten"):
        stored.read()


def test_loads_during_competing_saves_give_whole_models(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "SHARD_BYTES", 3000)
    models, done = {n: converted(network(), bases=n) for n in (3, 4)}, threading.Event()
    folder, start = tmp_path / "model", threading.Barrier(3)

    def keep_saving(model):
        try:
            bitlinear.save(model, folder)
        finally:
            start.wait()
        while not done.is_set():
            bitlinear.save(model, folder)

    with ThreadPoolExecutor() as pool:
        savers = [pool.submit(keep_saving, model) for model in models.values()]
        try:
            start.wait()
            for _ in range(25):
                loaded = bitlinear.load_into(network(), folder)
                assert_same_state(loaded, models[loaded[0].packed.bases])
        finally:
            done.set()
    assert [saver.result() for saver in savers] == [None, None]
    assert not list(tmp_path.rglob(f"{staging.PARTIAL}*"))


@pytest.mark.parametrize("pid", [999_999_999, os.getpid()], ids=["dead", "restarted container"])
def test_a_killed_write_is_recovered_from(tmp_path, pid):
    model = converted(network())
    bitlinear.save(model, tmp_path)
    retiring = tmp_path / f"{staging.PARTIAL}{socket.gethostname()}-{pid}-00" / ".retiring"
    retiring.mkdir(parents=True)
    (tmp_path / "config.json").rename(retiring / "config.json")
    with pytest.warns(UserWarning, match="killed"):
        assert_same_state(bitlinear.load_into(network(), tmp_path), model)


def test_a_report_replaces_only_a_report(source, tmp_path, capsys):
    put(tmp_path, {"text.json": '{"text": "a"}', "notes.txt": "mine", "out/a": ""})
    (tmp_path / "link.json").symlink_to(source / "config.json")
    before, out = snapshot(tmp_path), tmp_path / "out"
    for name in (
        "source/config.json",
        "source/model.safetensors",
        "source/special_tokens_map.json",
        "out/config.json",
        "link.json",
        "text.json",
        "notes.txt",
    ):
        options = ["--force", "--calibration", tmp_path / "text.json", "--json", tmp_path / name]
        assert command("pack", source, out, *options) == 1
        assert "would replace" in capsys.readouterr().err
    both = ["--json", tmp_path / "report", "--html", tmp_path / "report"]
    assert command("compare", source, *both) == 1
    assert snapshot(tmp_path) == before
    for path in (source / "report.json", tmp_path / "report") * 2:
        assert command("inspect", source, "--json", path) == 0
        assert json.loads(path.read_text())["architecture"] == "LlamaForCausalLM"


def test_a_console_that_lacks_a_character_costs_no_result(source, tmp_path, monkeypatch):
    console = io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)
    monkeypatch.setattr(sys, "stdout", console)
    assert command("inspect", source.rename(tmp_path / "模型")) == 0
    assert rb"\u6a21" in console.buffer.getvalue()


def test_too_many_tensors_are_refused_before_the_header_is_parsed(tmp_path, monkeypatch):
    entry = '"{}":{{"dtype":"U8","shape":[0],"data_offsets":[0,0]}}'
    header = f"{{{','.join(map(entry.format, range(files.MAX_TENSORS + 1)))}}}".encode()
    (tmp_path / "many.safetensors").write_bytes(struct.pack("<Q", len(header)) + header)
    monkeypatch.delattr(files, "safe_open")
    with pytest.raises(ValueError, match="500,001 tensors, over the limit"):
        bitlinear.load(tmp_path)
    monkeypatch.setattr(files, "MAX_TENSORS", 2)
    put(tmp_path, {files.INDEX_NAME: json.dumps({"weight_map": dict.fromkeys("abc", "absent")})})
    with pytest.raises(ValueError, match="3 tensors, over the limit"):
        bitlinear.load(tmp_path)
