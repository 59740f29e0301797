"""Print a fingerprint of the kernels for a sample of calls, to show what a change leaves alone.

    python scripts/kernel_fingerprints.py > before.txt      # then edit, run again, and diff

A fingerprint hashes the SASS instructions, which a rename keeps, unlike the PTX and the cubin.
Compare under one NVRTC. Needs NVRTC and nvdisasm, but no GPU.
"""

import argparse
import hashlib
import re

from show_kernel import disassemble
from sweep_kernels import problem_of

from bitlinear.backends.cuda import compiler, products
from bitlinear.backends.cuda.interface import KNOWN_HARDWARE, Kernel
from bitlinear.backends.cuda.planner.plan import plan

# Shape, format, dtype and row counts.
CALLS = [
    ("4096x4096", "b1", "bfloat16", (1, 16, 128)),
    ("2560x6912", "b1-int8", "float16", (1, 4, 16, 2048)),
    ("4096x4096", "b1g128", "bfloat16", (1, 16, 2048)),
    ("14336x4096", "b3g64", "bfloat16", (512, 8192)),
    ("1001x5461", "b2g192", "float32", (1, 16)),
]
_INSTRUCTION = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(.*?);")


def fingerprint(kernel: Kernel, arch: str) -> str:
    compiled = compiler.compile_source(kernel.source, arch)
    instructions = _INSTRUCTION.findall(disassemble(compiled.cubin))
    text = re.sub(r"`\(.*?\)", "label", "\n".join(instructions))
    resources = re.findall(r"\d+ (?:bytes spill stores|registers)", compiled.log)
    return (
        f"{hashlib.sha256(text.encode()).hexdigest()[:12]}, {len(instructions)} instructions, "
        f"{', '.join(resources)}, {kernel.threads} threads, {kernel.shared_bytes} shared bytes, "
        f"clusters of {kernel.cluster_size}, arguments {kernel.arguments}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--gpus", nargs="+", choices=KNOWN_HARDWARE, default=list(KNOWN_HARDWARE))
    for gpu in parser.parse_args().gpus:
        hardware = KNOWN_HARDWARE[gpu]
        for shape, layer_format, dtype, row_counts in CALLS:
            problem = problem_of(shape, layer_format, dtype)
            for rows in row_counts:
                variant = plan(problem, rows, hardware, may_unpack=True)
                for kernel in products.kernels_of(variant, problem):
                    found = fingerprint(kernel, compiler.architecture(hardware.capability))
                    print(gpu, shape, layer_format, dtype, rows, kernel.name, found, flush=True)


if __name__ == "__main__":
    main()
