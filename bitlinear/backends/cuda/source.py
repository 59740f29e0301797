"""The text that NVRTC compiles: a config struct, then the file with the kernel's entry point."""

from collections.abc import Mapping, Sequence

import torch

C_TYPES = {
    torch.float16: "Half",
    torch.bfloat16: "BFloat16",
    torch.float32: "float",
    torch.int8: "Int8",
}

# A number becomes a constant, a dtype a type, and a string the body of a nested struct.
Settings = Mapping[str, int | torch.dtype | str]


def kernel_source(path: str, settings: Settings, preamble: Sequence[str] = ()) -> str:
    """For `kernels/{path}.cu`, which finds its settings in `Config`."""
    lines = ['#include "common/types.cuh"', config_struct("Config", settings), *preamble]
    return "\n".join([*lines, f'#include "{path}.cu"', ""])


def config_struct(name: str, settings: Settings) -> str:
    """The setting `warps_k` becomes the constant `kWarpsK`, or the type `WarpsK`."""
    members = "".join(f"  {_member(*setting)}\n" for setting in settings.items())
    return f"struct {name} {{\n{members}}};"


def wgmma_struct(tokens: int, operand: torch.dtype, weights_in_registers: bool) -> str:
    """The `Mma` of kernels/common/ptx.cuh: one instruction, whose operands grow with the tokens."""
    count = tokens // 2
    if operand == torch.int8:
        types, constraint, signs_and_transposes = "k32.s32.s8.s8", "+r", ""
    else:
        name = "f16" if operand == torch.float16 else "bf16"
        types, constraint = f"k16.f32.{name}.{name}", "+f"
        signs_and_transposes = ", 1, 1, 0" if weights_in_registers else ", 1, 1, 0, 0"
    if weights_in_registers:
        a_operand, a = _operand_list(count + 2, 4), ", ".join(f'"r"(a[{i}])' for i in range(4))
    else:
        a_operand, a = f"%{count + 2}", '"l"(a)'
    instruction = (
        f"wgmma.mma_async.sync.aligned.m64n{tokens}{types} "
        f"{_operand_list(0, count)}, {a_operand}, %{count}, %{count + 1}{signs_and_transposes};"
    )
    sums = ", ".join(f'"{constraint}"(sums[{index}])' for index in range(count))
    return f"""{{
    using Operand = {C_TYPES[operand]};
    template <int kAdd, class Sums, class A>
    DEVICE static void run(Sums& sums, const A& a, u64 b) {{
      asm volatile("{instruction}" : {sums} : "l"(b), "n"(kAdd), {a});
    }}
  }}"""


def _member(name: str, value: int | torch.dtype | str) -> str:
    camel = name.title().replace("_", "")
    if isinstance(value, str):
        return f"struct {camel} {value};"
    if isinstance(value, torch.dtype):
        return f"using {camel} = {C_TYPES[value]};"
    return f"static constexpr {type(value).__name__} k{camel} = {str(value).lower()};"


def _operand_list(first: int, count: int) -> str:
    return "{" + ", ".join(f"%{first + index}" for index in range(count)) + "}"
