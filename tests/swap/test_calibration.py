import copy
import threading

import pytest
import torch
from torch import nn

from bitlinear import BitLinear, convert
from bitlinear.fitting.statistics import InputStatistics
from bitlinear.swap import select_layers
from bitlinear.swap.calibrate import passes
from bitlinear.swap.calibrate.batches import as_batches
from bitlinear.swap.calibrate.sensitivity import measure_sensitivity

pytestmark = pytest.mark.filterwarnings("ignore:.*ruin")


def correlated(rows, width=128):
    """Inputs of uneven strength that mostly lie in a few directions, as real activations do."""
    generator = torch.Generator().manual_seed(1)
    mixing = torch.randn(16, width, generator=generator) / 4
    strength = torch.randn(width, generator=generator).exp()
    return (torch.randn(rows, 16) @ mixing + 0.2 * torch.randn(rows, width)) * strength


def gaussian(model):
    for module in model.modules():
        if isinstance(module, nn.Linear):
            nn.init.normal_(module.weight, std=module.in_features**-0.5)
    return model


def mlp():
    hidden = [nn.Linear(128, 200), nn.ReLU(inplace=True), nn.Dropout(), nn.Linear(200, 48)]
    return gaussian(nn.Sequential(*hidden)).eval()


def converted(model, *args, **options):
    result = copy.deepcopy(model)
    return result, convert(result, *args, **options)


@torch.no_grad()
def error(model, original, *args, **kwargs):
    actual, expected = (getattr(y := m(*args, **kwargs), "logits", y) for m in (model, original))
    return float((actual - expected).norm() / expected.norm())


def fits_better(model, batches, x, by, **options):
    plain, _ = converted(model, 2, **options)
    calibrated, report = converted(model, 2, calibration=batches, **options)
    assert all(layer.output_error is not None for layer in report.converted)
    return error(calibrated, model, x) < by * error(plain, model, x)


@pytest.mark.parametrize(
    "options", [{}, {"group_size": "row"}, {"group_size": "matrix"}, {"activations": "int8"}]
)
def test_calibration_lowers_the_error_on_other_inputs(options):
    assert fits_better(mlp(), correlated(2048).split(512), correlated(256), 0.7, **options)


@pytest.mark.parametrize("home", ["cpu", "same"])
def test_a_budget_on_each_device(device, home):
    place = device if home == "same" else torch.device("cpu")
    model, x = mlp().to(place), correlated(256).to(place)
    packed, report = converted(
        model, calibration=correlated(2048).split(512), bits=5, device=device
    )
    assert packed[0].packed.device == place
    assert 4.5 < report.bits_per_weight <= 5
    assert error(packed, model, x) < 0.15


def test_a_few_rows_do_no_harm():
    assert fits_better(mlp(), [correlated(8)], correlated(256), 1.05)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.quiet, self.loud = (nn.Linear(128, 64) for _ in range(2))

    def forward(self, x):
        return self.quiet(x) + 100 * self.loud(x)


def test_bits_go_to_the_sensitive_layer_and_overrides_hold():
    model, batches = gaussian(Branches()), [correlated(512)]
    packed, report = converted(model, calibration=batches, bits=6.5)
    assert (packed.quiet.packed.bases, packed.loud.packed.bases) == (2, 4)
    stored = packed.quiet.packed.nbytes + packed.loud.packed.nbytes
    assert report.bits_per_weight == 8 * stored / (2 * 128 * 64) <= 6.5

    overrides = {"quiet": {"bases": 4, "group_size": "row"}}
    packed, report = converted(model, calibration=batches, bits=6.5, overrides=overrides)
    assert (packed.quiet.packed.bases, packed.loud.packed.bases) == (4, 2)
    assert report.bits_per_weight <= 6.5


def test_ternary_layers_stay_exact_and_leave_their_bits_to_others():
    model = gaussian(Branches())
    model.loud.weight.data.sign_()
    packed, report = converted(model, calibration=[correlated(512)], bits=4.5)
    assert torch.equal(packed.loud.packed.unpack(), model.loud.weight)
    assert packed.quiet.packed.bases == 3 and report.bits_per_weight <= 4.5


def test_sensitivity_is_the_fisher_information_of_the_logits():
    class Classifier(nn.Sequential):
        def forward(self, x):
            return {"logits": super().forward(x)}

    model, x = Classifier(nn.Linear(8, 5)), 3 * torch.randn(20000, 8)
    (found,) = measure_sensitivity(model, select_layers(model).layers, as_batches(x, "x"))
    chances = model(x)["logits"].softmax(-1)
    assert torch.allclose(found.outputs, (chances * (1 - chances)).sum(0), rtol=0.03)


def test_the_correction_undoes_a_linear_drift():
    weight, original = torch.randn(6, 16), torch.randn(20000, 16)
    x = original @ (torch.eye(16) + 0.05 * torch.randn(16, 16))
    statistics = InputStatistics(16, torch.device("cpu"))
    statistics.add(x, original)
    before, after = (x @ w.T - original @ weight.T for w in (weight, statistics.corrected(weight)))
    assert after.norm() < 0.1 * before.norm()


def test_parents_that_read_the_weight_are_calibrated():
    layer = gaussian(nn.TransformerEncoderLayer(128, 4, 128, batch_first=True))
    model = nn.TransformerEncoder(layer, 2).eval()
    batches = correlated(2048).view(64, 32, 128).split(16)
    assert fits_better(model, batches, correlated(256).view(8, 32, 128), 0.8)
    padding = torch.arange(32) >= torch.randint(8, 32, (16, 1))
    _, report = converted(model, calibration=[{"src": batches[0], "src_key_padding_mask": padding}])
    assert not report.warnings


