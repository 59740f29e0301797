// The arithmetic of the decode kernel: one warp's kTiles x 16 features times kTokens tokens.
// Scales are applied to float32 sums, so the weights are never rounded.
#pragma once
#include "codes.cuh"
#include "decode_stage.cuh"

// A float32 value is the exact sum of three bfloat16 terms.
constexpr int kTerms = kSame<Staged, float> ? 3 : 1;
using Operand = Choose<kTerms == 3, BFloat16, Staged>::Type;
using Sum = Choose<kInt8, int, float>::Type;

constexpr int kTokenTiles = ceil_div(kTokens, 8);
// Tensor cores truncate as they add, which float32 results would show, and int32 sums can overflow.
constexpr bool kSumInPlace = kScaleLast && kTerms == 1 && !(kInt8 && kIn >= 1 << 18);
// Slices of 64 inputs that go through the tensor cores between two applications of a scale.
constexpr int kSpan = kGroups == 1 ? kRun : gcd(kGroup / 64, kRun);

// A lane's sixteen inputs of one token, as B operands.
struct TokenFragment {
  static constexpr int kWords = kInt8 ? 4 : 8;
  Vector<u32, kWords> terms[kTerms];

  DEVICE void load(const u8* shared) {
    if constexpr (kTerms == 1) {
      terms[0] = at<Vector<u32, kWords>>(shared);
    } else {
      Vector<float, 16> rest = at<Vector<float, 16>>(shared);
#pragma unroll
      for (int term = 0; term < kTerms; term++) {
#pragma unroll
        for (int i = 0; i < kWords; i++)
          terms[term][i] = __byte_perm(__float_as_uint(rest[2 * i]), __float_as_uint(rest[2 * i + 1]), 0x7632);
#pragma unroll
        for (int i = 0; i < 16; i++) rest[i] -= __uint_as_float(__float_as_uint(rest[i]) & 0xFFFF0000);
      }
    }
  }
};

// The A operand for step `index` through a lane's sixteen inputs of features quad and quad + 8.
DEVICE Words weight_fragment(u32 upper, u32 lower, int index) {
  auto pick = [](u32 recoded, int word) {
    return kInt8 ? pick_bytes(recoded, word) : pick_pair(spread(recoded, word / 4), word % 4);
  };
  return {pick(upper, 2 * index), pick(lower, 2 * index), pick(upper, 2 * index + 1), pick(lower, 2 * index + 1)};
}

struct WarpProduct {
  using Total = Choose<kSumInPlace, Sum, float>::Type;
  Total totals[kTiles][kTokenTiles][4] = {};

  const int lane = threadIdx.x % 32, quad = lane / 4, member = lane % 4;
  const int part = threadIdx.x / 32 % kWarpsK;
  const int first_feature = threadIdx.x / 32 / kWarpsK * kTiles * 16;

  // `tokens` points to the stage's first input of the block's first token.
  DEVICE void add_stage(const Stage& stage, const u8* tokens, int pitch, const Weight& weight, const Share& share) {
    if (stage.k + part * kRunK >= share.k_end) return;
#pragma unroll
    for (int span = 0; span < kRun; span += kSpan) {
      const int offset = part * kRunK + span * 64;
      TokenFragment fragments[kSpan][kTokenTiles];
#pragma unroll
      for (int slice = 0; slice < kSpan; slice++)
#pragma unroll
        for (int i = 0; i < kTokenTiles; i++)
          fragments[slice][i].load(tokens + (8 * i + quad) % kTokens * pitch +
                                   (offset + 64 * slice + 16 * member) * sizeof(Staged));
#pragma unroll
      for (int tile = 0; tile < kTiles; tile++)
#pragma unroll
        for (int base = 0; base < kBases; base++) {
          const int feature = first_feature + 16 * tile;
          const u8* codes = stage.codes(base, feature + lane % 16) + offset / 4;
          if constexpr (kSumInPlace) {
            multiply(totals[tile], codes, fragments);
          } else {
            Sum sums[kTokenTiles][4] = {};
            multiply(sums, codes, fragments);
#pragma unroll
            for (int half = 0; half < 2; half++) {
              const float scale =
                  kScaleLast ? 1.f : stage.scale(weight, share, base, feature + quad + 8 * half, offset);
#pragma unroll
              for (int i = 0; i < 2 * kTokenTiles; i++)
                totals[tile][i / 2][2 * half + i % 2] += scale * float(sums[i / 2][2 * half + i % 2]);
            }
          }
        }
    }
  }

  // Cells are numbered by tile of features, then by tile of tokens.
  template <class Partials> DEVICE void hand_in(Partials& partials) const {
#pragma unroll
    for (int i = 0; i < kTiles * kTokenTiles; i++) {
      const Total(&sums)[4] = totals[i / kTokenTiles][i % kTokenTiles];
      partials.put(part, first_feature / 16 * kTokenTiles + i, 0,
                   {float(sums[0]), float(sums[1]), float(sums[2]), float(sums[3])});
    }
  }

 private:
  // ldmatrix hands each lane one word of a slice, so every instruction stays inside one group.
  template <class T>
  DEVICE void multiply(T (&sums)[kTokenTiles][4], const u8* codes,
                       const TokenFragment (&fragments)[kSpan][kTokenTiles]) const {
#pragma unroll
    for (int slice = 0; slice < kSpan; slice++) {
      const Vector<u32, 2> words = load_two_matrices(codes + 16 * slice);
      const u32 upper = recode(words[0]), lower = recode(words[1]);
#pragma unroll
      for (int term = kTerms - 1; term >= 0; term--)
#pragma unroll
        for (int step = 0; step < TokenFragment::kWords / 2; step++)
#pragma unroll
          for (int i = 0; i < kTokenTiles; i++) {
            const auto& b = fragments[slice][i].terms[term];
            mma<Operand>(sums[i], weight_fragment(upper, lower, step), b[2 * step], b[2 * step + 1]);
          }
    }
  }
};
