"""The attention and delta rule kernels against the plain torch mixers in float32."""

from dataclasses import replace

import pytest
import torch
from forced import BFLOAT, FLOAT, HALF

from bitlinear.backends.cuda.decoder import attention
from bitlinear.backends.cuda.decoder.body import MixerMemory
from bitlinear.backends.cuda.decoder.delta import CudaDeltaNet
from bitlinear.backends.decoder import Attention, Chunk, DeltaNet, Norm, Rope, Sequences
from bitlinear.backends.torch_decoder.mixers import TorchAttention, TorchDeltaNet

TOLERANCES = {FLOAT: 1e-5, HALF: 2e-3, BFLOAT: 1.5e-2}


def attention_spec(device, dtype, heads, kv_heads, size, rope_size=None, extras=False):
    """The spec, and the widths of its inputs."""
    rope_size = rope_size or size
    rates = torch.rand(rope_size // 2, device=device)

    def table(count):
        angles = torch.arange(count, device=device)[:, None] * rates
        return torch.cat([angles.cos(), angles.sin()], dim=1)

    norms = [Norm(torch.rand(size, device=device).to(dtype), 1e-6, 1.0) for _ in range(2)]
    rope, norms = Rope(rope_size, table), tuple(norms) if extras else None
    spec = Attention(heads, kv_heads, size, size**-0.5, rope, norms, gated=extras)
    return spec, [heads * size * (1 + extras), kv_heads * size, kv_heads * size]


def delta_spec(device, dtype, key_heads, value_heads, key_size, value_size, taps=4):
    channels = 2 * key_heads * key_size + value_heads * value_size
    spec = DeltaNet(
        key_heads,
        value_heads,
        key_size,
        value_size,
        torch.randn(channels, taps, device=device).to(dtype),
        torch.linspace(-6, 2.5, value_heads, device=device),  # from long memories to none
        torch.randn(value_heads, device=device).to(dtype),
        Norm(torch.rand(value_size, device=device).add(0.5).to(dtype), 1e-6),
    )
    return spec, [channels, value_heads * value_size, value_heads, value_heads]


def check(target, dtype, spec, widths, script):
    """script: for each turn the lengths of a chunk, "step", or "again" to begin new sequences."""
    batch = len(script[0])
    positions = torch.zeros(batch, dtype=torch.int64, device=target.device)
    sequences = Sequences(positions.clone(), positions)
    attends = isinstance(spec, Attention)
    ours = (attention.CudaAttention if attends else CudaDeltaNet)(
        spec, sequences, dtype, target.gpu, MixerMemory(1, target.device)
    )
    reference = (TorchAttention if attends else TorchDeltaNet)(spec, sequences, FLOAT)
    for turn in script:
        if turn == "again":
            positions.zero_()
            continue
        lengths = positions.new_tensor([1] * batch if turn == "step" else turn)
        width = 1 if turn == "step" else max(turn) + 3
        # The tightest room, so that the state moves at every turn.
        capacity = int((positions + lengths).max())
        assert ours.reserve(capacity)
        reference.reserve(capacity)
        inputs = [torch.randn(batch * width, each, device=target.device) for each in widths]
        inputs = [each.to(dtype) for each in inputs]
        chunk = Chunk(positions, lengths)
        expected, out = (
            mixer.step(given) if turn == "step" else mixer.prefill(given, chunk)
            for mixer, given in ((reference, [each.float() for each in inputs]), (ours, inputs))
        )
        real = (torch.arange(width, device=target.device) < lengths[:, None]).flatten()
        errors = (out - expected)[real].norm(dim=1) / expected[real].norm(dim=1)
        # Where the delta rule's output nearly cancels, its norm magnifies the rounding of q and k.
        assert errors.max() < TOLERANCES[dtype] * (1 if attends else 8), (turn, errors.max())
        assert errors.median() < TOLERANCES[dtype] / 2, (turn, errors.median())
        assert out.isfinite().all()
        positions += lengths


@pytest.mark.parametrize(
    ("dtype", "shape", "tiling"),
    [
        (BFLOAT, (6, 2, 32, 8, True), {"cluster_size": 2, "splits": 2, "threads": 32}),
        (FLOAT, (1, 1, 80), {"cluster_size": 1, "splits": 3, "threads": 32}),
    ],
)
def test_attention_across_chunks_tiles_and_splits(target, monkeypatch, dtype, shape, tiling):
    planned = attention.step_variant
    monkeypatch.setattr(attention, "step_variant", lambda *all: replace(planned(*all), **tiling))
    script = [[15, 1], "step", "step", [66, 0], "step", "step", "again", [2, 3], "step"]
    check(target, dtype, *attention_spec(target.device, dtype, *shape), script)


@pytest.mark.parametrize(
    ("dtype", "shape"), [(BFLOAT, (2, 6, 32, 32)), (FLOAT, (1, 1, 16, 128, 3))]
)
def test_delta_rule_across_chunks_and_steps(target, dtype, shape):
    script = [[35, 1], "step", "step", [2, 0], [1, 16], "step", "again", [1, 3], "step"]
    check(target, dtype, *delta_spec(target.device, dtype, *shape), script)


LONG = [[700], "step", [323], "step", "step", [3000], "step", "step", "again", [5], "step"]
UNEQUAL = [[130, 1, 64], "step", [1, 1100, 0], "step", "step"]
MANY = [list(range(1, 65)), "step", "step"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "shape", "script"),
    [
        (BFLOAT, (20, 5, 128), LONG),
        (BFLOAT, (20, 5, 128), MANY),
        (BFLOAT, (24, 4, 256, 64, True), LONG),
        (HALF, (32, 2, 64, 64, True), UNEQUAL),
        (HALF, (7, 1, 96), UNEQUAL),
        (FLOAT, (8, 2, 256, 64, True), UNEQUAL),
        (FLOAT, (4, 4, 128), LONG),
    ],
)
def test_attention_at_real_sizes(real, dtype, shape, script):
    check(real, dtype, *attention_spec(real.device, dtype, *shape), script)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "heads", "script"), [(BFLOAT, 48, LONG), (HALF, 16, MANY), (FLOAT, 32, UNEQUAL)]
)
def test_delta_rule_at_real_sizes(real, dtype, heads, script):
    check(real, dtype, *delta_spec(real.device, dtype, 16, heads, 128, 128), script)
