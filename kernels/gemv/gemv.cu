// The product for one token, which is what decoding a single sequence runs on.
#include "gemv/gemv.cuh"

using C = GemvTraits<Config>;
using Body = Gemv<C, PlainToken<C>>;
static_assert(sizeof(Body::Shared) <= C::kSharedBytes);

extern "C" __global__ void __launch_bounds__(C::kThreads, C::kResidentBlocks)
    bitlinear_gemv(const Layers<C> layers) {
  const Operands<C> operands = layers.of_block(blockIdx.x);
  PlainToken<C> token{reinterpret_cast<const C::Value*>(operands.x)};
  const int wanted_feature = (blockIdx.x - operands.first_block) * C::kFeatures;
  Body gemv(at<Body::Shared>(shared_memory()), operands.weight, token, wanted_feature);
  gemv.prefetch();
  pdl_wait();
  pdl_trigger();
  const float result = gemv.run();
  if (gemv.owns_output()) store_output(operands.out + gemv.feature(), result);
}
