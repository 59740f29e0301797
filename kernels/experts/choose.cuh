// A warp takes one token's router logits, and finds the kActive largest shares of their softmax.
// Ties go to the lower index. Logits that are not finite give shares of NaN.
#pragma once
#include "decoder/math.cuh"

template <class C>
struct ChooseExperts {
  static constexpr int kEach = ceil_div(C::kExperts, 32);

  struct Operands {
    const typename C::Value* logits;
    long long* choices;
    float* shares;
  };
  struct Shared {};

  const Operands& operands;
  const u64 token;

  DEVICE ChooseExperts(const Operands& operands, Shared&, u32 block)
      : operands(operands), token(block) {}
  DEVICE bool idle() const { return false; }

  DEVICE void run() const {
    const int lane = threadIdx.x;
    float logits[kEach], top = -infinity();
#pragma unroll
    for (int i = 0; i < kEach; i++) {
      const int expert = 32 * i + lane;
      logits[i] = -infinity();
      if (expert < C::kExperts) logits[i] = to_float(operands.logits[token * C::kExperts + expert]);
      top = fmaxf(top, logits[i]);
    }
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2)
      top = fmaxf(top, __shfl_xor_sync(~0u, top, distance));
    // A key is a weight's bits plus 1. They order like the weights, and 0 marks one that is taken.
    u32 keys[kEach];
    float total = 0;
#pragma unroll
    for (int i = 0; i < kEach; i++) {
      const float weight = __expf(logits[i] - top);
      total += weight,
          keys[i] = 32 * i + lane < C::kExperts ? __float_as_uint(fabsf(weight)) + 1 : 0;
    }

    float own_weight = 0, chosen_total = 0;
    int own_choice = 0;
#pragma unroll 1
    for (int place = 0; place < C::kActive; place++) {
      u32 best = 0, expert = 0;
#pragma unroll
      for (int i = 0; i < kEach; i++)
        if (keys[i] > best) best = keys[i], expert = 32 * i + lane;
      const u32 key = __reduce_max_sync(~0u, best);
      expert = ~__reduce_max_sync(~0u, best == key ? ~expert : 0);
#pragma unroll
      for (int i = 0; i < kEach; i++)
        if (32 * i + lane == expert) keys[i] = 0;
      chosen_total += __uint_as_float(key - 1);
      if (lane == place) own_weight = __uint_as_float(key - 1), own_choice = expert;
    }
    total = C::kRenormalize ? chosen_total : lane_sum(total);
    if (lane >= C::kActive) return;
    operands.choices[token * C::kActive + lane] = own_choice;
    operands.shares[token * C::kActive + lane] = own_weight / total;
  }
};
