// The Walsh-Hadamard transform in Sylvester's order, on each run of kBlock neighbouring values.
//
// A thread holds kPer neighbouring values, and thread t + 1 the next ones. Each bit of a value's
// index is one butterfly stage: the lowest bits run in registers, the next five by shuffles, and
// the rest through shared memory.
#pragma once
#include "common/ptx.cuh"

// The signs of up to 32 neighbouring inputs, a bit each.
template <int kPer>
struct Signs {
  u32 negative = 0;

  // `signs` holds +1 or -1 for each input.
  DEVICE void load(const Int8* signs) {
    const auto bytes = at<Vector<u32, kPer / 4>>(signs);
#pragma unroll
    for (int i = 0; i < kPer / 4; i++)  // the product gathers the four top bits in the top nibble
      negative |= (bytes[i] & 0x80808080) * 0x00204081 >> 28 << 4 * i;
  }

  DEVICE void apply(Vector<float, kPer>& values) const {
#pragma unroll
    for (int i = 0; i < kPer; i++)
      values[i] = __uint_as_float(__float_as_uint(values[i]) ^ (negative << (31 - i) & 0x80000000));
  }
};

// kAtOnce is how many of a thread's values pass through shared memory at a time.
template <int kBlock, int kPer, int kAtOnce = kPer>
struct Hadamard {
  static_assert((kBlock & (kBlock - 1)) == 0 && (kPer & (kPer - 1)) == 0 && kAtOnce % 4 == 0);
  static constexpr int kWarps = ceil_div(kBlock, 32 * kPer);  // that share a run
  static constexpr int kScratchFloats = kWarps > 1 ? kAtOnce : 0;  // for each thread

  // 1 / sqrt(kBlock), which `apply` leaves to its caller, who has other factors to join it with.
  DEVICE static constexpr float factor() {
    float result = 1;
    for (int size = kBlock; size > 1; size /= 4) result *= size == 2 ? 0.70710678f : 0.5f;
    return result;
  }

  // Whole warps call this. `sync()` is a barrier of at least the kWarps warps of a run, and is
  // called only if there are several. `scratch` is free again on return.
  template <class Sync>
  DEVICE static void apply(Vector<float, kPer>& values, void* scratch, Sync sync) {
#pragma unroll
    for (int distance = 1; distance < lesser(kBlock, kPer); distance *= 2) {
#pragma unroll
      for (int i = 0; i < kPer; i++) {
        if (i & distance) continue;
        const float low = values[i], high = values[i + distance];
        values[i] = low + high, values[i + distance] = low - high;
      }
    }
#pragma unroll
    for (int distance = 1; distance < lesser(kBlock / kPer, 32); distance *= 2) {
      const float sign = threadIdx.x & distance ? -1.f : 1.f;
#pragma unroll
      for (int i = 0; i < kPer; i++)
        values[i] = fmaf(values[i], sign, __shfl_xor_sync(~0u, values[i], distance));
    }
    if constexpr (kWarps > 1) across_warps(values, static_cast<Floats*>(scratch), sync);
  }

  DEVICE static void apply(Vector<float, kPer>& values, void* scratch) {
    apply(values, scratch, [] { __syncthreads(); });
  }

 private:
  template <class Sync>
  DEVICE static void across_warps(Vector<float, kPer>& values, Floats* scratch, Sync sync) {
    const int warp = threadIdx.x / 32;
    auto place = [&](int warp, int i) -> Floats& {
      return scratch[(warp * kAtOnce + i) / 4 * 32 + threadIdx.x % 32];
    };
    auto sign_of = [&](int other) { return __popc(warp & other & (kWarps - 1)) % 2 ? -1.f : 1.f; };
#pragma unroll
    for (int first = 0; first < kPer; first += kAtOnce) {
      float* part = &values[first];
#pragma unroll
      for (int i = 0; i < kAtOnce; i += 4)
        place(warp, i) = {part[i], part[i + 1], part[i + 2], part[i + 3]};
      sync();
#pragma unroll
      for (int i = 0; i < kAtOnce; i++) part[i] *= sign_of(warp);
#pragma unroll(kWarps <= 4 ? kWarps : 1)
      for (int distance = 1; distance < kWarps; distance++) {
#pragma unroll
        for (int i = 0; i < kAtOnce; i += 4) {
          const Floats others = place(warp ^ distance, i);
#pragma unroll
          for (int j = 0; j < 4; j++)
            part[i + j] = fmaf(others[j], sign_of(warp ^ distance), part[i + j]);
        }
      }
      sync();
    }
  }
};
