"""The text of a wgmma instruction, whose operand list grows with the tokens of a tile."""

import torch


def macros(tokens: int, operand: torch.dtype, weights_in_registers: bool) -> list[str]:
    """The two that kernels/common/ptx.cuh needs."""
    count = tokens // 2
    if operand == torch.int8:
        types, constraint, signs_and_transposes = "k32.s32.s8.s8", "+r", ""
    else:
        name = "f16" if operand == torch.float16 else "bf16"
        types, constraint = f"k16.f32.{name}.{name}", "+f"
        signs_and_transposes = ", 1, 1, 0" if weights_in_registers else ", 1, 1, 0, 0"
    if weights_in_registers:
        inputs = f"{_operand_list(count, 4)}, %{count + 4}"
    else:
        inputs = f"%{count}, %{count + 1}"
    instruction = (
        f"wgmma.mma_async.sync.aligned.m64n{tokens}{types} "
        f"{_operand_list(0, count)}, {inputs}, 1{signs_and_transposes};"
    )
    sums = ", ".join(f'"{constraint}"(sums[{index}])' for index in range(count))
    return [f'#define WGMMA_INSTRUCTION "{instruction}"', f"#define WGMMA_SUMS(sums) {sums}"]


def _operand_list(first: int, count: int) -> str:
    return "{" + ", ".join(f"%{first + index}" for index in range(count)) + "}"
