import json
import random
import struct
import sys

import pytest
import torch
from checkpoint_fixtures import (
    assert_same_state,
    command,
    edit_json,
    make_ternary,
    tiny_model,
    tiny_tokenizer,
    write_bitnet,
    write_cortex,
    write_gguf,
)

import bitlinear
from bitlinear.checkpoints import open_checkpoint

pytest.importorskip("transformers")

INDEX = "model.safetensors.index.json"
ODD_VALUES = [None, True, -1, 0, 3, 2**40, 1.5, "", "x", "(", [], [0], ["("], [[]], {}, {"a": 1}]


@pytest.fixture
def sharded(tmp_path):
    make_ternary(tiny_model()).save_pretrained(tmp_path / "source", max_shard_size="80KB")
    return tmp_path / "source"


@pytest.fixture
def gguf_path(tmp_path):
    tokenizer = {"model": "gpt2", "pre": "gpt-2", "tokens": ["a", "b", "ab"], "merges": ["a b"]}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in tokenizer.items()}
    types = {"token_embd.weight": "Q4_0", "blk.0.attn_q.weight": "I2_S"}
    model = make_ternary(tiny_model())
    return write_gguf(tmp_path / "m.gguf", model, "llama", "Q2_0", types, metadata=metadata)


def assert_refused(source, message, capsys):
    """By the API and by both commands, in one line and with nothing written."""
    with pytest.raises((ValueError, OSError), match=message):
        bitlinear.load(source)
    before = set(source.parent.iterdir())
    for arguments in (("pack", source, source.parent / "out"), ("inspect", source)):
        capsys.readouterr()
        assert command(*arguments) == 1
        assert len(capsys.readouterr().err.splitlines()) == 1
    assert set(source.parent.iterdir()) == before


def first_shard(folder):
    return min(folder.glob("*.safetensors"))


def rewrite(path, change):
    path.write_bytes(change(path.read_bytes()))


def set_config(**fields):
    return lambda folder: edit_json(folder / "config.json", lambda config: config.update(fields))


def set_shard(name):
    entry = {"model.norm.weight": name}
    return lambda folder: edit_json(folder / INDEX, lambda index: index["weight_map"].update(entry))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: first_shard(f).unlink(), "shard model-00001.*is missing"),
        (lambda f: (f / INDEX).unlink(), "index.json is missing"),
        (lambda f: rewrite(first_shard(f), lambda b: b[:-1]), "00001.*truncated"),
        (lambda f: rewrite(first_shard(f), lambda b: b[:40]), "00001.*truncated"),
        (lambda f: rewrite(first_shard(f), lambda b: b""), "00001.*empty"),
        (lambda f: rewrite(first_shard(f), lambda b: b"\xff" * 8 + b[8:]), "over the limit"),
        (lambda f: first_shard(f).write_text("version 1\noid sha256:0"), "Git LFS"),
        (lambda f: rewrite(f / "config.json", lambda b: b[:-9]), "config.json is not valid JSON"),
        (lambda f: (f / "config.json").write_text("[" * 100_000), "config.json is not valid JSON"),
        (lambda f: (f / "config.json").write_text("[]"), "JSON object"),
        (set_shard("../model.safetensors"), "outside its folder"),
        (set_shard("/model.safetensors"), "outside its folder"),
        (set_shard("..\\model.safetensors"), "outside its folder"),
        (set_shard("C:model.safetensors"), "outside its folder"),
        (set_config(intermediate_size=96), r"gate_proj.weight is float32 \[128, 64\].*\[96, 64\]"),
        (set_config(vocab_size=10**12), "embed_tokens"),
        (set_config(num_hidden_layers=2), "lacks.*layers.1"),
        (set_config(num_hidden_layers=10**9), "num_hidden_layers"),
        (set_config(hidden_act="none such"), "config does not describe"),
        (set_config(rms_norm_eps=float("nan")), "NaN"),
        (set_config(dtype="int8"), "dtype"),
    ],
)
def test_damaged_folders(sharded, capsys, damage, message):
    damage(sharded)
    assert_refused(sharded, message, capsys)


def patch(offset, layout, value):
    data = struct.pack(layout, value)
    return lambda content: content[:offset] + data + content[offset + len(data) :]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda content: content[:-40], "truncated"),
        (lambda content: content[: len(content) // 2], "truncated"),
        (lambda content: content[:100], "truncated"),
        (lambda content: b"", "truncated"),
        (lambda content: b"GGML" + content[4:], "not a GGUF file"),
        (patch(4, "<I", 4), "version 4"),
        (patch(4, ">I", 3), "big-endian"),
        (patch(8, "<Q", 2**60), "tensors, over the limit"),
        (patch(16, "<Q", 2**60), "keys, over the limit"),
        (patch(24, "<Q", 2**60), "past the end"),
        (lambda content: content.replace(b"block_count", b"block_xxxxx"), "block_count"),
    ],
)
def test_damaged_gguf_files(gguf_path, capsys, change, message):
    rewrite(gguf_path, change)
    assert_refused(gguf_path, message, capsys)


