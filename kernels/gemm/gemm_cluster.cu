#include "gemm/gemm_cluster.cuh"

using C = GemmClusterTraits<Config>;
static_assert(sizeof(GemmCluster<C>::Shared) <= C::kSharedBytes);

extern "C" __global__ void __cluster_dims__(kPeers) __launch_bounds__(C::kThreads, 1)
    bitlinear_gemm_cluster(const Operands<C> operands, const __grid_constant__ TensorMap map) {
  const BandSchedule<C> schedule(operands, blockIdx.x / kPeers, gridDim.x / kPeers);
  GemmCluster<C>::run(operands, map, at<GemmCluster<C>::Shared>(shared_memory()), schedule,
                      [](bool is_consumer) {
                        pdl_wait();
                        if (is_consumer) pdl_trigger();
                      });
}
