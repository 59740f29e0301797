import copy
import json
import warnings

import pytest
import torch
from torch import nn

from bitlinear import BitLinear, convert
from bitlinear.swap import conversion, select_layers


def mlp():
    return nn.Sequential(nn.Linear(96, 128), nn.ReLU(), nn.Linear(128, 40, bias=False))


def distance(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def packed_names(model):
    return [name for name, module in model.named_modules() if isinstance(module, BitLinear)]


def dense_twin(original, converted):
    """`original` with the weights that `converted` was given."""
    twin = copy.deepcopy(original)
    for name in packed_names(converted):
        module, weight = twin.get_submodule(name), converted.get_submodule(name).packed.unpack()
        module.weight.data = weight if isinstance(module, nn.Linear) else weight.T
    return twin


@torch.no_grad()
def test_layers_are_swapped_in_place_and_reported(device):
    model, x = mlp().to(device).eval(), torch.randn(5, 96, device=device)
    original = copy.deepcopy(model)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        report = convert(model, 3, 64)
    assert packed_names(model) == [layer.name for layer in report.converted] == ["0", "2"]
    assert not model[0].training
    assert distance(model(x), dense_twin(original, model)(x)) < 1e-5
    for layer in report.converted:
        packed = model.get_submodule(layer.name).packed
        weight = original.get_submodule(layer.name).weight
        assert layer.error == pytest.approx(distance(packed.unpack(), weight), rel=1e-3)
        assert layer.bits_per_weight == packed.bits_per_weight
    assert report.converted_share == pytest.approx(1 - 128 / (96 * 128 + 128 + 128 * 40))
    assert not report.lossless
    assert "Fitted, with some loss: 2 layers" in str(report)
    assert json.loads(json.dumps(report.to_dict()))["converted"][1]["shape"] == [40, 128]


def test_ternary_layers_are_reported_as_lossless():
    model = mlp()
    for layer in model[::2]:
        layer.weight.data = layer.weight.sign() * 0.3
    report = convert(model, activations="int8")
    assert report.lossless and report.bits_per_weight < 2.01
    assert "without loss: 2 layers" in str(report)
    assert model[0].activations == "int8"


@pytest.mark.parametrize("options", [{"bases": 1}, {"bases": 2}, {"group_size": "matrix"}])
def test_a_ruinous_fit_warns(options):
    model = mlp()
    nn.init.normal_(model[0].weight)
    with pytest.warns(UserWarning, match="ruin the model"):
        report = convert(model, **options)
    assert "ruin the model" in str(report)


def test_shared_modules_stay_shared_and_tied_weights_stay_tied():
    shared, first, second = (nn.Linear(64, 64) for _ in range(3))
    second.weight = first.weight
    embedding, by_data = nn.Embedding(64, 64), nn.Linear(64, 64)
    by_data.weight.data = embedding.weight.data
    model = nn.Sequential(shared, nn.Sequential(shared), first, second, embedding, by_data)
    report = convert(model)
    assert isinstance(model[0], BitLinear) and model[1][0] is model[0]
    assert model[2].weight is model[3].weight
    assert len(report.converted) == 1
    assert {layer.name: layer.reason for layer in report.skipped} == {
        "2": "tied to 3.weight",
        "3": "tied to 2.weight",
        "5": "tied to 4.weight",
    }
    with pytest.raises(ValueError, match="2 cannot be included: tied"):
        convert(model, include="2")


def test_the_output_head_is_converted_only_on_request():
    model = nn.ModuleDict({"body": mlp(), "lm_head": nn.Linear(40, 500)})
    report = convert(model)
    assert [(layer.name, layer.reason) for layer in report.skipped] == [("lm_head", "output head")]
    assert [tensor.name for tensor in report.left_behind] == ["lm_head.weight"]
    again = convert(model, include=["lm_head"])
    assert [layer.name for layer in again.converted] == ["lm_head"]
    assert again.total_parameters == report.total_parameters


def blocks():
    layers = (nn.ModuleDict({"up": nn.Linear(8, 8), "down": nn.Linear(8, 8)}) for _ in range(11))
    return nn.ModuleDict({"layers": nn.ModuleList(layers)})


@pytest.mark.parametrize(
    ("skip", "count"),
    [("up", 11), (["layers.1"], 2), (["layers.1.up", "*.down"], 12), (["layers.1*"], 4)],
)
def test_patterns_match_whole_parts_of_names(skip, count):
    assert len(select_layers(blocks(), skip).skipped) == count


def test_formats_can_be_set_by_pattern():
    model = blocks()
    convert(model, overrides={"up": {"bases": 4}, "layers.0": {"group_size": "row"}})
    first, last = model.layers[0].up.packed, model.layers[10].down.packed
    assert (first.bases, first.group_size, last.bases, last.group_size) == (4, "row", 3, 64)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"skip": ["dwn"]}, "'dwn' matches no linear layer; did you mean 'down'"),
        ({"overrides": {"gate": {"bases": 2}}}, "matches no linear layer"),
        ({"overrides": {"up": {"base": 2}}}, "must be a dict of"),
        ({"overrides": {"up": {"bases": 9}}}, "bases must be"),
        ({"activations": "int4"}, "activations must be"),
    ],
)
def test_bad_options_change_nothing(options, message):
    model = blocks()
    with pytest.raises(ValueError, match=message):
        convert(model, **options)
    assert not packed_names(model)


