import errno
import json
import os
import signal
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
from checkpoint_fixtures import (
    assert_same_state,
    command,
    distance,
    edit_json,
    edit_tensors,
    logits,
    make_ternary,
    packed_layers,
    snapshot,
    tiny_model,
    write_bitnet,
)
from safetensors.torch import load_file, save_file
from torch import nn

import bitlinear
from bitlinear.checkpoints.storage import files, hub
from bitlinear.swap import recipe

transformers = pytest.importorskip("transformers")

UP_PROJ = "model.layers.0.mlp.up_proj"


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "mon modèle"
    tiny_model().save_pretrained(folder)
    return folder


def report_of(*arguments, tmp_path):
    assert command(*arguments, "--json", tmp_path / "report.json") == 0
    return json.loads((tmp_path / "report.json").read_text())


def test_options_and_report(source, tmp_path, capsys):
    out = tmp_path / "deep" / "out"
    options = ["--bases", 4, "--skip", "o_proj", "--layer", "down_proj=3:128"]
    report = report_of("pack", source, out, *options, "--activations", "int8", tmp_path=tmp_path)
    expected = transformers.AutoModelForCausalLM.from_pretrained(source)
    overrides = {"down_proj": {"bases": 3, "group_size": 128}}
    converted = bitlinear.convert(expected, 4, "auto", "int8", ["o_proj"], overrides=overrides)
    assert_same_state(bitlinear.load(out), expected)
    assert report["bytes"] == (out / "model.safetensors").stat().st_size
    described = json.loads(json.dumps(converted.to_dict()))
    for key in ("converted", "skipped", "converted_share", "bits_per_weight", "lossless"):
        assert report[key] == described[key], key
    printed = capsys.readouterr()
    assert "Fitted, with some loss" in printed.out and "Packing: 100%" in printed.err


def test_the_summary_is_short_and_leads_on(tmp_path, capsys):
    tiny_model(num_hidden_layers=8).save_pretrained(tmp_path / "my model")
    assert command("pack", tmp_path / "my model", tmp_path / "out") == 0
    printed = capsys.readouterr().out
    assert len(printed.splitlines()) < 15 and "--rotate --embeddings int8 --bits 6.75" in printed
    assert f"bitlinear compare '{tmp_path / 'my model'}'" in printed
    assert command("pack", tmp_path / "out", tmp_path / "again", "--layers", "--rotate") == 0
    printed = capsys.readouterr()
    assert printed.out.count("_proj ") == 56 and "recipe" not in printed.out
    assert "nothing was rotated" in printed.err


def test_a_later_layer_option_changes_only_what_it_names(source, tmp_path):
    options = ["--layer=mlp=2", "--layer=down_proj=4", "--layer=mlp=:128"]
    report = report_of("pack", source, tmp_path / "out", *options, tmp_path=tmp_path)
    formats = [(layer["bases"], layer["group_size"]) for layer in report["converted"][-2:]]
    assert formats == [(2, 128), (4, 128)]


def test_version(capsys):
    with pytest.raises(SystemExit):
        command("--version")
    assert capsys.readouterr().out == f"bitlinear {bitlinear.__version__}\n"


def test_fitting_on_a_device(source, tmp_path, device):
    report = report_of("pack", source, tmp_path / "out", "--device", device, tmp_path=tmp_path)
    original, loaded = load_file(source / "model.safetensors"), bitlinear.load(tmp_path / "out")
    for layer in report["converted"]:
        weight = loaded.get_submodule(layer["name"]).packed.unpack()
        error = distance(weight, original[f"{layer['name']}.weight"])
        assert error == pytest.approx(layer["error"], rel=1e-3) and error < 0.06


