"""The constants of `cost.py`, which scripts/fit_cost.py fits to timings.

Those of GemmAsync are from an H200, and the others from an H100, which has the same SMs.
They are in microseconds unless noted, and describe the kernels, not any particular shape.
"""

from typing import NamedTuple


class Launch(NamedTuple):
    per_rank: float = 0.0499
    crowded_waves: float = 0.658  # extra, where clusters share SMs
    overflowing_waves: float = 1.05  # extra, where some clusters must wait
    input_pass: float = 0.888
    input_pass_per_value: float = 1.92e-06
    reordering_per_value: float = 6.9e-07
    rotation: float = 1.59
    rotation_per_value: float = 1.86e-06
    piled_up_rotation_per_value: float = 8.3e-06
    late_pass: float = 0.31
    padding: float = 3.59
    padding_per_value: float = 3.09e-06


class GemmSmall(NamedTuple):
    per_wave: float = 0.515
    idle_warps: float = 0.142  # that a scheduler's stalls are worth
    weights_from_cache: float = 0.512
    weights_from_memory: float = 0.571
    quantizing_per_value: float = 5.04e-05
    staging_per_token: float = 0.0073
    float32_staging: float = 3.77  # times as slow again
    unaligned_staging: float = 1.99  # likewise
    first_loads_per_row: float = 0.00217
    per_output: float = 0.000159
    split_k: float = 0.239
    # The rest are for one K tile of 16 features.
    narrow_loads_per_base: float = 0.0425
    int8: float = 0.122
    int8_scaling_per_base: float = 0.136
    int8_scaling_halves: float = 0.052
    float32_products: float = 0.122
    float32_products_per_base: float = 0.108
    float32_per_base: float = 0.0767
    float32_groups_per_base: float = 0.163
    sixteen_bit_per_base: float = 0.184
    sixteen_bit_scaling: float = 0.0624


class Gemm(NamedTuple):
    start: float = 0.714
    first_loads_per_warp: float = 0.0151
    per_output: float = 7.01e-05
    split_k: float = 0.509
    per_output_sent: float = 0.000139
    # The rest are for one K tile, and for 64 KiB of tokens where they grow with those.
    int8_dequantizing: float = 0.116
    dequantizing_per_base: float = 0.249
    scaling: float = 0.0366
    tensor_cores: float = 0.466
    issuing_wgmmas: float = 0.108
    idle_warps: float = 0.601  # that a scheduler's stalls are worth
    weights_from_cache: float = 0.316
    weights_from_memory: float = 0.472
    split_cache_lines_per_base: float = 0.173
    per_block: float = 0.0545
    loading_tokens: float = 0.16
    loading_unaligned_tokens: float = 0.621


class GemmAsync(NamedTuple):
    start: float = 1.5
    per_wave: float = 0.021
    per_output: float = 3.65e-05
    split_k: float = 0.366
    per_output_sent: float = 4.43e-05
    per_output_joined: float = 8.1e-05
    per_weight_byte: float = 4.43e-07
    # The rest are for one K tile and one warpgroup, and for 128 tokens where they grow with those.
    int8_tensor_cores: float = 0.21
    tensor_cores: float = 0.442
    int8_dequantizing: float = 0.0338
    dequantizing: float = 0.0593
    folding: float = 0.0135
    scaling: float = 0.0469
    scaling_per_group: float = 0.00485
    overlapped_share: float = 3.21  # of those instructions, which still delays the tensor cores
    latency: float = 0.00973
    scaling_latency: float = 0.17  # in its place, where each batch is waited for
    float_scaling_latency: float = 0.311
    int8_loading_tokens: float = 0.0737
    loading_tokens: float = 0.0642


class GemmCluster(NamedTuple):
    start: float = 1.72
    outputs: float = 1.34  # of 128 tokens
    # The rest are for one K tile.
    k_tile: float = 0.794
    per_base: float = 0.199
    tokens: float = 0.721
    unaligned_tokens: float = 1.07


class Unpack(NamedTuple):
    launches: float = 5.3
    per_weight: float = 1.05e-06
    per_product: float = 2.25e-09
    per_unaligned_product: float = 2.41e-09
    per_output: float = 2.12e-07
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
