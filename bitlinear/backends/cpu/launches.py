"""Add GEMMs and lookups to a program: choose the kernel, and cut its work into tasks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from bitlinear.backends.cpu.instruction_sets import InstructionSet
from bitlinear.backends.cpu.kernels import gemm, gemv, rows
from bitlinear.backends.cpu.kernels.dots import DigitDots, DotQuantizer, FactorDots, WordDots
from bitlinear.backends.cpu.kernels.matrices import Layout
from bitlinear.backends.cpu.kernels.quantize import Quantizer
from bitlinear.backends.cpu.memory import BufferPool
from bitlinear.backends.cpu.program import Program
from bitlinear.backends.decoder import Gate, Norm, Rotation
from bitlinear.packing import ceil_div

# From so many rows a matrix, the GEMM is faster though most of its panel is padding.
LEAST_GEMM_ROWS = 10
_GEMV_TASK_BYTES = 32 << 10
_GEMM_TASK_LINES = 768  # outputs times bases
_GEMV_ROWS = 48  # of a launch, so that their activations fit the L2 cache


@dataclass(frozen=True, eq=False)
class Weights:
    layout: Layout
    codes: torch.Tensor
    scales: torch.Tensor | None
    bias: torch.Tensor | None = None
    factor: float = 1.0

    @property
    def arguments(self) -> dict[str, Any]:
        matrix = {"codes": self.codes, "scales": self.scales, "height": self.codes.shape[-2]}
        return matrix | {"bias": self.bias, "factor": float(self.factor)}

    @property
    def bias_dtype(self) -> torch.dtype | None:
        return None if self.bias is None else self.bias.dtype

    def work(self, out: torch.Tensor) -> int:
        return out.numel() * self.layout.row_bytes * self.layout.bases // 8


class Input(NamedTuple):
    """Rows as a GEMM takes them."""

    values: torch.Tensor
    rows: int
    quantizer: Quantizer | None

    @property
    def for_gemm(self) -> bool:
        return not isinstance(self.quantizer, DotQuantizer | None)


class Routes(NamedTuple):
    """Output row `r` is that of input row `r // top_k` with expert `choices[r]`."""

    choices: torch.Tensor
    top_k: int
    slots: torch.Tensor | None = None  # for the GEMM: see `sorted_slots`


def choose_quantizer(
    layout: Layout, int8: bool, dtype: torch.dtype, many_rows: bool, isa: InstructionSet
) -> Quantizer | None:
    """What keeps float activations at least as accurate as rounding them to `dtype` would."""
    if layout.dtype.is_floating_point:
        return None
    if many_rows and layout.ternary:
        terms = 1 if int8 or dtype == torch.bfloat16 else 2
        return Quantizer(layout.in_features, min(layout.span, gemm.LONGEST_SPAN), terms, int8)
    terms = 1 if int8 or dtype != torch.float32 else 2
    if not layout.ternary:
        return WordDots(layout.in_features, layout.span, terms, int8)
    by_factors = isa.name == "avx2" and dtype == torch.bfloat16 and not int8
    kind = FactorDots if by_factors else DigitDots
    step = 16 * isa.lanes  # with more than two to a span, the scale would be too coarse for float16
    return kind(
        layout.in_features, layout.span if int8 else min(layout.span, 2 * step), terms, int8, step
    )


def sorted_slots(choices: torch.Tensor, experts: int) -> torch.Tensor | None:
    """The output rows by expert, each expert's padded with -1 to whole panels. Those of no expert
    are left out. None if the rows are too few for the GEMM."""
    if choices.numel() < LEAST_GEMM_ROWS * experts:
        return None
    ordered, order = choices.flatten().sort(stable=True)
    valid = (ordered >= 0) & (ordered < experts)
    ordered, order = ordered[valid], order[valid]
    padding = -ordered.bincount(minlength=experts) % gemm.PANEL_ROWS
    slots = order.new_full((len(order) + int(padding.sum()),), -1)
    places = torch.arange(len(order), device="cpu") + (padding.cumsum(0) - padding)[ordered]
    return slots.index_copy_(0, places, order) if len(order) else None


class Launcher:
    def __init__(self, program: Program, buffers: BufferPool) -> None:
        self.program, self.buffers = program, buffers

    def prepare(
        self,
        x: torch.Tensor,
        quantizer: Quantizer | None,
        up: torch.Tensor | None = None,
        gate: Gate | None = None,
        norms: Sequence[Norm] = (),
        rotation: Rotation | None = None,
        barrier: bool = True,
    ) -> Input:
        """`x` and `up` are float32, and their rows are equally far apart."""
        count, width = x.shape
        out = self.buffers.take(count, quantizer.row_bytes // 4 if quantizer else width)
        block, signs = (rotation.block_size, rotation.signs) if rotation else (0, None)
        first, second = [*(norm.weight for norm in norms), None, None][:2]
        kernel = rows.Prepare(width, gate, tuple(map(rows.RmsNorm.of, norms)), block, quantizer)
        self.program.add(
            kernel,
            count * width // kernel.task_width,
            rows.row_scratch_bytes(width),
            work=(count - 1) * width,
            barrier=barrier,
            x=x,
            up=up,
            stride=x.stride(0),
            first_norm=first,
            second_norm=second,
            signs=signs,
            out=out,
        )
        return Input(out, count, quantizer)

    def arrange(self, x: Input, routes: Routes | None = None) -> Input:
        """Transpose into panels, if the input is for the GEMM."""
        quantizer = x.quantizer
        if quantizer is None or not x.for_gemm:
            return x
        slots, top_k = (routes.slots, routes.top_k) if routes else (None, 1)
        count = x.rows if slots is None else len(slots)
        tasks = ceil_div(count, gemm.PANEL_ROWS) * quantizer.spans * quantizer.terms
        panels = self.buffers.take(tasks, gemm.span_bytes(quantizer), torch.uint8)
        kernel = gemm.FillPanels(quantizer)
        self.program.add(
            kernel, tasks, x=x.values, panels=panels, rows=count, slots=slots, top_k=top_k
        )
        return Input(panels, count, quantizer)

    def multiply(
        self,
        weights: Weights,
        x: Input,
        out: torch.Tensor,
        routes: Routes | None = None,
        accumulate: bool = False,
        barrier: bool = True,
    ) -> None:
        """Fill float32 `out`, or add to it, from an arranged input."""
        choices, top_k, slots = routes or (None, 1, None)
        job = weights.arguments | {"choices": choices, "top_k": top_k, "slots": slots}
        job |= {"out_features": out.shape[1], "accumulate": accumulate, "barrier": barrier}
        if x.for_gemm:
            self._gemm(weights, x, out, job)
        else:
            self._gemv(weights, x, out, job)

    def _gemm(self, weights: Weights, x: Input, out: torch.Tensor, job: dict[str, Any]) -> None:
        assert x.quantizer is not None
        kernel = gemm.TernaryGemm(weights.layout, x.quantizer, weights.bias_dtype)
        features, panels = out.shape[1], ceil_div(x.rows, gemm.PANEL_ROWS)
        size = _gemm_task_features(features, panels, weights.layout.bases)
        job |= {"x": x.values, "rows": x.rows, "out": out, "task_features": size}
        tasks = panels * ceil_div(features, size)
        self.program.add(kernel, tasks, kernel.scratch_bytes(size), work=weights.work(out), **job)

    def _gemv(self, weights: Weights, x: Input, out: torch.Tensor, job: dict[str, Any]) -> None:
        layout, routed = weights.layout, job["choices"] is not None
        kernel: gemv.IntegerGemv | gemv.FloatGemv
        if isinstance(x.quantizer, DotQuantizer):
            kernel = gemv.IntegerGemv(layout, x.quantizer, weights.bias_dtype)
        else:
            tallest = 6 if self.program.isa.registers == 32 and x.rows > 3 else 3
            kernel = gemv.FloatGemv(
                layout, weights.bias_dtype, 1 if routed or x.rows == 1 else tallest
            )
        tile_bytes = gemv.REGISTER_TILE * layout.row_bytes * layout.bases
        job["task_features"] = size = gemv.REGISTER_TILE * ceil_div(_GEMV_TASK_BYTES, tile_bytes)
        tasks, scratch_bytes = ceil_div(out.shape[1], size), kernel.scratch_bytes
        if routed:
            job |= {"x": x.values, "rows": 1, "out": out}
            self.program.add(kernel, tasks * len(out), scratch_bytes, work=weights.work(out), **job)
            return
        job["streams"] = weights.codes
        for top in range(0, x.rows, _GEMV_ROWS):
            some = out[top : top + _GEMV_ROWS]
            job |= {"x": x.values[top:], "rows": len(some), "out": some}
            self.program.add(kernel, tasks, scratch_bytes, work=weights.work(some), **job)
            job |= {"barrier": False, "streams": None}

    def look_up(
        self,
        weights: Weights,
        ids: torch.Tensor | None,
        out: torch.Tensor,
        rotation: Rotation | None = None,
        inverse: bool = True,
    ) -> None:
        width = weights.layout.in_features
        block, signs = (rotation.block_size, rotation.signs) if rotation else (0, None)
        self.program.add(
            rows.Lookup(weights.layout, out.dtype, block, inverse),
            out.numel() // width,
            rows.row_scratch_bytes(width),
            work=(out.numel() - width) // 2,
            **weights.arguments,
            ids=ids,
            signs=signs,
            out=out,
        )


def _gemm_task_features(features: int, panels: int, bases: int) -> int:
    """Long tasks share their tables best, but the threads should get equally many."""
    num_threads = torch.get_num_threads()
    tiles = ceil_div(features * bases, _GEMM_TASK_LINES)
    if tiles * panels < 4 * num_threads:
        tiles = ceil_div(ceil_div(tiles * panels, num_threads) * num_threads, panels)
    return ceil_div(features, tiles * gemm.FEATURE_MULTIPLE) * gemm.FEATURE_MULTIPLE
