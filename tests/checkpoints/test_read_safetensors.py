"""transformers' BitNet, cortex_rust, floats that are ternary, and the golden samples."""

import pytest
import torch
from checkpoint_fixtures import (
    SAMPLES,
    assert_same_state,
    command,
    cortex_bytes,
    distance,
    edit_json,
    edit_tensors,
    logits,
    make_ternary,
    packed_layers,
    projections,
    tiny_model,
    write_bitnet,
    write_cortex,
)
from safetensors.torch import load_file

import bitlinear

transformers = pytest.importorskip("transformers")

AUTO = {"linear_class": "autobitlinear"}
ONLINE = AUTO | {"quantization_mode": "online"}
K_PROJ = "model.layers.0.self_attn.k_proj"


@pytest.fixture(autouse=True)
def eager_reference():
    """transformers' BitNet layers would compile themselves."""
    with torch.compiler.set_stance("force_eager"):
        yield


@pytest.mark.parametrize("sample", sorted(SAMPLES.glob("*-*")), ids=lambda path: path.name)
@torch.no_grad()
def test_golden_samples(sample, tmp_path):
    if "tq1_0" in sample.name:
        pytest.importorskip("gguf")
    expected = load_file(sample / "expected.safetensors")
    model = bitlinear.load(sample, dtype=torch.float32)
    layer, output = model.get_submodule(K_PROJ), model(expected["input_ids"]).logits
    if "layer_input" in expected:
        assert distance(layer(expected["layer_input"]), expected["layer_output"]) < 1e-5
        assert distance(output, expected["logits"]) < 1e-2
    else:
        weight = expected.get(f"{K_PROJ}.weight", expected.get("blk.0.attn_k.weight"))
        assert torch.equal(layer.packed.unpack(), weight)
        assert distance(output, expected["logits"]) < 1e-4

    bitlinear.save(model, tmp_path / "saved")
    assert command("pack", sample, tmp_path / "packed") == 0
    for again in (
        bitlinear.load(tmp_path / "saved"),
        bitlinear.load(tmp_path / "packed", dtype=torch.float32),
    ):
        assert_same_state(again, model)
        assert torch.equal(again(expected["input_ids"]).logits, output)


@pytest.mark.parametrize(
    "quantization",
    [
        {},
        {"quantization_mode": "online"},
        AUTO,
        ONLINE,
        {"use_rms_norm": True, "rms_norm_eps": 0.1},
        AUTO | {"use_rms_norm": True},
        {"modules_to_not_convert": ["lm_head", "o_proj"]},
        ONLINE | {"modules_to_not_convert": ["down_proj"], "use_rms_norm": False},
        ONLINE | {"modules_to_not_convert": [r"model\.layers\.\d\.mlp", "lm_head"]},
    ],
    ids=str,
)
@torch.no_grad()
def test_bitnet_layers_compute_what_transformers_does(tmp_path, quantization):
    model = tiny_model(attention_bias=True, mlp_bias=True, intermediate_size=100)
    folder = write_bitnet(tmp_path, model, **quantization)
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder)
    loaded = bitlinear.load(folder)
    ternary = {n: m for n, m in reference.named_modules() if "BitLinear" in type(m).__name__}
    assert packed_layers(loaded).keys() == ternary.keys()
    for name, module in ternary.items():
        x = torch.randn(5, module.in_features)
        assert distance(loaded.get_submodule(name)(x), module(x)) < 1e-5, name
    assert distance(logits(loaded), logits(reference)) < 1e-2

    bitlinear.save(loaded, tmp_path / "saved")
    assert_same_state(bitlinear.load(tmp_path / "saved"), loaded)
    assert_same_state(type(loaded).from_pretrained(tmp_path / "saved"), loaded)


def test_a_bitnet_model_that_transformers_loaded_saves_once_converted(tmp_path):
    folder = write_bitnet(tmp_path / "source", tiny_model("BitNet"), **AUTO)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    bitlinear.convert(model, skip="o_proj")
    with pytest.raises(ValueError, match="still has layers quantized by 'bitnet'"):
        bitlinear.save(model, tmp_path / "out")
    bitlinear.convert(model)
    model.save_pretrained(tmp_path / "out")
    assert_same_state(bitlinear.load(tmp_path / "out"), bitlinear.load(folder))