def test_sources_that_are_not_checkpoints(tmp_path, capsys):
    assert_refused(tmp_path / "absent", "does not exist", capsys)
    (tmp_path / "folder").mkdir()
    assert_refused(tmp_path / "folder", "no .safetensors or .gguf", capsys)
    torch.save({}, tmp_path / "folder" / "pytorch_model.bin")
    assert_refused(tmp_path / "folder", "pickled", capsys)
    assert_refused(tmp_path / "folder" / "pytorch_model.bin", "pickled", capsys)


def test_a_hub_failure_names_the_source(monkeypatch, capsys):
    def fail(*args, **kwargs):
        raise LookupError("404\nnot found")

    monkeypatch.setattr("huggingface_hub.list_repo_files", fail)
    assert command("inspect", "nobody/nothing") == 1
    assert "nobody/nothing is not a local path" in capsys.readouterr().err


def test_a_config_cannot_name_a_kernel_to_fetch(sharded):
    set_config(attn_implementation="no such", _attn_implementation="no such")(sharded)
    assert bitlinear.load(sharded).config._attn_implementation == "sdpa"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(sharded, encoding):
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({"?": 0, "é": 1}, unk_token="?"))
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(sharded)
    expected = bitlinear.load(sharded)
    for path in sharded.glob("*.json"):
        path.write_text(path.read_text("utf-8"), encoding=encoding, newline="\r\n")
    assert bitlinear.load_tokenizer(sharded)("é").input_ids == [1]
    assert_same_state(bitlinear.load(sharded), expected)
    assert command("pack", sharded, sharded.parent / "out") == 0
    assert_same_state(type(expected).from_pretrained(sharded.parent / "out"), expected)


@pytest.mark.parametrize("library", ["gguf", "transformers"])
def test_a_missing_library_is_named_with_its_repair(gguf_path, monkeypatch, library):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(ImportError, match=f'pip install "?{library}'):
        bitlinear.load(gguf_path)


def read_everything(source):
    """Damage may go unnoticed, where it makes another valid file. It may not crash a reader."""
    try:
        checkpoint = open_checkpoint(source)
        for stored in checkpoint.tensors.values():
            stored.read()
        for layer in checkpoint.layers.values():
            layer.read(torch.device("cpu"))
        if source.suffix == ".gguf":
            bitlinear.load_tokenizer(source)
    except (ValueError, FileNotFoundError):
        return "refused"
    return "read"


def mutate_bytes(content, header_size, rng):
    damaged = bytearray(content)
    for _ in range(rng.randint(1, 3)):
        position = rng.randrange(header_size)
        size = rng.choice([1, 1, 1, 4, 8])
        new = rng.choice([rng.randbytes(size), b"\xff" * size, bytes(size), b"\x01", b"9"])
        damaged[position : position + len(new)] = new
    return damaged[: rng.randrange(len(damaged))] if rng.random() < 0.05 else damaged


def mutate_json(value, rng):
    if not isinstance(value, dict) or not value or rng.random() < 0.05:
        return rng.choice(ODD_VALUES)
    nested = [key for key in value if key in ("quantization_config", "layers")]
    key = rng.choice(nested if nested and rng.random() < 0.7 else sorted(value))
    others = {name: item for name, item in value.items() if name != key}
    return others if rng.random() < 0.15 else others | {key: mutate_json(value[key], rng)}


@pytest.mark.filterwarnings("ignore")
def test_fuzzed_gguf_headers(gguf_path):
    content, rng, outcomes = gguf_path.read_bytes(), random.Random(0), set()
    header_size = content.rindex(b"output.weight") + 48
    for _ in range(600):
        gguf_path.write_bytes(mutate_bytes(content, header_size, rng))
        outcomes.add(read_everything(gguf_path))
    assert outcomes == {"read", "refused"}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", ["bitlinear", "bitnet", "cortex"])
def test_fuzzed_folders(tmp_path, format):
    model, rng, outcomes = tiny_model(), random.Random(0), set()
    if format == "bitlinear":
        bitlinear.convert(model)
        bitlinear.save(model, tmp_path)
    elif format == "bitnet":
        options = {"use_rms_norm": True, "rms_norm_eps": 1e-6, "modules_to_not_convert": ["x"]}
        write_bitnet(tmp_path, model, linear_class="autobitlinear", **options)
    else:
        write_cortex(tmp_path, model)
    weights, config = tmp_path / "model.safetensors", tmp_path / "config.json"
    content, fields = weights.read_bytes(), json.loads(config.read_text())
    for _ in range(100):
        weights.write_bytes(mutate_bytes(content, 8 + int.from_bytes(content[:8], "little"), rng))
        outcomes.add(read_everything(tmp_path))
    weights.write_bytes(content)
    for _ in range(60):
        config.write_text(json.dumps(mutate_json(fields, rng)))
        outcomes.add(read_everything(tmp_path))
    assert outcomes == {"read", "refused"}


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("config.json", {"vocab_size": "many"}, "vocab_size"),
        ("tokenizer.json", {"model": 3}, "cannot load the tokenizer"),
        ("generation_config.json", {"max_new_tokens": -1}, "max_new_tokens"),
    ],
)
def test_generate_names_a_bad_setting_in_one_line(sharded, capsys, name, change, message):
    tiny_tokenizer().save_pretrained(sharded)
    edit_json(sharded / name, lambda content: content.update(change))
    capsys.readouterr()
    assert command("generate", sharded, "w3") == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
