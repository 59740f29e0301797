// See int8_gemv.cuh. With more than kTokens tokens, neighbouring blocks take the same features, so
// that all but one find them in the L2 cache.
#include "gemv/int8_gemv.cuh"

using C = Config;
using Body = Int8Gemv<C>;
static_assert(sizeof(Body::Shared) <= C::kSharedBytes);

extern "C" __global__ void __launch_bounds__(Body::kThreads)
    bitlinear_int8_gemv(const __grid_constant__ Operands<C> operands) {
  const Weight<C>& weight = operands.weight;
  const int token_tiles = ceil_div(operands.tokens, C::kTokens);
  const int first_token = blockIdx.x % token_tiles * C::kTokens;
  const int tokens = lesser(operands.tokens - first_token, C::kTokens);
  Body gemv{at<Body::Shared>(shared_memory()), weight};
  pdl_wait();
  pdl_trigger();
  gemv.load_tokens(reinterpret_cast<const C::Value*>(operands.x) + first_token * C::kIn, tokens);
  __syncthreads();
  gemv.run(blockIdx.x / token_tiles, gridDim.x / token_tiles,
           [&](int index, int feature, float sum) {
             if (gemv.token_of(index) >= tokens) return;
             const u64 token = first_token + gemv.token_of(index);
             if constexpr (C::kHasBias) sum += to_float(weight.bias[feature]);
             store_output(operands.out + token * weight.features + feature, sum);
           });
}
