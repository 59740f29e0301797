#!/usr/bin/env bash
# Runs the kernels' tests under compute-sanitizer, in the active Python environment. Needs a GPU.
# Each tool takes four shards at once; a shard's report is printed when it ends.
set -euo pipefail
cd "$(dirname "$0")/.."
# Without torch's allocator each tensor is an allocation of its own, so small overruns show.
export PYTORCH_NO_CUDA_MEMORY_CACHING=1 BITLINEAR_REQUIRE_GPU=1
export PYTHONPATH=$PWD/tests/cuda${PYTHONPATH:+:$PYTHONPATH}

shards=()
sanitize() {
  local tool=$1
  shift
  (
    # API errors are left out because cuda-bindings probes for functions that older drivers lack.
    report=$(compute-sanitizer --tool "$tool" --kernel-name kns=bitlinear --error-exitcode 1 \
      --report-api-errors no python -m pytest -q -m gpu -p without_cublas "$@" 2>&1) && ok=0 || ok=1
    printf '== %s %s\n%s\n' "$tool" "$*" "$report"
    exit $ok
  ) &
  shards+=($!)
}

for tool in ${1:-memcheck racecheck}; do
  sanitize "$tool" tests/cuda/test_kernel_families.py -k formats_and_tile_edges
  # The planned products run the same kernels, on sizes that take the tools minutes.
  sanitize "$tool" tests/cuda/test_{kernel_families,rotated_products,grouped_gemm}.py \
    tests/cuda/test_transposed_product.py -k "not formats_and_tile_edges and not planned"
  sanitize "$tool" tests/cuda/test_{stream_gemv,module_kernels}.py tests/decoding/test_screened_head.py \
    -k "not full_size and not generates"
  sanitize "$tool" tests/cuda/test_{mixers,sampler}.py tests/decoding/test_engine.py
done

status=0
for shard in "${shards[@]}"; do
  wait "$shard" || status=1
done
exit $status
