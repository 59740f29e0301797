import copy
import json
import math

import pytest
import torch
from checkpoint_fixtures import (
    assert_same_state,
    edit_json,
    edit_tensors,
    logits,
    packed_layers,
    snapshot,
    tiny_model,
)
from hypothesis import given
from hypothesis import strategies as st
from reference import DTYPES, random_case
from safetensors.torch import load_file, save_file
from torch import nn

import bitlinear
from bitlinear.checkpoints.storage import writer


class Net(nn.Module):
    """A shared layer, a tied head, a parent that reads `.weight`, and buffers."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(20, 32)
        self.attention = nn.MultiheadAttention(32, 2)
        self.first = self.again = nn.Linear(32, 32)
        self.rest = nn.Sequential(
            nn.Linear(32, 67, bias=False), nn.BatchNorm1d(67), nn.Linear(67, 32)
        )
        self.head = nn.Linear(32, 20, bias=False)
        self.head.weight = self.embed.weight
        self.eval()

    def forward(self, ids):
        x = self.embed(ids)
        return self.head(self.rest(self.again(self.first(self.attention(x, x, x)[0]))))


@pytest.fixture
def saved(tmp_path):
    model = Net()
    model.rest[1].running_var.uniform_(1, 2)
    bitlinear.convert(model, overrides={"rest.0": {"bases": 4, "group_size": "row"}})
    model.rest[2].activations = "int8"
    bitlinear.save(model, tmp_path / "modèle packé")
    return model, tmp_path / "modèle packé"


@pytest.mark.parametrize("start", ["float", "meta", "moved to meta", "converted"])
@torch.no_grad()
def test_load_into_any_model(saved, start):
    model, folder = saved
    with torch.device("meta" if start == "meta" else "cpu"):
        fresh = Net()
    if start == "moved to meta":
        fresh.to("meta")  # which unties the head
    if start == "converted":
        bitlinear.convert(fresh, bases=4, group_size=128)
    assert bitlinear.load_into(fresh, folder) is fresh
    assert_same_state(fresh, model)
    assert fresh.first is fresh.again and fresh.head.weight is fresh.embed.weight
    assert not any(module.training for module in fresh.modules())
    assert torch.equal(fresh(torch.arange(7)), model(torch.arange(7)))


@torch.no_grad()
def test_load_into_a_device_and_dtype(saved, device):
    model, folder = saved
    with torch.device("meta"):
        fresh = Net().bfloat16()
    bitlinear.load_into(fresh, folder, device=device)
    assert_same_state(fresh, model.to(device, torch.bfloat16))
    assert fresh(torch.arange(7, device=device)).dtype == torch.bfloat16


def test_the_files_are_as_documented(saved):
    model, folder = saved
    assert sorted(snapshot(folder)) == ["config.json", "model.safetensors"]
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    assert (config["quant_method"], config["format_version"]) == ("bitlinear", 1)
    assert config["layers"]["rest.2"] == {
        "shape": [32, 67],
        "bases": 3,
        "group_size": 64,
        "activations": "int8",
        "input_transform": None,
    }
    tensors = load_file(folder / "model.safetensors")
    assert torch.equal(tensors["rest.2.weight"], model.rest[2].packed.data)
    assert tensors.keys() | config["shared"].keys() == model.state_dict().keys()
    assert config["shared"]["head.weight"] == "embed.weight" and "again.weight" not in tensors


def test_a_hand_written_version_1_folder_opens(tmp_path):
    layer = {"shape": [2, 5], "bases": 1, "group_size": "row", "activations": "float"}
    layers = {"0": layer | {"input_transform": None}}
    config = {"quant_method": "bitlinear", "format_version": 1, "layers": layers}
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": config}))
    codes = torch.tensor([[[0b01_00_10_01, 0b10], [0b00_00_01_00, 0b01]]], dtype=torch.uint8)
    tensors = {"0.weight": codes, "0.scales": torch.tensor([[[0.5], [3.0]]])}
    save_file(tensors, tmp_path / "model.safetensors")
    model = bitlinear.load_into(nn.Sequential(nn.Linear(5, 2, bias=False)), tmp_path)
    assert model[0].packed.unpack().tolist() == [[0.5, -0.5, 0, 0.5, -0.5], [0, 3, 0, 0, 3]]


@given(
    shape=st.tuples(st.integers(1, 9), st.integers(1, 200)),
    bases=st.integers(1, 4),
    group_size=st.sampled_from(["matrix", "row", 64, 192]),
    activations=st.sampled_from(["float", "int8"]),
    scale_dtype=st.sampled_from(DTYPES),
    has_bias=st.booleans(),
)
def test_any_layer_round_trips(
    tmp_path_factory, shape, bases, group_size, activations, scale_dtype, has_bias
):
    bias_dtype = torch.float32 if has_bias else None
    case = random_case(*shape, bases, group_size, activations, scale_dtype, bias_dtype)
    model, folder = nn.Sequential(case.layer()), tmp_path_factory.mktemp("layer")
    bitlinear.save(model, folder)
    fresh = nn.Sequential(nn.Linear(*shape[::-1], bias=has_bias, device="meta"))
    assert_same_state(bitlinear.load_into(fresh, folder), model)
    stated = case.packed.bits_per_weight * math.prod(shape) / 8 + 4 * shape[0] * has_bias
    assert 0 < (folder / "model.safetensors").stat().st_size - stated < 300


def test_shards_may_split_a_layer(tmp_path, monkeypatch):
    model = tiny_model(dtype=torch.bfloat16)
    bitlinear.convert(model)
    bitlinear.save(model, tmp_path)
    monkeypatch.setattr(writer, "SHARD_BYTES", 3000)
    bitlinear.save(model, tmp_path)
    assert not (tmp_path / "model.safetensors").exists()
    shards = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    assert any(shards[f"{n}.weight"] != shards[f"{n}.scales"] for n in packed_layers(model))
    for loaded in (bitlinear.load(tmp_path), type(model).from_pretrained(tmp_path)):
        assert_same_state(loaded, model)
        assert torch.equal(logits(loaded), logits(model))


def test_a_meta_transformers_model_gets_its_rotary_buffers(tmp_path, device):
    model = tiny_model(tie_word_embeddings=True).to(device)
    bitlinear.convert(model)
    bitlinear.save(model, tmp_path)
    with torch.device("meta"):
        fresh = type(model)(model.config).eval()
    for loaded in (
        bitlinear.load_into(fresh, tmp_path, device=device),
        bitlinear.load(tmp_path, device),
    ):
        assert torch.equal(logits(loaded), logits(model))
        assert loaded.lm_head.weight is loaded.model.embed_tokens.weight


def test_a_meta_buffer_that_no_file_holds_is_an_error(saved):
    with torch.device("meta"):
        fresh = Net()
        fresh.register_buffer("mask", torch.ones(3), persistent=False)
    with pytest.raises(ValueError, match="mask: on the meta device"):
        bitlinear.load_into(fresh, saved[1])
    assert fresh.mask.is_meta and not packed_layers(fresh)


def layer_field(**fields):
    return lambda config: config["layers"]["rest.2"].update(fields)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda config: config.update(format_version=2), "format_version 2"),
        (lambda config: config.pop("format_version"), "format_version None"),
        (lambda config: config.update(rotation=1), "unknown field 'rotation'"),
        (lambda config: config["layers"].pop("rest.2"), "rest.2.weight holds codes"),
        (lambda config: config["layers"]["rest.2"].pop("activations"), "'activations' is missing"),
        (layer_field(zero_point=1), "rest.2: unknown field 'zero_point'"),
        (layer_field(activations="int4"), "rest.2.*int4"),
        (layer_field(input_transform={"kind": "wavelet"}), "rest.2.*wavelet"),
        (layer_field(input_transform={"kind": "rms_norm", "eps": 0.1}), "input_transform.weight"),
        (layer_field(bases=2), "rest.2.weight is uint8"),
        (layer_field(group_size=128), "rest.2.scales is float16"),
        (layer_field(shape=[32, 68]), r"rest.2 has shape \[32, 68\]"),
    ],
)
def test_a_record_that_is_unknown_or_wrong_is_refused(saved, change, message):
    edit_json(saved[1] / "config.json", lambda config: change(config["quantization_config"]))
    with pytest.raises(ValueError, match=message):
        bitlinear.load_into(Net(), saved[1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop("rest.2.scales"), "rest.2.scales is missing"),
        (lambda t: t.pop("rest.2.bias"), "lacks.*rest.2.bias"),
        (lambda t: t.pop("embed.weight"), "embed.weight is missing"),
        (lambda t: t.update(stray=torch.ones(1)), "no place for stray"),
        (lambda t: t.update({"rest.1.bias": torch.ones(1)}), "rest.1.bias is float32"),
        (lambda t: t["rest.2.weight"][0, 0].fill_(3), "rest.2.*invalid bit pair"),
        (lambda t: t["rest.2.scales"].fill_(torch.nan), "rest.2.*NaN"),
    ],
)
def test_a_failed_load_leaves_the_model_as_it_was(saved, change, message):
    edit_tensors(saved[1], change)
    fresh = Net()
    before = copy.deepcopy(fresh)
    with pytest.raises(ValueError, match=message):
        bitlinear.load_into(fresh, saved[1])
    assert_same_state(fresh, before)


def test_load_points_to_load_into_for_a_plain_model(saved):
    with pytest.raises(ValueError, match="load_into"):
        bitlinear.load(saved[1])


def test_a_cast_that_overflows_is_refused(tmp_path):
    model = tiny_model(dtype=torch.bfloat16)
    model.model.norm.weight.data[0] = 1e6
    bitlinear.convert(model)
    bitlinear.save(model, tmp_path)
    with pytest.raises(ValueError, match=r"model\.norm\.weight.*too large for float16"):
        bitlinear.load(tmp_path, dtype=torch.float16)


def test_save_keeps_other_files_and_never_replaces_a_float_model(tmp_path):
    model = tiny_model()
    model.save_pretrained(tmp_path / "float")
    before = snapshot(tmp_path / "float")
    with pytest.raises(ValueError, match="convert first"):
        bitlinear.save(model, tmp_path / "packed")
    bitlinear.convert(model)
    with pytest.raises(FileExistsError):
        bitlinear.save(model, tmp_path / "float")
    assert snapshot(tmp_path / "float") == before

    (tmp_path / "notes.md").write_text("mine")
    bitlinear.save(model, tmp_path)
    loaded = bitlinear.load(tmp_path)
    bitlinear.save(loaded, tmp_path)
    assert_same_state(bitlinear.load(tmp_path), model)
    assert (tmp_path / "notes.md").read_text() == "mine"
