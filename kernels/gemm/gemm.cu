// The entry point of both tiled GEMMs: gemm.cuh and, with kAsync, gemm_async.cuh.
#include "gemm/gemm.cuh"
#include "gemm/gemm_async.cuh"

using C = Choose<Config::kAsync, GemmAsyncTraits<Config>, GemmTraits<Config>>;
using Body = Choose<Config::kAsync, GemmAsync<C>, Gemm<C>>;
static_assert(sizeof(Body::Shared) <= C::kSharedBytes);

extern "C" __global__ void CLUSTER __launch_bounds__(C::kThreads, C::kResidentBlocks)
    bitlinear_gemm(const Layers<C> layers, const __grid_constant__ TensorMaps<C> maps) {
  const Operands<C> operands = layers.of_block(blockIdx.x);
  const Schedule<C> schedule(operands, (blockIdx.x - operands.first_block) / C::kSplitK, gridDim.x);
  Body::run(operands, maps.tokens(), maps.codes(layers.index_of(blockIdx.x)),
            at<Body::Shared>(shared_memory()), schedule, [](bool is_consumer) {
              pdl_wait();
              if (is_consumer) pdl_trigger();
            });
}
