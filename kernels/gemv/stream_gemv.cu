// See stream_gemv.cuh. kEarly is for weights that no queued kernel writes.
#include "gemv/stream_gemv.cuh"

using C = StreamTraits<Config>;
using Body = StreamGemv<C>;
static_assert(sizeof(Body::Shared) <= C::kSharedBytes);

extern "C" __global__ void __launch_bounds__(round_up(C::kThreads, 128), 2)
    bitlinear_stream_gemv(const __grid_constant__ StreamOperands<C> operands) {
  Body gemv{at<Body::Shared>(shared_memory()), operands, blockIdx.x, gridDim.x};
  // The next kernel then starts to load as soon as the previous one leaves room.
  if (C::kEarly) pdl_trigger();
  gemv.open();
  if (C::kEarly) gemv.load_weights();
  else gemv.ring.prefetch(C::kPrefetchStrips);
  pdl_wait();
  gemv.load_input();
  if (!C::kEarly) pdl_trigger(), gemv.load_weights();
  gemv.run();
}
