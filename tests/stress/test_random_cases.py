"""10,000 random products on each backend and device, every output against float64."""

import random

import pytest
import torch
from reference import DTYPES, TOLERANCE, random_case

from bitlinear.backends.base import Problem
from bitlinear.backends.cuda import products
from bitlinear.backends.cuda.planner.plan import plan

BATCHES, CASES = 20, 500
# The CUDA kernels are compiled for each format and tile, so there many cases share a format.
CASES_A_FORMAT = {"cpu": 1, "cuda": 125}
LARGEST = {"cpu": (160, 1500, 70), "cuda": (1200, 3000, 600)}  # outputs, inputs, rows


def size(rng, largest):
    """Small and large alike, and often at or beside a multiple of a tile."""
    value = int(largest ** (rng.random() ** 0.5))
    tile = rng.choice([1, 1, 4, 16, 64, 256])
    return max(value // tile * tile + rng.choice([0, 0, 1, -1]), 0) or value


def random_problems(batch, device_type):
    """Each problem with a row count."""
    rng = random.Random(f"{device_type}{batch}")
    outputs, inputs, rows = LARGEST[device_type]
    for _ in range(CASES // CASES_A_FORMAT[device_type]):
        format_ = (
            size(rng, inputs),
            rng.choice([1, 1, 2, 3, 4]),
            rng.choice(["matrix", "row", 64, 128, 192, 256, 1024]),
            rng.choice(["float", "int8"]),
            rng.choice(DTYPES),
            rng.choice(DTYPES),
            rng.choice([None, None, *DTYPES]),
        )
        heights = [size(rng, outputs) for _ in range(2)]
        for _ in range(CASES_A_FORMAT[device_type]):
            yield Problem(rng.choice(heights), *format_), rng.choice([1, *[size(rng, rows)] * 4])


def strided_input(rng, case, rows, dtype):
    x = (case.input(rows) * 10 ** rng.uniform(-2, 1)).to(dtype)
    match rng.choice(["plain", "plain", "transposed", "spaced", "offset", "repeated", "nested"]):
        case "transposed":
            return x.T.contiguous().T
        case "spaced":
            return x.repeat_interleave(2, dim=1)[:, ::2]
        case "offset":
            return torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x)
        case "repeated":
            return x[:1].expand(rows, -1)
        case "nested":
            return x[0] if rows == 1 else x.view(2 - rows % 2, -1, x.shape[1]).transpose(0, 1)
    return x


def allowed_errors(case, x, expected):
    """In proportion to the terms of each sum, since bases and inputs can cancel."""
    packed, width = case.packed, x.shape[-1]
    group = width if isinstance(packed.group_size, str) else packed.group_size
    scales = packed.scales.double().repeat_interleave(group, dim=2)[..., :width]
    magnitudes = (packed.trits().abs() * scales).sum(0)
    terms = (x.double().square() @ magnitudes.square().T).sqrt()
    if case.bias is not None:
        terms += case.bias.abs()
    step_of_subnormals = torch.finfo(x.dtype).tiny * torch.finfo(x.dtype).eps
    return TOLERANCE[x.dtype] * (3 * terms + expected.abs()) + step_of_subnormals


def compile_ahead(problems):
    """On all cores, which takes seconds instead of minutes."""
    from bitlinear.backends.cuda.runtime import Gpu

    torch.zeros(1, device="cuda")
    gpu = Gpu(0)
    gpu.load_ahead(
        kernel
        for problem, rows in problems
        for may_unpack in (False, True)
        for kernel in products.kernels_of(plan(problem, rows, gpu.hardware, may_unpack), problem)
    )


@pytest.mark.parametrize("batch", range(BATCHES))
def test_every_output_matches_float64(device, batch):
    problems, rng = list(random_problems(batch, device.type)), random.Random(batch)
    assert len(problems) == CASES
    backends = ["fallback", "fused"]
    if device.type == "cuda":
        compile_ahead(problems)
        backends.append("auto")
    torch.manual_seed(batch)
    mismatches = []
    for problem, rows in problems:
        case = random_case(*problem[:5], problem.scale_dtype, problem.bias_dtype, device)
        x = strided_input(rng, case, rows, problem.dtype)
        expected = case.expected(x)
        allowed = allowed_errors(case, x, expected)
        for backend in backends:
            y = case.layer(backend)(x)
            assert y.shape == expected.shape and y.dtype == x.dtype
            excess = float(((y - expected).abs() / allowed).max())
            if not excess <= 1:
                mismatches.append(f"{backend}, {problem}, {x.shape}: {excess:.2f} times the bound")
    assert not mismatches, "\n".join(mismatches)
