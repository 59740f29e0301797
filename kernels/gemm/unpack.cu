// Writes the dense rows of some features for cuBLAS, which wins where there are enough tokens to
// pay for this, and for the gradient to the input.
#include "common/codes.cuh"
#include "common/layer.cuh"

// Eight neighbouring weights, summed over the bases.
template <class T>
struct Octet {
  Words pairs = {};

  DEVICE void add(u32 codes, float scale) {
    const u32 trits = spread(recode(codes), 0);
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
  DEVICE void add(u32 codes, float scale) {
    const u32 recoded = recode(codes);
    scale *= kCodeUnit<float>;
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

template <class C>
struct UnpackOperands {
  Weight<C> weight;  // points to the first feature to write
  typename C::Value* out;
  int features, first_input;
};

// A thread turns two bytes of codes into eight weights, for each of kFeaturesEach features.
template <class C>
DEVICE void unpack(const UnpackOperands<C>& operands, u32 thread) {
  static_assert(C::kIn % 8 == 0);
  constexpr int kColumns = C::kColumns ? C::kColumns : C::kIn, kOctets = kColumns / 8;
  const Weight<C>& weight = operands.weight;
  const u32 column = thread % kOctets * 8, k = operands.first_input + column;
  const int first = thread / kOctets * C::kFeaturesEach, rows = operands.features - first;

  u16 codes[C::kBases][C::kFeaturesEach] = {};
  typename C::Scale scales[C::kBases][C::kFeaturesEach] = {};
#pragma unroll
  for (int base = 0; base < C::kBases; base++) {
    const u8* first_codes = weight.row_codes(base, first) + k / 4;
    const typename C::Scale* first_scale = weight.row_scales(base, first) + k / C::kGroup;
#pragma unroll
    for (int row = 0; row < C::kFeaturesEach; row++) {
      if (row >= rows) continue;
      codes[base][row] = load_with_neighbours<u16>(first_codes + row * C::kRowBytes);
      scales[base][row] = load_with_neighbours<typename C::Scale>(
          first_scale + (C::kMatrixScale ? 0 : row * C::kGroups));
    }
  }

  typename C::Value* out = operands.out + u64(first) * kColumns + column;
#pragma unroll
  for (int row = 0; row < C::kFeaturesEach; row++) {
    Octet<typename C::Value> octet;
#pragma unroll
    for (int base = 0; base < C::kBases; base++)
      octet.add(codes[base][row], to_float(scales[base][row]));
    octet.store(out + row * kColumns, row < rows);
  }
}

// Left to itself, ptxas aims at 32 registers and gets there by waiting for each load in turn.
extern "C" __global__ void __launch_bounds__(Config::kThreads, 1024 / Config::kThreads)
    bitlinear_unpack(const UnpackOperands<Config> operands) {
  pdl_wait();
  unpack(operands, blockIdx.x * Config::kThreads + threadIdx.x);
}
