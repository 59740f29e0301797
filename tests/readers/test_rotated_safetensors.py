import json

import pytest
from checkpoint_fixtures import command, edit_json
from published import (
    assert_opens_as,
    assert_survives_saving,
    qwen35,
    random_signs,
    unrotate,
    wide,
    with_ternary,
)

import bitlinear

PACKING = "hadamard_packing.json"


def write_rotated(folder, model, pattern="proj", signed=True):
    keys = with_ternary(model, pattern)
    model.save_pretrained(folder)
    signs = random_signs(model) if signed else {}
    unrotate(model, keys, 128, signs)
    tied = model.config.tie_word_embeddings and "embed" in pattern
    fields = {
        "schema_version": 3 if tied else 1,
        "kind": "hadamard-weight-fold",
        "status": "requires-matching-runtime",
        "transform": {
            "name": "normalized-signed-sylvester-walsh-hadamard",
            "block_size": 128,
            "sign_mode": "explicit" if signed else "identity",
        },
        "signs": {str(width): row.tolist() for width, row in signs.items()},
        "tensors": [
            {"name": key, "axis": -1} | ({"role": "inverse-after-lookup"} if "embed" in key else {})
            for key in keys
        ],
    }
    (folder / PACKING).write_text(json.dumps(fields | ({"tied_output": True} if tied else {})))
    return model


@pytest.mark.filterwarnings("ignore:.*left in floats")
@pytest.mark.parametrize(
    ("build", "pattern", "signed"),
    [
        (lambda: wide("Qwen3", head_dim=64), "proj", False),
        (lambda: wide("Llama", tie_word_embeddings=True), "proj|embed", True),
        (qwen35, r"_proj\.|in_proj_(qkv|z)|embed|lm_head", True),
    ],
)
def test_the_rotation_is_obeyed(tmp_path, build, pattern, signed):
    model = write_rotated(tmp_path / "source", build(), pattern, signed)
    loaded = assert_opens_as(tmp_path / "source", model)
    layer = loaded.model.layers[0].mlp.down_proj
    assert isinstance(layer.input_transform, bitlinear.Hadamard) and layer.packed.bases == 1
    assert_survives_saving(loaded, tmp_path / "saved")


def test_packing_keeps_the_rotation_once(tmp_path):
    model = write_rotated(tmp_path / "source", wide("Llama"))
    assert command("pack", tmp_path / "source", tmp_path / "packed") == 0
    assert not (tmp_path / "packed" / PACKING).exists()
    assert_opens_as(tmp_path / "packed", model)


def test_a_folder_that_the_first_release_packed_with_the_file_beside_it(tmp_path):
    model = write_rotated(tmp_path / "source", wide("Llama"))
    (tmp_path / "source" / PACKING).rename(tmp_path / PACKING)
    assert command("pack", tmp_path / "source", tmp_path / "packed") == 0
    (tmp_path / PACKING).rename(tmp_path / "packed" / PACKING)
    assert_opens_as(tmp_path / "packed", model)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda f: f.update(schema_version=4), "schema_version is 4"),
        (lambda f: f.update(kind="other"), "kind is 'other'"),
        (lambda f: f.update(tied_output=True), "tied_output"),
        (lambda f: f["transform"].update(name="dct"), "name is 'dct'"),
        (lambda f: f["transform"].update(block_size=100), "block_size"),
        (lambda f: f["signs"].pop("512"), "down_proj.*width of 512"),
        (lambda f: f["signs"]["256"].pop(), "256 signs"),
        (lambda f: f["tensors"][0].update(axis=0), "q_proj.weight: axis is 0"),
        (lambda f: f["tensors"][0].update(role="inverse-after-lookup"), "q_proj.*embedding"),
        (lambda f: f["tensors"][0].update(name="absent.weight"), "absent.*no such matrix"),
    ],
)
def test_a_description_that_does_not_add_up_is_refused(tmp_path, change, message):
    write_rotated(tmp_path, wide("Llama"))
    edit_json(tmp_path / PACKING, change)
    with pytest.raises(ValueError, match=f"{PACKING}.*{message}"):
        bitlinear.load(tmp_path)


@pytest.mark.parametrize(
    ("settings", "file", "message"),
    [
        ({}, "hadamard.json", "hadamard.json"),
        ({}, "quantize_config.json", "quantize_config.json"),
        ({"hadamard_config": {"block": 64}}, None, "hadamard_config"),
        ({"compression_config": {"format": "int"}}, None, "compression_config"),
        ({"text_config": {"quantization_config": {"a": 1}}}, None, r"text_config\.quantization"),
        ({"quantization_config": {"quant_method": "bitnet", "act_bits": 4}}, None, "act_bits"),
    ],
)
def test_other_rotations_and_quantizations_are_refused_by_name(tmp_path, settings, file, message):
    model = wide("Llama")
    with_ternary(model, "proj")
    model.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", lambda config: config.update(settings))
    if file:
        (tmp_path / file).write_text("{}")
    with pytest.raises(ValueError, match=message):
        bitlinear.load(tmp_path)
