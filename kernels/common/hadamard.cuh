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

// Pair `index` of sixteen 16-bit values, times its signs, which are +1 or -1 in a byte each.
DEVICE u32 signed_pair(u32 pair, const Words& signs, int index) {
  return pair ^ __byte_perm(signs[index / 2], 0, index % 2 ? 0x3424 : 0x1404) & 0x80008000;
}

// kAtOnce is how many of a thread's values pass through shared memory at a time.
template <int kBlock, int kPer, int kAtOnce = kPer>
struct Hadamard {
  static_assert((kBlock & (kBlock - 1)) == 0 && (kPer & (kPer - 1)) == 0 && kAtOnce % 4 == 0);
  static constexpr int kWarps = ceil_div(kBlock, 32 * kPer);       // that share a run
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

  // The same for 16 bfloat16 values in pairs, with eight of the stages as two products with the
  // matrix of 16 on tensor cores. That takes a third of the instructions, and is good to 2^-17.
  template <class Sync>
  DEVICE static Vector<float, 16> of_pairs(const Vector<u32, 8>& pairs, void* scratch, Sync sync) {
    static_assert(kPer == 16 && kBlock >= 512);
    const u32 quad = threadIdx.x % 32 / 4;
    const u32 ones = 0x3F803F80 ^ quad << 31 ^ __popc(quad / 2 & threadIdx.x) % 2 * 0x80008000;
    const Words matrix = {ones, ones, ones, ones ^ 0x80008000};
    // A product mixes a lane's member and two bits of its values' index, and swaps quad and member.
    float halfway[4][4] = {};
#pragma unroll
    for (int i = 0; i < 4; i++) mma<BFloat16>(halfway[i], matrix, pairs[2 * i], pairs[2 * i + 1]);
    Vector<float, 16> values;
#pragma unroll
    for (int bit1 = 0; bit1 < 2; bit1++) {
      float sums[2][4] = {};
#pragma unroll
      for (int bit3 = 0; bit3 < 2; bit3++) {
        u32 high[2], low[2];
#pragma unroll
        for (int bit2 = 0; bit2 < 2; bit2++) {
          const float* two = &halfway[2 * bit3 + bit2][2 * bit1];
          high[bit2] = round_pair<BFloat16>(two[0], two[1]);
          low[bit2] = round_pair<BFloat16>(two[0] - __uint_as_float(high[bit2] << 16),
                                           two[1] - __uint_as_float(high[bit2] & 0xFFFF0000));
        }
        mma<BFloat16>(sums[bit3], matrix, low[0], low[1]);
        mma<BFloat16>(sums[bit3], matrix, high[0], high[1]);
      }
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const int index = i % 2 + 2 * bit1 + i / 2 * 4;
        values[index] = sums[0][i] + sums[1][i], values[index + 8] = sums[0][i] - sums[1][i];
      }
    }
    if constexpr (kWarps > 1) across_warps(values, static_cast<Floats*>(scratch), sync);
    return values;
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
