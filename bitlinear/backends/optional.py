"""Calls that a backend's OptionalKernels may serve, and plain torch otherwise. No autograd here."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from bitlinear.backends import dispatch, fallback
from bitlinear.backends.base import BackendChoice, BackendUnavailable, Problem, Rotation
from bitlinear.backends.dispatch import Settings
from bitlinear.int8 import Matrix


class _Kernel:
    """The backend's version of one checked call, if it has one."""

    def __init__(
        self,
        name: str,
        choice: BackendChoice,
        device: torch.device,
        dtypes: tuple[torch.dtype | None, ...],
        *arguments: object,
    ) -> None:
        self._choice = choice
        self._call: Callable[..., None] | None = None
        if device.type == "meta":
            self._call = lambda *_: None
        elif choice != "fallback":
            try:
                prepare = getattr(dispatch.backend_for(device, *dtypes), name, None)
                self._call = prepare and prepare(*arguments)
            except BackendUnavailable as error:
                dispatch.report_fallback(choice, error)

    def run(self, *arguments: object) -> bool:
        """Whether it ran."""
        if self._call is not None:
            try:
                self._call(*arguments)
                return True
            except BackendUnavailable as error:  # kernels compile as row counts first need them
                dispatch.report_fallback(self._choice, error)
                self._call = None
        return False


class _Route(NamedTuple):
    problem: Any
    kernel: _Kernel


# Kernels take raw addresses, so a key holds all that was checked when its route was made.
_routes: dict[tuple[object, ...], _Route] = {}


