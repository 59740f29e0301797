"""The streaming GEMV against float64, with each kind of work that it folds in."""

import random

import pytest
import torch
from forced import BFLOAT, FLOAT, HALF, problem
from reference import TOLERANCE
from rotations import hadamard, random_signs

from bitlinear.backends.cuda.gemv.stream import (
    Fusion,
    StreamLaunch,
    Target,
    for_one_row,
    plan_stream,
)

GATES = {1: torch.nn.functional.silu, 2: lambda gate: gate.relu().square()}


def check(target, layer, widths, fusion, sides=()):
    if target.gpu.hardware.capability >= (10, 0):
        pytest.skip("needs one-bit tensor cores")
    width, device = layer.in_features, target.device
    planned = plan_stream(layer, widths, fusion, target.gpu.hardware, sum(sides))
    launch = StreamLaunch(*planned, layer, target.gpu)
    cases = [target.case(layer._replace(out_features=features)) for features in widths]
    x = (torch.randn(width, device=device) * torch.rand(width, device=device)).to(fusion.input)
    gains = torch.randn(width, device=device).to(layer.dtype)
    signs = random_signs(width, device)
    side_weights = [torch.randn(rows, width, device=device).to(layer.dtype) for rows in sides]

    normed = token = x.double()
    if fusion.norm:
        factor, weighted = (x.double().square().mean() + 0.01).rsqrt(), x * (gains.float() + 1)
        normed = token = weighted.double() * factor
        if layer.dtype == BFLOAT and fusion.rotation >= 512:  # it is rotated on tensor cores
            token = weighted.to(BFLOAT).double() * factor
    if fusion.rotation:
        token = hadamard(token * signs, fusion.rotation)
        token = token if fusion.norm or fusion.early else token.to(fusion.input).double()
    expected = [case.expected(token) * 0.5 for case in cases]
    if fusion.gate:
        expected = [GATES[fusion.gate](expected[0]) * expected[1]]
    outs = [torch.randn(features + 8, device=device).to(fusion.output) for features in widths]
    side_outs = [torch.randn(rows + 8, device=device).to(layer.dtype) for rows in sides]
    if fusion.accumulate:
        expected = [each + out[:-8] for each, out in zip(expected, outs, strict=True)]
    expected += [weight.double() @ normed for weight in side_weights]
    written = [*(outs[:1] if fusion.gate else outs), *side_outs]
    guards = [out[-8:].clone() for out in written]

    targets = [
        Target(case.packed.data, case.packed.scales, case.bias, out, 0.5)
        for case, out in zip(cases, outs, strict=True)
    ]
    side_layers = list(zip(side_weights, side_outs, strict=True))
    launch(x, targets, signs, (gains, 0.01, 1.0), side_layers)
    # A value that float32 and float64 round to different int8 steps moves the output this much.
    allowed = max(TOLERANCE[layer.dtype], 2e-3 * (layer.activations == "int8"))
    for out, wanted, guard in zip(written, expected, guards, strict=True):
        assert (out[:-8] - wanted).norm() <= allowed * wanted.norm()
        assert torch.equal(out[-8:], guard)


CASES = {
    "plain": (problem(0, 640, bias=FLOAT), [56], Fusion(BFLOAT, BFLOAT)),
    "bitnet qkv": (
        problem(0, 1280, 1, "matrix", "int8"),
        [40, 8, 24],
        Fusion(FLOAT, BFLOAT, norm=True, early=True),
    ),
    "gated": (
        problem(0, 2048, 1, 256, dtype=HALF, scale=FLOAT),
        [56, 56],
        Fusion(FLOAT, FLOAT, norm=True, rotation=2048, gate=1, early=True),
    ),
    "long rows": (
        problem(0, 17408, 1, 128, dtype=HALF),
        [112],
        Fusion(HALF, FLOAT, rotation=1024, accumulate=True, early=True),
    ),
    "rotated bfloat16": (problem(0, 3072, 1, 128), [24], Fusion(BFLOAT, BFLOAT, rotation=1024)),
    "sides": (
        problem(0, 1024, 1, 128),
        [48, 16],
        Fusion(FLOAT, BFLOAT, norm=True, rotation=512, early=True),
        [5, 6],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_folded_work_matches_float64(target, name):
    check(target, *CASES[name])


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(24))
def test_random_cases(real, seed):
    pick = random.Random(seed).choice
    width = pick([128, 384, 512, 2560, 4096, 6912, 7168, 12288, 17408, 28672])
    dtype, norm, gate = pick([HALF, BFLOAT]), pick([False, True]), pick([0, 0, 1, 2])
    group = pick(["row", "matrix", 128, 128, 384])
    layer = problem(
        0, width, 1, group, pick(["float", "float", "int8"]), dtype, pick([HALF, FLOAT])
    )
    widths = [pick([24, 1064, 4200]) for _ in range(pick([1, 2, 3]))]
    rotation = min(pick([0, 2, 128, 512, 1024, 4096]), width & -width)
    output = FLOAT if gate else dtype
    fusion = Fusion(FLOAT if norm else dtype, output, norm, rotation, gate, early=seed % 2 == 0)
    sides = pick([(), (4, 7)])
    check(
        real,
        layer._replace(bias_dtype=pick([None, dtype])),
        widths[:1] * 2 if gate else widths,
        fusion,
        sides,
    )


def one_row(target, layer, case, x, rotation=0, signs=None):
    out = x.new_empty(1, layer.out_features)
    product = for_one_row(None, layer, target.gpu, rotation)
    product(x, case.packed.data, case.packed.scales, case.bias, out, 1, signs)
    return out


def test_a_layer_rounds_ties_to_even_and_sums_exactly(target):
    layer = problem(40, 1088, 1, "matrix", "int8")
    case = target.case(layer)
    x = (torch.randint(-126, 126, (1, 1088), device=target.device) + 0.5).bfloat16()
    x[0, 700] = 127
    assert torch.equal(one_row(target, layer, case, x), case.expected(x).bfloat16())
    for spoiled in (torch.nan, torch.inf):
        x[0, 1087] = spoiled
        assert one_row(target, layer, case, x).isnan().all()


def test_a_rotated_layer_takes_tokens_of_any_size(target):
    layer = problem(24, 1024, 1, 128, bias=BFLOAT)
    case, signs = target.case(layer), random_signs(1024, target.device)
    for size in (0, 1e-30, 1, 1e30):
        x = case.input(1, dtype=BFLOAT) * size
        out = one_row(target, layer, case, x, 512, signs)
        case.check(hadamard(x * signs, 512).bfloat16(), out)
    for spoiled in (torch.nan, torch.inf):
        x[0, 3] = spoiled
        assert not one_row(target, layer, case, x, 512, signs).isfinite().any()
