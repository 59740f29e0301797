import json

import numpy as np
import pytest
import torch
from checkpoint_fixtures import (
    command,
    distance,
    logits,
    make_ternary,
    packed_layers,
    projections,
    tiny_model,
    write_gguf,
)

import bitlinear

gguf = pytest.importorskip("gguf")

WIDE = {"hidden_size": 256, "intermediate_size": 512}


def assert_loads_as(path, model):
    loaded = bitlinear.load(path)
    assert type(loaded) is type(model)
    for name, module in projections(model).items():
        layer = loaded.get_submodule(name)
        assert layer.activations == "float"
        assert torch.equal(layer.packed.unpack(), module.weight), name
    assert distance(logits(loaded), logits(model)) < 1e-5
    return loaded


@pytest.mark.parametrize(
    ("kind", "group", "coarsest"),
    [
        ("TQ1_0", 256, 256),
        ("TQ2_0", 256, 256),
        ("TQ2_0", None, "matrix"),
        ("Q2_0", 64, 64),
        ("Q2_0", 128, 128),
        ("Q2_0/128", 128, 128),
        ("PQ2_0", 128, 128),
        ("I2_S", None, "matrix"),
    ],
)
def test_each_type_is_exact_with_its_coarsest_scales(tmp_path, kind, group, coarsest):
    model = make_ternary(tiny_model(**WIDE, attention_bias=True), group)
    model.model.layers[0].mlp.down_proj.weight.data[3, :256] = 0  # a block with a scale of zero
    loaded = assert_loads_as(write_gguf(tmp_path / "m.gguf", model, "llama", kind), model)
    assert loaded.model.layers[0].mlp.down_proj.packed.group_size == coarsest


def test_binary_blocks_are_ternary_without_zeros(tmp_path):
    model = make_ternary(tiny_model(**WIDE))
    for module in projections(model).values():
        module.weight.data[module.weight == 0] = module.weight.data.min()
    assert_loads_as(write_gguf(tmp_path / "m.gguf", model, "llama", "Q1_0"), model)