def test_it_says_which_job_it_did(tmp_path, capsys):
    model = make_ternary(tiny_model(), 64)
    model.save_pretrained(tmp_path / "ternary", max_shard_size="30KB")
    assert report_of("pack", tmp_path / "ternary", tmp_path / "a", tmp_path=tmp_path)["lossless"]
    assert "without loss" in capsys.readouterr().out
    assert distance(logits(bitlinear.load(tmp_path / "a")), logits(model)) < 1e-5

    tiny_model().save_pretrained(tmp_path / "float")
    assert command("pack", tmp_path / "float", tmp_path / "b", "--bases", 1) == 0
    assert "ruin" in capsys.readouterr().err


def test_leftovers_take_another_dtype_only_on_request(source, tmp_path, capsys):
    for name, options in (("float32", []), ("float16", ["--dtype", "float16"])):
        assert command("pack", source, tmp_path / name, *options) == 0
        stored = load_file(tmp_path / name / "model.safetensors")
        assert stored["model.norm.weight"].dtype == getattr(torch, name)
        assert logits(bitlinear.load(tmp_path / name)).dtype == getattr(torch, name)
    edit_tensors(source, lambda tensors: tensors["model.norm.weight"].fill_(1e5))
    assert command("pack", source, tmp_path / "overflow", "--dtype", "float16") == 1
    assert "model.norm.weight has values too large" in capsys.readouterr().err


def test_calibration_writes_the_same_kind_of_folder(source, tmp_path):
    save_file({"input_ids": torch.randint(64, (8, 32))}, tmp_path / "inputs.safetensors")
    (source / "LICENSE").write_text("terms")
    options = ["--calibration", tmp_path / "inputs.safetensors", "--dtype", "bfloat16"]
    report = report_of("pack", source, tmp_path / "out", *options, tmp_path=tmp_path)
    assert all(layer["output_error"] for layer in report["converted"])
    loaded = bitlinear.load(tmp_path / "out")
    assert loaded.dtype == torch.bfloat16 and len(packed_layers(loaded)) == 7
    assert (tmp_path / "out" / "LICENSE").read_text() == "terms"


def test_companions_come_along_and_other_weights_do_not(source, tmp_path):
    (source / "1_Pooling").mkdir()
    for name in ("vocab.txt", "1_Pooling/config.json", "pytorch_model.bin", "other.safetensors"):
        (source / name).write_text("{}")
    (source / "tokenizer_config.json").write_text('{"a": "é"}', encoding="utf-8-sig")
    assert command("pack", source, source / "packed") == 0
    written = snapshot(source / "packed")
    assert written.keys() == {
        "1_Pooling/config.json",
        "config.json",
        "generation_config.json",
        "model.safetensors",
        "tokenizer_config.json",
        "vocab.txt",
    }
    assert written["tokenizer_config.json"] == '{"a": "é"}'.encode()


class Unknown(nn.Module):
    def __init__(self, linear=nn.Linear):
        super().__init__()
        self.tok_embeddings = nn.Embedding(64, 48)
        self.lookup = nn.Embedding(8, 48)
        self.square = linear(48, 48)
        self.wide = linear(48, 96)
        self.lm_head = nn.Linear(96, 64, bias=False)


def conv1d(inputs, outputs):
    return transformers.pytorch_utils.Conv1D(outputs, inputs)


@pytest.mark.parametrize("linear", [nn.Linear, conv1d])
def test_a_bare_file_is_packed_by_names(tmp_path, capsys, linear):
    model, path = Unknown(linear), tmp_path / "weights.safetensors"
    save_file(model.state_dict(), path)
    assert command("pack", path, tmp_path / "guessed") == 0
    printed = capsys.readouterr()
    assert "tok_embeddings: named like an embedding" in printed.out
    assert "chosen by their names" in printed.err
    with pytest.raises(ValueError, match=r"lookup is packed.*Embedding.*--skip"):
        bitlinear.load_into(Unknown(linear), tmp_path / "guessed")

    assert command("pack", path, tmp_path / "out", "--skip", "lookup", "--include", "lm_head") == 0
    bitlinear.convert(model, include="lm_head")
    assert_same_state(bitlinear.load_into(Unknown(linear), tmp_path / "out"), model)


