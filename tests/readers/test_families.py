"""BitCPM, bitnet-embedding, experts, and the GGUF keys that change what a model computes."""

import copy

import pytest
import torch
from checkpoint_fixtures import IDS, command, distance, edit_json
from checkpoint_fixtures import write_gguf as write_llama_gguf
from published import (
    ROPE,
    assert_opens_as,
    assert_survives_saving,
    common_metadata,
    gguf_name,
    resident_bytes,
    transformers,
    weights_of,
    wide,
    with_ternary,
    write_folder,
    write_gguf,
)

import bitlinear

LONG_ROPE = {
    "rope_type": "longrope",
    "short_factor": [1 + index / 32 for index in range(32)],
    "long_factor": [2 + index / 8 for index in range(32)],
    "original_max_position_embeddings": 8,
}


def minicpm(tied, rope):
    """The stored weights, and a Llama that has the three factors in its own."""
    model = wide("Llama", num_hidden_layers=2, rope_parameters=ROPE | rope)
    keys = with_ternary(model, "_proj", 256)
    if tied:
        model.lm_head.weight.data.copy_(model.model.embed_tokens.weight)
    weights = weights_of(model)
    if tied:
        del weights["lm_head.weight"]
    factors = {"embed_tokens": 10, "o_proj": 0.75, "down_proj": 0.75, "lm_head": 1 / 4}
    for key, parameter in model.named_parameters():
        parameter.data *= factors.get(key.split(".")[-2], 1)
    return model, weights, keys


@pytest.mark.parametrize(("tied", "rope"), [(True, {}), (False, LONG_ROPE)])
def test_bitcpm_in_floats(tmp_path, tied, rope):
    model, weights, _ = minicpm(tied, rope)
    sizes = ("_size", "_heads", "_layers", "_embeddings", "_eps")
    config = {key: value for key, value in model.config.to_dict().items() if key.endswith(sizes)}
    config |= {"architectures": ["MiniCPMForCausalLM"], "auto_map": {"AutoConfig": "absent.Config"}}
    config |= {"scale_emb": 10, "scale_depth": 0.75 * 2**0.5, "dim_model_base": 64}
    config |= {"rope_theta": 500.0, "rope_scaling": rope or None}
    if tied:
        del config["tie_word_embeddings"]
    source = write_folder(tmp_path / "source", config, weights)
    assert_survives_saving(assert_opens_as(source, model), tmp_path / "saved")
    edit_json(source / "config.json", lambda c: c.update(sparse_config={"topk": 64}))
    with pytest.raises(ValueError, match="sparse_config"):
        bitlinear.load(source)


@pytest.mark.parametrize(("tied", "rope"), [(True, LONG_ROPE), (False, {})])
def test_bitcpm_in_gguf(tmp_path, tied, rope):
    model, weights, keys = minicpm(tied, rope)
    tensors = {}
    for key, weight in weights.items():
        if "q_proj" in key or "k_proj" in key:
            weight = weight.unflatten(0, (-1, 2, 32)).transpose(1, 2).flatten(0, 2)
        tensors[gguf_name(key)] = weight
    metadata = common_metadata(model.config)
    metadata |= {".embedding_scale": 10.0, ".residual_scale": 0.75, ".logit_scale": 4.0}
    if rope:
        metadata |= {".rope.scaling.type": "longrope", ".rope.scaling.original_context_length": 8}
        for kind in ("long", "short"):
            tensors[f"rope_factors_{kind}.weight"] = torch.tensor(rope[f"{kind}_factor"])
    types = dict.fromkeys(map(gguf_name, keys), "TQ2_0")
    path = write_gguf(tmp_path / "m.gguf", "minicpm", metadata, tensors, types)
    assert_survives_saving(assert_opens_as(path, model), tmp_path / "saved")


@torch.no_grad()
def states(model):
    return model(IDS).last_hidden_state


def embedding_model(family, rounds=False):
    """The model, with each projection's norm as a hook, and the weights that its files hold."""
    if family == "qwen3":
        model = wide("Qwen3", head="Model", head_dim=32)
    else:
        rope = {"full_attention": ROPE, "sliding_attention": ROPE}
        model = wide(
            "Gemma3Text",
            head="Model",
            head_dim=32,
            query_pre_attn_scalar=32,
            layer_types=["full_attention"],
            rope_parameters=rope,
        )
    keys = with_ternary(model, "_proj", None)
    weights = weights_of(model)
    for key in keys:
        layer = model.get_submodule(key.removesuffix(".weight"))
        gain = (1 + 0.3 * torch.randn(layer.in_features)).half().float()
        weights[key.replace(".weight", ".norm.weight")] = gain

        def normalise(_, inputs, gain=gain):
            x = torch.rms_norm(inputs[0], gain.shape, gain, 1e-6)
            step = x.abs().amax(-1, keepdim=True) / 127
            return (x / step).round() * step if rounds else x

        layer.register_forward_pre_hook(normalise)
    return model, weights, keys