@pytest.mark.parametrize(
    ("architecture", "kind", "changes"),
    [
        ("qwen3", "Qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
        ("bitnet-b1.58", "BitNet", {"tie_word_embeddings": True}),
        ("bitnet-25", "BitNet", {}),
        ("bitnet", "BitNet", {"hidden_act": "silu", "tie_word_embeddings": True}),
        ("llama", "Llama", {"head_dim": 8, "num_hidden_layers": 11}),
    ],
)
def test_architectures(tmp_path, architecture, kind, changes):
    # At this width a block of I2_S runs over several rows.
    model = make_ternary(tiny_model(kind, **changes))
    path = write_gguf(tmp_path / "m.gguf", model, architecture, "I2_S")
    loaded = assert_loads_as(path, model)
    is_tied = loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert is_tied == model.config.tie_word_embeddings


def test_separate_scale_tensors_multiply(tmp_path):
    model = make_ternary(tiny_model("BitNet", hidden_act="silu"))
    extra = {"blk.0.attn_v.scale": torch.tensor([0.375])}
    path = write_gguf(tmp_path / "m.gguf", model, "bitnet", "Q2_0", extra=extra)
    model.model.layers[0].self_attn.v_proj.weight.data *= 0.375
    assert_loads_as(path, model)


@pytest.mark.parametrize("kind", ["F16", "BF16", "Q8_0", "Q4_0", "Q4_K", "Q6_K", "TQ2_0"])
def test_embeddings_in_ggml_types(tmp_path, kind):
    model = make_ternary(tiny_model(**WIDE))
    known = gguf.GGMLQuantizationType[kind]
    if kind.endswith("_K"):
        # gguf cannot write these. Below 0x20, any two bytes are a small float16.
        data = np.random.default_rng(0).integers(0, 0x20, (64, gguf.GGML_QUANT_SIZES[known][1]))
        data = data.astype(np.uint8)
    else:
        data = gguf.quantize(model.lm_head.weight.detach().numpy(), known)
    expected = torch.from_numpy(gguf.dequantize(data, known))

    def change(encoded):
        for name in ("token_embd.weight", "output.weight"):
            encoded[name][1:] = int(known), data.tobytes()

    loaded = bitlinear.load(write_gguf(tmp_path / "m.gguf", model, "llama", "TQ2_0", change=change))
    assert torch.equal(loaded.model.embed_tokens.weight, expected)
    assert torch.equal(loaded.lm_head.weight + 0, expected)
    assert ("lm_head" in packed_layers(loaded)) == (kind == "TQ2_0")


def test_layers_of_other_types_stay_float_with_a_warning(tmp_path):
    model = make_ternary(tiny_model())
    path = write_gguf(tmp_path / "m.gguf", model, "llama", "Q2_0", {"blk.0.attn_k.weight": "F16"})
    with pytest.warns(UserWarning, match="left in floats.*k_proj"):
        loaded = bitlinear.load(path)
    assert distance(logits(loaded), logits(model)) < 1e-5


def test_ternary_weights_stored_as_floats(tmp_path):
    model = make_ternary(tiny_model(), 64)
    assert_loads_as(write_gguf(tmp_path / "m.gguf", model, "llama", "F16"), model)


LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.parametrize(
    ("rope", "loaded_type"),
    [
        (LLAMA3 | {"original_max_position_embeddings": 32}, "llama3"),
        (LLAMA3 | {"original_max_position_embeddings": 50, "high_freq_factor": 3.0}, "longrope"),
        ({"rope_type": "linear", "factor": 4.0}, "linear"),
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}, "yarn"),
    ],
)
def test_rope_scaling(tmp_path, rope, loaded_type):
    model = make_ternary(tiny_model(rope_parameters=rope | {"rope_theta": 500.0}))
    extra, metadata = {}, {}
    if rope["rope_type"] == "llama3":
        plain = 500.0 ** (-torch.arange(0, 16, 2) / 16)
        extra["rope_freqs.weight"] = plain / model.model.rotary_emb.inv_freq
    else:
        names = {"rope_type": "type", "original_max_position_embeddings": "original_context_length"}
        metadata = {f"llama.rope.scaling.{names.get(k, k)}": value for k, value in rope.items()}
    path = write_gguf(tmp_path / "m.gguf", model, "llama", "Q2_0", extra=extra, metadata=metadata)
    assert assert_loads_as(path, model).config.rope_parameters["rope_type"] == loaded_type


def test_custom_alignment(tmp_path):
    model = make_ternary(tiny_model(**WIDE), 128)
    metadata = {"general.alignment": 1024}
    path = write_gguf(tmp_path / "m.gguf", model, "llama", "Q2_0/128", metadata=metadata)
    assert_loads_as(path, model)


@pytest.mark.parametrize("kind", ["TQ2_0", "Q2_0", "I2_S"])
def test_the_code_for_plus_two_is_refused_by_name(tmp_path, kind):
    def change(encoded):
        data = encoded["blk.0.ffn_up.weight"][2]
        encoded["blk.0.ffn_up.weight"][2] = data[:5] + b"\x5d" + data[6:]

    model = make_ternary(tiny_model(**WIDE))
    path = write_gguf(tmp_path / "m.gguf", model, "llama", kind, change=change)
    with pytest.raises(ValueError, match=r"blk\.0\.ffn_up\.weight.*\+2"):
        bitlinear.load(path)
    assert command("pack", path, tmp_path / "out") == 1
    assert [entry.name for entry in tmp_path.iterdir()] == ["m.gguf"]


def retype(type_id):
    return lambda encoded: encoded["blk.0.attn_v.weight"].__setitem__(1, type_id)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metadata": {"prism.hadamard.block_size": 64}}, "rotated.*prism.hadamard.version"),
        ({"metadata": {"llama.tensor_data_layout": "i2_s_row_scale_v1"}}, "i2_s_row_scale_v1"),
        ({"metadata": {"split.count": 2}}, "split file"),
        ({"change": retype(144)}, "attn_v.weight has the unknown type 144"),
        ({"change": retype(143)}, "attn_v.weight is larger than PTQ1_0"),
        ({"change": retype(39)}, "attn_v.weight.*TL2"),
        ({"change": retype(42)}, "attn_v.weight.*neither layout"),
        ({"extra": {"blk.0.mystery.weight": torch.ones(64)}}, "blk.0.mystery.weight"),
        ({"architecture": "mamba"}, "architecture is 'mamba'"),
    ],
)
def test_what_cannot_be_held_is_refused_and_inspect_says_so(tmp_path, options, message):
    options = {"architecture": "llama", "kind": "I2_S"} | options
    path = write_gguf(tmp_path / "m.gguf", make_ternary(tiny_model(**WIDE)), **options)
    with pytest.raises(ValueError, match=message):
        bitlinear.load(path)
    assert command("inspect", path, "--json", tmp_path / "report.json") == 0
    assert json.loads((tmp_path / "report.json").read_text())["lossless"] is False