def test_a_layer_that_runs_twice_suits_both_calls():
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(128, 64)

        def forward(self, x):
            return self.layer(x * (torch.arange(128) < 8)) + self.layer(x)

    assert fits_better(gaussian(Twice()), [correlated(2048)], correlated(256), 0.7)


def test_routed_layers_are_calibrated_and_unused_ones_are_reported():
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = nn.Linear(128, 128)
            self.experts = nn.ModuleList(nn.Linear(128, 128) for _ in range(4))

        def forward(self, x):
            x = self.first(x)
            routes, y = x[:, :3].argmax(1), torch.zeros_like(x)
            for index in routes.unique():
                y[routes == index] = self.experts[index](x[routes == index])
            return y

    batches = [correlated(1), *correlated(1024).split(256)]
    with pytest.warns(UserWarning, match=r"gave them no input: experts\.3"):
        _, report = converted(gaussian(Experts()), calibration=batches, bits=6.75)
    assert [layer.output_error is None for layer in report.converted] == [False] * 4 + [True]
    assert report.converted[-1].bases >= 3


def test_a_model_without_gradients_says_so_and_is_still_calibrated():
    class Detached(nn.Sequential):
        def forward(self, x):
            return super().forward(x).detach()

    with pytest.warns(UserWarning, match="equally sensitive"):
        assert fits_better(Detached(*mlp()), [correlated(2048)], correlated(256), 0.7)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode, torch.autocast])
def test_nothing_else_changes_and_the_result_repeats(mode):
    model, x = mlp().train(), correlated(512)
    first, _ = converted(model, calibration=[x], bits=5)
    before, state, threads = x.clone(), torch.get_rng_state(), threading.active_count()
    with mode("cpu") if mode is torch.autocast else mode():
        report = convert(model, calibration=iter([(x,)]), bits=5)
    assert not report.warnings
    assert all(module.training for module in model.modules())
    assert model[0].bias.requires_grad and model[0].bias.grad is None
    assert torch.equal(x, before) and torch.equal(state, torch.get_rng_state())
    assert threading.active_count() == threads
    assert torch.get_float32_matmul_precision() == "highest"
    assert torch.equal(model[3].packed.data, first[3].packed.data)


def test_statistics_are_held_for_one_layer_at_a_time(monkeypatch):
    alive = []

    class Counted(InputStatistics):
        count = 0

        def __init__(self, *args):
            super().__init__(*args)
            Counted.count += 1
            alive.append(Counted.count)

        def __del__(self):
            Counted.count -= 1

    monkeypatch.setattr(passes, "InputStatistics", Counted)
    convert(nn.Sequential(*(nn.Linear(16, 16) for _ in range(12))), calibration=torch.randn(64, 16))
    assert len(alive) == 12 and max(alive) <= 2


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"calibration": []}, ValueError, "no batches"),
        ({"calibration": "some text"}, TypeError, "batches of the model's inputs"),
        ({"calibration": ["some text"]}, TypeError, "batches of the model's inputs"),
        ({"calibration": [torch.ones(4, 128) * torch.nan]}, ValueError, "NaN or Inf at 0"),
        ({"calibration": [torch.ones(4, 128), torch.ones(4, 5)]}, ValueError, "was given 5"),
        ({"bits": 4.5}, ValueError, "needs calibration data"),
        ({"bits": 1.58}, ValueError, "need at least 2.12"),
        ({"bits": 4.5, "bases": 3}, ValueError, "need at least 6.34"),
        ({"bits": torch.nan}, ValueError, "positive number"),
    ],
)
def test_bad_input_leaves_the_model_and_no_thread_behind(options, kind, message):
    model, threads = mlp(), threading.active_count()
    before = list(model)
    with pytest.raises(kind, match=message):
        convert(model, **options)
    assert list(model) == before and threading.active_count() == threads


@pytest.mark.parametrize("family", ["llama", "gpt2", "t5"])
def test_language_models(family):
    pytest.importorskip("transformers")
    from tiny_models import tiny_model, token_batch

    model = tiny_model(family)
    packed, report = converted(model, calibration=[token_batch(model, 4, 64)], bits=5.5)
    assert not report.warnings and 5.2 < report.bits_per_weight <= 5.5
    assert not any("forward" in vars(module) for module in packed.modules())
    assert error(packed, model, **token_batch(model)) < error(
        converted(model, 2)[0], model, **token_batch(model)
    )


def test_token_ids_give_the_same_fit_however_they_are_batched():
    pytest.importorskip("transformers")
    from tiny_models import tiny_model

    model, ids = tiny_model("llama"), torch.randint(256, (3, 32))
    ways = (ids, ids.split(2), list(ids), [{"input_ids": ids, "attention_mask": ids * 0 + 1}])
    first, *others = (converted(model, calibration=way)[1].converted for way in ways)
    assert all(other == first for other in others)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_language_model_samples_its_own_text(device, dtype):
    pytest.importorskip("transformers")
    from tiny_models import tiny_model

    model = tiny_model("llama").to(device, dtype)
    settings, state = model.generation_config, torch.get_rng_state()
    report = convert(model, bits=5)
    assert isinstance(model.model.layers[1].mlp.down_proj, BitLinear)
    assert not report.warnings and all(layer.output_error < 0.3 for layer in report.converted)
    assert model.generation_config is settings and torch.equal(state, torch.get_rng_state())
