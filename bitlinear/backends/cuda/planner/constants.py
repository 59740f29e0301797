"""The constants of `cost.py`, which scripts/fit_cost.py fits to timings.

They are from an H100, in microseconds unless noted, and describe the kernels, not any one shape.
"""

from typing import NamedTuple


class Launch(NamedTuple):
    per_rank: float = 0.0072
    crowded_waves: float = 0.685  # extra, where clusters share SMs
    overflowing_waves: float = 1.4  # extra, where some clusters must wait
    input_pass: float = 1.11
    input_pass_per_value: float = 1.25e-06
    reordering_per_value: float = 5.92e-07
    rotation: float = 1.01
    rotation_per_value: float = 1.57e-06
    piled_up_rotation_per_value: float = 7.99e-06
    late_pass: float = 0.282
    padding: float = 3.59
    padding_per_value: float = 3.09e-06


class GemmSmall(NamedTuple):
    per_wave: float = 1.28
    idle_warps: float = 0.104  # that a scheduler's stalls are worth
    weights_from_cache: float = 0.246
    weights_from_memory: float = 0.394
    quantizing_per_value: float = 4.92e-05
    staging_per_token: float = 0.00702
    float32_staging: float = 3.77  # times as slow again
    unaligned_staging: float = 1.99  # likewise
    first_loads_per_row: float = 0.00112
    per_output: float = 0.000178
    split_k: float = 0.187
    # The rest are for one K tile of 16 features.
    narrow_loads_per_base: float = 0.0425
    int8: float = 0.105
    int8_scaling_per_base: float = 0.136
    int8_scaling_halves: float = 0.0264
    float32_products: float = 0.122
    float32_products_per_base: float = 0.108
    float32_per_base: float = 0.0767
    float32_groups_per_base: float = 0.163
    sixteen_bit_per_base: float = 0.179
    sixteen_bit_scaling: float = 0.0588


class Gemm(NamedTuple):
    start: float = 1.3
    first_loads_per_warp: float = 0.0105
    per_output: float = 3.98e-05
    split_k: float = 0.394
    per_output_sent: float = 0.000202
    # The rest are for one K tile, and for 64 KiB of tokens where they grow with those.
    int8_dequantizing: float = 0.104
    dequantizing_per_base: float = 0.186
    scaling: float = 0.0608
    tensor_cores: float = 0.507
    issuing_wgmmas: float = 0.136
    idle_warps: float = 1.06  # that a scheduler's stalls are worth
    weights_from_cache: float = 0.349
    weights_from_memory: float = 0.477
    split_cache_lines_per_base: float = 0.0917
    per_block: float = 0.0152
    loading_tokens: float = 0.11
    loading_unaligned_tokens: float = 0.621


class GemmAsync(NamedTuple):
    start: float = 1.69
    per_wave: float = 0.0246
    per_output: float = 4.65e-05
    split_k: float = 0.312
    per_output_sent: float = 1.5e-05
    per_output_joined: float = 0.000129
    per_weight_byte: float = 3.23e-07
    # The rest are for one K tile and one warpgroup, and for 128 tokens where they grow with those.
    int8_tensor_cores: float = 0.208
    tensor_cores: float = 0.389
    int8_dequantizing: float = 0.0928
    dequantizing: float = 0.186
    folding: float = 0.0559
    scaling: float = 0.155
    scaling_per_group: float = 0.00234
    overlapped_share: float = 1.21  # of those instructions, which still delays the tensor cores
    latency: float = 0.00697
    scaling_latency: float = 0.0891  # in its place, where each batch is waited for
    float_scaling_latency: float = 0.373
    int8_loading_tokens: float = 0.0117
    loading_tokens: float = 0.0179


class GemmCluster(NamedTuple):
    start: float = 1.49
    outputs: float = 0.758  # of 128 tokens
    # The rest are for one K tile.
    k_tile: float = 1.01
    per_base: float = 0.236
    tokens: float = 0.517
    unaligned_tokens: float = 1.07


class Unpack(NamedTuple):
    launches: float = 5.48
    per_weight: float = 1.09e-06
    per_product: float = 2.15e-09
    per_unaligned_product: float = 2.75e-09
    per_output: float = 1.07e-07
    float32_launches: float = 10.0
    float32_per_weight: float = 3.38e-06
    float32_per_product: float = 3.98e-08


class Constants(NamedTuple):
    launch: Launch = Launch()
    gemm_small: GemmSmall = GemmSmall()
    gemm: Gemm = Gemm()
    gemm_async: GemmAsync = GemmAsync()
    gemm_cluster: GemmCluster = GemmCluster()
    unpack: Unpack = Unpack()


FITTED = Constants()
