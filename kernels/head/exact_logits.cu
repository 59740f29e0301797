// Computes the logits that passed the screen, and sets the others to -inf. See screening.cuh.
//
// Common tokens have neighbouring ids, so a token's blocks take the features in turn, in runs of
// kRun, which divides their number. kScanners threads of a block take a run each.
#include "head/screening.cuh"

template <class C>
struct ExactLogits {
  static constexpr int kThreads = 32 * C::kWarps, kRun = C::kRun;

  struct Shared {
    int count, features[kRun * C::kScanners];
  };

  DEVICE static void run(Shared& shared, const ScreenOperands<C>& operands, u32 block) {
    const int features = operands.copy.features, blocks = ceil_div(features, kRun * C::kScanners);
    const u64 token = block / blocks;
    const int first = (threadIdx.x * blocks + block % blocks) * kRun;
    const bool scans = threadIdx.x < C::kScanners && first < features;
    typename C::Value* logits = operands.logits + token * features;
    Vector<float, kRun> uppers;
    if (scans) uppers = at<Vector<float, kRun>>(operands.uppers + token * features + first);
    if (threadIdx.x == 0) shared.count = 0;
    float least = 0;
    if (threadIdx.x < C::kScanners)
      least = threshold(operands.lowers + token * C::kShares, *operands.keep);
    __syncthreads();
    if (scans) {
      Vector<typename C::Value, kRun> nothing;
#pragma unroll
      for (int i = 0; i < kRun; i++) {
        store_output(&nothing[i], -infinity());
        if (!(uppers[i] < least)) shared.features[atomicAdd(&shared.count, 1)] = first + i;
      }
      at<decltype(nothing)>(logits + first) = nothing;
    }
    __syncthreads();
    for (int index = threadIdx.x / 32; index < shared.count; index += C::kWarps) {
      const u64 feature = shared.features[index];
      const float logit =
          warp_dot<C::kIn>(operands.head + feature * C::kIn, operands.x + token * C::kIn);
      if (threadIdx.x % 32 == 0) store_output(logits + feature, logit);
    }
  }

 private:
  // A value that `keep` logits surely reach, less what rounding could turn into a tie.
  DEVICE static float threshold(const float* lowers, int keep) {
    constexpr int kEach = ceil_div(C::kShares, 32);
    u32 keys[kEach];  // which order like the floats
#pragma unroll
    for (int i = 0; i < kEach; i++) {
      const int share = 32 * i + threadIdx.x % 32;
      const u32 bits = __float_as_uint(share < C::kShares ? lowers[share] : -infinity());
      keys[i] = bits >> 31 ? ~bits : bits | 1u << 31;
    }
    u32 found = 0;
    if (keep <= 1) {
#pragma unroll
      for (int i = 0; i < kEach; i++) found = keys[i] > found ? keys[i] : found;
      found = __reduce_max_sync(~0u, found);
    }
#pragma unroll 1
    for (u32 bit = 1u << 31; keep > 1 && bit >= 1 << 14; bit /= 2) {
      u32 count = 0;
#pragma unroll
      for (int i = 0; i < kEach; i++) count += keys[i] >= (found | bit);
      if (__reduce_add_sync(~0u, count) >= keep) found |= bit;
    }
    // With too few finite bounds this is NaN, which no upper bound is below.
    const float value = __uint_as_float(found >> 31 ? found ^ 1u << 31 : ~found);
    return value - fabsf(value) * 0x1p-6f - 1e-6f;
  }
};

using Body = ExactLogits<Config>;
static_assert(sizeof(Body::Shared) <= Config::kSharedBytes);

extern "C" __global__ void __launch_bounds__(Body::kThreads)
    bitlinear_exact_logits(const __grid_constant__ ScreenOperands<Config> operands) {
  pdl_wait();
  pdl_trigger();
  Body::run(at<Body::Shared>(shared_memory()), operands, blockIdx.x);
}
