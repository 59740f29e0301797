import pytest
import torch
from reference import random_case, relative_error
from torch import nn

import bitlinear
from bitlinear import BitLinear
from bitlinear.transforms import InputRMSNorm


def test_gpt2_gets_its_own_layers_back_and_saves_as_floats(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=50, n_embd=64, n_layer=1, n_head=2)
    model, ids = transformers.GPT2LMHeadModel(config).eval(), torch.arange(8)[None]
    classes = [type(module) for module in model.modules()]
    bitlinear.convert(model)
    bitlinear.save(model, tmp_path / "packed")
    for packed in (model, bitlinear.load(tmp_path / "packed")):
        expected = packed(ids).logits
        bitlinear.dequantize(packed)
        assert [type(module) for module in packed.modules()] == classes
        packed.save_pretrained(tmp_path / "floats")
        assert "quantization_config" not in (tmp_path / "floats/config.json").read_text()
        reloaded = type(model).from_pretrained(tmp_path / "floats")
        assert relative_error(reloaded(ids).logits, expected) < 1e-5


def test_sharing_hooks_mode_and_dtype_are_kept():
    layer, calls = random_case(64, 64, bias_dtype=torch.float32).layer(), []
    model = nn.Sequential(layer, layer).eval().bfloat16()
    layer.register_forward_hook(lambda *_: calls.append(1))
    first, second = bitlinear.dequantize(model)
    assert first is second and first.bias is layer.bias and not first.training
    assert model(torch.ones(64).bfloat16()).dtype == first.weight.dtype and len(calls) == 2


def test_a_norm_stays_and_lost_rounding_is_said():
    case, x = random_case(8, 64), torch.randn(2, 64)
    model = nn.Sequential(BitLinear(case.packed, input_transform=InputRMSNorm(64, 1e-6)))
    expected = model(x)
    model[0].activations = "int8"
    with pytest.warns(UserWarning, match="rounded their input to int8"):
        bitlinear.dequantize(model)
    assert relative_error(model(x), expected) < 1e-6


def test_what_has_no_values_or_no_parent_is_refused():
    layer = random_case(8, 64).layer()
    with pytest.raises(TypeError, match="lone layer"):
        bitlinear.dequantize(layer)
    with pytest.raises(ValueError, match="meta device"):
        bitlinear.dequantize(nn.Sequential(layer.to("meta")))
