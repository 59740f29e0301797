// The streaming GEMV's prologue: norm, Hadamard transform, and the token as bit planes.
//
// A code's low bit stands for +1 and its high bit for -1. So plane p has bit p of x where a weight
// has its low bit, and bit p of -x where it has its high one, in two's complement. The one-bit
// tensor cores count the bits that a plane shares with the codes, which need no dequantizing, and
// the sum of those counts times 2^p is the product. A B operand holds the 8 planes of a digit.
//
// A warp takes a K tile, and a lane the 16 inputs that face one word of codes. A float token
// becomes 16-bit fixed point, scaled to the K tile's largest value.
#pragma once
#include "common/hadamard.cuh"
#include "common/quantize.cuh"
#include "decoder/math.cuh"

template <class C>
struct TokenOperands {
  const typename C::Input* x;
  const typename C::Value* norm_weight;
  const Int8* signs;
  float eps, norm_offset;
};

// Within each of the four bytes, bit j of word i becomes bit i of word j.
DEVICE void transpose_bits(u32 (&words)[8]) {
#pragma unroll
  for (int distance = 1; distance < 8; distance *= 2) {
    const u32 low_bits = distance == 1 ? 0x55555555 : distance == 2 ? 0x33333333 : 0x0F0F0F0F;
#pragma unroll
    for (int i = 0; i < 8; i++) {
      if (i & distance) continue;
      const u32 first = words[i], second = words[i + distance];
      words[i] = select_bits(low_bits, first, second << distance);
      words[i + distance] = select_bits(low_bits, first >> distance, second);
    }
  }
}

template <class C>
struct StreamToken {
  using Sixteen = Vector<float, 16>;
  using Stored = Vector<typename C::Input, 16>;
  using StoredWeights = Vector<typename C::Value, 16>;
  using Planes = Vector<u32, 8>[C::kDigits];  // a lane's B operands, a pair for each 128 inputs
  using Rotation = Hadamard<greater(C::kRotation, 1), 16>;
  static_assert(C::kWarpsK % Rotation::kWarps == 0);
  static constexpr bool kRotatesPairs = C::kRotation >= 512 && kSame<typename C::Value, BFloat16> &&
                                        (C::kNorm || kSame<typename C::Input, BFloat16>);
  // To the input's type, as a layer's own transform would. Generation is free of that.
  static constexpr bool kRoundsRotation = C::kRotation > 0 && !C::kNorm && !C::kEarly;
  // int8 needs the largest value first, so several passes compute their values twice.
  static constexpr bool kScansFirst = C::kInt8 && C::kPasses > 1;

  struct Shared {
    // The transform's scratch too, before the planes are written.
    alignas(16) u32 planes[C::kWarpsK][greater(C::kDigits, Rotation::kScratchFloats / 8)][8][32];
    float units[C::kWarpsK];  // what one step of the fixed point is worth
    // Aligned, or a wide load of one array takes in a neighbour's word while that is written.
    alignas(16) BlockNorm<C::kWarpsK> norm;
    alignas(16) u32 maxima[C::kWarpsK];
  };

  Shared& shared;
  const TokenOperands<C>& operands;
  const int warp, lane = threadIdx.x % 32;
  Stored stored = {};
  Words stored_signs = {};
  StoredWeights stored_weights = {};
  Signs<16> signs;
  Sixteen weights = {};  // of the norm, with the signs
  float squares = 0;
  Quantization quantization{1.f};

  // Only the first kWarpsK warps call the methods up to `write`.
  DEVICE int input(int pass) const { return 512 * (pass * C::kWarpsK + warp) + 16 * lane; }

  DEVICE void load_constants(int pass) {
    if (input(pass) >= C::kIn) return;
    if constexpr (C::kRotation > 0) stored_signs = at<Words>(operands.signs + input(pass));
    if constexpr (C::kNorm) stored_weights = at<StoredWeights>(operands.norm_weight + input(pass));
  }

  // Waits for the constants, and does all that needs no input.
  DEVICE void prepare() {
    signs = {};
    if constexpr (C::kRotation > 0) signs.load(reinterpret_cast<const Int8*>(&stored_signs));
    if constexpr (C::kNorm) {
      weights = to_floats(stored_weights);
#pragma unroll
      for (int i = 0; i < 16; i++) weights[i] += operands.norm_offset;
      if constexpr (C::kRotation > 0) signs.apply(weights);
#pragma unroll
      for (int i = 0; i < 16; i++) pin(weights[i]);
    }
  }

  DEVICE void load(int pass) {
    stored = {};
    if (input(pass) < C::kIn) stored = at<Stored>(operands.x + input(pass));
  }

  // Comes after `load` and `prepare` of pass 0, and leaves them loaded.
  DEVICE void scan() {
    float largest = 0;
#pragma unroll 1
    for (int pass = 0; pass < C::kPasses; pass++) {
      const int next = pass + 1 == C::kPasses ? 0 : pass + 1;
      largest = max_or_nan(largest, largest_of(transformed(next)));
      prepare();
    }
    find_quantization(largest);
  }

  // A lane's part of the product with what is loaded, after the norm but without its gain.
  DEVICE float unrotated_dot(Sixteen others) const {
    if constexpr (C::kNorm && C::kRotation > 0) signs.apply(others);  // the weights have them too
    float sums[2] = {};
#pragma unroll
    for (int i = 0; i < 16; i++)
      sums[i % 2] += to_float(stored[i]) * (C::kNorm ? weights[i] : 1.f) * others[i];
    return sums[0] + sums[1];
  }

