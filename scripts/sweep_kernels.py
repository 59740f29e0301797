"""Time the planner's choice of kernel beside its rivals, and print how far behind the best it is.

    python scripts/sweep_kernels.py --shapes 640x2560 3200x8640 --rows 4 32 512 --formats b1 b3g64

Needs a Hopper GPU. The times serve to rank variants, and with --json for fit_cost.py.
`bitlinear bench` gives figures to quote. Formats are its own, and may end in -rotated.
"""

import argparse
import itertools
import json
import statistics
import sys
from dataclasses import asdict
from math import prod
from pathlib import Path

import torch

from bitlinear.backends.base import Problem
from bitlinear.backends.cuda import products
from bitlinear.backends.cuda.gemm.input_pass import can_rotate
from bitlinear.backends.cuda.interface import Device, Hardware
from bitlinear.backends.cuda.planner import cost, tiling
from bitlinear.backends.cuda.planner.plan import candidates, plan
from bitlinear.backends.cuda.variants import Variant, round_up
from bitlinear.benchmark.workloads import LayerFormat, Shape
from bitlinear.checkpoints.storage.stored import MODEL_DTYPES
from bitlinear.packing import ceil_div, pack_trits
from bitlinear.timing import replay_seconds

SHAPES = ["576x1536", "1536x576", "640x2560", "3200x8640", "2048x5460", "5460x2048", "128256x2560"]
ROWS = [1, 2, 4, 8, 16, 24, 32, 64, 128, 256, 512, 2048, 8192]
FORMATS = ["b1", "b1-int8", "b1g128", "b1g128-int8", "b1g128-rotated", "b2g128", "b3g64"]
RIVALS_A_FAMILY = 3
LARGEST_HADAMARD_BLOCK = 1024  # as in published models


def rivals(problem: Problem, rows: int, hardware: Hardware, rotated: bool = False) -> list[Variant]:
    """The planner's choice, then the most promising candidates of each family."""
    others = sorted(
        candidates(problem, rows, hardware, may_unpack=True, rotated=rotated),
        key=lambda variant: cost.microseconds(variant, problem, rows, hardware, rotated=rotated),
    )
    variants = [plan(problem, rows, hardware, may_unpack=True, rotated=rotated)]
    for family in dict.fromkeys(variant.family for variant in others):
        variants += [variant for variant in others if variant.family == family][:RIVALS_A_FAMILY]
    if rows == 1 and problem.out_features >= tiling.FEWEST_GEMV_FEATURES:
        variants.append(tiling.gemv(problem, hardware))
    return list(dict.fromkeys(variants))