def test_a_square_weight_never_loads_transposed(tmp_path):
    model, path = nn.Sequential(conv1d(32, 32)), tmp_path / "square.safetensors"
    save_file(model.state_dict(), path)
    assert command("pack", path, tmp_path / "wrong") == 0
    with pytest.raises(ValueError, match="--transposed"):
        bitlinear.load_into(model, tmp_path / "wrong")
    assert command("pack", path, tmp_path / "right", "--transposed", "*") == 0
    x = torch.randn(4, 32)
    expected = model(x).detach()
    assert distance(bitlinear.load_into(model, tmp_path / "right")(x).detach(), expected) < 0.1


@pytest.mark.parametrize("model_type", ["llama", "never_heard_of"])
def test_an_unknown_architecture_packs_and_its_code_never_runs(source, tmp_path, model_type):
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    (source / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    auto_map = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Custom"}
    fields = {"model_type": model_type, "architectures": ["Custom"], "auto_map": auto_map}
    edit_json(source / "config.json", lambda config: config.update(fields))
    assert command("pack", source, tmp_path / "out") == command("inspect", source) == 0
    with pytest.raises(ValueError, match=r"never run.*load_into"):
        bitlinear.load(tmp_path / "out")
    assert len(packed_layers(bitlinear.load_into(model, tmp_path / "out"))) == 7
    assert not (tmp_path / "ran").exists()


def test_nothing_is_overwritten_without_force(source, tmp_path, capsys):
    out = tmp_path / "out"
    out.mkdir()
    assert command("pack", source, out) == 0
    (out / "notes.md").write_text("mine")
    (out / "chat_template.jinja").write_text("the old model's")
    before = snapshot(out)
    assert command("pack", source, out, "--bases", 4) == 1
    assert "--force" in capsys.readouterr().err and snapshot(out) == before
    assert command("pack", source, out, "--bases", 4, "--force") == 0
    assert bitlinear.load(out).get_submodule(UP_PROJ).packed.bases == 4
    assert snapshot(out).keys() == before.keys() - {"chat_template.jinja"}


def test_the_source_is_never_overwritten(source, tmp_path, capsys):
    (tmp_path / "alias").symlink_to(source)
    (tmp_path / "links").mkdir()
    for path in source.iterdir():
        (tmp_path / "links" / path.name).symlink_to(path)
    weights, before = source / "model.safetensors", snapshot(source)
    for given, out in [
        (source, source),
        (source, tmp_path / "alias"),
        (source, tmp_path),
        (source, weights),
        (source, source / "absent" / ".."),
        (weights, source),
        (weights, weights),
        (tmp_path / "links", source),
    ]:
        assert command("pack", given, out, "--force") == 1
        assert "source" in capsys.readouterr().err.replace(str(tmp_path), "")
    assert snapshot(source) == before


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize(
    ("target", "error", "message"),
    [
        ((recipe, "pack"), KeyboardInterrupt(), "interrupted"),
        ((os, "fsync"), OSError(errno.ENOSPC, "No space left on device"), "No space left"),
        ((Path, "rename"), KeyboardInterrupt(), "interrupted"),
    ],
)
def test_a_failure_changes_nothing(
    source, tmp_path, monkeypatch, capsys, exists, target, error, message
):
    if exists:
        assert command("pack", source, tmp_path / "out", "--bases", 4) == 0
    before, entries = snapshot(tmp_path), set(tmp_path.rglob("*"))
    original, calls = getattr(*target), iter(range(100))
    failing_call = 5 if exists and target[1] == "rename" else 1

    def failing(*args, **kwargs):
        if next(calls) == failing_call:
            raise error
        return original(*args, **kwargs)

    monkeypatch.setattr(*target, failing)
    assert command("pack", source, tmp_path / "out", "--force") != 0
    assert message in capsys.readouterr().err
    assert snapshot(tmp_path) == before and set(tmp_path.rglob("*")) == entries


KILLED = """
import os, sys
from bitlinear.checkpoints.storage.writer import FolderWriter
from bitlinear.cli import main
FolderWriter._write_shard = lambda self: os.kill(os.getpid(), int(sys.argv[1]))
sys.exit(main(sys.argv[2:]))
"""


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
@pytest.mark.parametrize("name", ["SIGTERM", "SIGKILL"])
def test_a_killed_process_leaves_nothing_that_loads(tmp_path, name):
    path, out = tmp_path / "weights.safetensors", tmp_path / "out"
    save_file({"fc.weight": torch.randn(8, 64)}, path)
    arguments = [sys.executable, "-c", KILLED, str(int(getattr(signal, name))), "pack", path, out]
    result = subprocess.run(arguments, capture_output=True, text=True)
    assert result.returncode and "Traceback" not in result.stderr
    assert not out.exists() and not list(tmp_path.rglob("config.json"))
    assert command("pack", path, out) == 0
    assert set(tmp_path.iterdir()) == {path, out}


def test_only_one_weight_is_in_memory_at_a_time(tmp_path, monkeypatch):
    tiny_model(num_hidden_layers=6).save_pretrained(tmp_path / "source")
    read_bytes, live, counts = files.read_bytes, weakref.WeakSet(), []

    def counting(*args):
        data = read_bytes(*args)
        live.add(data.untyped_storage())
        counts.append(len(live))
        return data

    monkeypatch.setattr(files, "read_bytes", counting)
    assert command("pack", tmp_path / "source", tmp_path / "out") == 0
    assert len(counts) == 57 and max(counts) <= 2


def test_a_nan_weight_is_refused_by_name(source, tmp_path, capsys):
    edit_tensors(source, lambda tensors: tensors[f"{UP_PROJ}.weight"][3].fill_(torch.nan))
    assert command("pack", source, tmp_path / "out") == 1
    assert f"{UP_PROJ}.weight" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [source]


def test_inspect_reads_no_values(source, tmp_path, monkeypatch, capsys):
    bitnet = write_bitnet(tmp_path / "bitnet", tiny_model(), use_rms_norm=True)
    assert command("pack", source, tmp_path / "packed") == 0
    monkeypatch.delattr(files, "read_bytes")
    for folder, format, lossless, bits, bases in [
        (source, "float", None, 32, None),
        (bitnet, "bitnet", True, 2 + 7 * 32 / 36864, 1),
        (tmp_path / "packed", "bitlinear", True, 6.75, 3),
    ]:
        report = report_of("inspect", folder, "--layers", tmp_path=tmp_path)
        assert format in report["format"] and report["lossless"] is lossless
        assert report["bits_per_weight"] == pytest.approx(bits)
        assert [layer["bases"] for layer in report["layers"]] == [bases] * 7
        assert UP_PROJ in capsys.readouterr().out


@pytest.mark.hub
def test_inspect_downloads_no_weights(tmp_path, monkeypatch):
    monkeypatch.delattr(hub, "download")
    report = report_of("inspect", "openai-community/gpt2", tmp_path=tmp_path)
    assert len(report["layers"]) == 48 and report["layers"][0]["shape"] == [2304, 768]


@pytest.mark.hub
@torch.no_grad()
def test_a_hub_model_with_half_precision_leftovers(tmp_path):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    kept = [argument for layer in range(1, 6) for argument in ("--skip", f"layer.{layer}")]
    assert command("pack", name, tmp_path, "--dtype", "float16", *kept) == 0
    inputs = bitlinear.load_tokenizer(tmp_path)("Ternary weights are small.", return_tensors="pt")
    expected = transformers.AutoModel.from_pretrained(name)(**inputs).last_hidden_state
    loaded = bitlinear.load(tmp_path, dtype=torch.float32)
    assert len(packed_layers(loaded)) == 7
    assert 0 < distance(loaded(**inputs).last_hidden_state, expected) < 0.1
