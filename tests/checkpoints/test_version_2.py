"""Rotations, packed embeddings and heads, and experts, through each way in and out."""

import json
import pickle

import pytest
import torch
from checkpoint_fixtures import (
    IDS,
    assert_same_state,
    command,
    converted,
    distance,
    edit_json,
    edit_tensors,
    logits,
    make_ternary,
    randomised,
    tiny_model,
)
from safetensors.torch import load_file

import bitlinear
from bitlinear.checkpoints.storage import files
from bitlinear.embedding import BitEmbedding
from bitlinear.experts import BitExperts
from bitlinear.layer import Int8Linear

transformers = pytest.importorskip("transformers")

TIED = {"tie_word_embeddings": True}
INT8 = {"embeddings": "int8"}
QWEN_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 64}


@torch.no_grad()
def with_ternary(model, *suffixes):
    for name, parameter in model.named_parameters():
        if name.endswith(suffixes):
            scales = (torch.rand(*parameter.shape[:-1], 1) + 0.5).half() / 8
            parameter.copy_(torch.randint(-1, 2, parameter.shape) * scales)
    return model


def experts(*ternary):
    return with_ternary(tiny_model("Qwen3Moe", **QWEN_EXPERTS), *ternary)


def t5():
    config = transformers.T5Config(d_model=32, d_ff=64, d_kv=8, num_layers=1, vocab_size=64)
    return randomised(transformers.T5ForConditionalGeneration(config))


CASES = {
    "rotated": (tiny_model, {"rotate": True}),
    "int8, untied": (tiny_model, INT8),
    "int8, tied and scaled": (lambda: tiny_model("Gemma", head_dim=16, **TIED), INT8),
    "int8, tied four times": (t5, INT8),
    "ternary, tied, with a bias": (
        lambda: with_ternary(tiny_model("Bert", head="ForMaskedLM"), "word_embeddings.weight"),
        INT8,
    ),
    "ternary experts": (lambda: experts("experts.gate_up_proj", "experts.down_proj"), {}),
    "half-ternary experts": (lambda: experts("experts.gate_up_proj"), {"rotate": True}),
    "fitted experts, renamed": (
        lambda: tiny_model("Mixtral", num_local_experts=3),
        {"include": "experts", "rotate": True},
    ),
}


@torch.no_grad()
def output(model):
    extra = {"decoder_input_ids": IDS} if model.config.is_encoder_decoder else {}
    return model(IDS, **extra).logits


def version_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]["format_version"]


@pytest.mark.parametrize("case", CASES)
def test_every_route_gives_the_converted_model(tmp_path, case):
    build, options = CASES[case]
    model, source = build(), tmp_path / "float"
    cls, parameters = type(model), model.num_parameters()
    model.save_pretrained(source)
    bitlinear.convert(model, **options)
    config = bitlinear.BitLinearConfig(**options)
    models = [cls.from_pretrained(source, quantization_config=config)]

    flags = [f"--{name}" + f"={value}" * (value is not True) for name, value in options.items()]
    assert command("pack", source, tmp_path / "pack", *flags) == 0
    assert command("pack", tmp_path / "pack", tmp_path / "repacked") == 0
    bitlinear.save(model, tmp_path / "save")
    models[0].save_pretrained(tmp_path / "save_pretrained", max_shard_size="8KB")
    for route in ("pack", "repacked", "save", "save_pretrained"):
        folder = tmp_path / route
        assert version_of(folder) == 2
        models += [bitlinear.load(folder), cls.from_pretrained(folder)]
    models.append(bitlinear.load_into(build(), folder))
    models.append(bitlinear.load_into(converted(build(), **options), folder))
    models.append(pickle.loads(pickle.dumps(models[1])))
    for loaded in models:
        assert_same_state(loaded, model)
        assert torch.equal(output(loaded), output(model))
        assert loaded.num_parameters() == parameters
        assert loaded.get_memory_footprint() == model.get_memory_footprint()


