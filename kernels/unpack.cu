// Writes the dense rows of some features for cuBLAS, which wins where there are enough tokens to
// pay for this. Here `tokens` counts the features to write, and `weight` points to the first one.
#include "codes.cuh"
#include "layer.cuh"

constexpr int kOctets = kIn / 8;  // a thread turns two bytes of codes into one 16-byte store
static_assert(kIn % 8 == 0 && sizeof(Value) == 2);

// Left to itself, ptxas aims at 32 registers and gets there by waiting for each load in turn.
extern "C" __global__ void __launch_bounds__(kThreads, 1024 / kThreads)
    bitlinear_unpack(const Operands operands) {
  const Weight& weight = operands.weight;
  const u32 index = blockIdx.x * kThreads + threadIdx.x, k = index % kOctets * 8;
  const int first = index / kOctets * kFeaturesEach, rows = operands.tokens - first;
  wait_for_previous_kernel();

  u16 codes[kBases][kFeaturesEach] = {};
  Scale scales[kBases][kFeaturesEach] = {};
#pragma unroll
  for (int base = 0; base < kBases; base++) {
    const u8* first_codes = weight.row_codes(base, first) + k / 4;
    const Scale* first_scale = weight.row_scales(base, first) + k / kGroup;
#pragma unroll
    for (int row = 0; row < kFeaturesEach; row++) {
      if (row >= rows) continue;
      codes[base][row] = load_with_neighbours<u16>(first_codes + row * kRowBytes);
      scales[base][row] =
          load_with_neighbours<Scale>(first_scale + (kMatrixScale ? 0 : row * kGroups));
    }
  }

  Value* out = operands.out + u64(first) * kIn + k;
#pragma unroll
  for (int row = 0; row < kFeaturesEach; row++) {
    Words pairs = {};
#pragma unroll
    for (int base = 0; base < kBases; base++) {
      const u32 trits = spread(recode(codes[base][row]), 0);
      const float scale = to_float(scales[base][row]);
#pragma unroll
      for (int i = 0; i < 4; i++)
        pairs[i] = fma_pair<Value>(pick_pair(trits, i), round_pair<Value>(scale, scale), pairs[i]);
    }
#pragma unroll
    for (int i = 0; i < 4; i++)
      pairs[i] =
          fma_pair<Value>(pairs[i], round_pair<Value>(kCodeUnit<Value>, kCodeUnit<Value>), 0);
    if (row < rows) at<Words>(out + row * kIn) = pairs;
  }
}
