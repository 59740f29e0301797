import pytest
import torch
from checkpoint_fixtures import assert_same_state, command
from published import (
    assert_opens_as,
    assert_survives_saving,
    qwen35,
    qwen35_parts,
    resident_bytes,
    ternary,
    with_ternary,
    write_gguf,
)

import bitlinear

EVERY_MATRIX = r"proj|embed_tokens|lm_head"
BONSAI_2 = r"_proj\.|in_proj_(qkv|z)|embed_tokens|lm_head"


def bonsai2(kind="PQ2_0", pattern=BONSAI_2, block=128, signed=True, **sizes):
    model = qwen35(**sizes)
    keys = with_ternary(model, pattern)
    return model, *qwen35_parts(model, keys, kind, block, signed)


@pytest.mark.parametrize(
    ("kind", "group", "sizes"),
    [
        ("Q2_0/128", 128, {"value_heads": 6}),
        ("Q2_0", 64, {"value_heads": 2, "value_dim": 128, "tied": True}),
        ("TQ2_0", 256, {"value_dim": 128}),  # a scale spans two heads, which move apart
        ("I2_S", None, {"value_heads": 8, "value_dim": 16}),
    ],
)
def test_unrotated_models(tmp_path, kind, group, sizes):
    model = qwen35(**sizes)
    keys = with_ternary(model, EVERY_MATRIX, group)
    path = write_gguf(tmp_path / "m.gguf", "qwen35", *qwen35_parts(model, keys, kind))
    loaded = assert_opens_as(path, model)
    for key in keys:
        packed = loaded.get_submodule(key.removesuffix(".weight")).packed
        assert torch.equal(packed.unpack(), model.get_parameter(key)), key
    assert_survives_saving(loaded, tmp_path / "saved")


def test_heads_narrower_than_a_scale_leave_the_output_projection_in_floats(tmp_path):
    model = qwen35(value_dim=32)
    parts = qwen35_parts(model, with_ternary(model, EVERY_MATRIX), "PQ2_0")
    with pytest.warns(UserWarning, match="left in floats.*out_proj"):
        assert_opens_as(write_gguf(tmp_path / "m.gguf", "qwen35", *parts), model)


@pytest.mark.parametrize(
    "options",
    [
        {"kind": "PQ2_0", "tied": True, "value_heads": 6},
        {"kind": "PTQ1_0", "block": 256},
        {"kind": "Q2_0", "signed": False, "block": 32},
        {"kind": "Q2_0", "pattern": r"mlp\.", "tied": True},
    ],
)
def test_rotated_models(tmp_path, device, options):
    model, *parts = bonsai2(**options)
    path = write_gguf(tmp_path / "m.gguf", "qwen35", *parts)
    loaded = assert_opens_as(path, model, device=device)
    assert loaded.model.layers[0].mlp.up_proj.packed.group_size == 128
    if options["kind"] != "PTQ1_0":
        assert resident_bytes(loaded) < 1.1 * path.stat().st_size
    assert_survives_saving(loaded.cpu(), tmp_path / "saved")
    assert command("pack", path, tmp_path / "packed") == 0
    assert_opens_as(tmp_path / "packed", model)


@pytest.mark.filterwarnings("ignore:.*left in floats")
@pytest.mark.parametrize("floats", [r"token_embd.weight", "blk.0.ssm_out.weight", "all"])
def test_rotated_tensors_may_be_stored_as_floats(tmp_path, floats):
    model, metadata, tensors, types = bonsai2(tied=True)
    types |= dict.fromkeys(types if floats == "all" else [floats], "F16")
    assert_opens_as(write_gguf(tmp_path / "m.gguf", "qwen35", metadata, tensors, types), model)


def test_draft_blocks_are_skipped(tmp_path):
    model, metadata, tensors, types = bonsai2()
    draft = {name.replace("blk.1", "blk.2"): t for name, t in tensors.items() if "blk.1" in name}
    draft["blk.2.nextn.eh_proj.weight"] = ternary((256, 512), 128)
    metadata |= {".block_count": 3, ".nextn_predict_layers": 1}
    metadata["prism.hadamard.weight_names"] += ["blk.2.attn_q.weight", "blk.2.nextn.eh_proj.weight"]
    path = write_gguf(tmp_path / "m.gguf", "qwen35", metadata, tensors | draft, types)
    assert len(assert_opens_as(path, model).model.layers) == 2


def test_a_list_of_recurrent_layers_overrides_the_interval(tmp_path):
    model, metadata, *rest = bonsai2(layer_types=["full_attention", "linear_attention"])
    metadata[".attention.recurrent_layers"] = [False, True]
    assert_opens_as(write_gguf(tmp_path / "m.gguf", "qwen35", metadata, *rest), model)