  DEVICE void write(int pass) {
    Sixteen values = transformed(pass + 1);
    if constexpr (C::kInt8) {
      if constexpr (!kScansFirst) find_quantization(largest_of(values));
      // A layer's own input rounds twice, as it does in PyTorch. After a norm no bit need agree.
#pragma unroll
      for (int i = 0; i < 16 * !C::kNorm; i++) values[i] = __fmul_rn(values[i], quantization.a);
      write_planes(values, C::kNorm ? quantization.a : 1.f, quantization.inverse);
    } else {
      if (C::kNorm) shared.norm.share(squares);
      // The factor keeps the largest value from rounding up to the next power of two.
      const u32 largest = __reduce_max_sync(~0u, __float_as_uint(largest_of(values) * 1.001f));
      constexpr int kTop = 14;  // the largest value's leading bit
      const u32 exponent = greater(largest >> 23, kTop + 1);
      write_planes(values, __uint_as_float((254 + kTop - exponent) << 23),
                   __uint_as_float(exponent >= 255 ? 0x7FFFFFFF : (exponent - kTop) << 23));
    }
  }

  // Returns their unit. A barrier with the warp that wrote them comes first.
  DEVICE float read(Planes& planes) const {
    const int plane = lane / 4, warp_k = warp % C::kWarpsK;
#pragma unroll
    for (int i = 0; i < 2 * C::kDigits; i++)
      at<Words>(&planes[i / 2][i % 2 * 4]) =
          at<Words>(&shared.planes[warp_k][i / 2][plane][lane % 4 * 8 + (i + plane) % 2 * 4]);
    return C::kInt8 ? 1.f : shared.units[warp_k];  // whole numbers add up exactly
  }

  // These two come after a block barrier that follows the last pass.
  DEVICE float norm_gain() const { return C::kNorm ? shared.norm.gain(C::kIn, operands.eps) : 1.f; }
  DEVICE float gain() const { return C::kInt8 ? shared.units[0] : common_factor(); }

 private:
  DEVICE float common_factor() const {
    return kRoundsRotation ? 1.f : norm_gain() * Rotation::factor();
  }

  DEVICE Sixteen transformed(int next_pass) {
    auto sync = [&] { sync_threads<32 * Rotation::kWarps>(2 + warp / Rotation::kWarps); };
    Sixteen values = to_floats(stored);
    if constexpr (C::kNorm) {
#pragma unroll
      for (int i = 0; i < 16; i++) squares += values[i] * values[i], values[i] *= weights[i];
    }
    Vector<u32, 8> pairs;
    if constexpr (kRotatesPairs) {
#pragma unroll
      for (int i = 0; i < 8; i++) {
        if constexpr (C::kNorm) pairs[i] = round_pair<BFloat16>(values[2 * i], values[2 * i + 1]);
        else pairs[i] = signed_pair(at<u32>(&stored[2 * i]), stored_signs, i);
      }
    }
    if (C::kPasses > 1) load(next_pass), load_constants(next_pass);

    if constexpr (kRotatesPairs) {
      values = Rotation::of_pairs(pairs, shared.planes, sync);
    } else if constexpr (C::kRotation > 0) {
      if constexpr (!C::kNorm) signs.apply(values);
      Rotation::apply(values, shared.planes, sync);
    }
    if constexpr (kRoundsRotation) {
#pragma unroll
      for (int i = 0; i < 16; i++) values[i] *= Rotation::factor();
      round_floats<typename C::Input>(values);
    }
    return values;
  }

  DEVICE static float largest_of(const Sixteen& values) {
    float largest[4] = {};
#pragma unroll
    for (int i = 0; i < 16; i++) largest[i % 4] = max_or_nan(largest[i % 4], fabsf(values[i]));
    return max_or_nan(max_or_nan(largest[0], largest[1]), max_or_nan(largest[2], largest[3]));
  }

  DEVICE void find_quantization(float own_largest) {
    // The bits of floats order like their magnitudes, with NaN on top.
    u32 largest = __reduce_max_sync(~0u, __float_as_uint(own_largest));
    if (lane == 0) shared.maxima[warp] = largest;
    if (C::kNorm) shared.norm.share(squares);
    if constexpr (C::kWarpsK == 1) __syncwarp();
    else sync_threads<32 * C::kWarpsK>(1);
    largest = __reduce_max_sync(~0u, shared.maxima[lesser(lane, C::kWarpsK - 1)]);
    const float factor = common_factor();
    quantization =
        Quantization(max_or_nan(__uint_as_float(largest) * factor, Quantization::kFloor));
    quantization.a *= factor;
  }

  DEVICE void write_planes(const Sixteen& values, float to_fixed, float unit) {
    // Byte k of word 2j holds a digit of value 4k + j, and that of word 2j + 1 its negative's.
    u32 words[C::kDigits][8];
#pragma unroll
    for (int i = 0; i < 8; i++) {
      u32 fixed[4];
#pragma unroll
      for (int k = 0; k < 4; k++)
        fixed[k] = __float_as_uint(
            fmaf(values[4 * k + i / 2], i % 2 ? -to_fixed : to_fixed, Quantization::kRounder));
#pragma unroll
      for (int digit = 0; digit < C::kDigits; digit++) {
        words[digit][i] =
            __byte_perm(__byte_perm(fixed[0], fixed[1], 0x5140),
                        __byte_perm(fixed[2], fixed[3], 0x5140), digit ? 0x7632 : 0x5410);
      }
    }
#pragma unroll
    for (int digit = 0; digit < C::kDigits; digit++) {
      transpose_bits(words[digit]);
#pragma unroll
      for (int plane = 0; plane < 8; plane++)  // odd planes swap halves, to use the other banks
        shared.planes[warp][digit][plane][(lane % 4 * 8 + lane / 4) ^ plane % 2 * 4] =
            words[digit][plane];
    }
    if (lane == 0) shared.units[warp] = unit;
  }
};
