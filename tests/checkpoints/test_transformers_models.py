"""Many architectures, through each way in and out."""

import copy
import json
import subprocess
import sys

import pytest
import torch
from checkpoint_fixtures import (
    IDS,
    assert_same_state,
    command,
    distance,
    edit_json,
    edit_tensors,
    logits,
    packed_layers,
    randomised,
    tiny_model,
)
from safetensors.torch import load_file

import bitlinear

transformers = pytest.importorskip("transformers")

BLOCKS = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION = BLOCKS | {"image_size": 8, "patch_size": 4}
TEXT = {"input_ids": IDS}
IMAGE = {"pixel_values": torch.linspace(-1, 1, 192).view(1, 3, 8, 8)}
T5 = {"d_model": 32, "d_ff": 48, "d_kv": 8, "num_layers": 1, "num_heads": 2, "vocab_size": 64}
EXPERTS = {"num_key_value_heads": 2, "num_local_experts": 3, "intermediate_size": 16}
MODELS = {
    "GPT2LMHeadModel": (BLOCKS | {"vocab_size": 64, "bos_token_id": 1, "eos_token_id": 2}, TEXT),
    "T5ForConditionalGeneration": (T5, TEXT | {"decoder_input_ids": IDS}),
    "BertForMaskedLM": (BLOCKS | {"vocab_size": 64, "intermediate_size": 48}, TEXT),
    "ViTForImageClassification": (VISION | {"intermediate_size": 48}, IMAGE),
    # One stored matrix may be two layers.
    "Dinov2Model": (VISION | {"use_swiglu_ffn": True}, IMAGE),
    # Many stored matrices are one parameter.
    "MixtralForCausalLM": (BLOCKS | EXPERTS | {"vocab_size": 64}, TEXT),
}
K_PROJ = "model.layers.0.self_attn.k_proj"


def build(name):
    cls = getattr(transformers, name)
    return randomised(cls(cls.config_class(**MODELS[name][0])))


@pytest.fixture
def packed(tmp_path):
    model = tiny_model(num_hidden_layers=2, attention_bias=True)
    model.save_pretrained(tmp_path / "float")
    bitlinear.convert(model)
    bitlinear.save(model, tmp_path / "packed")
    return model, tmp_path / "packed"


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_every_route_gives_the_converted_model(tmp_path, name):
    model, inputs = build(name), MODELS[name][1]
    cls, source = type(model), tmp_path / "float"
    model.save_pretrained(source)
    bitlinear.convert(model)
    on_the_fly = cls.from_pretrained(source, quantization_config=bitlinear.BitLinearConfig())
    assert_same_state(on_the_fly, model)

    assert command("pack", source, tmp_path / "pack") == 0
    bitlinear.save(model, tmp_path / "save")
    model.save_pretrained(tmp_path / "converted")
    on_the_fly.save_pretrained(tmp_path / "on the fly")
    cls.from_pretrained(tmp_path / "pack").save_pretrained(tmp_path / "resaved")
    for route in ("pack", "save", "converted", "on the fly", "resaved"):
        folder = tmp_path / route
        fresh = bitlinear.load_into(build(name), folder)
        for loaded in (bitlinear.load(folder), cls.from_pretrained(folder), fresh):
            assert type(loaded) is cls
            assert_same_state(loaded, model)
            torch.testing.assert_close(loaded(**inputs)[0], model(**inputs)[0])


def test_layers_keep_their_published_names(tmp_path):
    model = build("ViTForImageClassification")
    model.save_pretrained(tmp_path / "float")
    bitlinear.convert(model)
    bitlinear.save(model, tmp_path / "packed")
    before, after = (load_file(tmp_path / n / "model.safetensors") for n in ("float", "packed"))
    assert {key for key in after if not key.endswith(".scales")} == before.keys()