def test_an_online_head_over_a_tied_embedding(tmp_path):
    model = tiny_model("BitNet", tie_word_embeddings=True)
    loaded = bitlinear.load(write_bitnet(tmp_path, model, **ONLINE, modules_to_not_convert=[]))
    assert "lm_head" in packed_layers(loaded) and not loaded.config.tie_word_embeddings
    assert torch.equal(loaded.model.embed_tokens.weight, model.model.embed_tokens.weight)


def test_offline_trits_may_be_stored_unpacked(tmp_path):
    folder = write_bitnet(tmp_path, tiny_model(), **AUTO)
    trits = torch.randint(-1, 2, (32, 64)).float()
    edit_tensors(folder, lambda tensors: tensors.update({f"{K_PROJ}.weight": trits}))
    scale = load_file(folder / "model.safetensors")[f"{K_PROJ}.weight_scale"]
    assert torch.equal(bitlinear.load(folder).get_submodule(K_PROJ).packed.unpack(), trits * scale)

    edit_tensors(folder, lambda tensors: tensors.pop(f"{K_PROJ}.weight_scale"))
    with pytest.raises(ValueError, match=r"k_proj\.weight_scale is missing"):
        bitlinear.load(folder)


def test_bitnet_keeps_its_dtype_and_takes_other_activations(tmp_path):
    folder = write_bitnet(tmp_path, tiny_model("BitNet", torch.bfloat16), **AUTO)
    assert logits(bitlinear.load(folder)).dtype == torch.bfloat16
    for activations, expected in ((None, "int8"), ("float", "float")):
        layers = packed_layers(bitlinear.load(folder, activations=activations))
        assert {layer.activations for layer in layers.values()} == {expected}


def test_1bitllm_models_become_bitnet(tmp_path):
    folder = write_bitnet(tmp_path, tiny_model("BitNet", hidden_act="silu"), **ONLINE)
    expected = bitlinear.load(folder)

    def rename(tensors):
        for new, old in (("attn_sub_norm", "inner_attn_ln"), ("ffn_sub_norm", "ffn_layernorm")):
            for key in [key for key in tensors if new in key]:
                tensors[key.replace(new, old)] = tensors.pop(key)

    edit_tensors(folder, rename)
    old = {"architectures": ["BitnetForCausalLM"], "model_type": "llama", "weight_bits": 1}
    edit_json(folder / "config.json", lambda c: c.update(old, quantization_config=None))
    assert torch.equal(logits(bitlinear.load(folder)), logits(expected))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t[f"{K_PROJ}.weight"][1].fill_(0b01110101), r"k_proj.weight.*\+2"),
        (lambda t: t[f"{K_PROJ}.weight_scale"].fill_(0), "k_proj.weight_scale.*Inf"),
        (lambda t: t[f"{K_PROJ}.weight_scale"].fill_(torch.inf), "k_proj.weight_scale.*Inf"),
        (lambda t: t.update({f"{K_PROJ}.weight_scale": torch.ones(32)}), "must be one float"),
        (lambda t: t.update({f"{K_PROJ}.weight": torch.randn(32, 64)}), "needs uint8"),
        (lambda t: t.update({f"{K_PROJ}.rms_norm.weight": torch.ones(64)}), "no place for"),
        (lambda t: t.update({f"{K_PROJ}.bias": torch.ones(32)}), "no place for.*k_proj.bias"),
    ],
)
def test_bitnet_tensors_that_make_no_sense_are_refused(tmp_path, change, message):
    edit_tensors(write_bitnet(tmp_path, tiny_model()), change)
    with pytest.raises(ValueError, match=message):
        bitlinear.load(tmp_path)


