// Small pieces of a Llama-like decoder that several kernels share. All work in float32.
#pragma once
#include "common/ptx.cuh"

DEVICE float infinity() { return __uint_as_float(0x7F800000); }

enum Gate { kNoGate, kSilu, kSquaredRelu };

template <int kGate>
DEVICE float gated(float gate, float up) {
  if constexpr (kGate == kSilu) return __fdividef(gate, 1.f + __expf(-gate)) * up;
  else if constexpr (kGate == kSquaredRelu)
    return max_or_nan(gate, 0.f) * max_or_nan(gate, 0.f) * up;
  else return gate;
}

// The sum over kLanes neighbouring lanes, in each of them.
template <int kLanes = 32>
DEVICE float lane_sum(float value) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2)
    value += __shfl_xor_sync(~0u, value, distance);
  return value;
}

// The factor of an RMS norm over a whole block's values. A barrier goes between the two calls.
template <int kWarps>
struct BlockNorm {
  float squares[kWarps];

  DEVICE void share(float lane_squares) {
    const float sum = lane_sum(lane_squares);
    if (threadIdx.x % 32 == 0) squares[threadIdx.x / 32] = sum;
  }

  DEVICE float gain(int width, float eps) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kWarps; i++) sum += squares[i];
    return rsqrtf(sum * (1.f / width) + eps);
  }
};

template <int kCount, class T>
DEVICE Vector<float, kCount> to_floats(const Vector<T, kCount>& stored) {
  Vector<float, kCount> values;
#pragma unroll
  for (int i = 0; i < kCount; i++) values[i] = to_float(stored[i]);
  return values;
}

template <int kCount, class T>
DEVICE Vector<float, kCount> load_floats(const T* from) {
  const Vector<T, kCount> stored = at<Vector<T, kCount>>(from);
  return to_floats(stored);
}

template <int kCount, class T>
DEVICE void store_floats(T* to, const Vector<float, kCount>& values) {
  if constexpr (kSame<T, float>) {
    at<Vector<float, kCount>>(to) = values;
  } else {
    Vector<u32, kCount / 2> pairs;
#pragma unroll
    for (int i = 0; i < kCount / 2; i++) pairs[i] = round_pair<T>(values[2 * i], values[2 * i + 1]);
    at<Vector<u32, kCount / 2>>(to) = pairs;
  }
}

// To the nearest values that T can hold.
template <class T, int kCount>
DEVICE void round_floats(Vector<float, kCount>& values) {
  if constexpr (!kSame<T, float>) {
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      const u32 pair = round_pair<T>(values[i], values[i + 1]);
      values[i] = to_float(T{u16(pair)}), values[i + 1] = to_float(T{u16(pair >> 16)});
    }
  }
}

// The dot product of two rows, by one warp, in each of its lanes.
template <int kWidth, class A, class B>
DEVICE float warp_dot(const A* a, const B* b) {
  static_assert(kWidth % 8 == 0);
  float sum = 0;
#pragma unroll 10
  for (int k = threadIdx.x % 32 * 8; k < kWidth; k += 32 * 8) {
    const Vector<float, 8> left = load_floats<8>(a + k), right = load_floats<8>(b + k);
#pragma unroll
    for (int i = 0; i < 8; i++) sum += left[i] * right[i];
  }
  return lane_sum(sum);
}