def test_a_norm_that_the_architecture_lacks_is_refused(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", make_ternary(tiny_model("BitNet")), "llama", "Q2_0")
    with pytest.raises(ValueError, match=r"no place for.*sub_norm"):
        bitlinear.load(path)


def with_tokenizer(tmp_path, **fields):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in fields.items()}
    metadata["tokenizer.chat_template"] = "{{ messages[0].content }}!"
    model = make_ternary(tiny_model())
    return write_gguf(tmp_path / "m.gguf", model, "llama", "Q2_0", metadata=metadata)


@pytest.mark.parametrize(
    ("rule", "pieces"),
    [
        ("llama-bpe", ["<s>", "ab", "Ġ", "12", "1", "2", "<end>"]),
        ("qwen2", ["ab", "Ġ", "1", "2", "1", "2", "<end>"]),
        ("gpt-2", ["ab", "Ġ", "12", "12", "<end>"]),
    ],
)
def test_byte_level_tokenizers_split_by_their_rule(tmp_path, rule, pieces):
    tokens = ["<s>", "<end>", "a", "b", "1", "2", "Ġ", "ab", "12"]
    path = with_tokenizer(
        tmp_path,
        model="gpt2",
        pre=rule,
        tokens=tokens,
        token_type=[3, 3] + [1] * 7,
        merges=["a b", "1 2"],
        bos_token_id=0,
        eos_token_id=1,
    )
    assert command("pack", path, tmp_path / "out") == 0
    for tokenizer in map(bitlinear.load_tokenizer, (path, tmp_path / "out")):
        ids = tokenizer("ab 1212<end>").input_ids
        assert ids == [tokens.index(piece) for piece in pieces]
        assert tokenizer.decode(ids, skip_special_tokens=True) == "ab 1212"
        chat = [{"role": "user", "content": "ab"}]
        assert tokenizer.apply_chat_template(chat, tokenize=False) == "ab!"
    assert bitlinear.load(path).generation_config.eos_token_id == 1


def test_sentencepiece_merges_by_score_and_falls_back_to_bytes(tmp_path):
    tokens = ["<unk>", "<s>", "</s>", "<0xC3>", "<0xA9>", "▁", "a", "b", "▁a", "ab"]
    scores = [0.0] * 8 + [-2.0, -1.0]
    kinds = [2, 3, 3, 6, 6] + [1] * 5
    path = with_tokenizer(tmp_path, model="llama", tokens=tokens, scores=scores, token_type=kinds)
    assert command("pack", path, tmp_path / "out") == 0
    for tokenizer in map(bitlinear.load_tokenizer, (path, tmp_path / "out")):
        ids = tokenizer("ab aé").input_ids
        assert [tokens[index] for index in ids] == ["<s>", "▁", "ab", "▁a", "<0xC3>", "<0xA9>"]
        assert tokenizer.decode(ids, skip_special_tokens=True) == "ab aé"


@pytest.mark.hub
def test_a_real_vocabulary_tokenizes_as_its_original(tmp_path):
    original = bitlinear.load_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokens = original.convert_ids_to_tokens(range(len(original)))
    merges = json.loads(original.backend_tokenizer.to_str())["model"]["merges"]
    path = with_tokenizer(
        tmp_path,
        model="gpt2",
        pre="smollm",
        tokens=tokens,
        token_type=[3 if i in original.added_tokens_decoder else 1 for i in range(len(tokens))],
        merges=[" ".join(pair) for pair in merges],
    )
    text = "<|im_start|>It's 1234.5 °C in Zürich,\n\n\tisn't it? 你好 🙂<|im_end|>"
    assert bitlinear.load_tokenizer(path)(text).input_ids == original(text).input_ids
