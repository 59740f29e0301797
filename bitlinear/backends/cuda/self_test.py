"""Small products that force each family of layer kernels, for `bitlinear doctor`."""

from functools import partial

import torch

from bitlinear.backends.base import Problem, Trial
from bitlinear.backends.cuda import products
from bitlinear.backends.cuda.gemv import stream
from bitlinear.backends.cuda.interface import Device
from bitlinear.backends.cuda.planner.plan import candidates, plan

_DTYPES = (torch.bfloat16, torch.float16, None)
_ONE_BASE = Problem(192, 1024, 1, 128, "int8", *_DTYPES)
_THREE_BASES = Problem(192, 576, 3, 64, "float", *_DTYPES)
_CALLS = ((_ONE_BASE, 1), (_ONE_BASE, 5), (_THREE_BASES, 40), (_THREE_BASES, 200))


def of_every_family(device: Device) -> list[Trial]:
    """Of those that this GPU has."""
    found: dict[str, Trial] = {}
    for problem, rows in _CALLS:
        call = (problem, rows, device.hardware, True)
        for variant in (plan(*call), *candidates(*call)):
            prepare = partial(products.build, variant, problem, device)
            found.setdefault(variant.family, Trial(variant.family, problem, rows, prepare))
    planned = products.planned(_ONE_BASE, device, may_unpack=True)
    streamed = stream.for_one_row(planned, _ONE_BASE, device)
    if streamed is not planned:
        found["stream_gemv"] = Trial("stream_gemv", _ONE_BASE, 1, lambda: streamed)
    return list(found.values())
