"""The instruction sets that the kernels can be built for, and the choice among them."""

import os
from functools import cache
from typing import NamedTuple

from bitlinear.backends.base import BackendUnavailable

FORCING_VARIABLE = "BITLINEAR_CPU_ISA"


class InstructionSet(NamedTuple):
    name: str
    lanes: int  # 32-bit words in a vector
    registers: int
    features: tuple[str, ...]  # in LLVM's spelling


_AVX2 = ("avx2", "fma")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")

# Fastest first. The portable one names no instruction, and is shaped for ARM's NEON.
INSTRUCTION_SETS = (
    InstructionSet("avx512-bf16", 16, 32, (*_AVX512, "avx512vnni", "avx512bf16")),
    InstructionSet("avx512-vnni", 16, 32, (*_AVX512, "avx512vnni")),
    InstructionSet("avx512", 16, 32, _AVX512),
    InstructionSet("avx2-vnni", 8, 16, (*_AVX2, "avxvnni")),
    InstructionSet("avx2", 8, 16, _AVX2),
    InstructionSet("portable", 4, 32, ()),
)


def chosen() -> InstructionSet:
    """The one that BITLINEAR_CPU_ISA names, or else the fastest that this CPU has."""
    usable, forced = supported(), os.environ.get(FORCING_VARIABLE)
    for candidate in usable:
        if not forced or candidate.name == forced:
            return candidate
    raise BackendUnavailable(
        f"{FORCING_VARIABLE}={forced} is not an instruction set of this CPU",
        f"unset it, or choose from {', '.join(candidate.name for candidate in usable)}",
    )


def supported() -> list[InstructionSet]:
    return [each for each in INSTRUCTION_SETS if host_features().issuperset(each.features)]


@cache
def host_features() -> frozenset[str]:
    from llvmlite import binding

    try:
        features = binding.get_host_cpu_features()
    except RuntimeError:  # LLVM cannot read them on every system
        return frozenset()
    return frozenset(name for name, present in features.items() if present)
