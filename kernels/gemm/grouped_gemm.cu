// The GEMM for experts, on rows that routes.cu has sorted into tiles of one expert each. The
// weight holds all the experts, each with kExpertFeatures rows.
#include "gemm/gemm.cuh"
#include "gemm/gemm_async.cuh"

using C = Choose<Config::kAsync, GemmAsyncTraits<Config>, GemmTraits<Config>>;
using Body = Choose<Config::kAsync, GemmAsync<C>, Gemm<C>>;
static_assert(sizeof(Body::Shared) <= C::kSharedBytes && C::kSplitK == 1);

struct GroupedOperands {
  Operands<C> operands;
  Routes routes;
};

extern "C" __global__ void __launch_bounds__(C::kThreads, C::kResidentBlocks)
    bitlinear_grouped_gemm(const GroupedOperands grouped,
                           const __grid_constant__ TensorMaps<C> maps) {
  pdl_wait();
  pdl_trigger();
  const Schedule<C> schedule(grouped.routes, blockIdx.x, gridDim.x);
  if (schedule.is_done()) return;
  Body::run(grouped.operands, maps.tokens(), maps.codes(0), at<Body::Shared>(shared_memory()),
            schedule, [](bool) {});
}
