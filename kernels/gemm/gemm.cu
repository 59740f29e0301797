#include "gemm/gemm.cuh"

using C = GemmTraits<Config>;
static_assert(sizeof(Gemm<C>::Shared) <= C::kSharedBytes);

extern "C" __global__ void CLUSTER __launch_bounds__(C::kThreads, C::kResidentBlocks)
    bitlinear_gemm(const Layers<C> layers, const __grid_constant__ TensorMap map) {
  const Operands<C> operands = layers.of_block(blockIdx.x);
  Gemm<C>::run(operands, map, at<Gemm<C>::Shared>(shared_memory()),
               (blockIdx.x - operands.first_block) / C::kSplitK, gridDim.x, [](bool is_consumer) {
                 pdl_wait();
                 if (is_consumer) pdl_trigger();
               });
}