class Stopwatch:
    """Empties the L2 cache before a short graph, which is far quicker than outgrowing the cache.

    Launching the graph adds a little to each time, alike for all variants. Must be made and used
    on a stream other than the default one.
    """

    def __init__(self, gpu: Device) -> None:
        self.gpu = gpu
        trits = torch.randint(-1, 2, (1, 1 << 13, 1 << 13), dtype=torch.int8, device="cuda")
        self.codes = pack_trits(trits).flatten().repeat(128)
        self.scales = ((torch.rand(1 << 22, device="cuda") + 0.5) / 64).half().repeat(64)
        self.evictor = torch.ones(1 << 26, device="cuda")
        self.evictor.sum()
        # Later graphs take their scratch from this one's pool, which lives as long as it does.
        self.first_graph = torch.cuda.CUDAGraph()
        self.first_graph.capture_begin()
        self.evictor.sum()
        self.first_graph.capture_end()

    def microseconds(
        self, problem: Problem, rows: int, variants: list[Variant], rotation: int
    ) -> list[float]:
        weights = self._copies(problem, rows)
        x = torch.randn(rows, problem.in_features, dtype=problem.dtype, device="cuda")
        out = x.new_empty(rows, problem.out_features)
        signs = [x[0].signbit().to(torch.int8) * 2 - 1] if rotation else []
        times, results = [], []
        for variant in variants:
            product = products.build(variant, problem, self.gpu, rotation)
            product(x, *weights[0], None, out, rows, *signs)
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(pool=self.first_graph.pool())
            for codes, scales in weights:
                product(x, codes, scales, None, out, rows, *signs)
            graph.capture_end()
            out.fill_(torch.nan)
            times.append(self._replay(graph) / len(weights))
            results.append(out[-256:].to(torch.float32, copy=True))
            if not (results[-1] - results[0]).norm() < 1e-2 * results[0].norm():
                raise RuntimeError(f"{variant} and {variants[0]} disagree on {problem}")
        return times

    def _copies(self, problem: Problem, rows: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Of the codes and the scales: up to 32, and fewer where a call is long."""
        codes = (problem.bases, problem.out_features, ceil_div(problem.in_features, 4))
        scales = (problem.bases, problem.out_features, problem.groups)
        count = min(max(int(1e11 / (prod(codes) * max(rows, 128))), 2), 32)

        def carve(pool: torch.Tensor, shape: tuple[int, int, int]) -> list[torch.Tensor]:
            pieces = pool[: count * round_up(prod(shape), 512)].view(count, -1)
            return [piece[: prod(shape)].view(shape) for piece in pieces]

        return list(zip(carve(self.codes, codes), carve(self.scales, scales), strict=True))

    def _replay(self, graph: torch.cuda.CUDAGraph) -> float:
        times = []
        for _ in range(4):
            self.evictor.sum()
            times.append(replay_seconds(graph))
        return 1e6 * statistics.median(times[1:])


def problem_of(shape: str, layer_format: str, dtype: str) -> Problem:
    out_features, in_features = Shape.parse(shape)
    bases, group_size, activations = LayerFormat.parse(layer_format.removesuffix("-rotated"))
    dtypes = (MODEL_DTYPES[dtype], torch.float16, None)
    return Problem(out_features, in_features, bases, group_size, activations, *dtypes)


def rotation_of(problem: Problem, layer_format: str) -> int:
    """The size of the Hadamard blocks, or 0 where the input pass has no rotation to do."""
    block_size = min(problem.in_features & -problem.in_features, LARGEST_HADAMARD_BLOCK)
    rotated = layer_format.endswith("-rotated") and can_rotate(problem, block_size)
    return block_size if rotated else 0


def json_line(
    call: tuple[str, str, str, int], hardware: Hardware, times: dict[Variant, float]
) -> str:
    timed = [
        {"class": type(variant).__name__, "settings": asdict(variant), "microseconds": time}
        for variant, time in times.items()
    ]
    named = dict(zip(("shape", "format", "dtype", "rows"), call, strict=True))
    return json.dumps({**named, "hardware": hardware, "variants": timed}) + "\n"


def summary(label: str, gaps: list[float]) -> str:
    return (
        f"{sum(gap > 1.1 for gap in gaps)} of {len(gaps)} cases are over 10% behind {label}; "
        f"geometric mean {statistics.geometric_mean(gaps):.3f}, worst {max(gaps):.2f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--shapes", nargs="+", default=SHAPES, metavar="OUTxIN")
    parser.add_argument("--rows", nargs="+", type=int, default=ROWS)
    parser.add_argument("--formats", nargs="+", default=FORMATS)
    parser.add_argument("--dtype", choices=["float16", "bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--json", type=Path, help="append a line with the times of each call")
    args = parser.parse_args()
    if not torch.cuda.is_available() or torch.cuda.get_device_capability(0) != (9, 0):
        sys.exit("the sweep needs a Hopper GPU")
    from bitlinear.backends.cuda.runtime import Gpu  # imports CuPy

    torch.cuda.set_stream(torch.cuda.Stream())
    gpu = Gpu(0)
    stopwatch = Stopwatch(gpu)
    behind_any, behind_others = [], []
    for shape, layer_format, rows in itertools.product(args.shapes, args.formats, args.rows):
        problem = problem_of(shape, layer_format, args.dtype)
        rotation = rotation_of(problem, layer_format)
        variants = rivals(problem, rows, gpu.hardware, rotation > 0)
        gpu.load_ahead(
            kernel for each in variants for kernel in products.kernels_of(each, problem, rotation)
        )
        measured = stopwatch.microseconds(problem, rows, variants, rotation)
        times = dict(zip(variants, measured, strict=True))
        if args.json:
            with args.json.open("a") as file:
                file.write(json_line((shape, layer_format, args.dtype, rows), gpu.hardware, times))
        chosen, best = variants[0], min(times, key=times.__getitem__)
        others = [time for variant, time in times.items() if variant.family != chosen.family]
        behind_any.append(times[chosen] / times[best])
        behind_others.append(times[chosen] / min([times[chosen], *others]))
        case = f"{shape:>12} {layer_format:14}{rows:5} {chosen.family:12}{times[chosen]:9.2f} us"
        print(case if best == chosen else f"{case}, {behind_any[-1]:.2f} times {best}", flush=True)
    print(summary("the best variant", behind_any))
    print(summary("another family", behind_others))


if __name__ == "__main__":
    main()