@pytest.mark.parametrize("tied", [False, True])
def test_int8_embeddings_on_request(tmp_path, monkeypatch, device, tied):
    monkeypatch.setattr(files, "_PIECE_BYTES", 1000)  # which is not whole rows
    model = converted(tiny_model(tie_word_embeddings=tied))
    bitlinear.save(model, tmp_path / "floats")
    assert version_of(tmp_path / "floats") == 1
    before, parameters = logits(model), model.num_parameters(exclude_embeddings=True)
    report = bitlinear.convert(model, **INT8)
    options = ["--embeddings=int8", "--json", tmp_path / "report.json"]
    assert command("pack", tmp_path / "floats", tmp_path / "int8", *options) == 0
    errors = [t["error"] for t in json.loads((tmp_path / "report.json").read_text())["embeddings"]]
    assert errors == pytest.approx([table.error for table in report.embeddings], rel=1e-3)
    assert ("lm_head.weight" in load_file(tmp_path / "int8/model.safetensors")) != tied
    for loaded in (
        bitlinear.load(tmp_path / "floats", device, **INT8),
        bitlinear.load(tmp_path / "int8", device),
    ):
        assert isinstance(loaded.lm_head, Int8Linear)
        assert (loaded.lm_head.codes is loaded.model.embed_tokens.codes) == tied
        assert 0 < distance(logits(loaded).cpu(), before) < 0.05
        assert loaded.num_parameters(exclude_embeddings=True) == parameters
        weights = sum({t.data_ptr(): t.nbytes for t in loaded.state_dict().values()}.values())
        assert loaded.get_memory_footprint(return_buffers=False) == weights
        with pytest.warns(UserWarning, match="in floats"):
            assert len(loaded.resize_token_embeddings(70, mean_resizing=False).weight) == 70
    with pytest.raises(ValueError, match="embeddings must be"):
        bitlinear.load(tmp_path / "floats", embeddings="int4")


def test_ternary_tables_and_experts_in_floats_are_packed_unasked(tmp_path, device):
    model = experts("_proj", "_proj.weight", "embed_tokens.weight")
    model.lm_head.weight.data = model.model.embed_tokens.weight.data.clone()
    model.save_pretrained(tmp_path / "float")
    edit_json(tmp_path / "float/config.json", lambda config: config.update(TIED))
    assert command("pack", tmp_path / "float", tmp_path / "packed") == 0
    for folder in ("float", "packed"):
        loaded = bitlinear.load(tmp_path / folder, device)
        assert isinstance(loaded.model.layers[0].mlp.experts, BitExperts)
        assert loaded.lm_head.codes is loaded.model.embed_tokens.codes
        assert distance(logits(loaded).cpu(), logits(model)) < 1e-4


@pytest.fixture
def rotated_and_tied(tmp_path):
    model = converted(tiny_model(num_hidden_layers=2, **TIED), rotate=True)
    rotation = bitlinear.Hadamard(64, 32, torch.randint(2, (64,)) * 2 - 1)
    table = bitlinear.pack(model.lm_head.weight)
    model.model.embed_tokens = BitEmbedding(table, input_transform=rotation)
    model.lm_head = bitlinear.BitLinear(table)
    model.lm_head.tie_to(model.model.embed_tokens)
    # One module, which several layers hold.
    attention = model.model.layers[0].self_attn
    attention.k_proj.input_transform = attention.q_proj.input_transform
    model.save_pretrained(tmp_path / "model")
    return model, tmp_path / "model"


@pytest.mark.parametrize("offloaded", [None, "model.layers.1", "model.embed_tokens"])
def test_a_rotated_tied_head(rotated_and_tied, offloaded):
    model, folder = rotated_and_tied
    parts = ["embed_tokens", "rotary_emb", "layers.0", "layers.1", "norm"]
    places = {f"model.{part}": "disk" if f"model.{part}" == offloaded else "cpu" for part in parts}
    places["lm_head"] = places["model.embed_tokens"]
    options = {"device_map": places, "offload_folder": folder.parent / "disk"} if offloaded else {}
    loaded = type(model).from_pretrained(folder, **options)
    assert torch.equal(logits(loaded), logits(model))
    bitlinear.save(loaded, folder.parent / "again")
    again = bitlinear.load(folder.parent / "again")
    assert_same_state(again, model)
    assert again.lm_head.codes is again.model.embed_tokens.codes