def rotate(
    x: torch.Tensor, signs: torch.Tensor, block_size: int, inverse: bool, choice: BackendChoice
) -> torch.Tensor:
    """`H(signs * x)`, or `signs * H(x)` if `inverse`."""
    key = (block_size, inverse, choice, x.dtype, x.device, signs.shape, signs.dtype, signs.device)
    route = _routes.get(key)
    if route is None:
        _check_rotation(x, signs, block_size)
        rotation = Rotation(len(signs), block_size, x.dtype, inverse)
        choice = "fallback" if x.dtype == torch.float64 else choice
        kernel = _Kernel("prepare_hadamard", choice, x.device, (), rotation, x.device)
        route = _routes[key] = _Route(rotation, kernel)
    shape, width = x.shape, route.problem.in_features
    if not shape or shape[-1] != width:
        raise dispatch.wrong_width(x, width)
    out, size = x.new_empty(*shape), x.numel()
    if not size or route.kernel.run(x.contiguous(), signs.contiguous(), out, size // width):
        return out
    return fallback.rotate(x, signs, block_size, inverse)


def rotated_linear(
    x: torch.Tensor,
    signs: torch.Tensor,
    block_size: int,
    codes: torch.Tensor,
    scales: torch.Tensor,
    bias: torch.Tensor | None,
    settings: Settings,
) -> torch.Tensor:
    """`H(signs * x) @ W.T + bias`, in one call of the backend if it can."""
    key = (
        block_size,
        settings,
        x.dtype,
        x.device,
        signs.shape,
        signs.dtype,
        signs.device,
        codes.shape,
        codes.dtype,
        codes.device,
        scales.shape,
        scales.dtype,
        scales.device,
        None if bias is None else (bias.shape, bias.dtype, bias.device),
    )
    route = _routes.get(key)
    if route is None:
        problem = dispatch.problem_of(x.dtype, codes, scales, bias, settings)
        dispatch.check_input(x, codes)
        _check_rotation(x, signs, block_size)
        fusable = problem.out_features and not problem.int8_weights
        choice = settings.backend if fusable and len(signs) == problem.in_features else "fallback"
        arguments = (problem, block_size, x.device, choice == "auto")
        dtypes = (x.dtype, problem.bias_dtype)
        kernel = _Kernel("prepare_rotated", choice, x.device, dtypes, *arguments)
        route = _routes[key] = _Route(problem, kernel)
    shape, width, size = x.shape, settings.in_features, x.numel()
    if not shape or shape[-1] != width:
        raise dispatch.wrong_width(x, width)
    # Debug mode would see int8 activations round differently after a rotation of its own.
    if size and not (dispatch.observers and settings.activations == "int8"):
        out = x.new_empty(*shape[:-1], route.problem.out_features)
        codes, scales = codes.contiguous(), scales.contiguous()
        weight = (codes, scales, None if bias is None else bias.contiguous())
        if route.kernel.run(x.contiguous(), signs.contiguous(), *weight, out, size // width):
            for observer in dispatch.observers:
                seen = dispatch.Route(route.problem, fallback.prepare(route.problem), fused=True)
                observer(seen, fallback.rotate(x, signs, block_size, False), *weight, out)
            return out
    x = rotate(x, signs, block_size, False, settings.backend)
    return dispatch.linear(x, codes, scales, bias, settings)


def look_up(
    ids: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    dtype: torch.dtype,
    settings: Settings,
) -> torch.Tensor:
    """The rows `W[ids]`."""
    key = ("lookup", dtype, ids.dtype, ids.device, *_facts(codes, scales, settings))
    if key not in _routes:
        problem = dispatch.problem_of(dtype, codes, scales, None, settings)
        _check_indices("ids", ids, codes)
        choice = settings.backend if problem.out_features else "fallback"
        kernel = _Kernel("prepare_lookup", choice, ids.device, (dtype,), problem, ids.device)
        _routes[key] = _Route(problem, kernel)
    problem, kernel = _routes[key]
    out = ids.new_empty((*ids.shape, problem.in_features), dtype=dtype)
    if not out.numel():
        return out
    flat = ids.long().contiguous().view(-1)
    if ids.is_cpu:
        for extreme in map(int, torch.aminmax(flat)):
            if not 0 <= extreme < problem.out_features:
                raise IndexError(f"id {extreme} is not among the {problem.out_features} embeddings")
    if not kernel.run(flat, codes.contiguous(), scales.contiguous(), out, len(flat)):
        fallback.look_up(flat, problem.packed(codes, scales), out.view(len(flat), -1))
    return out


def grouped_linear(
    x: torch.Tensor,
    choices: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    experts: int,
    settings: Settings,
) -> torch.Tensor:
    """`out[t, k] = x[t] @ W[choices[t, k]].T`, or zeros for a choice that is no expert's."""
    if choices.dim() != 2 or x.shape != (len(choices), settings.in_features):
        raise ValueError(
            f"expected input [tokens, {settings.in_features}] and choices [tokens, top_k], "
            f"got {list(x.shape)} and {list(choices.shape)}"
        )
    top_k = choices.shape[1]
    call = (x.dtype, x.device, choices.dtype, choices.device, experts, top_k)
    key = ("grouped", *call, *_facts(codes, scales, settings))
    if key not in _routes:
        problem = dispatch.problem_of(x.dtype, codes, scales, None, settings)
        dispatch.check_input(x, codes)
        _check_indices("choices", choices, codes)
        if problem.out_features % experts:
            raise ValueError(f"{problem.out_features} rows are not those of {experts} experts")
        problem = problem._replace(out_features=problem.out_features // experts)
        choice = "fallback" if problem.group_size == "matrix" else settings.backend
        arguments = (problem, experts, top_k, x.device)
        _routes[key] = _Route(
            problem, _Kernel("prepare_grouped", choice, x.device, (x.dtype,), *arguments)
        )
    problem, kernel = _routes[key]
    out = x.new_empty(len(x), top_k, problem.out_features)
    if not out.numel():
        return out
    flat = choices.long().contiguous().view(-1)
    if not kernel.run(
        x.contiguous(), flat, codes.contiguous(), scales.contiguous(), out, len(flat)
    ):

        def product(rows: torch.Tensor, weight: Matrix) -> torch.Tensor:
            return dispatch.linear(rows, weight.data, weight.scales, None, settings)

        packed = problem.packed(codes, scales)
        fallback.multiply_grouped(x, flat, packed, experts, top_k, product, out.flatten(0, 1))
    elif dispatch.observers and not (x.is_cuda and torch.cuda.is_current_stream_capturing()):
        _show_last_expert(problem, x, choices, codes, scales, out)
    return out


def _show_last_expert(
    problem: Problem,
    x: torch.Tensor,
    choices: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    out: torch.Tensor,
) -> None:
    """Debug mode checks the last expert that was chosen, whose rows a wrong offset moves most."""
    height = problem.out_features
    expert = int(choices.where(choices < codes.shape[1] // height, -1).max())
    if expert >= 0:
        tokens, slots = (choices == expert).nonzero(as_tuple=True)
        weight = problem.packed(codes, scales).rows(slice(expert * height, (expert + 1) * height))
        seen = dispatch.Route(problem, fallback.prepare(problem), fused=True)
        for observer in dispatch.observers:
            observer(seen, x[tokens], weight.data, weight.scales, None, out[tokens, slots], codes)


def transposed_linear(
    grad: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, settings: Settings
) -> torch.Tensor:
    """`grad @ W` for 2-D `grad`. At a few hundred rows, the host's time here sets the pace."""
    key = ("transposed", grad.dtype, grad.device, *_facts(codes, scales, settings))
    if (route := _routes.get(key)) is None:
        problem = dispatch.problem_of(grad.dtype, codes, scales, None, settings)
        dispatch.check_input(grad, codes)
        choice = "fallback" if problem.int8_weights or not codes.numel() else settings.backend
        kernel = _Kernel(
            "prepare_transposed", choice, grad.device, (grad.dtype,), problem, grad.device
        )
        route = _routes[key] = _Route(problem, kernel)
    (rows, features), problem = grad.shape, route.problem
    if features != problem.out_features:
        packed = problem.packed(codes, scales)
        raise ValueError(f"a gradient of shape {list(grad.shape)} does not fit {packed}")
    out = grad.new_empty(rows, problem.in_features)
    codes, scales = codes.contiguous(), scales.contiguous()
    if rows and route.kernel.run(grad.contiguous(), codes, scales, out, rows):
        return out
    return fallback.multiply_transposed(grad, problem.packed(codes, scales))


def _facts(codes: torch.Tensor, scales: torch.Tensor, settings: Settings) -> tuple[object, ...]:
    return (
        settings,
        codes.shape,
        codes.dtype,
        codes.device,
        scales.shape,
        scales.dtype,
        scales.device,
    )


def _check_rotation(x: torch.Tensor, signs: torch.Tensor, block_size: int) -> None:
    dispatch.check_input(x, signs)
    is_block = block_size > 0 and block_size.bit_count() == 1 and not signs.numel() % block_size
    if signs.dtype != torch.int8 or signs.dim() != 1 or not is_block:
        raise ValueError(
            f"signs must be an int8 vector of whole blocks of {block_size}, a power of two, "
            f"got {signs.dtype} {list(signs.shape)}"
        )


def _check_indices(name: str, indices: torch.Tensor, codes: torch.Tensor) -> None:
    if indices.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} must be int32 or int64, got {indices.dtype}")
    if indices.device != codes.device:
        raise RuntimeError(f"{name} are on {indices.device} but the layer is on {codes.device}")
