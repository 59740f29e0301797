"""Every rank runs these in step, from the same seed. test_ranks.py starts them."""

import copy
import importlib.util
import os
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as distributed_checkpoint
from checkpoint_fixtures import (
    IDS,
    distance,
    logits,
    make_ternary,
    packed_layers,
    tiny_model,
    write_bitnet,
    write_gguf,
)
from examples import run_python
from reference import DTYPES, random_case, random_signs
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import parallelize_module

import bitlinear
from bitlinear.parallel import ColwiseParallel, RowwiseParallel
from bitlinear.transforms import InputRMSNorm

RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
SIZES = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
}
MLP_PLAN = {"0": ColwiseParallel(), "2": RowwiseParallel()}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    torch.manual_seed(0)
    return {name: write(tmp_path_factory.mktemp("source")) for name, write in SOURCES.items()}


@pytest.fixture(scope="module")
def mesh(sources):
    """After `sources`, since in a process group only the first rank's transformers saves."""
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    yield init_device_mesh("cpu", (RANKS,))
    dist.barrier()
    dist.destroy_process_group()


def whole_in_and_out(style):
    return style(input_layouts=Replicate(), output_layouts=Replicate())


def packed_bytes(model):
    """What its codes and scales keep alive."""
    tensors = [t for layer in packed_layers(model).values() for t in (layer.codes, layer.scales)]
    return sum(tensor.untyped_storage().nbytes() for tensor in tensors)


def mlp(activations="float"):
    model = nn.Sequential(nn.Linear(96, 512), nn.GELU(), nn.Linear(512, 96))
    bitlinear.convert(model, activations=activations)
    return model


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activations", ["float", "int8"])
@pytest.mark.parametrize(("bases", "group_size"), [(1, "matrix"), (2, "row"), (3, 64), (4, 1024)])
@pytest.mark.parametrize("style", [ColwiseParallel, RowwiseParallel])
def test_a_layer_matches_float64(mesh, style, bases, group_size, activations, dtype):
    case = random_case(40, 512, bases, group_size, activations, bias_dtype=torch.float32)
    layer = parallelize_module(case.layer(), mesh, whole_in_and_out(style))
    assert layer.codes.numel() * RANKS == case.packed.data.numel()
    x = case.input(2, 3, dtype=dtype)
    x[0, :, 7] = 9  # only the first rank sees these rows' maximum
    with torch.no_grad():
        case.check(x, layer(x))
        assert layer(x[:0]).shape == (0, 3, 40)


def test_int8_rows_of_any_size_stay_apart(mesh):
    case = random_case(40, 512, activations="int8", scale=1 / 64)
    layer = parallelize_module(case.layer(), mesh, whole_in_and_out(RowwiseParallel))
    x = (case.input(5) * torch.tensor([[1e4], [0.02], [0], [1], [1]])).half()
    x[0, 0], x[3, -1], x[4, 0] = 65504, torch.nan, torch.inf
    y = layer(x)
    case.check(x[:3], y[:3])
    assert not y[3:].isfinite().any()


@pytest.mark.parametrize("activations", ["float", "int8"])
@pytest.mark.parametrize("block", [None, 64, 512])
def test_a_pair_gives_the_outputs_and_gradients_of_one_device(mesh, activations, block):
    whole = mlp(activations)
    whole[2].input_transform = InputRMSNorm(512, 1e-6)
    if block:
        whole[0].input_transform = bitlinear.Hadamard(96, 32, random_signs(96))
        whole[2].input_transform = bitlinear.Hadamard(512, block, random_signs(512))
    sharded = parallelize_module(copy.deepcopy(whole), mesh, MLP_PLAN)
    x, direction = torch.randn(5, 96, requires_grad=True), torch.randn(5, 96)

    def results(model):
        y = model(x)
        return [y, *torch.autograd.grad(y, [x, *model.parameters()], direction)]

    expected = results(whole)
    expected[2] = expected[2].chunk(RANKS)[RANK]  # the first layer's bias
    for actual, wanted in zip(results(sharded), expected, strict=True):
        assert distance(actual.detach(), wanted.detach()) < 1e-5


