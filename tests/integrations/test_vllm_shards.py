"""The part of the vLLM plugin that needs no vLLM."""

import tomllib
from types import SimpleNamespace

import pytest
import torch
from examples import ROOT

import bitlinear
from bitlinear.integrations.vllm import limits, shards, warm_up

CPU = torch.device("cpu")


def weight(rows, bases=1, group_size=64, block_size=None, width=256):
    packed = bitlinear.pack(torch.randn(rows, width), bases, group_size)
    signs = (-1) ** (torch.arange(width) % 7 % 2)
    return shards.Weight(
        packed, "float", block_size and bitlinear.Hadamard(width, block_size, signs)
    )


def output(weights, x):
    return torch.cat([shards.linear_layer(w, CPU, torch.float32)(x) for w in weights], dim=-1)


def dense(each):
    if isinstance(each.matrix, torch.Tensor):
        return each.matrix.double()
    matrix = each.matrix.unpack(torch.float64)
    return matrix if each.transform is None else each.transform.fold_into(matrix)


@pytest.mark.parametrize(
    ("formats", "launches"),
    [
        ([(1, "matrix"), (1, "matrix"), (1, "matrix")], 1),
        ([(2, 64, 64), (2, 64, 64), (2, 64)], 2),
        ([(3, 128), None, (1, 64)], 3),
    ],
)
def test_a_rank_gets_its_rows_of_each_part(formats, launches):
    weights = [weight(32, *f) if f else shards.Weight(torch.randn(32, 256)) for f in formats]
    ranges = [range(16, 32), range(40, 48), range(60, 80)]
    own = shards.joined(shards.output_shards(weights, ranges))
    x = torch.randn(3, 256)
    wanted = x.double() @ torch.cat([*map(dense, weights)])[[n for r in ranges for n in r]].T
    assert len(own) == launches
    torch.testing.assert_close(output(own, x).double(), wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("format", [(1, "row"), (3, 64), (2, 128, 128)])
def test_the_ranks_shares_of_the_inputs_add_up(format):
    whole, x = weight(48, *format), torch.randn(3, 256)
    parts = [output([shards.input_shard(whole, r, 2, "o")], x.chunk(2, -1)[r]) for r in range(2)]
    torch.testing.assert_close(
        sum(parts).double(), x.double() @ dense(whole).T, rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize(
    ("format", "message"), [((1, 128), "whole scale groups"), ((1, 64, 128), "blocks of 128")]
)
def test_a_split_through_a_group_or_a_block_is_refused(format, message):
    with pytest.raises(ValueError, match=f"inputs of o_proj over 4 ranks.*{message}"):
        shards.input_shard(weight(8, *format), 0, 4, "o_proj")


def test_a_vocabulary_is_padded_with_zeros():
    table, x = weight(30, 1, "matrix"), torch.randn(2, 256)
    logits = output([shards.padded(table, 64)], x)
    torch.testing.assert_close(logits[:, :30], output([table], x))
    assert not logits[:, 30:].any()


@pytest.mark.parametrize("version", ["0.25.1", "0.37.0", "1.0.0", "dev"])
def test_an_untested_version_is_refused(version):
    limits.check_version("0.36.0+cpu")
    with pytest.raises(RuntimeError, match=version):
        limits.check_version(version)


def test_options_and_architectures_are_refused_by_name():
    parallel = SimpleNamespace(enable_expert_parallel=True, enable_eplb=False)
    nothing = SimpleNamespace(cpu_offload_gb=0, offload_group_size=0)
    offload = SimpleNamespace(uva=nothing, prefetch=nothing)
    config = SimpleNamespace(parallel_config=parallel, offload_config=offload)
    with pytest.raises(ValueError, match="FalconForCausalLM"):
        limits.check_options(config, "FalconForCausalLM")
    with pytest.raises(ValueError, match="--enable-expert-parallel"):
        limits.check_options(config, "LlamaForCausalLM")


def test_warming_up_reaches_every_small_batch_and_the_largest():
    counts = warm_up.row_counts(2000)
    assert counts[:32] == [*range(1, 33)] and counts[-1] == 2000 and len(counts) < 120


def test_the_entry_point_names_the_plugin():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    module, _, name = project["entry-points"]["vllm.general_plugins"]["bitlinear"].partition(":")
    assert callable(getattr(pytest.importorskip(module), name))
