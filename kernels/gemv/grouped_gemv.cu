// The experts' product for a few rows: out[r] = W[choices[r]] * x[r / top_k]. Each block takes
// kFeatures features of one row, and reads its expert's index from memory.
#include "gemv/gemv.cuh"

template <class C>
struct GroupedOperands {
  const typename C::Value* x;
  const long long* choices;
  typename C::Value* out;
  Weight<C> weight;     // of all the experts
  int features, top_k;  // of one expert; rows that share a token
};

template <class C>
DEVICE void grouped_gemv(u8* shared, const GroupedOperands<C>& operands, u32 block) {
  using Body = Gemv<C, PlainToken<C>>;
  static_assert(sizeof(typename Body::Shared) <= C::kSharedBytes);
  const u32 tiles = ceil_div(operands.features, C::kFeatures), row = block / tiles;
  const int first = block % tiles * C::kFeatures;
  const int count = lesser(C::kFeatures, operands.features - first);
  typename C::Value* out = operands.out + u64(row) * operands.features;
  const long long expert = operands.choices[row];
  if (expert < 0 || expert >= operands.weight.features / operands.features) {
    if (threadIdx.x < count) store_output(out + first + threadIdx.x, 0.f);
    return;
  }
  const int expert_first = expert * operands.features;
  PlainToken<C> token{operands.x + u64(row / operands.top_k) * C::kIn};
  Body gemv(at<typename Body::Shared>(shared), operands.weight, token, expert_first + first);
  const float result = gemv.run();
  const int feature = gemv.feature() - expert_first;
  if (gemv.owns_output() && feature < first + count) store_output(out + feature, result);
}

using C = GemvTraits<Config>;

extern "C" __global__ void __launch_bounds__(C::kThreads, C::kResidentBlocks)
    bitlinear_grouped_gemv(const __grid_constant__ GroupedOperands<C> operands) {
  pdl_wait();
  pdl_trigger();
  grouped_gemv(shared_memory(), operands, blockIdx.x);
}
