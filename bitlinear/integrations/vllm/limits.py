"""What the plugin refuses at start-up. Needs no vLLM."""

from typing import Any

# The oldest and the newest that the tests have run on.
VERSIONS = ((0, 26), (0, 36))
# Some of vLLM's other classes rearrange a weight as they load it, which a packed one would miss.
ARCHITECTURES = (
    "BitNetForCausalLM",
    "Gemma3ForCausalLM",
    "GPT2LMHeadModel",
    "GraniteForCausalLM",
    "LlamaForCausalLM",
    "MistralForCausalLM",
    "Phi3ForCausalLM",
    "Qwen2ForCausalLM",
    "Qwen3ForCausalLM",
    "Qwen3MoeForCausalLM",
    "Qwen3_5ForCausalLM",
)


def check_version(version: str) -> None:
    release = tuple(int(part) if part.isdecimal() else -1 for part in version.split(".")[:2])
    if not VERSIONS[0] <= release <= VERSIONS[1]:
        oldest, newest = (".".join(map(str, each)) for each in VERSIONS)
        raise RuntimeError(f"bitlinear works with vLLM {oldest} to {newest}, and this is {version}")


def check_options(config: Any, architecture: str) -> None:
    """`config` is a VllmConfig."""
    if architecture not in ARCHITECTURES:
        raise ValueError(
            f"bitlinear cannot serve {architecture} in vLLM, only {', '.join(ARCHITECTURES)}"
        )
    parallel, offload = config.parallel_config, config.offload_config
    for option, is_set in {
        "--enable-expert-parallel": parallel.enable_expert_parallel,
        "--enable-eplb": parallel.enable_eplb,
        "--cpu-offload-gb": offload.uva.cpu_offload_gb,
        "--offload-group-size": offload.prefetch.offload_group_size,
    }.items():
        if is_set:
            raise ValueError(f"bitlinear models cannot be served with {option}")
    if architecture == "BitNetForCausalLM" and parallel.tensor_parallel_size > 1:
        raise ValueError(
            "BitNetForCausalLM cannot be served with --tensor-parallel-size above 1: its inner "
            "norms span the whole width"
        )
