// One warp of the decode kernel: kTiles x 16 features times kTokens tokens, a slab of 256 inputs at
// a time. Codes go straight from global memory to registers; tokens come from shared memory.
#pragma once
#include "codes.cuh"
#include "memory.cuh"

// Tokens as shared memory holds them.
using Staged = Choose<kInt8, Int8, Value>::Type;
// A float32 value is the exact sum of three bfloat16 terms.
constexpr int kTerms = kSame<Staged, float> ? 3 : 1;
using Operand = Choose<kTerms == 3, BFloat16, Staged>::Type;
using Sum = Choose<kInt8, int, float>::Type;

// Scales take one of three roads. A single one waits for the end (kScaleLast). Or they are folded
// into 16-bit weights, which sums the bases before the tensor cores see them; float16 has the range
// for that only if the scales are float16 too. Or they multiply the sums of each 64 inputs.
constexpr bool kFold =
    !kScaleLast && (kSame<Staged, BFloat16> || kSame<Staged, Half> && kSame<Scale, Half>);
constexpr bool kScaleSums = !kScaleLast && !kFold;
// Tensor cores truncate as they add, which float32 results would show, and int32 sums can overflow.
constexpr bool kSumInPlace = !kScaleSums && kTerms == 1 && !(kInt8 && kIn >= 1 << 18);

// One instruction mixes a word from each lane of a quad. A lane takes four neighbouring words of
// the slab, unless those that are mixed must share a group.
constexpr bool kInterleave = kScaleSums && kGroups > 1 && kGroup % kSlabK;
DEVICE int first_input(int member, int word) {
  return kInterleave ? 64 * word + 16 * member : 64 * member + 16 * word;
}

constexpr int kTokenTiles = ceil_div(kTokens, 8);

// Sixteen bytes after every 64 inputs, and the pitch, keep the lanes in different banks.
DEVICE constexpr int staged_offset(int input) { return input * sizeof(Staged) + input / 64 * 16; }
DEVICE constexpr int staged_pitch(int inputs) {
  return round_up(staged_offset(inputs) - 64, 128) + 64;
}

// Sixteen inputs of one token, as B operands.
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
          terms[term][i] =
              __byte_perm(__float_as_uint(rest[2 * i]), __float_as_uint(rest[2 * i + 1]), 0x7632);
#pragma unroll
        for (int i = 0; i < 16; i++)
          rest[i] -= __uint_as_float(__float_as_uint(rest[i]) & 0xFFFF0000);
      }
    }
  }
};

// A lane's weights of one slab. Row r is feature 8r + quad of the warp's.
constexpr int kRows = 2 * kTiles;
struct SlabWeights {
  CodePiece codes[kBases][kRows];
  Scale scales[kBases][kRows];  // of the 64 inputs from 64 * member on
};

// Fetches one slab ahead. Where nothing is loaded the old values stay: they meet zeros, or their
// results are dropped.
struct WeightStream {
  const Weight& weight;
  const int member = threadIdx.x % 4;
  int feature, k;
  const u8* codes;
  SlabWeights fetched = {};

  DEVICE WeightStream(const Weight& weight, int first_feature, int first_k)
      : weight(weight), feature(first_feature + threadIdx.x % 32 / 4), k(first_k) {
    codes = weight.codes + u64(feature) * kRowBytes + (k + first_input(member, 0)) / 4;
    pin(codes);
  }

  DEVICE void fetch(int k_end) {
    const u32 input = k + first_input(member, 0);
    const int features = input < k_end ? weight.features - feature : 0;
#pragma unroll
    for (int base = 0; base < kBases; base++) {
      const u64 plane = u64(base) * weight.features;
      const u32 group = lesser(u32(k + 64 * member) / kGroup, kGroups - 1);
      const Scale* scales =
          weight.scales + (kMatrixScale ? base : (plane + feature) * kGroups + group);
#pragma unroll
      for (int row = 0; row < kRows; row++) {
        if (8 * row >= features) continue;
        const u8* from = codes + plane * kRowBytes + 8 * row * kRowBytes;
        if constexpr (kInterleave) {
#pragma unroll
          for (int word = 0; word < 4; word++)
            fetched.codes[base][row].loaded[word] =
                load_piece<kRowBytes, 1>(from + 16 * word, kRowBytes - input / 4 - 16 * word)[0];
        } else {
          fetched.codes[base][row].load(weight, from);
        }
        if constexpr (!kScaleLast)
          fetched.scales[base][row] = scales[kMatrixScale ? 0 : 8 * row * kGroups];
      }
    }
    k += kWarpsK * kSlabK;
    codes += kWarpsK * kSlabK / 4;
  }
};

