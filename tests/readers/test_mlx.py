import numpy as np
import pytest
import torch
from checkpoint_fixtures import command, edit_json, edit_tensors
from published import (
    assert_opens_as,
    assert_survives_saving,
    qwen35,
    random_signs,
    unrotate,
    weights_of,
    wide,
    with_ternary,
    write_folder,
)

import bitlinear

TWO_BITS = {"bits": 2, "group_size": 128}
UP_PROJ = "model.layers.0.mlp.up_proj"


def as_mlx(weights, keys, group=128):
    tensors = {key: tensor.half() for key, tensor in weights.items()}
    for key in keys:
        weight, name = weights[key], key.removesuffix(".weight")
        words = ((weight.sign() + 1).long().unflatten(-1, (-1, 16)) << 2 * torch.arange(16)).sum(-1)
        scales = weight.abs().unflatten(-1, (-1, group)).amax(-1).half()
        tensors[key] = torch.from_numpy(words.numpy().astype(np.uint32))
        tensors |= {f"{name}.scales": scales, f"{name}.biases": -scales}
    return tensors


def write_qwen3(folder, group=128, **changes):
    model = wide("Qwen3", head_dim=64, **changes)
    keys = with_ternary(model, "_proj|embed|lm_head", group)
    model.get_submodule(UP_PROJ).weight.data[2, :group] = 0
    settings = {"bits": 2, "group_size": group}
    config = model.config.to_dict() | {"quantization": settings, "quantization_config": settings}
    config["architectures"] = ["Qwen3ForCausalLM"]
    write_folder(folder, config, as_mlx(weights_of(model), keys, group))
    return model


@pytest.mark.parametrize(
    ("group", "changes"), [(128, {"tie_word_embeddings": True}), (64, {"attention_bias": True})]
)
def test_ternary_models(tmp_path, device, group, changes):
    model = write_qwen3(tmp_path / "mlx", group, **changes)
    loaded = assert_opens_as(tmp_path / "mlx", model, device=device)
    assert torch.equal(loaded.lm_head.packed.unpack().cpu(), model.lm_head.weight)
    assert bitlinear.load(tmp_path / "mlx").dtype == torch.float16
    assert command("pack", tmp_path / "mlx", tmp_path / "packed") == 0
    assert_opens_as(tmp_path / "packed", model)


def test_experts(tmp_path):
    model = wide("Qwen3Moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=128)
    keys = [key for key in with_ternary(model, "_proj") if ".experts." not in key]
    weights = weights_of(model)
    gate, up = weights.pop("model.layers.0.mlp.experts.gate_up_proj").chunk(2, dim=1)
    down = weights.pop("model.layers.0.mlp.experts.down_proj")
    for role, stack in {"gate": gate, "up": up, "down": down}.items():
        keys.append(f"model.layers.0.mlp.switch_mlp.{role}_proj.weight")
        weights[keys[-1]] = stack
    write_folder(
        tmp_path, model.config.to_dict() | {"quantization": TWO_BITS}, as_mlx(weights, keys)
    )
    assert_opens_as(tmp_path, model)


def write_qwen35(folder, schema, tied=False):
    """Schema 0 is the first generation, which is not rotated."""
    model = qwen35(tied=tied)
    keys = with_ternary(model, r"_proj\.|in_proj_(qkv|z)|embed_tokens|lm_head")
    weights = weights_of(model)
    for key, tensor in weights.items():
        if "conv1d" in key:
            weights[key] = tensor.transpose(1, 2)
        elif key.endswith("norm.weight") and "linear_attn" not in key:
            weights[key] = tensor + 1
    tensors, text = as_mlx(weights, keys), model.config.to_dict()
    config = {"text_config": text} if schema != 1 else text
    config |= {"model_type": "qwen3_5", "quantization": TWO_BITS | {"mode": "affine"}}
    if schema:
        modules = []
        for index, key in enumerate(keys):
            name, block, signs = (
                key.removesuffix(".weight"),
                (128, 256, 0)[index % 3],
                random_signs(model),
            )
            modules.append({"path": name, "block": block, "embedding": "embed" in name})
            if block:
                tensors[f"{name}.signs"] = signs[weights[key].shape[1]].float()
                unrotate(model, [key], block, signs)
        config |= {"model_type": "prism_hadamard_qwen35", "schema_version": schema}
        config |= {"gdn_activation_layout": "grouped", "modules": modules}
    if schema != 1:
        tensors = {f"language_model.{key}": tensor for key, tensor in tensors.items()}
        tensors["vision_tower.blocks.0.norm1.weight"] = torch.ones(8)
    write_folder(folder, config, tensors)
    return model


@pytest.mark.parametrize(("schema", "tied"), [(0, False), (1, True), (2, False)])
def test_qwen35(tmp_path, schema, tied):
    model = write_qwen35(tmp_path / "mlx", schema, tied)
    assert_survives_saving(assert_opens_as(tmp_path / "mlx", model), tmp_path / "saved")


def set_key(key, value):
    return lambda folder: edit_json(folder / "config.json", lambda c: c.update({key: value}))


def change_tensor(key, change):
    return lambda folder: edit_tensors(folder, lambda t: t.update({key: change(t[key])}))


def drop_tensor(key):
    return lambda folder: edit_tensors(folder, lambda tensors: tensors.pop(key))


def with_code_three(words):
    return (words.view(torch.int32) | 3).view(torch.uint32)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (change_tensor(f"{UP_PROJ}.biases", lambda b: b * 1.5), "up_proj.*not ternary.*biases"),
        (change_tensor(f"{UP_PROJ}.weight", with_code_three), r"up_proj.*not ternary.*\+2"),
        (change_tensor(f"{UP_PROJ}.scales", lambda s: s[:, :1].clone()), r"up_proj\.scales"),
        (drop_tensor(f"{UP_PROJ}.biases"), r"up_proj\.biases is missing"),
        (set_key("quantization", TWO_BITS | {"bits": 4}), "bits=4"),
        (set_key("quantization", TWO_BITS | {"mode": "mxfp4"}), "mxfp4"),
        (set_key("quantization", TWO_BITS | {UP_PROJ: {"bits": 8}}), "up_proj.*bits=8"),
        (set_key("quantization", None), "uint32|quantized"),
        (set_key("schema_version", 3), "schema_version is 3"),
        (set_key("gdn_activation_layout", "tiled"), "gdn_activation_layout is 'tiled'"),
        (drop_tensor("model.embed_tokens.signs"), r"embed_tokens\.signs is missing"),
        (change_tensor("model.embed_tokens.signs", lambda s: s * 2), "signs.*embed_tokens"),
        (set_key("model_type", "qwen3_5"), r"\.signs"),
    ],
)
def test_what_is_not_ternary_or_does_not_add_up_is_refused(tmp_path, damage, message):
    write_qwen35(tmp_path / "mlx", schema=1)
    damage(tmp_path / "mlx")
    with pytest.raises(ValueError, match=message):
        bitlinear.load(tmp_path / "mlx")
    assert command("pack", tmp_path / "mlx", tmp_path / "packed") == 1