@pytest.mark.parametrize("name", ["T5ForConditionalGeneration", "ViTForImageClassification"])
def test_a_requested_dtype_reaches_all_but_the_scales(tmp_path, name):
    model = build(name)
    bitlinear.convert(model, bases=4, group_size="row")
    for layer in packed_layers(model).values():
        layer.scales = layer.scales.float() * 1.0001
    bitlinear.save(model, tmp_path)
    loaded = bitlinear.load(tmp_path, dtype=torch.float16)
    other = type(model).from_pretrained(tmp_path, dtype=torch.float16)
    assert_same_state(other, loaded)
    assert {parameter.dtype for parameter in loaded.parameters()} == {torch.float16}
    for key, layer in packed_layers(loaded).items():
        assert torch.equal(layer.scales, model.get_submodule(key).scales)
        # T5 casts its activations to this, and overflows in float16.
        expected = torch.float32 if key.endswith(".wo") else torch.float16
        assert layer.weight.dtype == other.get_submodule(key).weight.dtype == expected


def test_an_edited_config_can_be_written_back(tmp_path):
    model = build("ViTForImageClassification")
    bitlinear.convert(model)
    bitlinear.save(model, tmp_path)
    for load in (bitlinear.load, type(model).from_pretrained):
        config = load(tmp_path).config
        config.id2label = {0: "cat", 1: "dog"}
        config.save_pretrained(tmp_path)
        assert_same_state(bitlinear.load(tmp_path), model)


def test_a_head_stored_apart_from_its_embedding_stays_apart(packed):
    model, folder = packed
    edit_json(folder / "config.json", lambda config: config.update(tie_word_embeddings=True))
    assert_same_state(bitlinear.load(folder), model)


def test_the_base_model_opens_from_a_folder_with_a_head(packed):
    model, folder = packed
    assert_same_state(transformers.AutoModel.from_pretrained(folder), model.model)


def test_blocks_that_the_user_shared_stay_shared(tmp_path):
    model = tiny_model(num_hidden_layers=2, mlp_bias=True)
    first, second = model.model.layers
    second.mlp, second.input_layernorm = first.mlp, first.input_layernorm
    bitlinear.convert(model)
    bitlinear.save(model, tmp_path)
    for loaded in (bitlinear.load(tmp_path), type(model).from_pretrained(tmp_path)):
        first, second = loaded.model.layers
        assert second.mlp.up_proj is first.mlp.up_proj
        assert second.input_layernorm.weight is first.input_layernorm.weight
        assert torch.equal(logits(loaded), logits(model))


def test_a_subclass_that_this_process_defines_is_found(tmp_path):
    class TunedLlama(transformers.LlamaForCausalLM):
        pass

    model = TunedLlama(tiny_model().config)
    bitlinear.convert(model)
    bitlinear.save(model, tmp_path)
    assert type(bitlinear.load(tmp_path)) is TunedLlama


def test_generate_and_pipeline(packed):
    from tokenizers import Tokenizer, models, pre_tokenizers

    model, folder = packed
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(64)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    model.generation_config.update(max_new_tokens=5, eos_token_id=None, pad_token_id=0)
    bitlinear.save(model, folder, transformers.PreTrainedTokenizerFast(tokenizer_object=words))
    expected = model.generate(torch.tensor([[3, 4]]))
    loaded = copy.deepcopy(bitlinear.load(folder))
    assert torch.equal(loaded.generate(torch.tensor([[3, 4]])), expected)
    for given in (
        {"model": str(folder)},
        {"model": loaded, "tokenizer": bitlinear.load_tokenizer(folder)},
    ):
        pipeline = transformers.pipeline("text-generation", device="cpu", **given)
        (answer,) = pipeline("w3 w4", return_tensors=True, do_sample=False, max_new_tokens=5)
        assert answer["generated_token_ids"] == expected[0].tolist()


