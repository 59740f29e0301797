"""Run a chosen kernel variant, whatever the planner would pick, on the GPU or the emulator."""

import random
from dataclasses import dataclass

import pytest
import torch
from reference import DTYPES, random_case

from bitlinear.backends.base import Problem
from bitlinear.backends.cuda import products
from bitlinear.backends.cuda.gemm.variants import Gemm, GemmAsync, GemmCluster, GemmSmall, Unpack
from bitlinear.backends.cuda.variants import Gemv

HALF, BFLOAT, FLOAT = DTYPES


@dataclass
class Target:
    gpu: object
    device: torch.device

    def case(self, problem, **options):
        _, _, bases, group_size, activations, _, scale_dtype, bias_dtype = problem
        format_ = (bases, group_size, activations, scale_dtype, bias_dtype)
        return random_case(*problem[:2], *format_, device=self.device, **options)

    def run(self, variant, problem, case, x):
        """The output lies between two guard rows, and all start as NaN."""
        guarded = torch.full((len(x) + 16, problem.out_features), torch.nan, device=x.device)
        guarded = guarded.to(x.dtype)
        out = guarded[8:-8]
        product = products.build(variant, problem, self.gpu)
        product(x, case.packed.data, case.packed.scales, case.bias, out, len(x))
        assert guarded[:8].isnan().all() and guarded[-8:].isnan().all()
        return out


def problem(n, k, bases=1, group="row", activations="float", dtype=BFLOAT, scale=HALF, bias=None):
    return Problem(n, k, bases, group, activations, dtype, scale, bias)


def gemv(features=16, warps=2, fetch_ahead=False, prefetch_k=256):
    return Gemv(features, 1, 1, prefetch_k, 1, warps, fetch_ahead)


def gemm_small(
    features=32, tokens=16, split_k=1, tiles=1, warps_k=2, quantize_here=False, prefetch_k=0
):
    return GemmSmall(features, tokens, split_k, prefetch_k, 1, tiles, warps_k, quantize_here)


def wgmma(features=64, tokens=32, split_k=1, stage_steps=1, prefetch_k=0):
    return Gemm(features, tokens, split_k, prefetch_k, 1, 1, 3, stage_steps, True)


def gemm_async(features=64, tokens=32, split_k=1, parts=1, batch_k=128, fold=False):
    tile = (features, tokens, split_k, 0, 1, 1, 2, 2, True)
    return GemmAsync(*tile, parts, 2, batch_k, fold, early=False)


def gemm_cluster(tokens=32, slots=3, stages=4):
    return GemmCluster(128, tokens, 1, 0, 1, 1, stages, 1, True, slots)


def mma(tiles=1, tokens=32):
    return Gemm(64 * tiles, tokens, 1, 0, 1, tiles, 3, 1, False)


def needs_hopper(variant):
    return getattr(variant, "wgmma", False) or getattr(variant, "split_k", 1) > 1


def usable(target, variant):
    if needs_hopper(variant) and not target.gpu.hardware.is_hopper:
        pytest.skip("needs a Hopper GPU")
    return variant


FAMILIES = {
    "gemv": gemv(),
    "gemm_small": gemm_small(),
    "gemm_small-split": gemm_small(split_k=2),
    "wgmma": wgmma(),
    "wgmma-split": wgmma(split_k=2),
    "gemm_async": gemm_async(),
    "gemm_async-split": gemm_async(split_k=2, parts=2),
    "gemm_cluster": gemm_cluster(),
    "mma": mma(),
    "unpack": Unpack(),
}


def random_settings(family, seed):
    """A variant, a problem at the edges of its tiles, and row counts around its token tile."""
    rng = random.Random(f"{family}{seed}")
    pick = rng.choice
    # These cycle with the seed, so that a few seeds cover each value.
    bases = (1, 2, 1, 3, 1, 4)[seed % 6]
    group = ("row", 64, "matrix", 128, 192, "row", 512, "matrix")[seed % 8 if seed % 6 else 0]
    activations = "int8" if seed % 5 in (1, 2) or seed % 12 == 6 else "float"
    dtype = DTYPES[(seed + seed // 6) % 3] if family in ("gemv", "gemm_small") else pick(DTYPES[:2])
    scale, bias = pick(DTYPES), pick([None, *DTYPES])
    k = pick([1, 3, 31, 63, 65, 96, 255, 257, 576, 1023, 1024, 1028, 1365, 1536, 1552, 2049])
    k_tiles, prefetch_k = -(-k // 256), pick([0, 256, k])

    if family == "gemv":
        features = pick([8, 12, 16, 20, 32])
        variant = gemv(features, min(pick([1, 2, 3, 5]), k_tiles), pick([False, True]), prefetch_k)
    elif family == "gemm_small":
        here = activations == "int8" and pick([False, True])
        tiles = pick([1, 2])
        variant = gemm_small(
            16 * tiles * pick([1, 2] if here else [1, 2, 3]),
            pick([4, 8, 16]),
            1 if here else pick([1, 1, 2, 4, 5]),
            tiles,
            pick([1, 2] if here else [1, 2, 3]),
            here,
            prefetch_k,
        )
    elif family == "wgmma":
        tokens = pick([16, 32, 64, 96, 160, 256])
        split_k = pick([1, 2, 4, 7]) if tokens <= 96 else 1
        features = 128 if tokens > 160 else pick([64, 128])
        variant = wgmma(features, tokens, split_k, pick([1, 2]) if tokens <= 32 else 1, prefetch_k)
    elif family == "gemm_async":
        bases, k = 1, pick([64, 192, 384, 576, 896, 1024, 1600, 2688])
        group = (128, "row", 64, 192, "matrix", 512)[seed % 6]
        scaled = isinstance(group, int) and k > group
        folds = activations == "float" and (dtype == BFLOAT or scale == HALF) and pick([0, 1])
        features, parts = pick([(64, 1), (64, 2), (128, 1), (192, 1)])
        variant = gemm_async(
            features,
            pick([16, 32, 48]),
            pick([1, 1, 2, 4]),
            parts,
            64 if group in (64, 192) else pick([64, 128]),
            bool(scaled and folds),
        )
    elif family == "gemm_cluster":
        fitting = [(32, 3, 4), (64, 4, 6), (192, 3, 4)]
        variant = gemm_cluster(
            *pick(fitting if activations == "int8" else [(128, 4, 6), (256, 3, 4)])
        )
        bases, scale = max(bases, 2), HALF if dtype == HALF else scale
    elif family == "mma":
        variant = mma(pick([1, 2]) if bases == 1 else 1, pick([32, 64]))
    else:
        dtype = DTYPES[seed // 2 % 3]
        k, activations, bias = -(-k // 8) * 8, "float", bias and dtype
        scale = HALF if dtype == HALF else scale
        return (
            Unpack(),
            problem(pick([1, 33, 130]), k, bases, group, "float", dtype, scale, bias),
            [9],
        )

    size = variant.features
    n = pick([size, size + 1, 2 * size - 1, 2 * size + 2] + [1, 5] * (family != "gemv"))
    rows = [1] if family == "gemv" else [variant.tokens - 1, variant.tokens + 1]
    if family == "gemm_cluster":
        rows.append(2 * variant.tokens + 1)
    return variant, problem(n, k, bases, group, activations, dtype, scale, bias), rows
