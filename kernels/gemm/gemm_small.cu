#include "gemm/gemm_small.cuh"

using C = GemmSmallTraits<Config>;
static_assert(sizeof(GemmSmall<C>::Shared) <= C::kSharedBytes);

extern "C" __global__ void CLUSTER __launch_bounds__(C::kThreads, C::kResidentBlocks)
    bitlinear_gemm_small(const Layers<C> layers) {
  const Operands<C> operands = layers.of_block(blockIdx.x);
  GemmSmall<C> gemm(operands, at<GemmSmall<C>::Shared>(shared_memory()),
                    (blockIdx.x - operands.first_block) / C::kSplitK);
  pdl_wait();
  pdl_trigger();
  gemm.run();
}
