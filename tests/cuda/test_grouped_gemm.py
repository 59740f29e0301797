"""The grouped GEMM for experts against float64."""

from dataclasses import replace

import pytest
import torch
from forced import HALF, gemm_async, mma, problem, usable, wgmma
from reference import Case

from bitlinear.backends.cuda.gemm import grouped


def check_experts(target, product, settings, experts, top_k, choices):
    features = settings.out_features
    case = target.case(settings._replace(out_features=experts * features))
    choices = choices.to(target.device)
    x = case.input(len(choices) // top_k, dtype=settings.dtype)
    guarded = x.new_full((len(choices) + 16, features), torch.nan)
    out = guarded[8:-8]
    product(x, choices, case.packed.data, case.packed.scales, out, len(choices))
    assert guarded[:8].isnan().all() and guarded[-8:].isnan().all()
    assert not out[(choices < 0) | (choices >= experts)].any()
    for expert, dense in enumerate(case.dense.split(features)):
        (rows,) = torch.where(choices == expert)
        Case(None, dense, None, settings.activations).check(x[rows // top_k], out[rows])


@pytest.mark.parametrize(
    ("variant", "settings", "experts", "top_k"),
    [
        (gemm_async(tokens=16), problem(96, 384, group=128), 5, 2),
        (gemm_async(), problem(64, 256, group=128, activations="int8"), 33, 1),
        (wgmma(), problem(37, 100, 2, 64, dtype=HALF), 3, 4),
        (mma(), problem(70, 320, activations="int8"), 32, 2),
    ],
    ids=lambda value: getattr(value, "family", ""),
)
def test_uneven_experts_and_choices_that_are_none(target, variant, settings, experts, top_k):
    variant = replace(usable(target, variant), expert_features=settings.out_features)
    product = grouped.build(variant, settings, experts, top_k, target.gpu)
    choices = torch.randint(experts - 3, experts, (80,))
    choices[:45] = 0
    choices[45:48] = torch.tensor([-1, experts, 1 << 32])
    check_experts(target, product, settings, experts, top_k, choices[torch.randperm(80)])
    check_experts(target, product, settings, experts, top_k, torch.full((top_k,), experts))


@pytest.mark.gpu
@pytest.mark.parametrize("activations", ["float", "int8"])
def test_planned_experts_never_wait_for_the_device(real, activations):
    settings = problem(1024, 2048, group=128, activations=activations)
    product = grouped.planned(settings, 64, 8, real.gpu)

    def captured(*operands):
        product(*operands)
        operands[4].fill_(torch.nan)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            product(*operands)
        graph.replay()

    for tokens in (3, 200, 2048):
        check_experts(real, captured, settings, 64, 8, torch.randint(64, (8 * tokens,)))