@pytest.mark.parametrize("style", [ColwiseParallel, RowwiseParallel])
def test_packed_ends_follow_the_layouts(mesh, style):
    whole = nn.Sequential()
    whole.tokens, whole.head = nn.Embedding(40, 64), nn.Linear(64, 40)
    bitlinear.convert(whole, embeddings="int8")
    plan = {
        "tokens": style(input_layouts=Replicate(), output_layouts=Shard(1)),
        "head": ColwiseParallel(input_layouts=Shard(1)),
    }
    ids = torch.arange(16).view(2, 8)
    y = parallelize_module(copy.deepcopy(whole), mesh, plan)(ids)
    torch.testing.assert_close(y, whole(ids).chunk(RANKS, -1)[RANK])


def test_sequence_parallel_layouts_and_dtensors(mesh):
    whole, x = mlp(), torch.randn(2, 8, 96)
    plan = {
        "0": ColwiseParallel(input_layouts=Shard(1), use_local_output=False),
        "2": RowwiseParallel(output_layouts=Shard(1), use_local_output=False),
    }
    y = parallelize_module(copy.deepcopy(whole), mesh, plan)(x.chunk(RANKS, 1)[RANK])
    assert isinstance(y, DTensor) and y.placements == (Shard(1),)
    torch.testing.assert_close(y.full_tensor(), whole(x))


@torch.no_grad()
def test_autocast_compile_and_debug_mode(mesh):
    whole, x = mlp("int8"), torch.randn(5, 96)
    sharded = parallelize_module(copy.deepcopy(whole), mesh, MLP_PLAN)
    with torch.autocast("cpu"):
        assert sharded(x).dtype == torch.bfloat16 and distance(sharded(x), whole(x)) < 1e-2
    compiled = torch.compile(sharded, fullgraph=True, backend="aot_eager")
    assert distance(compiled(x), whole(x)) < 1e-5
    with bitlinear.debug() as checks:
        sharded(x)
    assert [(check.name, check.ok) for check in checks] == [("0", True), ("2", True)]


def test_the_first_ranks_values_count(mesh):
    expected, x = mlp(), torch.randn(5, 96)
    torch.manual_seed(RANK)
    torch.testing.assert_close(parallelize_module(mlp(), mesh, MLP_PLAN)(x), expected(x))


def test_refusals_leave_the_layer_whole(mesh):
    case = random_case(8, 192, 2, 64)
    layer, x = case.layer(), case.input(2)
    with pytest.raises(ValueError, match=r"\[1, 3\] ranks"):
        parallelize_module(layer, mesh, RowwiseParallel())
    case.check(x, layer(x))
    with pytest.raises(ValueError, match="different formats"):
        parallelize_module(random_case(8, 64, 1 + RANK).layer(), mesh, ColwiseParallel())
    parallelize_module(layer, mesh, ColwiseParallel())
    with pytest.raises(ValueError, match="sharded already"):
        parallelize_module(layer, mesh, ColwiseParallel())
    with pytest.raises(RuntimeError, match="no whole weight"):
        layer.weight.sum()


def test_a_share_is_never_stored_as_the_whole(mesh, tmp_path):
    first, second = (parallelize_module(mlp(), mesh, MLP_PLAN) for _ in range(2))
    with pytest.raises(ValueError, match="only a share"):
        bitlinear.save(first, tmp_path / "out")
    folder = [tmp_path]
    dist.broadcast_object_list(folder)
    distributed_checkpoint.save(first.state_dict(), checkpoint_id=folder[0])
    state = second.state_dict()
    distributed_checkpoint.load(state, checkpoint_id=folder[0])
    second.load_state_dict(state)
    x = torch.randn(5, 96)
    assert torch.equal(second(x), first(x))


def saved(folder, kind="Llama", packing=(), **changes):
    model = tiny_model(kind, **SIZES | changes)
    bitlinear.convert(model, **dict(packing))
    bitlinear.save(model, folder)
    return folder