def test_a_model_with_nothing_to_convert_is_not_passed_in_silence():
    with pytest.raises(ValueError, match=r"no nn\.Linear"):
        convert(nn.Sequential(nn.Conv2d(1, 1, 1)))
    with pytest.raises(TypeError, match="from_linear"):
        convert(nn.Linear(4, 4))
    with pytest.warns(UserWarning, match="no layer was converted"):
        convert(mlp(), skip="*")


def test_a_failure_leaves_the_model_as_it_was(monkeypatch):
    model = mlp()
    model[2].weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match=r"2\.weight contains NaN"):
        convert(model)
    assert not packed_names(model)

    def interrupted(target, names, new):
        if names == ("2",):
            raise KeyboardInterrupt
        replace(target, names, new)

    model, replace = mlp(), conversion.replace_module
    monkeypatch.setattr(conversion, "replace_module", interrupted)
    with pytest.raises(KeyboardInterrupt):
        convert(model)
    assert not packed_names(model)


def test_layers_that_do_more_than_a_linear_are_left_with_a_reason():
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    class Renamed(nn.Linear):
        pass

    normed = nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))
    report = convert(nn.Sequential(Doubling(8, 8), normed, nn.LazyLinear(8), Renamed(8, 8)))
    assert [layer.name for layer in report.converted] == ["3"]
    assert [layer.reason for layer in report.skipped] == [
        "Doubling has a forward of its own",
        "its weight is computed from other tensors",
        "not initialised yet",
    ]


def test_hooks_keep_firing_and_can_still_be_removed():
    model, x = mlp(), torch.randn(2, 96)
    handle = model[2].register_forward_hook(lambda module, args, output: output * 0)
    convert(model)
    assert not model(x).any()
    handle.remove()
    assert model(x).any()


def test_expert_tensors_left_behind_are_listed():
    model = mlp()
    model.experts = nn.Parameter(torch.randn(8, 128, 128))
    report = convert(model)
    assert report.converted_share < 0.12
    assert "experts [8, 128, 128]" in str(report)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_torch_attention_modules_that_read_the_weight(mode):
    layer = nn.TransformerEncoderLayer(64, 4, 96, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 7, 64)
    padding = torch.arange(7) >= torch.tensor([[7], [4]])
    original = copy.deepcopy(model)
    report = convert(model)
    assert len(report.converted) == 6
    assert "layers.0.self_attn.in_proj_weight" in [tensor.name for tensor in report.left_behind]
    twin = dense_twin(original, model)
    with mode():
        assert distance(model(x).detach(), twin(x).detach()) < 1e-5
        results = (m(x, src_key_padding_mask=padding)[~padding].detach() for m in (model, twin))
        assert distance(*results) < 1e-5


@pytest.mark.parametrize("family", ["gpt2", "t5", "falcon"])
@torch.no_grad()
def test_transformers_models_compute_with_the_packed_weights(family):
    pytest.importorskip("transformers")
    from tiny_models import tiny_model, token_batch

    model = tiny_model(family)
    original, batch = copy.deepcopy(model), token_batch(model)
    with torch.device("meta"):
        planned = select_layers(type(model)(model.config))
    report = convert(model)
    assert [layer.name for layer in report.skipped] == ["lm_head"]
    assert [layer.name for layer in planned.layers] == packed_names(model)
    assert model.lm_head.weight is model.get_input_embeddings().weight
    logits = model(**batch).logits
    assert distance(logits, dense_twin(original, model)(**batch).logits) < 1e-5
    assert distance(logits, original(**batch).logits) < 0.2