@pytest.mark.parametrize(
    ("family", "kind"), [("qwen3", "I2_S"), ("gemma3", "I2_S"), ("qwen3", "F16")]
)
def test_bitnet_embedding_in_gguf(tmp_path, family, kind):
    model, weights, keys = embedding_model(family)
    tensors = {}
    for key, weight in weights.items():
        name = gguf_name(f"model.{key}").replace(".norm.weight", "_norm_in.weight")
        if family == "gemma3":
            name = name.replace("ffn_norm", "post_attention_norm")
            name = name.replace("pre_feedforward_layernorm", "ffn_norm")
            name = name.replace("post_feedforward_layernorm", "post_ffw_norm")
            weight = weight + name.endswith("norm.weight")
        tensors[name] = weight
    metadata = common_metadata(model.config) | {".pooling_type": 1}
    metadata |= {".rope.freq_base": 500.0} if family == "gemma3" else {}
    types = dict.fromkeys(tensors, "F16") | {gguf_name(f"model.{key}"): kind for key in keys}
    path = write_gguf(tmp_path / "m.gguf", family, metadata, tensors, types)
    assert_opens_as(path, model, states, activations="float")
    loaded = bitlinear.load(path)
    assert loaded.layers[0].mlp.up_proj.activations == "int8" and not loaded.can_generate()
    assert_survives_saving(loaded, tmp_path / "saved", states)


