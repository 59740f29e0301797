#!/usr/bin/env bash
# Runs the kernels' tests under compute-sanitizer, in the active Python environment. Needs a GPU.
set -euo pipefail
cd "$(dirname "$0")/.."
# Without torch's allocator each tensor is an allocation of its own, so small overruns show.
export PYTORCH_NO_CUDA_MEMORY_CACHING=1 BITLINEAR_REQUIRE_GPU=1
export PYTHONPATH=$PWD/tests/cuda${PYTHONPATH:+:$PYTHONPATH}

# API errors are left out because cuda-bindings probes for functions that older drivers lack.
for tool in ${1:-memcheck racecheck}; do
  compute-sanitizer --tool "$tool" --kernel-name kns=bitlinear --error-exitcode 1 \
    --report-api-errors no \
    python -m pytest -q -m gpu -p without_cublas \
    tests/cuda/test_{kernel_families,rotated_products,grouped_gemm,transposed_product}.py \
    tests/cuda/test_{mixers,sampler,stream_gemv,module_kernels}.py \
    tests/decoding/test_{engine,screened_head}.py
done
