"""Debug mode: run the fused kernel and the fallback on the same input, and compare them."""

import inspect
import logging
import math
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from bitlinear.backends import dispatch, fallback
from bitlinear.backends.base import INT8_LIMIT, BackendUnavailable
from bitlinear.packing import row_slices

logger = logging.getLogger("bitlinear.debug")

# Relative L2 difference allowed for any one row: a few roundings in the input's dtype.
TOLERANCES = {torch.float16: 2e-3, torch.bfloat16: 1.6e-2, torch.float32: 2e-5}
_OUTLIER_FACTOR = 4  # a single output has no averaging to smooth out its rounding
_FIRST_VALUES = 4
_SLICE_ELEMENTS = 1 << 23


@dataclass(frozen=True)
class Check:
    """One comparison of the two paths."""

    name: str
    shape: tuple[int, int]  # (out_features, in_features)
    rows: int
    dtype: torch.dtype
    nonzero_share: float
    fused_values: tuple[float, ...]
    fallback_values: tuple[float, ...]
    mean_diff: float
    max_diff: float
    relative_diff: float  # of the worst row, so that one wrong row cannot hide in a batch
    outlier_diff: float  # of the worst single output, so that it cannot hide in a wide row
    tolerance: float
    has_nan: bool  # NaN or Inf in either result

    @property
    def ok(self) -> bool:
        worst = max(self.relative_diff, self.outlier_diff / _OUTLIER_FACTOR)
        return not self.has_nan and worst <= self.tolerance

    def __str__(self) -> str:
        verdict = "ok" if self.ok else "NaN or Inf" if self.has_nan else "MISMATCH"
        fused, reference = (
            " ".join(f"{value:.5g}" for value in values)
            for values in (self.fused_values, self.fallback_values)
        )
        return (
            f"{self.name}: {verdict} | {self.shape[0]}x{self.shape[1]}, {self.rows} rows of "
            f"{self.dtype}, {self.nonzero_share:.1%} non-zero | fused [{fused}] "
            f"fallback [{reference}] | difference: mean {self.mean_diff:.3g}, "
            f"max {self.max_diff:.3g}, relative {self.relative_diff:.3g} "
            f"(tolerance {self.tolerance:g}), worst output {self.outlier_diff:.3g}"
        )


class MismatchError(RuntimeError):
    """The fused kernel and the fallback disagree."""


@contextmanager
def debug(every_call: bool = False, raise_on_mismatch: bool = False) -> Iterator[list[Check]]:
    """Compare both paths for each layer called inside the block, and yield the list of checks.

    A layer is checked on its first call, or on each with `every_call`. Results are unchanged.
    """
    checks: list[Check] = []
    checker = _Checker(every_call, raise_on_mismatch, checks)
    dispatch.observers.append(checker)
    try:
        yield checks
    finally:
        dispatch.observers.remove(checker)


_environment_words: set[str] = set()
_environment_checker: "_Checker | None" = None


def follow_environment() -> None:
    """Apply BITLINEAR_DEBUG: 1, or any of `every` and `raise` joined by commas."""
    global _environment_words, _environment_checker
    setting = os.environ.get("BITLINEAR_DEBUG", "").lower()
    words = {word.strip() for word in setting.split(",")} - {"", "0", "false", "no", "off"}
    if words - {"1", "true", "yes", "on", "every", "raise"}:
        raise ValueError(f"BITLINEAR_DEBUG takes 0, 1, every or raise, got {setting!r}")
    if words == _environment_words:
        return
    if _environment_checker is not None:
        dispatch.observers.remove(_environment_checker)
    _environment_words, _environment_checker = words, None
    if words:
        _environment_checker = _Checker("every" in words, "raise" in words, checks=None)
        dispatch.observers.append(_environment_checker)
        logger.setLevel(logging.INFO)
        if not logger.hasHandlers():
            logger.addHandler(logging.StreamHandler(sys.stderr))


