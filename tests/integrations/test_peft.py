"""PEFT's and transformers' own calls on a packed model, against its float twin."""

import copy
import subprocess
import sys

import pytest
import torch
from examples import fenced

import bitlinear

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")
tiny_models = pytest.importorskip("tiny_models")

IDS = torch.arange(3, 35).view(2, 16)
FORMATS = {"plain": {}, "rotated": {"rotate": True}, "int8 head": {"embeddings": "int8"}}


def twins(family="llama", **options):
    packed = tiny_models.tiny_model(family)
    bitlinear.convert(packed, **options)
    twin = copy.deepcopy(packed)
    bitlinear.dequantize(twin)
    return packed, twin


def with_lora(model, targets="all-linear", **options):
    config = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


def assert_close(got, wanted):
    assert (got - wanted).norm() < 1e-4 * wanted.norm()


@pytest.mark.parametrize(
    ("family", "format", "options"),
    [
        *(("llama", format, {}) for format in FORMATS),
        ("llama", "rotated", {"use_dora": True}),
        ("llama", "int8 head", {"targets": ["embed_tokens", "lm_head"]}),
        ("gpt2", "rotated", {"fan_in_fan_out": True}),
    ],
)
def test_gradients_and_merging_are_the_float_twins(family, format, options, tmp_path):
    packed, twin = twins(family, **FORMATS[format])
    base = packed(IDS).logits
    twin = with_lora(twin, **options).eval()
    twin.save_pretrained(tmp_path, save_embedding_layers=False)
    tuned = peft.PeftModel.from_pretrained(packed, tmp_path, is_trainable=True).eval()
    for model in (twin, tuned):
        model(IDS, labels=IDS).loss.backward()
    gradients = {name: p.grad for name, p in tuned.named_parameters() if p.requires_grad}
    assert gradients.keys() == {name for name, p in twin.named_parameters() if p.requires_grad}
    for name, gradient in gradients.items():
        assert_close(gradient, twin.get_parameter(name).grad)

    wanted = twin(IDS).logits
    assert (wanted - base).norm() > 0.01 * base.norm()
    tuned.merge_adapter()
    assert_close(tuned(IDS).logits, wanted)
    with tuned.disable_adapter():
        assert torch.equal(tuned(IDS).logits, base)
    merged = tuned.merge_and_unload()
    assert_close(merged(IDS).logits, wanted)
    merged.save_pretrained(tmp_path / "merged")
    assert_close(type(merged).from_pretrained(tmp_path / "merged")(IDS).logits, wanted)
    report = bitlinear.convert(merged, embeddings="int8")
    assert report.converted or report.embeddings


def test_all_linear_names_the_same_layers():
    packed, twin = twins(embeddings="int8", skip="up_proj")
    names = [with_lora(model).targeted_module_names for model in (packed, twin)]
    assert names[0] == names[1] and len(names[0]) == 14


def test_unloading_gives_back_the_packed_layers():
    packed, _ = twins()
    layer, wanted = packed.model.layers[0].mlp.up_proj, packed(IDS).logits
    model = with_lora(packed).unload()
    assert model.model.layers[0].mlp.up_proj is layer and torch.equal(model(IDS).logits, wanted)


@pytest.mark.filterwarnings("ignore::bitlinear.SlowGenerationWarning")
def test_load_adapter_and_generate(tmp_path):
    packed, twin = twins(rotate=True)
    packed.save_pretrained(tmp_path / "base")
    twin = with_lora(twin, ["q_proj", "down_proj"])
    twin.save_pretrained(tmp_path / "adapter")
    model = bitlinear.load(tmp_path / "base")
    before = bitlinear.generate(model, IDS, 8, eos_token_id=None)
    model.load_adapter(str(tmp_path / "adapter"))
    assert_close(model(IDS).logits, twin(IDS).logits)
    wanted = twin.generate(IDS, max_new_tokens=8, do_sample=False, eos_token_id=None)
    assert not torch.equal(before, wanted)
    assert torch.equal(bitlinear.generate(model, IDS, 8, eos_token_id=None), wanted)
    assert torch.equal(model.generate(IDS, max_new_tokens=8, eos_token_id=None), wanted)


def test_a_start_that_rewrites_the_weights_is_refused():
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights="pissa")
    with pytest.raises(ValueError, match="pissa"):
        peft.get_peft_model(twins()[0], config)


def train(folder, ids, steps, **arguments):
    """Tune an adapter on the packed model in `folder`, and give its loss before and after."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tuned = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    before = tuned(ids, labels=ids).loss.item()
    settings = transformers.TrainingArguments(
        folder / "run", max_steps=steps, gradient_checkpointing=True, use_cpu=True, **arguments
    )
    rows = [{"input_ids": row, "labels": row} for row in ids]
    transformers.Trainer(tuned, settings, train_dataset=rows).train()
    after = tuned.eval()(ids, labels=ids)
    base = bitlinear.load(folder, dtype=torch.float32)
    reloaded = peft.PeftModel.from_pretrained(base, folder / f"run/checkpoint-{steps}")
    assert_close(reloaded(ids).logits, after.logits)
    return before, after.loss.item()


def test_trainer_tunes_an_adapter(tmp_path):
    twins(rotate=True, embeddings="int8")[0].save_pretrained(tmp_path)
    before, after = train(tmp_path, IDS, 8, learning_rate=1e-2)
    assert after < 0.9 * before


@pytest.mark.parametrize("order", ["bitlinear, peft", "peft, bitlinear"])
def test_either_order_of_imports_works(order):
    program = f"""
import torch, {order}
model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 64))
bitlinear.convert(model, include="1")
config = peft.LoraConfig(target_modules="all-linear")
print(peft.get_peft_model(model, config).targeted_module_names)
"""
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert run.stdout.strip() == "['0', '1']", run.stderr


def test_a_peft_without_the_functions_that_we_wrap_is_named(monkeypatch):
    from bitlinear.integrations.peft import register_with_peft

    monkeypatch.delattr(peft.tuners.tuners_utils, "_maybe_include_all_linear_layers")
    with pytest.warns(UserWarning, match="this version of PEFT"):
        register_with_peft()


def test_the_documented_recipe_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    twins()[0].save_pretrained("packed")
    (recipe,) = (text for text in fenced("docs/integrations.md", "python") if "peft" in text)
    names = {"samples": [{"input_ids": row, "labels": row} for row in IDS]}
    exec(recipe, names)
    assert_close(names["merged"].cpu()(IDS).logits, names["tuned"].cpu().eval()(IDS).logits)
