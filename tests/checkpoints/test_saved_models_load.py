"""Whatever saves without an error loads to the same output."""

import copy
from functools import partial

import pytest
import torch
from checkpoint_fixtures import (
    assert_same_state,
    command,
    converted,
    edit_json,
    edit_tensors,
    logits,
    randomised,
    snapshot,
    tiny_model,
)
from torch import nn
from torch.nn.utils import parametrizations, prune

import bitlinear
from bitlinear import BitLinear
from bitlinear.transforms import InputRMSNorm

transformers = pytest.importorskip("transformers")


def block(model):
    return model.model.layers[0]


def put(path, make):
    """A change that replaces the module at `path` by `make(module)`."""
    return lambda model: model.set_submodule(path, make(model.get_submodule(path)))


def after_converting(change):
    return lambda model: change(converted(model))


def before_converting(change):
    return lambda model: (change(model), bitlinear.convert(model))


def pruned_and_trained(model):
    layer = prune.l1_unstructured(block(model).mlp.up_proj, "weight", 0.5)
    layer.weight_orig.data *= 2


def twins(model):
    mlp = block(converted(model)).mlp
    mlp.up_proj = BitLinear(mlp.gate_proj.packed, mlp.up_proj.bias)


class Doubled(BitLinear):
    def forward(self, input):
        return 2 * super().forward(input)


class Shifted(InputRMSNorm):
    def forward(self, x):
        return super().forward(x) + 1


def with_transform(transform):
    return after_converting(lambda m: setattr(block(m).mlp.up_proj, "input_transform", transform))


UP = "model.layers.0.mlp.up_proj"
LOADS = {
    "the base model converted": lambda model: bitlinear.convert(model.model),
    "one block converted": lambda model: bitlinear.convert(block(model)),
    "a layer by hand": put(UP, BitLinear.from_linear),
    "a tied head by hand": put("lm_head", BitLinear.from_linear),
    "twins": twins,
    "pruned": before_converting(pruned_and_trained),
    "a pruned tied embedding": before_converting(
        lambda model: prune.random_unstructured(model.model.embed_tokens, "weight", 0.5)
    ),
    "a pruned bias": after_converting(
        lambda m: prune.l1_unstructured(block(m).mlp.up_proj, "bias", 9)
    ),
    "parametrized": before_converting(put(UP, parametrizations.spectral_norm)),
    "weight norm": before_converting(put(UP, nn.utils.weight_norm)),
    "a compiled block": after_converting(
        put("model.layers.0", lambda m: torch.compile(m, backend="eager"))
    ),
    "an unused head": before_converting(lambda model: model.add_module("value", nn.Linear(64, 64))),
}
REFUSED = {
    "a block removed": after_converting(lambda model: model.model.layers.pop(1)),
    "a block added": after_converting(lambda m: m.model.layers.append(copy.deepcopy(block(m)))),
    "a smaller head": before_converting(put("lm_head", lambda _: nn.Linear(64, 9, bias=False))),
    "a bias added": before_converting(put("lm_head", lambda _: nn.Linear(64, 64))),
    "another activation": after_converting(put("model.layers.0.mlp.act_fn", lambda _: nn.Tanh())),
    "a wrapped layer": after_converting(put(UP, nn.Sequential)),
    "a subclass": put(UP, Doubled.from_linear),
    "a transform's subclass": with_transform(Shifted(64, 1e-6)),
    "an unknown transform": with_transform(nn.Tanh()),
    "broken scales": after_converting(lambda m: block(m).mlp.up_proj.scales.fill_(torch.nan)),
}


def llama():
    return tiny_model(num_hidden_layers=2, tie_word_embeddings=True, mlp_bias=True)


@pytest.mark.parametrize("case", LOADS)
@pytest.mark.filterwarnings("ignore:.*(no place for value|weight_norm)")
def test_a_changed_model_loads_as_it_was_saved(tmp_path, case):
    model = llama()
    LOADS[case](model)
    model.eval().save_pretrained(tmp_path / "save_pretrained")
    bitlinear.save(nn.DataParallel(model), tmp_path / "save")
    for folder in tmp_path.iterdir():
        for load in (bitlinear.load, type(model).from_pretrained):
            torch.testing.assert_close(logits(load(folder)), logits(model))
    other = llama()
    if case != "a pruned bias":
        LOADS[case](other)
    torch.testing.assert_close(logits(bitlinear.load_into(other.eval(), folder)), logits(model))


@pytest.mark.parametrize("case", REFUSED)
def test_a_model_that_would_load_otherwise_is_refused(tmp_path, case):
    bitlinear.save(converted(), tmp_path)
    before, model = snapshot(tmp_path), llama()
    REFUSED[case](model)
    for save in (bitlinear.save, type(model).save_pretrained):
        with pytest.raises(ValueError, match=r"would not load|up_proj"):
            save(model, tmp_path)
    assert snapshot(tmp_path) == before


def test_a_damaged_model_never_replaces_a_sound_one(tmp_path, capsys):
    model, source, out = tiny_model(), tmp_path / "source", tmp_path / "out"
    model.save_pretrained(source)
    assert command("pack", source, out) == 0
    before = snapshot(out)
    model.model.norm.weight.data[3] = torch.nan
    with pytest.raises(ValueError, match=r"model\.norm\.weight.*NaN"):
        bitlinear.save(converted(model), out)
    (source / "tokenizer.json").write_text("version https://git-lfs")
    assert command("pack", source, out, "--force") == 1
    (source / "tokenizer.json").unlink()
    edit_tensors(source, lambda tensors: tensors["lm_head.weight"].fill_(torch.inf))
    assert command("pack", source, out, "--force") == 1
    errors = capsys.readouterr().err
    assert "tokenizer.json" in errors and "lm_head.weight" in errors and snapshot(out) == before


