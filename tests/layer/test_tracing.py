import io

import pytest
import torch
from layer_cases import BF16, ragged_case, square_case
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.* is deprecated")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def test_compile_makes_one_graph_for_any_row_count(device):
    case = ragged_case(device, "int8")
    compiled = torch.compile(case.layer(), fullgraph=True, dynamic=True)
    x = case.input(3, dtype=BF16)
    case.check(x, compiled(x))
    with torch.compiler.set_stance("fail_on_recompile"):
        x = case.input(9, dtype=BF16)
        case.check(x, compiled(x))


def test_compiled_gradients_and_autocast(device):
    case = ragged_case(device)
    layer, x = case.layer().requires_grad_(), case.input(3).requires_grad_()
    gradients = []
    for run in (layer, torch.compile(layer, fullgraph=True, backend="aot_eager")):
        with torch.autocast(device.type, BF16):
            y = run(x)
        case.check(x.detach().to(BF16), y.detach())
        gradients.append(torch.autograd.grad(y.square().sum(), (x, layer.bias)))
    torch.testing.assert_close(*gradients)


def test_compiled_code_follows_new_settings_and_reads_the_weight_dtype():
    case = ragged_case("cpu")
    layer, x = case.layer(), case.input(3, dtype=torch.float64)
    compiled = torch.compile(
        lambda x: layer(x.to(layer.weight.dtype)), fullgraph=True, backend="aot_eager"
    )
    for activations in ("float", "int8"):
        layer.activations = case.activations = activations
        case.check(x.float(), compiled(x))


def test_compiled_forward_mode_never_gives_a_zero_tangent(fake_backend):
    fake_backend()
    case = ragged_case("cpu")
    layer, x = case.layer(), case.input(3)
    compiled = torch.compile(lambda x: torch.func.jvp(layer, (x,), (x,))[1], backend="aot_eager")
    torch.testing.assert_close(compiled(x), x @ case.dense.T.float())


def export_and_reload(model, x):
    file = io.BytesIO()
    torch.export.save(torch.export.export(model, (x,)), file)
    file.seek(0)
    return torch.export.load(file).module()


@pytest.mark.parametrize(
    "trace",
    [
        export_and_reload,
        lambda model, x: torch.export.export(model, (x,), strict=True).module(),
        lambda model, x: make_fx(model)(x),
        lambda model, x: torch.fx.symbolic_trace(model),
        pytest.param(
            lambda model, x: torch.jit.trace(model, x),
            marks=pytest.mark.skipif(
                not hasattr(torch.jit, "trace"), reason="torch has dropped it"
            ),
        ),
    ],
    ids=["export", "strict export", "make_fx", "fx", "jit"],
)
def test_tracers_record_the_product(fake_backend, trace):
    fake_backend()
    case = ragged_case("cpu", "int8")
    traced = trace(nn.Sequential(case.layer()), case.input(3))
    x = case.input(3)
    case.check(x, traced(x))


def test_fake_tensors_launch_nothing(fake_backend):
    backend, layer = fake_backend(), square_case("cpu").layer()
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert layer(torch.empty(2, 3, 512)).shape == (2, 3, 512)
    assert backend.launches == 0


def test_operator_registration():
    case = ragged_case("cpu")
    x, bias = case.input(3).requires_grad_(), case.bias.requires_grad_()
    arguments = (x, case.packed.data, case.packed.scales, bias, 201, "64", "float", "auto")
    results = torch.library.opcheck(torch.ops.bitlinear.ternary_linear.default, arguments)
    assert set(results.values()) == {"SUCCESS"}