@pytest.mark.parametrize(
    ("quantization", "message"),
    [
        (None, "multiply or divide"),
        ({"quant_method": "bitnet", "linear_class": "new"}, "linear_class"),
        ({"quant_method": "gptq"}, "gptq"),
    ],
)
def test_a_scale_direction_is_never_guessed(tmp_path, capsys, quantization, message):
    folder = write_bitnet(tmp_path / "source", tiny_model())
    edit_json(folder / "config.json", lambda c: c.update(quantization_config=quantization))
    assert command("pack", folder, tmp_path / "out") == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("layout", "bases"),
    [
        ("bases last", 3),
        ("bases last", 4),
        ("floats", 2),
        ("one base", 1),
        ("flat", 3),
        ("a byte a value", 3),
        ("4bit", 3),
    ],
)
def test_cortex_layouts(tmp_path, layout, bases):
    model = tiny_model(rms_norm_eps=1e-5, tie_word_embeddings=bases == 4)
    loaded = bitlinear.load(write_cortex(tmp_path, model, bases, layout))
    for name, module in projections(model).items():
        packed = loaded.get_submodule(name).packed
        assert (packed.bases, packed.group_size) == (bases, "matrix")
        assert torch.equal(packed.unpack(torch.float64).float(), module.weight)
    assert distance(logits(loaded), logits(model)) < 1e-5


def test_cortex_short_names_and_biases(tmp_path):
    model = tiny_model(rms_norm_eps=1e-5, attention_bias=True)
    model.model.layers[0].self_attn.o_proj.bias.data.zero_()
    short = {
        "model.embed_tokens": "embed",
        "model.layers": "layers",
        "input_layernorm": "norm1",
        "post_attention_layernorm": "norm2",
        "model.norm": "norm_f",
    }

    def shorten(tensors):
        del tensors["model.layers.0.self_attn.o_proj.bias"]
        for old, new in short.items():
            for key in [key for key in tensors if old in key]:
                tensors[key.replace(old, new)] = tensors.pop(key)

    edit_tensors(write_cortex(tmp_path, model), shorten)
    with pytest.warns(UserWarning, match="biases"):
        assert distance(logits(bitlinear.load(tmp_path)), logits(model)) < 1e-5


def test_cortex_models_that_we_cannot_hold(tmp_path):
    with pytest.raises(ValueError, match="has 5 bases"):
        bitlinear.load(write_cortex(tmp_path, tiny_model(), bases=5))
    edit_json(write_cortex(tmp_path, tiny_model()) / "config.json", lambda c: c.pop("arch"))
    with pytest.raises(ValueError, match="ttt"):
        bitlinear.load(tmp_path)


def test_cortex_flat_buffer():
    trits, scales = torch.randint(-1, 2, (3, 5, 12)), [0.5, 0.25, 2.0]
    buffer = cortex_bytes(trits).flatten()
    before = buffer.clone()
    expected = (trits * torch.tensor(scales).view(3, 1, 1)).sum(0)
    for given in (buffer, buffer.numpy().tobytes()):
        assert torch.equal(bitlinear.from_cortex(given, scales, (5, 12)).unpack(), expected)
    assert torch.equal(buffer, before)
    with pytest.raises(ValueError, match="45 bytes"):
        bitlinear.from_cortex(buffer[:-1], scales, (5, 12))


@pytest.mark.parametrize("axis", [0, 1])
def test_ternary_floats_with_several_scales_load_exactly(tmp_path, axis):
    model = make_ternary(tiny_model(dtype=torch.float16, intermediate_size=96))
    for module in projections(model).values():
        module.weight.data.chunk(2, axis)[1].mul_(1.5)
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    loaded = bitlinear.load(tmp_path)
    for name, module in projections(model).items():
        assert torch.equal(loaded.get_submodule(name).packed.unpack(torch.float16), module.weight)


def test_loading_never_fits(tmp_path):
    model = tiny_model()
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"ordinary float model.*bitlinear pack"):
        bitlinear.load(tmp_path)
    make_ternary(model).get_submodule(K_PROJ).weight.data.normal_()
    model.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="left in floats.*k_proj"):
        assert distance(logits(bitlinear.load(tmp_path)), logits(model)) < 1e-5
