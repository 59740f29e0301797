// Writes the dense rows of some features for cuBLAS, which wins where there are enough tokens to
// pay for this. Here `tokens` counts the features to write, and `weight` points to the first one.
#include "common/codes.cuh"
#include "common/layer.cuh"

constexpr int kOctets = kIn / 8;  // a thread turns two bytes of codes into eight weights
static_assert(kIn % 8 == 0);

// Eight neighbouring weights, summed over the bases.
template <class T>
struct Octet {
  Words pairs = {};

  DEVICE void add(u32 codes, Scale stored_scale) {
    const u32 trits = spread(recode(codes), 0);
    const float scale = to_float(stored_scale);
#pragma unroll
    for (int i = 0; i < 4; i++)
      pairs[i] = fma_pair<T>(pick_pair(trits, i), round_pair<T>(scale, scale), pairs[i]);
  }

  DEVICE void store(T* out, bool inside) {
#pragma unroll
    for (int i = 0; i < 4; i++)
      pairs[i] = fma_pair<T>(pairs[i], round_pair<T>(kCodeUnit<T>, kCodeUnit<T>), 0);
    if (inside) at<Words>(out) = pairs;
  }
};

template <>
struct Octet<float> {
  Floats fours[2] = {};

  // A code at the top of a float32 is 0 or +-2, as it is in a bfloat16.
  DEVICE void add(u32 codes, Scale stored_scale) {
    const u32 recoded = recode(codes);
    const float scale = to_float(stored_scale) * kCodeUnit<float>;
#pragma unroll
    for (int i = 0; i < 8; i++)
      fours[i / 4][i % 4] += __uint_as_float(recoded << (30 - 2 * i) & 0xC0000000) * scale;
  }

  DEVICE void store(float* out, bool inside) {
    if (!inside) return;
    at<Floats>(out) = fours[0];
    at<Floats>(out + 4) = fours[1];
  }
};

// Left to itself, ptxas aims at 32 registers and gets there by waiting for each load in turn.
extern "C" __global__ void __launch_bounds__(kThreads, 1024 / kThreads)
    bitlinear_unpack(const Operands operands) {
  const Weight& weight = operands.weight;
  const u32 index = blockIdx.x * kThreads + threadIdx.x, k = index % kOctets * 8;
  const int first = index / kOctets * kFeaturesEach, rows = operands.tokens - first;
  pdl_wait();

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
    Octet<Value> octet;
#pragma unroll
    for (int base = 0; base < kBases; base++) octet.add(codes[base][row], scales[base][row]);
    octet.store(out + row * kIn, row < rows);
  }
}
