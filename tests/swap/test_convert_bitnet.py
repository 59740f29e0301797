from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from bitlinear import BitLinear, convert

transformers = pytest.importorskip("transformers")
bitnet = pytest.importorskip("transformers.integrations.bitnet")

SAMPLES = sorted((Path(__file__).parents[3] / "shared" / "samples").glob("hf-*"))


@pytest.fixture(autouse=True)
def uncompiled():
    with torch.compiler.set_stance("force_eager"), torch.no_grad():
        yield


def bitnet_layer(kind, bias=False, norm=False):
    options = {"bias": bias, "dtype": torch.float32, "use_rms_norm": norm, "rms_norm_eps": 0.1}
    trits = torch.randint(-1, 2, (24, 70))
    if kind == "bitlinear":
        layer = bitnet.BitLinear(70, 24, **options)
        layer.weight.copy_(bitnet.pack_weights(trits))
    else:
        layer = bitnet.AutoBitLinear(70, 24, online_quant=kind == "online", **options)
        layer.weight.copy_(torch.randn(24, 70) * 3 if kind == "online" else trits)
    if kind != "online":
        layer.weight_scale.fill_(7.3)
    if bias:
        layer.bias.normal_()
    if norm:
        layer.rms_norm.weight.uniform_(0.5, 2)
    return layer


@pytest.mark.parametrize("kind", ["bitlinear", "offline", "online"])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("norm", [False, True])
def test_each_class_converts_to_the_same_function(kind, bias, norm):
    model, x = nn.Sequential(bitnet_layer(kind, bias, norm)), torch.randn(2, 3, 70)
    expected = model(x)
    report = convert(model)
    assert report.lossless
    assert (model[0].packed.bases, model[0].packed.group_size) == (1, "matrix")
    assert model[0].activations == "int8"
    assert (model(x) - expected).norm() < 1e-6 * expected.norm()


def test_a_requested_format_is_still_exact():
    model, x = nn.Sequential(bitnet_layer("bitlinear", True, True)), torch.randn(3, 70)
    expected = model(x)
    convert(model, group_size="row")
    assert model[0].packed.group_size == "row"
    assert (model(x) - expected).norm() < 1e-6 * expected.norm()


@pytest.mark.parametrize(
    ("kind", "tensor", "value", "message"),
    [
        ("bitlinear", "weight", 0b11, r"0\.weight: it holds the code for \+2"),
        ("offline", "weight", 0.5, "other than -1, 0 and"),
        ("bitlinear", "weight_scale", 0, "weight_scale makes the weights NaN or Inf"),
    ],
)
def test_what_is_not_ternary_is_refused(kind, tensor, value, message):
    model = nn.Sequential(bitnet_layer(kind))
    getattr(model[0], tensor).view(-1)[0] = value
    with pytest.raises(ValueError, match=message):
        convert(model)
    assert not isinstance(model[0], BitLinear)


@pytest.mark.parametrize("folder", SAMPLES, ids=lambda path: path.name)
def test_models_that_transformers_loaded(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert convert(model).lossless
    assert not hasattr(model.config, "quantization_config")
    expected = load_file(folder / "expected.safetensors")
    logits = model.float()(expected["input_ids"]).logits
    assert (logits - expected["logits"]).norm() < 1e-2 * expected["logits"].norm()