def test_config_options_and_later_changes_are_saved(packed, tmp_path):
    options = {"bases": 4, "activations": "int8", "skip": "o_proj", "include": ["lm_head"]}
    options["overrides"] = {"down_proj": {"group_size": 128}}
    config = bitlinear.BitLinearConfig(**options)
    assert type(config).from_dict(json.loads(config.to_json_string())) == config
    cls = type(packed[0])
    expected = cls.from_pretrained(tmp_path / "float")
    bitlinear.convert(expected, **options)
    model = cls.from_pretrained(tmp_path / "float", quantization_config=config)
    assert_same_state(model, expected)

    model.bfloat16().get_submodule(K_PROJ).activations = "float"
    model.save_pretrained(tmp_path / "again", max_shard_size="10KB")
    assert_same_state(bitlinear.load(tmp_path / "again"), model)
    with pytest.raises(ValueError, match="bases"):
        bitlinear.BitLinearConfig(bases=7)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop(f"{K_PROJ}.scales"), "k_proj.scales is missing"),
        (lambda t: t.pop(f"{K_PROJ}.bias"), "k_proj.bias"),
        (lambda t: t.update({f"{K_PROJ}.weight": t[f"{K_PROJ}.weight"][:2]}), "k_proj.weight is"),
        (lambda t: t[f"{K_PROJ}.weight"].fill_(255), "k_proj.*invalid bit pair"),
    ],
)
def test_from_pretrained_validates(packed, change, message):
    model, folder = packed
    edit_tensors(folder, change)
    with pytest.raises(ValueError, match=message):
        type(model).from_pretrained(folder)


def test_from_pretrained_refuses_a_later_version(packed):
    model, folder = packed
    edit_json(folder / "config.json", lambda c: c["quantization_config"].update(format_version=2))
    with pytest.raises(ValueError, match="format_version 2"):
        type(model).from_pretrained(folder)


def load_spread(packed, packing, here, there):
    """The second block is offloaded."""
    pytest.importorskip("accelerate")
    model, folder = packed
    parts = ["model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.norm", "lm_head"]
    return type(model).from_pretrained(
        folder.parent / "float" if packing else folder,
        device_map=dict.fromkeys(parts, here) | {"model.layers.1": there},
        offload_folder=folder.parent / "offload",
        quantization_config=bitlinear.BitLinearConfig() if packing else None,
    )


@pytest.mark.parametrize("packing", [False, True])
def test_disk_offload(packed, packing, tmp_path):
    model, loaded = packed[0], load_spread(packed, packing, "cpu", "disk")
    assert torch.equal(logits(loaded), logits(model))
    for name, layer in packed_layers(loaded).items():
        assert layer.codes.is_meta == layer.scales.is_meta == (".1." in name)
    bitlinear.save(loaded, tmp_path / "save")
    with pytest.warns(UserWarning, match="offloaded"):
        loaded.save_pretrained(tmp_path / "save_pretrained")
    for name in ("save", "save_pretrained"):
        assert_same_state(bitlinear.load(tmp_path / name), model)


@pytest.mark.parametrize(
    "route", ["cpu_offload", "with buffers", "disk_offload", "dispatch", "hook"]
)
def test_accelerate_offloads_a_loaded_model(packed, tmp_path, device, route):
    accelerate = pytest.importorskip("accelerate")
    model, folder = packed
    loaded = bitlinear.load(folder)
    if route == "dispatch":
        here = device.index if device.type == "cuda" else "cpu"
        places = {"model": "cpu" if device.type == "cuda" else "disk", "lm_head": here}
        accelerate.dispatch_model(loaded, places, offload_dir=tmp_path / "offload")
    elif route == "disk_offload":
        accelerate.disk_offload(loaded, tmp_path / "offload", device)
    elif route == "hook":
        accelerate.hooks.attach_align_device_hook(loaded, device, offload=True)
        loaded.model.rotary_emb.to(device)
    else:
        accelerate.cpu_offload(loaded, device, offload_buffers=route == "with buffers")
    with torch.no_grad():
        assert distance(loaded(IDS.to(device)).logits.cpu(), logits(model)) < 1e-4
    assert all(m.codes.is_meta and m.scales.is_meta for m in packed_layers(loaded).values())
    bitlinear.save(loaded, tmp_path / "again")
    assert_same_state(bitlinear.load(tmp_path / "again"), model)
    accelerate.hooks.remove_hook_from_submodules(loaded)
    assert_same_state(loaded.cpu(), model)


