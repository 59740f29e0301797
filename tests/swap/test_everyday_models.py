"""Models as people really have them: wrapped, routed, pruned, or changing their own weights."""

import copy
import threading

import pytest
import torch
from reference import random_case, relative_error
from torch import nn
from torch.nn.utils import parametrizations, prune

import bitlinear
from bitlinear import BitLinear
from bitlinear.swap import select_layers
from bitlinear.swap.calibrate import passes


def classifier():
    model = nn.Sequential()
    model.body, model.neck, model.classifier = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 3)
    return model


def compiled(model):
    return torch.compile(model, backend="eager")


def reasons(model, **options):
    return {layer.name: layer.reason for layer in select_layers(model, **options).skipped}


@pytest.mark.parametrize(
    ("wrap", "pattern"),
    [
        (compiled, "_orig_mod.neck"),
        (nn.DataParallel, "module.neck"),
        (lambda model: compiled(nn.DataParallel(model)), "neck"),
    ],
)
def test_wrappers_are_seen_through(wrap, pattern):
    wrapped = wrap(model := classifier())
    report = bitlinear.convert(wrapped, skip=pattern, calibration=torch.randn(64, 8))
    assert [layer.name for layer in report.converted] == ["body"]
    assert bitlinear.dequantize(wrapped) is wrapped and type(model.body) is nn.Linear


def test_a_layer_compiled_on_its_own_is_really_swapped():
    model, x = classifier(), torch.randn(64, 8)
    model.body = compiled(model.body)
    model(x)
    bitlinear.convert(model, bases=1, calibration=x)
    assert torch.equal(model.body(x), model.body._orig_mod(x))


class TopKGating(nn.Sequential):
    pass


@pytest.mark.parametrize(
    ("name", "router"),
    [
        ("gate", nn.Linear(8, 4)),
        ("router", nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 5))),
        ("chooser", nn.Linear(8, 4)),
        ("wg", nn.Linear(8, 4)),
        ("shared_expert_gate", nn.Linear(8, 1)),
        ("picker", TopKGating(nn.Linear(8, 7))),
    ],
)
def test_routers_stay_in_floats_unless_included(name, router):
    def expert():
        return nn.ModuleDict({"gate": nn.Linear(8, 4), "gate_proj": nn.Linear(8, 4)})

    block = {name: router, "experts": nn.ModuleList(expert() for _ in range(4))}
    model = nn.ModuleDict({"moe": nn.ModuleDict(block | {"shared_expert": expert()})})
    names = [n for n, m in router.named_modules(prefix=f"moe.{name}") if type(m) is nn.Linear]
    assert reasons(model) == dict.fromkeys(names, "router")
    assert not reasons(model, include=f"moe.{name}")


def test_a_router_beside_stacked_weights():
    block = nn.ModuleDict({"gate": nn.Linear(8, 4), "out": nn.Linear(8, 4)})
    block.stack = nn.Parameter(torch.randn(4, 8, 8))
    assert reasons(block) == {"gate": "router"}


class Rewriting(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c, self.read = (nn.Linear(8, 8) for _ in range(4))

    def reset_parameters(self):
        self.read.weight.data.zero_()

    def constrain(self):
        self.a.weight.data.clamp_(-1, 1)
        self.b.weight.data = self.b.weight.renorm(2, 0, 1.0)
        self.c.weight.data *= 0.5

    def forward(self, x):
        self.constrain()
        return self.a(self.b(self.c(x))) @ self.read.weight.abs().add_(1)


def test_weights_that_the_model_rewrites_stay_in_floats():
    model = nn.Sequential(Rewriting())
    assert [layer.name for layer in bitlinear.convert(model).converted] == ["0.read"]
    assert model(torch.ones(8)).isfinite().all()


def test_a_transposed_weight_that_the_model_reads_stays_in_floats():
    conv1d = pytest.importorskip("transformers.pytorch_utils").Conv1D

    class Reading(nn.ModuleDict):
        def forward(self, x):
            return self.called(x.to(self.called.weight.dtype)) @ self.read.weight

    model = Reading({"called": conv1d(8, 8), "read": conv1d(8, 8)})
    assert reasons(model) == {"read": "the model reads its weight as [in, out]"}


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
        lambda layer: prune.l1_unstructured(layer, "bias", 0.5),
        parametrizations.weight_norm,
    ],
)
def test_a_computed_weight_or_bias_is_left_alone(change):
    model, x = classifier(), torch.randn(2, 8)
    change(model.body)
    expected = model.body(x)
    assert "body" in [layer.name for layer in bitlinear.convert(model).skipped]
    assert torch.equal(model.body(x), expected)


def test_loading_one_layer_leaves_its_twins_alone(device):
    case, other = (random_case(8, 64, bias_dtype=torch.float32, device=device) for _ in range(2))
    first, second = case.layer(), case.layer()
    third, x = BitLinear(second.packed, case.bias), case.input(2)
    for layer in (first, second):
        layer.load_state_dict(other.layer().state_dict())
        other.check(x, layer(x))
    case.check(x, third(x))


def test_a_hook_on_the_packed_layer_is_not_one_on_the_original():
    model, calls = classifier(), []
    original = model.body
    bitlinear.convert(model)
    model.body.register_forward_hook(lambda *_: calls.append(1))
    original(torch.ones(8))
    assert not calls


def test_many_batches_need_few_threads_and_all_count(monkeypatch):
    model, threads = classifier(), []
    batches = [torch.randn(1 + n % 3, 8) * torch.rand(8) for n in range(40)]
    twin, before = copy.deepcopy(model), threading.active_count()
    model.neck.register_forward_hook(lambda *_: threads.append(threading.active_count()))
    monkeypatch.setattr(passes, "_MOST_PAUSED", 3)
    bounded = bitlinear.convert(model, 2, calibration=batches, include="classifier")
    assert max(threads) <= before + 2 * (3 + 1) + 1  # and tqdm has one
    monkeypatch.setattr(passes, "_MOST_PAUSED", 40)
    unbounded = bitlinear.convert(twin, 2, calibration=batches, include="classifier")
    errors = [[layer.output_error for layer in r.converted] for r in (bounded, unbounded)]
    assert errors[0] == pytest.approx(errors[1], rel=1e-2)
    assert relative_error(model(batches[2]), twin(batches[2])) < 1e-2