@pytest.fixture(scope="module")
def tied_parts():
    return bonsai2(tied=True)[1:]


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("version", 3, "version is 3"),
        ("version", 1, "tied_output"),
        ("tied_output", None, "tied_output"),
        ("transform", "dct", "transform is 'dct'"),
        ("axis", "output", "axis is 'output'"),
        ("sign_mode", "seeded", "sign_mode is 'seeded'"),
        ("block_size", 96, "block_size must be a power of two"),
        ("block_size", 512, r"blk\.0\.ssm_out\.weight.*512"),
        ("sign_values", [1] * 767, "sign_values has 767"),
        ("sign_values", [2] * 768, r"sign_values.*\+1 or -1"),
        ("sign_widths", [256, 128, 384], "ffn_down.*width of 512"),
        ("weight_names", ["blk.7.attn_q.weight"], r"blk\.7\.attn_q\.weight"),
        ("weight_names", ["blk.0.attn_norm.weight"], r"blk\.0\.attn_norm\.weight"),
        ("weight_names", ["blk.1.attn_q.weight"] * 2, r"blk\.1\.attn_q\.weight"),
        ("inverse_weight_names", ["output.weight"], "inverse_weight_names"),
        ("inverse_weight_names", None, "embedding is not listed"),
        ("gdn_v_grouped", None, "ssm_out.*gdn_v_grouped"),
        ("permutation", [1, 0], "prism.hadamard.permutation"),
    ],
)
def test_a_rotation_that_does_not_add_up_is_refused_by_name(
    tmp_path, tied_parts, key, value, message
):
    metadata, *rest = tied_parts
    metadata = metadata | {f"prism.hadamard.{key}": value}
    with pytest.raises(ValueError, match=message):
        bitlinear.load(write_gguf(tmp_path / "m.gguf", "qwen35", metadata, *rest))


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        (".ssm.group_count", 3, "time_step_rank"),
        (".ssm.inner_size", 512, "ssm_conv1d.weight has shape"),
        (".ssm.state_size", None, "ssm.state_size"),
        (".full_attention_interval", 4, r"layers\.1"),
        (".nextn_predict_layers", 2, "nextn_predict_layers"),
    ],
)
def test_metadata_that_disagrees_with_the_tensors(tmp_path, tied_parts, key, value, message):
    metadata, *rest = tied_parts
    with pytest.raises(ValueError, match=message):
        bitlinear.load(write_gguf(tmp_path / "m.gguf", "qwen35", metadata | {key: value}, *rest))


def test_a_decay_of_the_wrong_sign_is_refused(tmp_path, tied_parts):
    metadata, tensors, types = tied_parts
    tensors = tensors | {"blk.0.ssm_a": -tensors["blk.0.ssm_a"]}
    with pytest.raises(ValueError, match=r"blk\.0\.ssm_a"):
        bitlinear.load(write_gguf(tmp_path / "m.gguf", "qwen35", metadata, tensors, types))


@pytest.mark.parametrize("kind", ["Q2_0", "Q2_0/128", "PQ2_0", "PTQ1_0"])
def test_a_truncated_file_names_the_tensor_that_is_cut(tmp_path, kind):
    path = write_gguf(tmp_path / "m.gguf", "qwen35", *bonsai2(kind)[1:])
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"truncated.*output\.weight"):
        bitlinear.load(path)


def test_sampling_is_recommended_by_the_file_and_else_by_the_family(tmp_path, tied_parts):
    metadata, *rest = tied_parts
    path = write_gguf(
        tmp_path / "m.gguf", "qwen35", metadata | {"general.sampling.temp": 0.6}, *rest
    )
    assert command("pack", path, tmp_path / "packed") == 0
    for model in map(bitlinear.load, (path, tmp_path / "packed")):
        thinking = model.config.recommended_sampling
        assert (thinking["temperature"], thinking["top_p"], thinking["top_k"]) == (0.6, 0.95, 20)
        assert model.config.recommended_sampling_without_thinking["presence_penalty"] == 1.5
        assert not model.generation_config.do_sample


@pytest.mark.parametrize("inference", [False, True])
def test_slices_are_converted_on_several_threads(tmp_path, monkeypatch, tied_parts, inference):
    path, threads = write_gguf(tmp_path / "m.gguf", "qwen35", *tied_parts), torch.get_num_threads()
    expected = bitlinear.load(path)
    monkeypatch.setattr("bitlinear.checkpoints.readers.gguf.tensors._SLICE_BYTES", 5000)
    torch.set_num_threads(3)
    try:
        with torch.inference_mode(inference):
            loaded = bitlinear.load(path)
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(threads)
    assert_same_state(loaded, expected)