def test_offloaded_codes_are_validated_too(packed):
    edit_tensors(packed[1], lambda t: t["model.layers.1.mlp.up_proj.weight"].fill_(255))
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.up_proj.*invalid bit pair"):
        load_spread(packed, False, "cpu", "disk")


def test_an_automatic_device_map_counts_packed_bytes(packed):
    pytest.importorskip("accelerate")
    model, folder = packed
    sizes = [
        (path / "model.safetensors").stat().st_size for path in (folder, folder.parent / "float")
    ]
    budget = {"device_map": "auto", "max_memory": {"cpu": sum(sizes) // 2}}
    config = bitlinear.BitLinearConfig()
    assert_same_state(type(model).from_pretrained(folder, **budget), model)
    on_the_fly = type(model).from_pretrained(
        folder.parent / "float", quantization_config=config, **budget
    )
    assert_same_state(on_the_fly, model)


@pytest.mark.gpu
@pytest.mark.parametrize("packing", [False, True])
def test_cpu_offload_keeps_packed_weights_off_the_gpu(packed, packing):
    loaded = load_spread(packed, packing, 0, "cpu")
    # Fitting on the GPU may round a few weights the other way.
    assert distance(logits(loaded).cpu(), logits(packed[0])) < (0.2 if packing else 1e-4)
    resident = torch.cuda.memory_allocated()
    first = logits(loaded).cpu()
    assert torch.equal(logits(loaded).cpu(), first)
    assert torch.cuda.memory_allocated() <= resident
    for name, layer in packed_layers(loaded).items():
        places = {tensor.device.type for tensor in (layer.codes, layer.scales)}
        assert places == {"meta" if ".1." in name else "cuda"}
        if ".1." in name:
            assert layer._hf_hook.weights_map["codes"].device.type == "cpu"
    pytest.importorskip("accelerate").hooks.remove_hook_from_submodules(loaded)
    assert loaded.model.layers[1].mlp.up_proj.codes.device.type == "cpu"


NEW_PROCESS = """
import sys, torch
from transformers import LlamaForCausalLM
try:
    LlamaForCausalLM.from_pretrained(sys.argv[1])
except RuntimeError:
    print("refused")
import bitlinear
torch.save(LlamaForCausalLM.from_pretrained(sys.argv[1]).state_dict(), sys.argv[2])
"""
BITLINEAR_FIRST = """
import sys, torch, bitlinear
print(sorted({"transformers", "gguf", "accelerate", "huggingface_hub"} & sys.modules.keys()))
from transformers import AutoModelForCausalLM
torch.save(AutoModelForCausalLM.from_pretrained(sys.argv[1]).state_dict(), sys.argv[2])
"""


@pytest.mark.parametrize(
    ("script", "printed"),
    [(NEW_PROCESS, "refused"), (BITLINEAR_FIRST, "[]")],
    ids=["transformers first", "bitlinear first"],
)
def test_either_import_order_works_and_without_us_it_fails(packed, tmp_path, script, printed):
    model, folder = packed
    arguments = [sys.executable, "-c", script, folder, tmp_path / "state.pt"]
    result = subprocess.run(arguments, capture_output=True, text=True)
    assert result.stdout.strip() == printed and result.returncode == 0, result.stderr
    torch.testing.assert_close(
        torch.load(tmp_path / "state.pt"), model.state_dict(), rtol=0, atol=0
    )
