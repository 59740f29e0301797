"""The instruction sets that the kernels can be built for, and the choice among them."""

import os
import platform
from functools import cache
from typing import NamedTuple

import numpy as np

from bitlinear.backends.base import BackendUnavailable

FORCING_VARIABLE = "BITLINEAR_CPU_ISA"
ON_X86 = platform.machine().lower() in ("x86_64", "amd64")


class InstructionSet(NamedTuple):
    name: str
    lanes: int  # 32-bit words in a vector
    registers: int
    features: tuple[str, ...]  # in LLVM's spelling

    @property
    def llvm_features(self) -> str:
        implied = ("f16c",) if "avx2" in self.features else ()  # no CPU has AVX2 without it
        return ",".join(f"+{feature}" for feature in self.features + implied)


_AVX2 = ("avx2", "fma")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")

# Fastest first. The portable one names no instruction, and is shaped for ARM's NEON.
INSTRUCTION_SETS = (
    InstructionSet("avx512-gfni", 16, 32, (*_AVX512, "avx512vnni", "avx512bf16", "gfni")),
    InstructionSet("avx512-bf16", 16, 32, (*_AVX512, "avx512vnni", "avx512bf16")),
    InstructionSet("avx512-vnni", 16, 32, (*_AVX512, "avx512vnni")),
    InstructionSet("avx512", 16, 32, _AVX512),
    InstructionSet("avx2-vnni", 8, 16, (*_AVX2, "avxvnni")),
    InstructionSet("avx2", 8, 16, _AVX2),
    InstructionSet("neon-dotprod", 4, 32, ("neon", "dotprod")),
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
    if not ON_X86:  # LLVM does not report ARM's dot product on every system, and NumPy does
        extensions = np.show_config("dicts")["SIMD Extensions"]
        present = {*extensions.get("baseline", ()), *extensions.get("found", ())}
        return frozenset(("neon", "dotprod") if "ASIMDDP" in present else ())
    from llvmlite import binding

    features = binding.get_host_cpu_features()
    return frozenset(name for name, present in features.items() if present)
