import contextlib
import gc

import pytest
import torch
from layer_cases import BF16, ragged_case, square_case
from reference import random_case
from torch import nn

import bitlinear
from bitlinear import BitLinear, PackedTensor
from bitlinear.backends import dispatch, registry

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.filterwarnings("error::bitlinear.backends.dispatch.FallbackWarning"),
    pytest.mark.filterwarnings("ignore:The CUDA Graph is empty"),
    pytest.mark.filterwarnings("ignore:Synchronization debug mode"),
]

SLOW_CYCLES = 20_000_000  # about 10 ms
MIB = 1 << 20


@pytest.fixture(params=[3, 257])
def rows(request):
    return request.param


@pytest.fixture(params=["fused", "auto", "fallback"])
def backend(request):
    return request.param


@pytest.fixture
def first_use(monkeypatch):
    monkeypatch.setattr(registry, "_verdicts", {})
    monkeypatch.setattr(dispatch, "_routes", {})


@contextlib.contextmanager
def syncs_forbidden():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def capture(model, x):
    """Warms up on one stream and captures on another."""
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        model(x)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        y = model(x)
    return graph, y


def test_a_side_stream_waits_for_a_slow_producer(backend, rows):
    case = square_case("cuda")
    layer, source = case.layer(backend), case.input(rows, dtype=BF16)
    x = torch.zeros_like(source)
    layer(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(SLOW_CYCLES)
        y = layer(x.copy_(source)).clone()
    torch.cuda.synchronize()
    case.check(source, y)


@pytest.mark.parametrize("activations", ["float", "int8"])
def test_a_graph_follows_new_inputs_and_loaded_weights(backend, rows, activations):
    case = ragged_case("cuda", activations)
    layer, x = case.layer(backend), case.input(rows, dtype=BF16)
    graph, y = capture(layer, x)
    for _ in range(2):
        x.normal_(), y.fill_(torch.nan)
        graph.replay()
        case.check(x, y)
        case = ragged_case("cuda", activations)
        layer.load_state_dict(case.layer().state_dict())


@pytest.mark.parametrize("activations", ["float", "int8"])
def test_a_long_chain_under_graph_replay(rows, activations):
    cases = [square_case("cuda", activations) for _ in range(64)]
    chain = nn.Sequential(*(case.layer("fused") for case in cases))
    x = cases[0].input(rows, dtype=BF16)
    graph, replayed = capture(chain, x)
    for _ in range(10):
        stepwise = x.normal_()
        for layer in chain:
            last_input, stepwise = stepwise, layer(stepwise)
            torch.cuda.synchronize()
        graph.replay()
        assert torch.equal(replayed, stepwise)
    assert replayed.float().std() > 1e-3
    cases[-1].check(last_input, replayed)


@pytest.mark.parametrize("in_graph", [False, True])
@pytest.mark.parametrize("write", ["copy", "kernel"])
def test_weights_overwritten_just_before_a_call(rows, in_graph, write):
    cases = [square_case("cuda") for _ in range(2)] * 20
    layer, x = square_case("cuda").layer("fused"), cases[0].input(rows, dtype=BF16)
    packed = layer.packed

    def overwrite_and_call(x):
        torch.cuda._sleep(SLOW_CYCLES)  # lets the launches queue up back to back
        results = []
        for case in cases:
            packed.scales.copy_(case.packed.scales)
            if write == "copy":
                packed.data.copy_(case.packed.data)
            else:
                torch.add(case.packed.data, 0, out=packed.data)
            results.append(layer(x))
        return results

    if in_graph:
        graph, results = capture(overwrite_and_call, x)
        graph.replay()
    else:
        layer(x)
        results = overwrite_and_call(x)
    for case, y in zip(cases, results, strict=True):
        case.check(x, y)


def test_the_very_first_call_inside_a_capture_asks_for_a_warm_up(first_use):
    case = square_case("cuda")
    layer, x = case.layer(), case.input(3, dtype=BF16)
    with pytest.raises(RuntimeError, match="warm up"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        layer(x)
    case.check(x, layer(x))


def test_a_new_kernel_compiles_and_loads_inside_a_capture():
    case = square_case("cuda")
    case.layer("fused")(case.input(3, dtype=BF16))
    # No other test has this width, so its kernel cannot be loaded yet.
    case = random_case(64, 1096, device="cuda")
    layer, x = case.layer("fused"), case.input(3, dtype=torch.float16)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(x)
    y.fill_(torch.nan)
    graph.replay()
    case.check(x, y)


def test_debug_mode_inside_a_capture_needs_a_warm_up():
    case = square_case("cuda")
    layer, x = case.layer(), case.input(3, dtype=BF16)
    layer(x)
    with bitlinear.debug() as checks:
        with pytest.raises(RuntimeError, match="warm up"), torch.cuda.graph(torch.cuda.CUDAGraph()):
            layer(x)
        graph, y = capture(layer, x)
    graph.replay()
    case.check(x, y)
    assert [check.ok for check in checks] == [True]


@pytest.mark.parametrize("activations", ["float", "int8"])
def test_a_forward_never_syncs(first_use, backend, rows, activations):
    case = ragged_case("cuda", activations)
    layer, x = case.layer(backend), case.input(rows, dtype=BF16)
    with syncs_forbidden():
        layer(x)
        assert torch.cuda.get_sync_debug_mode() == 2
        # The debug mode sees only torch's own syncs; a marker behind slow work sees all.
        # A busy host can lose that race too, so the work gets slower until it does not.
        for slowness in (10, 100, 1000):
            torch.cuda._sleep(slowness * SLOW_CYCLES)
            marker = torch.cuda.current_stream().record_event()
            y = layer(x)
            if returned_first := not marker.query():
                break
        assert returned_first
    case.check(x, y)


def test_input_on_another_device():
    case = square_case("cuda")
    with pytest.raises(RuntimeError, match="input is on cpu but the layer is on cuda:0"):
        case.layer()(case.input(3).cpu())
    with pytest.raises(RuntimeError, match="input is on cuda:0 but the layer is on cpu"):
        case.layer().cpu()(case.input(3))


def test_a_layer_on_a_gpu_that_is_not_current():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    case = square_case("cuda:1")
    x = case.input(3, dtype=BF16)
    case.check(x, case.layer("fused")(x))
    assert torch.cuda.current_device() == 0


def test_memory_stays_packed(backend):
    size = 16384  # 64 MiB packed, 512 MiB in bf16
    codes = torch.full((1, size, size // 4), 0b01_00_10_01, dtype=torch.uint8, device="cuda")
    scales = torch.ones(1, size, 1, dtype=torch.float16, device="cuda")
    layer = BitLinear(PackedTensor(codes, scales, (size, size), "row"), backend=backend)
    x = torch.ones(257, size, dtype=BF16, device="cuda")
    x[:, :8] @ x[:8, :8], x[:, :8].float() @ x[:8, :8].float()  # cuBLAS keeps a workspace
    gc.collect()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    for batch in (x, x[:1]):
        assert layer(batch)[-1, -1].item() == size // 4
    assert torch.cuda.memory_allocated() - before <= 16 * MIB
    assert torch.cuda.max_memory_allocated() - before <= 192 * MIB