@pytest.mark.parametrize("family", ["qwen3", "gemma3"])
def test_bitnet_embedding_from_master_weights(tmp_path, family):
    model, weights, keys = embedding_model(family, rounds=True)
    for key in keys:
        weights[key] = master = torch.randn_like(weights[key]) / 16
        mean = master.abs().mean()
        model.get_parameter(key).data = (master / mean).round().clamp(-1, 1) * mean
    loaded = bitlinear.load(write_folder(tmp_path, model.config.to_dict(), weights))
    assert distance(states(loaded), states(model)) < 5e-3  # a rounding may flip


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_texts_vector_is_its_last_state_normalised(tmp_path, side):
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    model, weights, _ = embedding_model("qwen3")
    words = Tokenizer(models.WordLevel({"?": 0, "end": 1, "a": 2, "b": 3, "c": 4}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.post_processor = processors.TemplateProcessing("$A end", special_tokens=[("end", 1)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, padding_side=side)
    loaded = bitlinear.load(
        write_folder(tmp_path, model.config.to_dict(), weights), activations="float"
    )
    vectors = bitlinear.embed(loaded, tokenizer, ["a", "b c a b", "c c"], batch_size=2)
    for vector, ids in zip(vectors, ([2, 1], [3, 4, 2, 3, 1], [4, 4, 1]), strict=True):
        last = model(torch.tensor([ids])).last_hidden_state[0, -1].detach()
        assert distance(vector, last / last.norm()) < 1e-5
    assert distance(bitlinear.embed(loaded, tokenizer, "a"), vectors[0]) < 1e-5
    with pytest.raises(ValueError, match=r"text 1 has 71 tokens.*64"):
        bitlinear.embed(loaded, tokenizer, ["a", "b " * 70])


@pytest.mark.filterwarnings("ignore:.*left in floats")
@pytest.mark.parametrize(
    ("gate", "up", "down"), [("TQ1_0", "Q2_0", "TQ2_0"), ("I2_S",) * 3, ("TQ2_0", "F16", "TQ2_0")]
)
def test_experts_in_gguf(tmp_path, gate, up, down):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
    model = wide("Qwen3Moe", head_dim=64, norm_topk_prob=True, **sizes)
    keys = with_ternary(model, "_proj", None if gate == "I2_S" else 256)
    tensors = {gguf_name(key): weight for key, weight in weights_of(model).items()}
    halves = tensors.pop("blk.0.mlp.experts.gate_up_proj").chunk(2, dim=1)
    stacks = (*halves, tensors.pop("blk.0.mlp.experts.down_proj"))
    names = [f"blk.0.ffn_{role}_exps.weight" for role in ("gate", "up", "down")]
    tensors |= dict(zip(names, stacks, strict=True))
    types = dict.fromkeys(map(gguf_name, keys), gate) | dict(
        zip(names, (gate, up, down), strict=True)
    )
    metadata = common_metadata(model.config)
    metadata |= {".expert_count": 4, ".expert_used_count": 2, ".expert_feed_forward_length": 256}
    path = write_gguf(tmp_path / "m.gguf", "qwen3moe", metadata, tensors, types)
    loaded = assert_opens_as(path, model)
    assert up == "F16" or resident_bytes(loaded) < 1.1 * path.stat().st_size
    assert_survives_saving(loaded, tmp_path / "saved")
    with pytest.raises(ValueError, match=r"ffn_gate_exps.*8 experts"):
        bitlinear.load(
            write_gguf(path, "qwen3moe", metadata | {".expert_count": 8}, tensors, types)
        )


@pytest.mark.parametrize("tied", [True, False])
def test_int8_embeddings_and_heads_stay_packed(tmp_path, device, tied):
    gguf = pytest.importorskip("gguf")
    model = wide("Llama", vocab_size=2000, tie_word_embeddings=tied)
    with_ternary(model, "_proj", 256)
    types = {"token_embd.weight": "Q8_0", "output.weight": "Q8_0"}
    path = write_llama_gguf(tmp_path / "m.gguf", model, "llama", "TQ2_0", types)
    floats = write_llama_gguf(tmp_path / "floats.gguf", model, "llama", "F16", types)
    kind = gguf.GGMLQuantizationType.Q8_0
    for weight in {model.lm_head.weight, model.model.embed_tokens.weight}:
        weight.data = torch.from_numpy(
            gguf.dequantize(gguf.quantize(weight.data.numpy(), kind), kind)
        )
    loaded = assert_opens_as(path, model, device=device)
    assert resident_bytes(loaded) < 1.02 * path.stat().st_size
    assert_survives_saving(loaded.cpu(), tmp_path / "saved")
    assert isinstance(
        assert_opens_as(floats, model).model.layers[0].mlp.up_proj, bitlinear.BitLinear
    )


def test_an_ordinary_int8_model_is_not_taken_for_a_ternary_one(tmp_path):
    types = {"token_embd.weight": "Q8_0", "output.weight": "Q8_0"}
    path = write_llama_gguf(tmp_path / "m.gguf", wide("Llama"), "llama", "Q8_0", types)
    with pytest.raises(ValueError, match="ordinary float model"):
        bitlinear.load(path)
    assert command("pack", path, tmp_path / "packed") == 0


@pytest.fixture(scope="module")
def bitnet():
    model = wide("BitNet")
    with_ternary(model, "_proj", None)
    return model


@pytest.mark.parametrize(
    ("architecture", "stated", "activation"),
    [("bitnet", "relu2", "relu2"), ("bitnet-b1.58", "swiglu", "silu"), ("bitnet", "gelu", "gelu")],
)
def test_the_stated_activation_is_obeyed(tmp_path, bitnet, architecture, stated, activation):
    model = copy.deepcopy(bitnet)
    model.model.layers[0].mlp.act_fn = transformers.activations.ACT2FN[activation]
    metadata = {f"{architecture}.hidden_activation": stated}
    path = write_llama_gguf(tmp_path / "m.gguf", model, architecture, "I2_S", metadata=metadata)
    assert_opens_as(path, model)


@pytest.mark.parametrize(
    ("key", "value", "neutral"),
    [
        ("hidden_activation", "mish", "relu2"),
        ("attention.causal", False, True),
        ("attention.sliding_window", 4, 0),
        ("attention.clamp_kqv", 8.0, 0.0),
        ("attention.max_alibi_bias", 8.0, 0.0),
        ("final_logit_softcapping", 30.0, 0.0),
        ("use_parallel_residual", True, False),
        ("logit_scale", 0.5, 1.0),
        ("expert_count", 8, 0),
        ("rope.dimension_count", 32, 64),
        ("rope.scaling.attn_factor", 1.2, 1.0),
        ("swiglu_clamp_exp", [7.0], [0.0]),
        ("a_later_invention", 3, 0),
    ],
)
def test_a_key_that_nothing_obeys_is_refused_by_name(tmp_path, bitnet, key, value, neutral):
    def write(value):
        metadata = {f"bitnet-25.{key}": value, "general.remark": "harmless"}
        return write_llama_gguf(tmp_path / "m.gguf", bitnet, "bitnet-25", "I2_S", metadata=metadata)

    with pytest.raises(ValueError, match=f"bitnet-25.{key}"):
        bitlinear.load(write(value))
    assert_opens_as(write(neutral), bitnet)