def test_float_models_save_as_floats_whatever_their_config_has_seen(tmp_path):
    dense = tiny_model()
    packed = converted(type(dense)(dense.config))
    packed.save_pretrained(tmp_path / "packed")
    packed.config.save_pretrained(tmp_path / "packed")
    assert not hasattr(dense.config, "quantization_config")
    loaded = bitlinear.load(tmp_path / "packed")
    from_its_config = type(dense)(loaded.config).eval()
    for name, layer in list(loaded.named_modules()):
        if isinstance(layer, BitLinear):
            loaded.set_submodule(name, layer.to_float())
            loaded.save_pretrained(tmp_path / "partly")
    for model in (dense, from_its_config, loaded):
        model.save_pretrained(tmp_path / "float")
        assert "bitlinear" not in (tmp_path / "float/config.json").read_text()
        assert torch.equal(logits(type(model).from_pretrained(tmp_path / "float")), logits(model))


def test_a_users_names_may_be_like_ours(tmp_path):
    def build():
        inner = nn.ModuleDict({"input_transform": nn.Linear(8, 8), "scales": nn.LayerNorm(8)})
        model = nn.ModuleDict({"input_transform": nn.ModuleDict({"input_transform": inner})})
        model["table"] = nn.Module()
        model.table.register_buffer("weight", torch.randint(9, (1, 2, 2), dtype=torch.uint8))
        return randomised(model)

    model = converted(build())
    bitlinear.save(model, tmp_path)
    assert_same_state(bitlinear.load_into(build(), tmp_path), model)


def test_a_pruned_network_loads_into_a_plain_one(tmp_path):
    def build():
        return nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))

    model, x = build(), torch.randn(2, 8)
    prune.l1_unstructured(model[0], "weight", 0.5)
    bitlinear.save(converted(model), tmp_path)
    assert torch.equal(bitlinear.load_into(build(), tmp_path)(x), model(x))


@torch.no_grad()
def test_an_initialiser_that_reads_a_layers_dtype(tmp_path):
    sizes = {"image_size": 16, "embed_dim": 16, "depths": [1], "num_heads": [2], "window_size": 2}
    model = transformers.Swinv2Model(transformers.Swinv2Config(**sizes)).eval()
    model.save_pretrained(tmp_path / "float")
    converted(model).save_pretrained(tmp_path / "packed")
    config, x = bitlinear.BitLinearConfig(), torch.randn(1, 3, 16, 16)
    for loaded in (
        type(model).from_pretrained(tmp_path / "packed"),
        type(model).from_pretrained(tmp_path / "float", quantization_config=config),
    ):
        assert torch.equal(loaded(x)[0], model(x)[0])


def test_a_model_that_rescales_its_weights_when_it_runs(tmp_path):
    model = converted(tiny_model("Rwkv", num_hidden_layers=2, rescale_every=1))
    expected = logits(model)
    bitlinear.save(model, tmp_path)
    for other in (model, bitlinear.load(tmp_path), type(model).from_pretrained(tmp_path)):
        assert torch.equal(logits(other), expected)


def test_generation_settings_in_an_older_config(tmp_path):
    source, out = tmp_path / "source", tmp_path / "out"
    tiny_model().save_pretrained(source)
    (source / "generation_config.json").unlink()
    edit_json(source / "config.json", lambda c: c.update(num_beams=3, eos_token_id=[5, 6]))
    assert command("pack", source, out) == 0
    bitlinear.save(bitlinear.load(out), tmp_path / "again")
    for folder in (out, out / "model.safetensors", tmp_path / "again"):
        settings = bitlinear.load(folder).generation_config
        assert (settings.num_beams, settings.eos_token_id) == (3, [5, 6])


def test_an_adapter_beside_the_weights_is_not_passed_over_in_silence(tmp_path):
    bitlinear.save(converted(), tmp_path / "source")
    (tmp_path / "source/adapter_config.json").write_text("{}")
    with pytest.warns(UserWarning, match="adapter.*not applied"):
        assert command("pack", tmp_path / "source", tmp_path / "out") == 0
    assert not (tmp_path / "out/adapter_config.json").exists()


def test_wrappers_make_no_difference_to_the_names(tmp_path):
    def build(wrap=lambda part: part):
        parts = nn.Sequential(nn.Linear(8, 8)), nn.LayerNorm(8)
        return randomised(wrap(nn.Sequential(parts[0], wrap(parts[1]))))

    wrappers = [nn.DataParallel, partial(torch.compile, backend="eager")]
    model = converted(build(wrappers[0]))
    bitlinear.save(model, tmp_path / "new")
    assert isinstance(model.module[1], nn.DataParallel)
    expected = list(model.state_dict().values())
    for other in (build(), *map(build, wrappers)):
        state = bitlinear.load_into(other, tmp_path / "new").state_dict()
        torch.testing.assert_close(list(state.values()), expected)

    # The first release wrote the wrapper's name too.
    bitlinear.save(nn.ModuleDict({"module": converted(build())}), tmp_path / "old")
    assert isinstance(
        bitlinear.load_into(nn.DataParallel(build()), tmp_path / "old").module[0][0], BitLinear
    )