class _Checker:
    def __init__(self, every_call: bool, raises: bool, checks: list[Check] | None) -> None:
        self.every_call, self.raises, self.checks = every_call, raises, checks
        self.seen = WeakIdKeyDictionary()
        self.reported: set[str] = set()

    def __call__(
        self,
        route: dispatch.Route,
        x: torch.Tensor,
        codes: torch.Tensor,
        scales: torch.Tensor,
        bias: torch.Tensor | None,
        out: torch.Tensor,
        whole: torch.Tensor | None = None,
    ) -> None:
        """`whole` is the layer's codes, if `codes` are one expert's."""
        whole = codes if whole is None else whole
        if x.is_meta or (whole in self.seen and not self.every_call):
            return
        if x.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "debug mode reads results on the host, which CUDA graph capture forbids: warm up "
                "by calling the model once before the capture, and leave every_call off"
            )
        self.seen[whole] = True
        problem = route.problem
        x, fused = x.view(-1, problem.in_features), out.view(-1, problem.out_features)
        if not route.fused or _matmul_rounds_to_tf32(x):
            fused = torch.full_like(fused, torch.nan)
            try:
                product = dispatch.fused_product(problem, x.device, may_unpack=False)
                product(x, codes, scales, bias, fused, len(x))
            except BackendUnavailable as error:
                self._say_once(f"debug mode has no fused path to compare with: {error}")
                return
        with torch.no_grad():
            check = _compare(_layer_name(whole), route, x, codes, scales, bias, fused)
        if self.checks is not None:
            self.checks.append(check)
        logger.log(logging.INFO if check.ok else logging.WARNING, "%s", check)
        if self.raises and not check.ok:
            del self.seen[whole]  # a retry must not pass unchecked
            raise MismatchError(str(check))

    def _say_once(self, message: str) -> None:
        if message not in self.reported:
            self.reported.add(message)
            warnings.warn(message, dispatch.FallbackWarning, stacklevel=2)


def _matmul_rounds_to_tf32(x: torch.Tensor) -> bool:
    """A result from cuBLAS then misses the float32 tolerance, as the caller allowed."""
    asked_for = torch.backends.cuda.matmul.fp32_precision == "tf32"
    return asked_for and x.is_cuda and x.dtype == torch.float32


def _compare(
    name: str,
    route: dispatch.Route,
    x: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    bias: torch.Tensor | None,
    fused: torch.Tensor,
) -> Check:
    packed = route.problem.packed(codes, scales)
    # Wider than the input, so that neither its rounding nor a TF32 setting blurs the reference.
    wide = torch.float64 if x.dtype == torch.float32 else torch.float32
    peaks = scales[None].float() * INT8_LIMIT if route.problem.int8_weights else scales
    total, largest = 0.0, []
    first_values: tuple[float, ...] = ()
    for rows in row_slices(len(x), max(packed.shape), _SLICE_ELEMENTS):
        reference = torch.empty_like(fused[rows], dtype=wide)
        fallback.multiply(x[rows], packed, bias, route.problem.activations == "int8", reference)
        difference = (fused[rows] - reference).abs().double()
        relative = _relative_differences(difference, reference.double(), x[rows], peaks, bias)
        total += float(difference.sum())
        largest.append(torch.stack((difference.max(), *relative)))
        first_values = first_values or tuple(reference[0, :_FIRST_VALUES].tolist())
    max_diff, relative_diff, outlier_diff = torch.stack(largest).amax(dim=0).tolist()
    return Check(
        name=name,
        shape=(packed.shape[0], packed.shape[1]),
        rows=len(x),
        dtype=x.dtype,
        nonzero_share=packed.nonzero_share(),
        fused_values=tuple(fused[0, :_FIRST_VALUES].tolist()),
        fallback_values=first_values,
        mean_diff=total / fused.numel(),
        max_diff=max_diff,
        relative_diff=relative_diff,
        outlier_diff=outlier_diff,
        tolerance=TOLERANCES[x.dtype],
        has_nan=not math.isfinite(total),
    )


def _relative_differences(
    difference: torch.Tensor,
    reference: torch.Tensor,
    x: torch.Tensor,
    scales: torch.Tensor,
    bias: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The relative difference of the worst row, and of the worst single output."""
    # Terms that cancel leave a sum far smaller than its rounding error. So a result is measured
    # against no less than the size that its inputs would usually give.
    length, tiny = x.double().norm(dim=1), torch.finfo(x.dtype).tiny
    usual = (length * scales.double().square().mean().sqrt() / 4).clamp(min=tiny)
    row_size = torch.maximum(reference.norm(dim=1), usual * reference.shape[1] ** 0.5)
    largest_weight = scales.double().abs().sum(dim=0).amax(dim=1)
    output_size = torch.maximum(reference.abs(), length[:, None] * largest_weight).clamp(min=tiny)
    if bias is not None:
        output_size = torch.maximum(output_size, bias.abs())
    return (difference.norm(dim=1) / row_size).max(), (difference / output_size).max()


def _layer_name(codes: torch.Tensor) -> str:
    """The layer's name in the outermost running module that holds it.

    Reading the call stack needs no hooks, and works inside compiled code too.
    """
    running: dict[int, nn.Module] = {}
    frame = inspect.currentframe()
    while frame is not None:
        if "self" in frame.f_code.co_varnames and isinstance(frame.f_locals.get("self"), nn.Module):
            running[id(frame.f_locals["self"])] = frame.f_locals["self"]
        frame = frame.f_back
    for root in reversed(running.values()):
        for name, module in root.named_modules():
            # An embedding is not a head that is tied to it.
            if module._buffers.get("codes") is codes and not isinstance(module, nn.Embedding):
                return name.replace("_orig_mod.", "") or type(module).__name__
    return "BitLinear"


follow_environment()