struct WarpProduct {
  using Total = Choose<kSumInPlace, Sum, float>::Type;
  Total totals[kTiles][kTokenTiles][4] = {};
  Words codes[kBases][kRows];
  u32 scales[kBases][kRows];  // a 16-bit pair with kFold, else a float

  DEVICE void take(const SlabWeights& slab) {
#pragma unroll
    for (int i = 0; i < kBases * kRows; i++) {
      const int base = i / kRows, row = i % kRows;
#pragma unroll
      for (int word = 0; word < 4; word++)
        codes[base][row][word] = recode(slab.codes[base][row].words()[word]);
      const float scale = to_float(slab.scales[base][row]);
      scales[base][row] = kFold ? round_pair<Operand>(scale, scale) : __float_as_uint(scale);
    }
  }

  // `slab` points to the slab's first input of the first token.
  DEVICE void multiply(const u8* slab, int pitch) {
    const int quad = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
#pragma unroll
    for (int word = 0; word < 4; word++) {
      TokenFragment tokens[kTokenTiles];
#pragma unroll
      for (int i = 0; i < kTokenTiles; i++)
        tokens[i].load(slab + (8 * i + quad % kTokens) * pitch +
                       staged_offset(first_input(member, 0)) + staged_offset(first_input(0, word)));
#pragma unroll
      for (int tile = 0; tile < kTiles; tile++) {
        if constexpr (kSumInPlace) {
          accumulate(totals[tile], tile, 0, word, tokens);
        } else {
#pragma unroll
          for (int base = 0; base < kBases; base++) add_scaled(tile, base, word, tokens);
        }
      }
    }
  }

 private:
  DEVICE u32 operand(int base, int row, int word, int index) const {
    if constexpr (kInt8) return pick_bytes(codes[base][row][word], index);
    auto trits = [&](int of_base) {
      return pick_pair(spread(codes[of_base][row][word], index / 4), index % 4);
    };
    if constexpr (!kFold) return trits(base);
    u32 sum = 0;
#pragma unroll
    for (int each = 0; each < kBases; each++)
      sum = fma_pair<Operand>(trits(each), scales[each][row], sum);
    return sum;
  }

  template <class T>
  DEVICE void accumulate(T (&sums)[kTokenTiles][4], int tile, int base, int word,
                         const TokenFragment (&tokens)[kTokenTiles]) const {
#pragma unroll
    for (int term = kTerms - 1; term >= 0; term--)
#pragma unroll
      for (int j = 0; j < TokenFragment::kWords; j += 2) {
        Words a;
#pragma unroll
        for (int i = 0; i < 4; i++) a[i] = operand(base, 2 * tile + i % 2, word, j + i / 2);
#pragma unroll
        for (int i = 0; i < kTokenTiles; i++)
          mma<Operand>(sums[i], a, tokens[i].terms[term][j], tokens[i].terms[term][j + 1]);
      }
  }

  DEVICE void add_scaled(int tile, int base, int word, const TokenFragment (&tokens)[kTokenTiles]) {
    Sum sums[kTokenTiles][4] = {};
    accumulate(sums, tile, base, word, tokens);
#pragma unroll
    for (int half = 0; half < 2; half++) {
      float scale = kScaleLast ? 1.f : __uint_as_float(scales[base][2 * tile + half]);
      // The lane that loaded first is sure to have loaded at all.
      if constexpr (!kScaleLast)
        scale = __shfl_sync(~0u, scale, threadIdx.x % 32 / 4 * 4 + (kInterleave ? word : 0));
#pragma unroll
      for (int i = 0; i < 2 * kTokenTiles; i++)
        totals[tile][i / 2][2 * half + i % 2] += scale * float(sums[i / 2][2 * half + i % 2]);
    }
  }
};
