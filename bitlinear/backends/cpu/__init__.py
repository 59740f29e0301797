"""The fused CPU backend: Numba kernels whose inner loops are explicit vector instructions.

Numba is imported on first use, so this package imports without it.
"""

from collections.abc import Sequence
from functools import partial

import torch

from bitlinear.backends.base import (
    BackendUnavailable,
    GroupedProduct,
    Lookup,
    Problem,
    Product,
    Rotate,
    Rotation,
    Trial,
)
from bitlinear.backends.cpu import instruction_sets, threads
from bitlinear.backends.decoder import DecoderOps, Linear, Prologue


def check_device(device: torch.device) -> None:
    try:
        import numba
    except (ImportError, OSError) as error:
        raise BackendUnavailable(
            f"the CPU kernel needs Numba, which cannot be imported ({error})",
            'run `pip install numba`, or `pip install ".[cpu]"` in a clone',
        ) from error
    if numba.core.config.DISABLE_JIT:  # type: ignore[attr-defined]
        raise BackendUnavailable("Numba's compiler is switched off", "unset NUMBA_DISABLE_JIT")
    instruction_sets.chosen()


def describe(device: torch.device) -> dict[str, str]:
    import numba

    return {
        "numba": numba.__version__,
        "instruction set": instruction_sets.chosen().name,
        "threads": f"{torch.get_num_threads()}, on {threads.pool_name()}",
    }


def prepare(problem: Problem, device: torch.device, may_unpack: bool) -> Product:
    """Never unpacks: where measured, torch's matmul alone is slower than the blocked kernel."""
    from bitlinear.backends.cpu.linear.product import CpuProduct

    return CpuProduct(problem, instruction_sets.chosen()).run


def trials(device: torch.device) -> list[Trial]:
    """The decoder's GEMV and GEMM, which `prepare` never chooses."""
    problem = Problem(64, 256, 1, 128, "float", torch.bfloat16, torch.float16, None)

    def product(
        x: torch.Tensor,
        codes: torch.Tensor,
        scales: torch.Tensor,
        bias: torch.Tensor | None,
        out: torch.Tensor,
        rows: int,
    ) -> None:
        layer, ops = Linear(problem.packed(codes, scales)), decoder_ops(device, x.dtype, ())
        out.copy_(ops.project([layer], Prologue(x.float()))[0])

    families = {"integer GEMV": 1, "table GEMM": 40}
    return [Trial(family, problem, rows, lambda: product) for family, rows in families.items()]


def prepare_hadamard(rotation: Rotation, device: torch.device) -> Rotate:
    from bitlinear.backends.cpu import calls

    return partial(calls.rotate, instruction_sets.chosen(), rotation)


def prepare_lookup(problem: Problem, device: torch.device) -> Lookup:
    from bitlinear.backends.cpu import calls

    return partial(calls.look_up, instruction_sets.chosen(), problem)


def prepare_int8(problem: Problem, device: torch.device) -> Product:
    from bitlinear.backends.cpu import calls

    return partial(calls.multiply_int8, instruction_sets.chosen(), problem)


def prepare_grouped(
    problem: Problem, experts: int, top_k: int, device: torch.device
) -> GroupedProduct:
    from bitlinear.backends.cpu import calls

    return partial(calls.multiply_grouped, instruction_sets.chosen(), problem, experts, top_k)


def decoder_ops(
    device: torch.device, dtype: torch.dtype, stages: Sequence[Sequence[Linear]]
) -> DecoderOps:
    from bitlinear.backends.cpu.decoder import CpuOps

    return CpuOps(instruction_sets.chosen(), dtype)
