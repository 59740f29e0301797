// Writes the dense rows of some features for cuBLAS, which wins where there are enough tokens to
// pay for this. Here `tokens` counts the features to write, and `weight` points to the first one.
#include "layer.cuh"

constexpr int kOctets = kIn / 8;  // a thread turns two bytes of codes into one 16-byte store
static_assert(kIn % 8 == 0 && sizeof(Value) == 2);

extern "C" __global__ void __launch_bounds__(kThreads) bitlinear_unpack(const Operands operands) {
  wait_for_previous_kernel();
  const u32 index = blockIdx.x * kThreads + threadIdx.x;
  const int first = index / kOctets * kFeaturesEach, k = index % kOctets * 8;
  float values[kFeaturesEach][8] = {};
#pragma unroll
  for (int row = 0; row < kFeaturesEach; row++)
#pragma unroll
    for (int base = 0; base < kBases; base++) {
      const int feature = lesser(first + row, operands.tokens - 1);
      const u32 codes = at<u16>(operands.weight.row_codes(base, feature) + k / 4);
      const float scale = to_float(operands.weight.row_scales(base, feature)[k / kGroup]);
#pragma unroll
      for (int i = 0; i < 8; i++) {
        if (codes >> 2 * i & 1) values[row][i] += scale;
        if (codes >> 2 * i & 2) values[row][i] -= scale;
      }
    }
#pragma unroll
  for (int row = 0; row < kFeaturesEach; row++) {
    Words pairs;
#pragma unroll
    for (int i = 0; i < 4; i++) pairs[i] = round_pair<Value>(values[row][2 * i], values[row][2 * i + 1]);
    if (first + row < operands.tokens) at<Words>(operands.out + u64(first + row) * kIn + k) = pairs;
  }
}