SOURCES = {
    "biases": lambda path: saved(path, attention_bias=True, mlp_bias=True),
    "head norms": lambda path: saved(path, "Qwen3", {"bases": 4, "group_size": "row"}, head_dim=32),
    "odd heads": lambda path: saved(path, "Mistral", num_key_value_heads=1),
    "odd groups": lambda path: saved(path, "Qwen2", intermediate_size=576),
    "float layers": lambda path: saved(path, packing={"skip": ["0.mlp", "1.self_attn.k_proj"]}),
    "rotated, int8 ends": lambda path: saved(
        path, packing={"rotate": True, "embeddings": "int8"}, tie_word_embeddings=True
    ),
    "bitnet": lambda path: write_bitnet(path, tiny_model("BitNet", **SIZES)),
    "inner norms": lambda path: write_bitnet(path, tiny_model(**SIZES), use_rms_norm=True),
    "gguf": lambda path: write_gguf(
        path / "model.gguf", make_ternary(tiny_model(**SIZES)), "llama", "TQ2_0"
    ),
}
if not importlib.util.find_spec("gguf"):
    del SOURCES["gguf"]


@pytest.mark.parametrize("name", SOURCES)
def test_a_sharded_model_gives_the_logits_of_one_rank(mesh, sources, name):
    whole, sharded = bitlinear.load(sources[name]), bitlinear.load(sources[name], mesh=mesh)
    # With int8, a last bit can tip a rounding, which then moves one token by a step.
    int8 = any(layer.activations == "int8" for layer in packed_layers(whole).values())
    errors = torch.tensor([*map(distance, logits(sharded)[0], logits(whole)[0])])
    assert errors[0] < 1e-5 and errors.max() < (2e-2 if int8 else 1e-5)
    assert packed_bytes(sharded) <= 1.1 * packed_bytes(whole) / RANKS


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="counts bytes as Linux does")
def test_a_rank_reads_only_its_share(mesh, tmp_path):
    def bytes_read_by(action):
        def so_far():
            return int(Path("/proc/thread-self/io").read_text().split()[1])

        before = so_far()
        action()
        return so_far() - before

    source = saved(tmp_path)
    packed = packed_bytes(bitlinear.load(source, mesh=mesh)) * RANKS
    whole = bytes_read_by(lambda: bitlinear.load(source))
    share = bytes_read_by(lambda: bitlinear.load(source, mesh=mesh))
    assert share - (whole - packed) == pytest.approx(packed / RANKS, rel=0.01)


@pytest.mark.filterwarnings("ignore:bitlinear.generate is using")
def test_generation_keeps_the_ranks_together(mesh, tmp_path):
    whole, sharded = bitlinear.load(saved(tmp_path)), bitlinear.load(tmp_path, mesh=mesh)
    # With a hook it takes transformers' loop too, and so draws the same samples.
    whole.register_forward_hook(lambda *_: None)
    for sampling in ({}, {"temperature": 2.0, "seed": 3}):
        ours, expected = (bitlinear.generate(m, IDS, 8, **sampling) for m in (sharded, whole))
        assert torch.equal(ours, expected)
    with pytest.raises(RuntimeError, match="same seed"):
        bitlinear.generate(sharded, IDS, 8, temperature=2.0, seed=RANK, eos_token_id=None)


def test_what_cannot_load_sharded_is_refused(mesh, tmp_path):
    with pytest.raises(ValueError, match=r"511 outputs of model.layers.0.mlp.gate_proj.* 512 "):
        bitlinear.load(saved(tmp_path / "odd", intermediate_size=511), mesh=mesh)
    with pytest.raises(ValueError, match="not gemma"):
        bitlinear.load(saved(tmp_path / "gemma", "Gemma"), mesh=mesh)
    with pytest.raises(ValueError, match="2 dimensions"):
        bitlinear.load(tmp_path / "odd", mesh=init_device_mesh("cpu", (1, RANKS)))


def test_the_documented_examples_run(mesh, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved(tmp_path / "packed")
    names = run_python("docs/parallel.md")
    assert names["y"].shape == (4, 512) and names["logits"].isfinite().all()
