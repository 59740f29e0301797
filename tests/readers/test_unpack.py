import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from checkpoint_fixtures import (
    IDS,
    command,
    distance,
    logits,
    make_ternary,
    projections,
    snapshot,
    tiny_model,
    write_bitnet,
    write_cortex,
)
from examples import fenced
from published import transformers, wide, with_ternary, write_gguf
from safetensors.torch import load_file
from test_mlx import write_qwen35
from test_qwen35_gguf import bonsai2
from test_rotated_safetensors import write_rotated
from torch import nn

import bitlinear


def rotated_gguf(path):
    model, *parts = bonsai2(tied=True)
    write_gguf(path, "qwen35", *parts)
    return model


def saved(model, **options):
    def write(path):
        packed = model()
        bitlinear.convert(packed, **options)
        bitlinear.save(packed, path)
        return packed

    return write


def mixture(kind, **sizes):
    model = wide(kind, num_experts_per_tok=2, **sizes)
    with_ternary(model, "_proj")
    return model


def gpt2():
    config = transformers.GPT2Config(vocab_size=64, n_embd=64, n_layer=1, n_head=2, eos_token_id=1)
    return transformers.GPT2LMHeadModel(config).eval()


def with_bitnet_layers(path):
    write_bitnet(path, tiny_model(attention_bias=True), linear_class="autobitlinear")
    return bitlinear.load(path, activations="float")


def with_cortex_layers(path):
    write_cortex(path, model := tiny_model(rms_norm_eps=1e-5))
    return model


SOURCES = {
    "rotated GGUF": rotated_gguf,
    "rotated MLX": lambda path: write_qwen35(path, schema=2),
    "rotated floats": lambda path: write_rotated(path, wide("Llama"), "proj|embed|lm_head"),
    "bitnet": with_bitnet_layers,
    "cortex": with_cortex_layers,
    "ours, tied": saved(
        lambda: tiny_model(tie_word_embeddings=True), rotate=True, embeddings="int8"
    ),
    "ours, Conv1D": saved(gpt2, bases=2),
    "ours, experts": saved(lambda: mixture("Mixtral", num_local_experts=4)),
}


@pytest.mark.filterwarnings("ignore:.*ruin")
@pytest.mark.parametrize("write", SOURCES.values(), ids=SOURCES)
def test_plain_transformers_gives_the_same_output(tmp_path, write):
    expected, out = logits(write(tmp_path / "source")), tmp_path / "out"
    assert command("unpack", tmp_path / "source", out, "--dtype", "float32") == 0
    assert not any("quantization" in key for key in json.loads((out / "config.json").read_text()))
    assert not list(out.glob("hadamard*"))
    plain, found = transformers.AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not any(found.values()), found
    assert distance(logits(plain), expected) < 2e-5
    assert not (
        plain.config.tie_word_embeddings
        and "lm_head.weight" in load_file(out / "model.safetensors")
    )


def test_experts_get_their_published_names(tmp_path):
    sizes = {"num_experts": 4, "moe_intermediate_size": 128}
    saved(lambda: mixture("Qwen3Moe", **sizes))(tmp_path / "source")
    mixture("Qwen3Moe", **sizes).save_pretrained(tmp_path / "original")
    assert command("unpack", tmp_path / "source", tmp_path / "out") == 0
    names = [set(load_file(tmp_path / name / "model.safetensors")) for name in ("out", "original")]
    assert names[0] == names[1]


@pytest.mark.filterwarnings("ignore:.*ruin")
def test_a_network_that_is_not_from_transformers(tmp_path):
    def network():
        return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64))

    packed, plain, x = (
        saved(network, rotate=True)(tmp_path / "source"),
        network(),
        torch.randn(3, 64),
    )
    assert command("unpack", tmp_path / "source", tmp_path / "out") == 0
    plain.load_state_dict(load_file(tmp_path / "out" / "model.safetensors"))
    assert distance(plain(x).detach(), packed(x).detach()) < 1e-5


def test_what_a_float_model_loses_is_said(tmp_path, capsys):
    write_bitnet(tmp_path / "source", tiny_model(dtype=torch.bfloat16))
    assert (
        command("unpack", tmp_path / "source", tmp_path / "out", "--json", tmp_path / "r.json") == 0
    )
    report, printed = json.loads((tmp_path / "r.json").read_text()), capsys.readouterr().out
    assert report["dtype"] == "bfloat16" and 0 < report["rounding_error"] < 2**-8
    assert "--dtype float32" in printed and "activations to int8" in printed


def test_a_norm_inside_a_layer_is_refused_and_nothing_is_replaced(tmp_path, capsys):
    write_bitnet(tmp_path / "plain", tiny_model())
    write_bitnet(tmp_path / "normed", tiny_model(), use_rms_norm=True)
    assert command("unpack", tmp_path / "plain", tmp_path / "out") == 0
    before = snapshot(tmp_path / "out")
    assert command("unpack", tmp_path / "plain", tmp_path / "out") == 1
    assert command("unpack", tmp_path / "normed", tmp_path / "out", "--force") == 1
    assert "a norm of its own" in capsys.readouterr().err
    assert snapshot(tmp_path / "out") == before
    assert command("unpack", tmp_path / "plain", tmp_path / "out", "--force") == 0


@pytest.mark.filterwarnings("ignore")
def test_onnx_takes_the_result_as_the_docs_show(tmp_path, monkeypatch):
    pytest.importorskip("onnxscript")
    runtime = pytest.importorskip("onnxruntime")
    monkeypatch.chdir(tmp_path)
    packed = saved(tiny_model, rotate=True, embeddings="int8")("packed")
    assert command("unpack", "packed", "plain") == 0
    (example,) = [code for code in fenced("docs/integrations.md", "python") if "onnx" in code]
    exec(example, {})
    ids = IDS[:, 3:7]
    result = runtime.InferenceSession("model.onnx").run(None, {"input_ids": ids.numpy()})[0]
    assert distance(torch.from_numpy(result), packed(ids).logits.detach()) < 1e-4


@pytest.mark.hub
@pytest.mark.skipif("LLAMA_CPP" not in os.environ, reason="LLAMA_CPP must name llama.cpp's source")
def test_a_ternary_model_survives_llama_cpps_converter(tmp_path):
    # The converter knows a tokenizer only by its hash, so this has to be a published one.
    tokenizer = bitlinear.load_tokenizer("HuggingFaceTB/SmolLM2-135M")
    model = make_ternary(wide("Llama", vocab_size=len(tokenizer), tie_word_embeddings=True), 256)
    bitlinear.convert(model)
    bitlinear.save(model, tmp_path / "packed")
    tokenizer.save_pretrained(tmp_path / "packed")
    assert command("unpack", tmp_path / "packed", tmp_path / "out") == 0
    converter = Path(os.environ["LLAMA_CPP"], "convert_hf_to_gguf.py")
    options = ["--outtype", "tq2_0", "--outfile", tmp_path / "m.gguf"]
    subprocess.run([sys.executable, converter, tmp_path / "out", *options], check=True)
    back = bitlinear.load(tmp_path / "m.gguf")
    for name, layer in projections(model).items():
        assert torch.equal(back.get_submodule(name).packed.unpack(), layer.packed.unpack()), name
    assert distance(logits(back), logits(model)) < 1e-3  # its embedding is in float16
