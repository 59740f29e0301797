"""Print the kernel that a call would run: its settings, registers and spills, PTX and SASS.

    python scripts/show_kernel.py 4096x4096 --rows 16 --bases 3 --group-size 64 --sass

Needs NVRTC but no GPU. --sass needs nvdisasm, from the CUDA toolkit or nvidia-cuda-nvdisasm.
"""

import argparse
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import torch

from bitlinear.backends.base import Problem
from bitlinear.backends.cuda import compiler, products
from bitlinear.backends.cuda.interface import KNOWN_HARDWARE
from bitlinear.backends.cuda.planner.plan import plan
from bitlinear.packing import check_bases, check_group_size

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}


def disassemble(cubin: bytes) -> str:
    wheels = Path(sysconfig.get_path("purelib")).glob("nvidia/*/bin/nvdisasm")
    tool = shutil.which("nvdisasm") or next(wheels, None)
    if tool is None:
        sys.exit("--sass needs nvdisasm: pip install nvidia-cuda-nvdisasm")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "kernel.cubin"
        path.write_bytes(cubin)
        return subprocess.check_output([tool, "--print-code", path], text=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("shape", help="OUTxIN")
    parser.add_argument("--rows", type=int, default=1)
    parser.add_argument("--bases", type=int, default=1)
    parser.add_argument("--group-size", default="row")
    parser.add_argument("--activations", choices=("float", "int8"), default="float")
    parser.add_argument("--dtype", choices=DTYPES, default="bf16")
    parser.add_argument("--scale-dtype", choices=DTYPES, default="fp16")
    parser.add_argument("--gpu", choices=KNOWN_HARDWARE, default="h100")
    parser.add_argument("--ptx", action="store_true")
    parser.add_argument("--sass", action="store_true")
    args = parser.parse_args()

    group_size = int(args.group_size) if args.group_size.isdigit() else args.group_size
    check_bases(args.bases)
    check_group_size(group_size)
    out_features, in_features = map(int, args.shape.split("x"))
    dtype, scale_dtype = DTYPES[args.dtype], DTYPES[args.scale_dtype]
    problem = Problem(
        out_features,
        in_features,
        args.bases,
        group_size,
        args.activations,
        dtype,
        scale_dtype,
        None,
    )
    hardware = KNOWN_HARDWARE[args.gpu]
    variant = plan(problem, args.rows, hardware, may_unpack=True)
    print(variant)
    for kernel in products.kernels_of(variant, problem):
        compiled = compiler.compile_source(
            kernel.source, compiler.architecture(hardware.capability)
        )
        print(f"\n{kernel.name}: {kernel.threads} threads, {kernel.shared_bytes} shared bytes")
        print(compiled.log)
        if args.ptx:
            print(compiled.ptx)
        if args.sass:
            print(disassemble(compiled.cubin))


if __name__ == "__main__":
    main()
