// Rounds a head to int8, a row to a warp, and measures each row's error. See screening.cuh.
#include "common/quantize.cuh"
#include "head/screening.cuh"

template <class C>
DEVICE void copy_row(const ScreenOperands<C>& operands, u64 row) {
  u8* codes = const_cast<u8*>(operands.copy.codes) + row * C::kIn;
  Half* scales = const_cast<Half*>(operands.copy.scales) + row * C::kGroups;
  float squares = 0, error_squares = 0;
#pragma unroll 2
  for (int first = 0; first < C::kIn; first += 32 * 16) {
    const int k = first + threadIdx.x % 32 * 16;
    Vector<float, 16> weights = {};
    if (k < C::kIn) weights = load_floats<16>(operands.head + row * C::kIn + k);
    float largest = 0;
#pragma unroll
    for (int i = 0; i < 16; i++) largest = fmaxf(largest, fabsf(weights[i]));
    largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, 1));
    const Half stored_scale = {u16(round_pair<Half>(largest * (1.f / 127), 0.f))};
    const float scale = to_float(stored_scale), inverse = __fdividef(1.f, fmaxf(scale, 1e-8f));

    // The error is that of the codes as they are read, so it holds even where they wrap around.
    Words words = {};
#pragma unroll
    for (int i = 0; i < 16; i++) {
      const u32 shifted = __float_as_uint(fmaf(weights[i], inverse, Quantization::kRounder));
      words[i / 4] = __byte_perm(words[i / 4], shifted, 0x4321);
    }
    const auto copy = dequantize_int8<typename C::Value>(words, scale);
#pragma unroll
    for (int i = 0; i < 16; i++) {
      const float error = weights[i] - to_float(typename C::Value{u16(copy[i / 2] >> i % 2 * 16)});
      squares += weights[i] * weights[i], error_squares += error * error;
    }
    if (k >= C::kIn) continue;
    at<Words>(codes + k) = words;
    if (threadIdx.x % 2 == 0) scales[k / 32] = stored_scale;
  }
  // Float32 sums add at most this, relative to ||w|| * ||x||, to the two products together.
  constexpr float kSumError = C::kIn * 0x1p-23f;
  const float error =
      sqrtf(lane_sum(error_squares)) * 1.001f + sqrtf(lane_sum(squares)) * kSumError;
  if (threadIdx.x % 32 == 0) operands.errors[row] = error;
}

extern "C" __global__ void __launch_bounds__(32 * Config::kWarps)
    bitlinear_copy_head(const ScreenOperands<Config> operands) {
  pdl_wait();
  const int row = blockIdx.x * Config::kWarps + threadIdx.x / 32;
  if (row < operands.copy.features) copy_row(operands, row);
}