def test_a_head_follows_the_embedding_of_a_base_model(tmp_path):
    model = converted(tiny_model(**TIED), **INT8)
    model.model.save_pretrained(tmp_path)
    assert_same_state(type(model).from_pretrained(tmp_path), model)


def test_inspect_shows_it_all(rotated_and_tied, tmp_path, capsys):
    assert command("inspect", rotated_and_tied[1], "--json", tmp_path / "report.json") == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert (
        "version 2" in printed and "16 layers, by Hadamard blocks of 32 and 64 and 128" in printed
    )
    assert "tied to lm_head" in printed and "Without loss" not in printed
    layers = json.loads((tmp_path / "report.json").read_text())["layers"]
    assert (layers[0]["kind"], layers[-1]["tied_to"]) == ("embedding", "model.embed_tokens")
    make_ternary(experts()).save_pretrained(tmp_path / "experts")
    assert command("inspect", tmp_path / "experts") == 0
    assert "Experts: 1 sets" in " ".join(capsys.readouterr().out.split())


SIGNS = "model.layers.0.mlp.up_proj.input_transform.signs"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop(SIGNS), SIGNS),
        (lambda t: t[SIGNS].zero_(), "up_proj.*signs"),
        (lambda t: t.update({SIGNS: t[SIGNS][1:].clone()}), SIGNS),
        (lambda t: t["model.embed_tokens.scales"].fill_(torch.inf), "embed_tokens.*Inf"),
    ],
)
def test_damage_is_refused_by_name(rotated_and_tied, change, message):
    model, folder = rotated_and_tied
    edit_tensors(folder, change)
    for load in (bitlinear.load, type(model).from_pretrained):
        with pytest.raises(ValueError, match=message):
            load(folder)


def test_version_1_cannot_hold_anything_new(rotated_and_tied):
    folder = rotated_and_tied[1]
    edit_json(folder / "config.json", lambda c: c["quantization_config"].update(format_version=1))
    with pytest.raises(ValueError, match=r"format_version 1.*version 2"):
        bitlinear.load(folder)


def test_embeddings_that_a_model_lacks_cannot_be_asked_for(tmp_path):
    model = tiny_model("ViT", head="Model", image_size=8, patch_size=4)
    bitlinear.save(converted(model), tmp_path)
    with pytest.raises(ValueError, match="no token embedding"):
        bitlinear.load(tmp_path, **INT8)


@pytest.mark.gpu
@pytest.mark.parametrize("packing", [False, True])
def test_rotated_experts_offloaded_from_a_gpu(tmp_path, packing):
    model, options = experts("experts.gate_up_proj", "experts.down_proj"), {"rotate": True} | INT8
    if not packing:
        bitlinear.convert(model, **options)
    model.save_pretrained(tmp_path)
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"], 0)
    loaded = type(model).from_pretrained(
        tmp_path,
        device_map=places | {"model.layers.0": "cpu"},
        quantization_config=bitlinear.BitLinearConfig(**options) if packing else None,
    )
    assert loaded.model.layers[0].mlp.experts.down_proj.codes.is_meta
    assert distance(logits(loaded).cpu(), logits(model)) < (0.3 if packing else 1e-4)


def test_packing_on_load_refuses_weights_in_a_rotated_basis(tmp_path):
    model = tiny_model()
    model.save_pretrained(tmp_path)
    (tmp_path / "hadamard_packing.json").write_text("{}")
    with pytest.raises(ValueError, match=r"hadamard_packing\.json.*bitlinear\.load"):
        type(model).from_pretrained(tmp_path, quantization_config=bitlinear.BitLinearConfig())
