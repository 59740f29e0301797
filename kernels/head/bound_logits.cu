// Bounds every logit from the int8 copy. Each block is one share. See screening.cuh.
#include "head/screening.cuh"

template <class C>
struct BoundLogits {
  using Product = Int8Gemv<C>;

  struct Shared {
    typename Product::Shared product;
    float lengths[16], lowers[C::kWarps][16];
  };

  DEVICE static void run(Shared& shared, const ScreenOperands<C>& operands, int share) {
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    Product product{shared.product, operands.copy};
    product.load_tokens(operands.x, operands.tokens);
    __syncthreads();
    for (int token = warp; token < operands.tokens; token += C::kWarps) {
      float squares = 0;
      for (int k = 8 * lane; k < C::kIn; k += 8 * 32) {
        const auto x = load_floats<8>(&shared.product.tokens[token][k]);
#pragma unroll
        for (int i = 0; i < 8; i++) squares += x[i] * x[i];
      }
      squares = lane_sum(squares);
      if (lane == 0) shared.lengths[token] = sqrtf(squares);
    }
    __syncthreads();

    float lowers[4 * Product::kTokenTiles];
    for (float& lower : lowers) lower = -infinity();
    product.run(share, C::kShares, [&](int index, int feature, float sum) {
      const int token = product.token_of(index);
      if (token >= operands.tokens) return;
      const u64 place = u64(token) * operands.copy.features + feature;
      const float error = operands.errors[feature] * shared.lengths[token];
      const bool marked = operands.marks && operands.marks[place];
      operands.uppers[place] = marked ? infinity() : sum + error;
      if (!marked) lowers[index] = fmaxf(lowers[index], sum - error);
    });

#pragma unroll
    for (int index = 0; index < 4 * Product::kTokenTiles; index++) {
      if (index & 2) continue;
      float lower = fmaxf(lowers[index], lowers[index + 2]);
#pragma unroll
      for (int distance = 4; distance < 32; distance *= 2)
        lower = fmaxf(lower, __shfl_xor_sync(~0u, lower, distance));
      if (lane < 4) shared.lowers[warp][product.token_of(index)] = lower;
    }
    __syncthreads();
    if (threadIdx.x >= operands.tokens) return;
    float lower = -infinity();
    for (int i = 0; i < C::kWarps; i++) lower = fmaxf(lower, shared.lowers[i][threadIdx.x]);
    operands.lowers[threadIdx.x * C::kShares + share] = lower;
  }
};

using Body = BoundLogits<Config>;
static_assert(sizeof(Body::Shared) <= Config::kSharedBytes);

extern "C" __global__ void __launch_bounds__(32 * Config::kWarps)
    bitlinear_bound_logits(const __grid_constant__ ScreenOperands<Config> operands) {
  pdl_wait();
  pdl_trigger();
  Body::run(at<Body::Shared>(shared_memory()), operands, blockIdx.x);
}
