import copy
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from reference import random_case, random_signs, relative_error, rotation_matrix
from torch import nn

import bitlinear
from bitlinear import BitLinear, Hadamard
from bitlinear.embedding import BitEmbedding
from bitlinear.int8 import Int8Tensor
from bitlinear.layer import Int8Linear

transformers = pytest.importorskip("transformers")

IDS = torch.arange(3, 15).view(2, 6)


def random_int8(rows, width, device="cpu"):
    """The matrix, and its values in float64."""
    codes = torch.randint(-128, 128, (rows, width), dtype=torch.int8, device=device)
    scales = (torch.rand(rows, -(-width // 32), device=device) / 100 + 0.001).half()
    dense = codes * scales.double().repeat_interleave(32, dim=1)[:, :width]
    return Int8Tensor(codes, scales), dense


def tiny(model_type="llama", tied=True):
    config = transformers.AutoConfig.for_model(
        model_type,
        vocab_size=50,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        head_dim=32,
        tie_word_embeddings=tied,
    )
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def with_int8_ends(model):
    bitlinear.convert(model, skip="layers", embeddings="int8")
    return model


def is_one_copy(model):
    return model.lm_head.codes is model.model.embed_tokens.codes


def test_rounding_is_that_of_q8_0():
    gguf = pytest.importorskip("gguf")
    weight, kind = torch.randn(9, 96), gguf.GGMLQuantizationType.Q8_0
    weight[0, :32] = 0
    theirs = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind))
    ours = Int8Tensor.from_float(weight).unpack()
    assert (ours - weight).norm() <= (theirs - weight).norm()
    assert (ours == theirs).float().mean() > 0.95
    assert torch.equal(Int8Tensor.from_float(theirs).unpack(), theirs)
    with pytest.raises(ValueError, match="too large"):
        Int8Tensor.from_float(weight * 1e8)


@pytest.mark.parametrize("backend", ["auto", "fallback"])
@pytest.mark.parametrize("width", [70, 128])
def test_an_int8_layer_and_its_gradient(device, backend, width):
    packed, dense = random_int8(37, width, device)
    bias = torch.randn(37, device=device)
    x = torch.randn(3, width, device=device, requires_grad=True)
    with bitlinear.debug(raise_on_mismatch=True):
        y = Int8Linear(packed, bias, backend)(x)
    assert relative_error(y, x.double() @ dense.T + bias) < 2e-6
    assert relative_error(torch.autograd.grad(y.sum(), x)[0][0], dense.sum(0)) < 2e-6


@pytest.mark.parametrize("backend", ["auto", "fallback"])
@pytest.mark.parametrize("weights", ["ternary", "int8"])
@pytest.mark.parametrize("rotated", [False, True])
def test_a_lookup_gives_the_rows_of_the_dense_table(device, backend, weights, rotated):
    case, signs = random_case(20, 160, 2, 64, device=device), random_signs(160, device)
    packed, dense = random_int8(20, 160, device) if weights == "int8" else (case.packed, case.dense)
    transform = Hadamard(160, 32, signs) if rotated else None
    dense = dense @ rotation_matrix(signs, 32) if rotated else dense
    embedding = BitEmbedding(packed, backend=backend, input_transform=transform)
    ids = IDS.to(device).T
    for rows in (embedding(ids), embedding(ids.int()), F.embedding(ids, embedding.weight)):
        assert relative_error(rows, dense[ids]) < 1e-6
    assert relative_error(embedding.weight + 0, dense) < 1e-6
    x = torch.randn(2, 160, device=device)
    assert relative_error(F.linear(x, embedding.weight), x.double() @ dense.T) < 3e-6
    assert embedding(ids[:0]).shape == (0, 2, 160) and embedding(ids[0, 0]).shape == (160,)
    assert embedding.bfloat16()(ids).dtype == torch.bfloat16


def test_bad_ids_are_refused():
    embedding = BitEmbedding(random_int8(20, 32)[0])
    for bad in (-1, 20):
        with pytest.raises(IndexError, match=f"id {bad} "):
            embedding(torch.tensor([1, bad]))
    with pytest.raises(TypeError, match="int64"):
        embedding(torch.ones(2))


@pytest.mark.parametrize(
    ("model_type", "tied"), [("llama", True), ("llama", False), ("gemma", True)]
)
def test_convert_packs_both_ends(model_type, tied):
    model = tiny(model_type, tied)
    twin, classes = copy.deepcopy(model), [type(module) for module in model.modules()]
    for weight in {twin.lm_head.weight, twin.model.embed_tokens.weight}:
        weight.data = Int8Tensor.from_float(weight).unpack()
    report = bitlinear.convert(model, skip="layers", embeddings="int8")
    assert isinstance(model.model.embed_tokens, BitEmbedding) and type(model.lm_head) is Int8Linear
    assert is_one_copy(model) == tied and len(report.embeddings) == 2 - tied
    assert report.total_parameters == twin.num_parameters() and not report.lossless
    compiled = torch.compile(model.model.embed_tokens, backend="eager", fullgraph=True)
    assert relative_error(compiled(IDS), twin.model.embed_tokens(IDS)) < 1e-6
    for copied in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert relative_error(copied(IDS).logits, twin(IDS).logits) < 1e-5
        assert is_one_copy(copied) == tied

    assert bitlinear.dequantize(model) is model
    assert [type(module) for module in model.modules()] == classes
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    assert torch.equal(model(IDS).logits, twin(IDS).logits)


def test_a_tie_survives_moves_loads_and_tie_weights(device):
    model, other = with_int8_ends(tiny()), with_int8_ends(tiny())
    assert is_one_copy(model.to(device).double().float())
    for assign in (False, True):
        model.load_state_dict(copy.deepcopy(other).to(device).state_dict(), assign=assign)
        model.tie_weights()
        assert is_one_copy(model) and model.lm_head.scales is model.model.embed_tokens.scales
    assert torch.equal(model.cpu()(IDS).logits, other(IDS).logits) and is_one_copy(model)
    model.to("meta").tie_weights()
    assert is_one_copy(model)


def test_an_offloaded_embedding_keeps_its_scale():
    accelerate = pytest.importorskip("accelerate")
    model = with_int8_ends(tiny("gemma"))
    expected = model(IDS).logits
    accelerate.cpu_offload(model, torch.device("cpu"))
    assert model.lm_head.codes.is_meta and model.model.embed_tokens.codes.is_meta
    torch.testing.assert_close(model(IDS).logits, expected)


def test_a_ternary_table_is_packed_without_loss():
    model = tiny()
    model.lm_head.weight.data = random_case(50, 64).dense.float()
    expected = model(IDS).logits
    assert bitlinear.convert(model, skip="layers", embeddings="int8").lossless
    assert type(model.lm_head) is BitLinear and is_one_copy(model)
    assert relative_error(model(IDS).logits, expected) < 1e-5


@pytest.mark.parametrize("tied", [True, False])
def test_resizing_keeps_the_old_tokens(tied):
    original = with_int8_ends(tiny(tied=tied))
    model, expected = copy.deepcopy(original), original(IDS).logits
    assert isinstance(model.resize_token_embeddings(50), BitEmbedding)
    with pytest.warns(UserWarning, match="in floats"):
        model.resize_token_embeddings(53, pad_to_multiple_of=8)
    logits = model(IDS).logits
    assert logits.shape[-1] == model.config.vocab_size == 56
    assert relative_error(logits[..., :50], expected) < 1e-5
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    assert torch.equal(original(IDS).logits, expected)
    reference = weakref.ref(original)
    del original, expected
    assert reference() is None


def test_a_plain_torch_model_and_what_cannot_be_packed():
    model = nn.Sequential()
    model.tokens, model.bounded = nn.Embedding(50, 64), nn.Embedding(9, 64, max_norm=1.0)
    model.body, model.head = nn.Linear(64, 64), nn.Linear(64, 50)
    report = bitlinear.convert(model, embeddings="int8")
    assert [layer.name for layer in report.embeddings] == ["tokens", "head"]
    assert [(s.name, s.reason) for s in report.skipped] == [
        ("bounded", "max_norm rewrites its weight")
    ]
    with pytest.raises(ValueError, match="no token embedding"):
        bitlinear.convert(nn.Sequential(nn.Linear(4, 4)), embeddings="int8")
    with pytest.raises(ValueError, match="embeddings must be one of"):
        bitlinear.convert(model, embeddings="int4")
