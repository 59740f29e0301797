import copy
import pickle

import pytest
import torch
from reference import random_case, relative_error

import bitlinear
from bitlinear.experts import BitExperts
from bitlinear.grouped import GroupedLinear

transformers = pytest.importorskip("transformers")

IDS = torch.arange(3, 15).view(2, 6)
SIZES = {
    "vocab_size": 50,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "num_experts_per_tok": 2,
}
OWN_SIZES = {
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 128},
    "gpt_oss": {"num_local_experts": 4},  # transposed and interleaved, with biases and a clamp
    "nemotron_h": {  # no gate
        "n_routed_experts": 4,
        "moe_intermediate_size": 128,
        "moe_shared_expert_intermediate_size": 64,
        "layers_block_type": ["moe"],
    },
    "llama4_text": {"num_local_experts": 4, "intermediate_size_mlp": 64, "pad_token_id": 0},
    "jetmoe": {"kv_channels": 32},
}


def tiny(model_type, ternary=True):
    sizes = {k: v for k, v in SIZES.items() if k != "head_dim" or model_type != "jetmoe"}
    config = transformers.AutoConfig.for_model(model_type, **sizes, **OWN_SIZES[model_type])
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for name, weight in model.named_parameters():
        if ".experts." in name and name.endswith("bias"):
            weight.data.normal_()
        elif ".experts." in name and ternary:
            scales = torch.rand(len(weight), 1, 1) + 0.1
            weight.data = torch.randint_like(weight, -1, 2) * scales
    return model.eval().requires_grad_(False)


def others(model):
    return [name for name, m in model.named_modules() if type(m) is torch.nn.Linear]


@pytest.mark.parametrize("backend", ["auto", "fallback"])
@pytest.mark.parametrize(("tokens", "group_size"), [(1, "matrix"), (7, 64), (0, "row")])
def test_the_grouped_product_and_its_gradient(device, backend, tokens, group_size):
    case = random_case(5 * 24, 128, 1, group_size, device=device)
    layer = GroupedLinear(case.packed, 5, backend=backend)
    x, choices = case.input(tokens).requires_grad_(), torch.randint(6, (tokens, 3), device=device)
    weights = torch.cat([case.dense, 0 * case.dense[:24]]).view(6, 24, 128)
    expected = torch.einsum("ti,tkoi->tko", x.double(), weights[choices])
    torch.testing.assert_close(layer(x.detach(), choices), expected.float())
    grad = torch.randn_like(expected)
    gradients = (torch.autograd.grad(y, x, grad.to(y)) for y in (layer(x, choices), expected))
    torch.testing.assert_close(*gradients)


def test_debug_mode_catches_a_wrong_expert(fake_backend):
    backend, case = fake_backend(), random_case(3 * 16, 64)

    def always_the_first(x, choices, codes, scales, out, rows):
        out.copy_((x @ case.dense[:16].T.float()).unsqueeze(1))

    backend.prepare_grouped = lambda *_: always_the_first
    layer, x = GroupedLinear(case.packed, 3), case.input(2)
    with bitlinear.debug(every_call=True) as checks:
        layer(x, torch.tensor([[0], [3]])), layer(x, torch.tensor([[0], [2]]))
    assert [(check.name, check.ok) for check in checks] == [
        ("GroupedLinear", ok) for ok in (True, False)
    ]


def test_the_operator_is_well_formed():
    case = random_case(8, 64)
    operands = (case.input(3).requires_grad_(), torch.randint(2, (3, 2)))
    settings = (2, 64, "row", "float", "fallback")
    arguments = (*operands, case.packed.data, case.packed.scales, *settings)
    torch.library.opcheck(torch.ops.bitlinear.grouped_linear, arguments)


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss", "nemotron_h", "llama4_text"])
def test_ternary_experts_are_packed_without_loss(model_type):
    model = tiny(model_type)
    original, expected = copy.deepcopy(model), model(IDS, use_cache=False).logits
    report = bitlinear.convert(model, skip=others(model))
    assert report.lossless and len(report.converted) == 2
    assert report.total_parameters == original.num_parameters()
    assert sum(isinstance(module, BitExperts) for module in model.modules()) == 1
    assert not any(weight.dim() == 3 for weight in model.parameters())
    for copied in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert relative_error(copied(IDS, use_cache=False).logits, expected) < 1e-5

    bitlinear.dequantize(model)
    assert list(map(type, model.modules())) == list(map(type, original.modules()))
    torch.testing.assert_close(model.state_dict(), original.state_dict(), rtol=0, atol=0)


def test_float_experts_are_fitted_only_on_request():
    model = tiny("qwen3_moe", ternary=False)
    experts = model.model.layers[0].mlp.experts
    experts.gate_up_proj.data.sign_()
    assert "mlp.experts: experts that are not ternary" in bitlinear.convert(model).summary()
    assert not isinstance(experts, BitExperts)

    inputs = torch.randn(4, 64), torch.tensor([[0, 1], [3, 2], [1, 3], [2, 0]]), torch.rand(4, 2)
    expected = experts(*inputs)
    report = bitlinear.convert(model, include="experts", rotate=True)
    assert [layer.lossless for layer in report.converted] == [True, False]
    assert relative_error(experts(*inputs), expected) < 0.1
    compiled = torch.compile(experts, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(*inputs), experts(*inputs))


def test_a_pattern_for_one_weight_stands_for_both():
    report = bitlinear.convert(tiny("qwen3_moe"), skip="down_proj")
    assert not any("experts" in layer.name for layer in report.converted)


def test_a_bit_budget_counts_the_experts():
    model = tiny("qwen3_moe", ternary=False)
    with pytest.warns(UserWarning, match="without calibration.*experts"):
        report = bitlinear.convert(model, include="experts", bits=6, calibration=[IDS])
    assert len(report.converted) == 6 and 5 < report.bits_per_weight <= 6


def test_an_unknown_layout_stays_in_floats_and_is_reported():
    model = tiny("jetmoe")
    reasons = {layer.name: layer.reason for layer in bitlinear.convert(model).skipped}
    assert "forward of its own" in reasons["model.layers.0.mlp.input_linear"]
    assert reasons["model.layers.0.mlp.router.layer"] == "router"
    with pytest.raises(ValueError, match="cannot be included"):
        bitlinear.convert(model, include="input_linear")
