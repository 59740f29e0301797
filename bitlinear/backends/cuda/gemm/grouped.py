"""The grouped GEMM for experts. The rows are sorted on the device, so the host never waits."""

from functools import cache

import torch

from bitlinear.backends.base import GroupedProduct, Problem
from bitlinear.backends.cuda.gemm.input_pass import Sorted, Stager, aligned
from bitlinear.backends.cuda.gemm.variants import Gemm
from bitlinear.backends.cuda.interface import Device, Kernel
from bitlinear.backends.cuda.planner.plan import plan_grouped
from bitlinear.backends.cuda.products import OPERANDS, kernel_of
from bitlinear.backends.cuda.source import kernel_source
from bitlinear.packing import ceil_div

MOST_EXPERTS = 4096  # whose counts fit in one block's shared memory
_ROUTING_THREADS = 1024


def can_group(problem: Problem, experts: int) -> bool:
    return (
        problem.dtype != torch.float32 and experts <= MOST_EXPERTS and problem.in_features < 1 << 18
    )


def planned(problem: Problem, experts: int, top_k: int, device: Device) -> GroupedProduct:
    """`problem` is one expert's."""
    built = cache(lambda variant: build(variant, problem, experts, top_k, device))
    by_share = cache(lambda share: built(plan_grouped(problem, share, device.hardware)))

    def product(
        x: torch.Tensor,
        choices: torch.Tensor,
        codes: torch.Tensor,
        scales: torch.Tensor,
        out: torch.Tensor,
        rows: int,
    ) -> None:
        by_share(min(ceil_div(rows, experts), 1024))(x, choices, codes, scales, out, rows)

    return product


def grouped_kernel(variant: Gemm, problem: Problem) -> Kernel:
    kernel = kernel_of(variant, problem)
    arguments = kernel.arguments.replace(OPERANDS, OPERANDS + "3Q")
    return kernel._replace(arguments=arguments, exclusive_sm=False)


def routes_kernel(variant: Gemm, problem: Problem, experts: int) -> Kernel:
    shared_bytes = 8 * experts + 4
    settings: dict[str, int | torch.dtype] = {
        "value": problem.dtype,
        "experts": experts,
        "tokens": variant.tokens,
        "out": problem.out_features,
        "threads": _ROUTING_THREADS,
        "shared_bytes": shared_bytes,
    }
    source = kernel_source("gemm/routes", settings)
    return Kernel("bitlinear_routes", source, _ROUTING_THREADS, shared_bytes, "6Qi4x")


def build(
    variant: Gemm, problem: Problem, experts: int, top_k: int, device: Device
) -> GroupedProduct:
    route = device.load(routes_kernel(variant, problem, experts))
    stage = Stager(variant, problem, device, top_k=top_k)
    multiply = device.load(grouped_kernel(variant, problem))
    features, tokens = experts * problem.out_features, variant.tokens
    most_blocks = variant.most_blocks(device.hardware.num_sms)

    def product(
        x: torch.Tensor,
        choices: torch.Tensor,
        codes: torch.Tensor,
        scales: torch.Tensor,
        out: torch.Tensor,
        rows: int,
    ) -> None:
        x, codes, scales = aligned(x), aligned(codes), aligned(scales)
        tiles = (rows + min(experts, rows) * (tokens - 1)) // tokens  # at most
        padded = tiles * tokens
        # The output row of each sorted row, the place of each row, each tile's expert, their count.
        tables = x.new_empty(padded + rows + tiles + 1, dtype=torch.int32)
        out_rows_at = tables.data_ptr()
        places_at = out_rows_at + 4 * padded
        experts_at = places_at + 4 * rows
        routes = (experts_at + 4 * tiles, experts_at, out_rows_at)
        route(1, choices.data_ptr(), out.data_ptr(), places_at, *routes, rows)
        staged = stage(x, rows, order=Sorted(places_at, padded))
        blocks = min(variant.blocks(problem.out_features, padded), most_blocks)
        operands = (staged.address, out.data_ptr(), staged.activation_scales_address, padded, 0)
        weight = (codes.data_ptr(), scales.data_ptr(), 0, features)
        code_maps = variant.code_maps(problem, device, [(codes.data_ptr(), features)])
        multiply(blocks, *operands, *weight, *routes, *staged.tensor_map, *code_maps)

    return product
