// The product of up to 16 tokens with a tall int8 matrix, such as a head.
//
// A block keeps its tokens in shared memory, and each warp takes whole N tiles in turn. Weights go
// from memory to registers, and are scaled and rounded to the tokens' type as a dense layer's are.
#pragma once
#include "common/epilogue.cuh"
#include "decoder/math.cuh"

// Sixteen int8 weights times their scale, as eight pairs.
template <class Value>
DEVICE Vector<u32, 8> dequantize_int8(const Words& codes, float scale) {
  // With the code plus 128 in its mantissa, the float 2^15 becomes 2^15 + 128 + code.
  const float offset = -32896.f * scale;
  Vector<u32, 8> pairs;
#pragma unroll
  for (int i = 0; i < 8; i++) {
    auto weight = [&](int byte) {
      const u32 bits = __byte_perm(codes[i / 2] ^ 0x80808080, 0x47000000, 0x7404 | byte << 4);
      return fmaf(__uint_as_float(bits), scale, offset);
    };
    pairs[i] = round_pair<Value>(weight(i % 2 * 2), weight(i % 2 * 2 + 1));
  }
  return pairs;
}

template <class C>
struct Int8Gemv {
  using Value = typename C::Value;
  static constexpr int kThreads = 32 * C::kWarps, kTokenTiles = ceil_div(C::kTokens, 8);
  static constexpr int kAtOnce = 4;  // steps of 64 inputs whose loads are in flight together
  static_assert(C::kIn % 64 == 0 && sizeof(Value) == 2);

  struct Shared {
    alignas(16) Value tokens[C::kTokens][C::kIn + 8];  // 8 spread the banks
  };

  Shared& shared;
  const Weight<C>& weight;
  const int quad = threadIdx.x % 32 / 4, member = threadIdx.x % 4;

  // Missing tokens repeat the last. A block barrier must follow.
  DEVICE void load_tokens(const Value* x, int tokens) {
#pragma unroll 4
    for (int index = threadIdx.x; index < C::kTokens * C::kIn / 8; index += kThreads) {
      const int token = index / (C::kIn / 8), k = index % (C::kIn / 8) * 8;
      at<Words>(&shared.tokens[token][k]) = at<Words>(x + lesser(token, tokens - 1) * C::kIn + k);
    }
  }

  // The token of a lane's sum number `index`.
  DEVICE int token_of(int index) const { return index / 4 * 8 + 2 * member + index % 2; }

  // Calls finish(index, feature, sum) for each sum of share number `share` of the features.
  template <class Finish>
  DEVICE void run(int share, int shares, Finish finish) const {
    const int first_tile = threadIdx.x / 32 * shares + share;
    for (int first = 16 * first_tile; first < weight.features; first += 16 * C::kWarps * shares) {
      float sums[4 * kTokenTiles] = {};
#pragma unroll 1
      for (int k = 0; k + 64 * kAtOnce <= C::kIn; k += 64 * kAtOnce)
        multiply<kAtOnce>(sums, first, k);
      if constexpr (constexpr int kRest = C::kIn / 64 % kAtOnce; kRest > 0)
        multiply<kRest>(sums, first, C::kIn - 64 * kRest);
#pragma unroll
      for (int index = 0; index < 4 * kTokenTiles; index++) {
        const int feature = first + quad + index / 2 % 2 * 8;
        if (feature < weight.features) finish(index, feature, sums[index]);
      }
    }
  }

 private:
  template <int kSteps>
  DEVICE void multiply(float* sums, int first_feature, int first_k) const {
    const int k = first_k + 16 * member;
    Words codes[kSteps][2];
    Half scales[kSteps][2];
#pragma unroll
    for (int i = 0; i < 2 * kSteps; i++) {
      const u64 row = weight.row(0, first_feature + quad + i % 2 * 8);
      codes[i / 2][i % 2] = load_streaming<true>(weight.codes + row * C::kIn + k + i / 2 * 64);
      scales[i / 2][i % 2] = (weight.scales + row * C::kGroups + k / 32)[i / 2 * 2];
    }
#pragma unroll
    for (int step = 0; step < kSteps; step++) {
      const auto upper = dequantize_int8<Value>(codes[step][0], to_float(scales[step][0]));
      const auto lower = dequantize_int8<Value>(codes[step][1], to_float(scales[step][1]));
#pragma unroll
      for (int tile = 0; tile < kTokenTiles; tile++) {
        const auto x =
            at<Vector<u32, 8>>(&shared.tokens[(8 * tile + quad) % C::kTokens][k + 64 * step]);
#pragma unroll
        for (int i = 0; i < 8; i += 2)
          mma<Value>(sums + 4 * tile, {upper[i], lower[i], upper[i + 1], lower[i + 1]}, x[i],
                     x[i + 1]);
      }
    }
  }
};
