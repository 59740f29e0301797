// One warp of the small GEMM: kTiles x 16 features times kTokens tokens, a K tile of 256 inputs at
// a time. Codes go straight from global memory to registers; tokens come from shared memory.
#pragma once
#include "common/codes.cuh"
#include "gemm/small_tokens.cuh"

using Sum = Choose<kInt8, int, float>::Type;

// Scales take one of three roads. A single one waits for the end (kScaleLast). Or they are folded
// into 16-bit weights, which sums the bases before the tensor cores see them; float16 has the range
// for that only if the scales are float16 too. Or they multiply the sums of each 64 inputs.
constexpr bool kFold =
    !kScaleLast && (kSame<Incoming, BFloat16> || kSame<Incoming, Half> && kSame<Scale, Half>);
constexpr bool kScaleSums = !kScaleLast && !kFold;
// Tensor cores truncate as they add, which float32 results would show, and int32 sums can overflow.
constexpr bool kSumInPlace = !kScaleSums && kTerms == 1 && !(kInt8 && kIn >= 1 << 18);

// One instruction mixes a word from each lane of a quad. A lane takes four neighbouring words of
// the K tile, unless those that are mixed must share a group.
constexpr bool kInterleave = kScaleSums && kGroups > 1 && kGroup % kTileK;
DEVICE int first_input(int member, int word) {
  return kInterleave ? 64 * word + 16 * member : 64 * member + 16 * word;
}

constexpr int kTokenTiles = ceil_div(kTokens, 8);

// A lane's weights of one K tile. Row r is feature 8r + quad of the warp's.
constexpr int kRows = 2 * kTiles;
struct KTileWeights {
  CodePiece codes[kBases][kRows];
  Scale scales[kBases][kRows];  // of the 64 inputs from 64 * member on
};

// Fetches one K tile ahead. Where nothing is loaded the old values stay: they meet zeros, or their
// results are dropped.
struct WeightStream {
  const Weight& weight;
  int features_left;
  u32 k;  // this lane's first input
  const u8* codes[kBases];
  const Scale* scales[kBases];
  KTileWeights fetched = {};

  DEVICE WeightStream(const Weight& weight, int first_feature, int first_k) : weight(weight) {
    const int feature = first_feature + threadIdx.x % 32 / 4;
    features_left = weight.features - feature;
    k = first_k + first_input(threadIdx.x % 4, 0);
#pragma unroll
    for (int base = 0; base < kBases; base++) {
      const u64 row = u64(base) * weight.features + feature;
      codes[base] = weight.codes + row * kRowBytes + k / 4;
      scales[base] = weight.scales + (kMatrixScale ? base : row * kGroups);
      pin(codes[base]);
      if constexpr (!kScaleLast) pin(scales[base]);
    }
  }

  // Sends the codes that the next fetch will load to the L2 cache.
  DEVICE void prefetch(int k_end) const {
    each_row(k_end, [](int, int, const u8* row_codes, const Scale*) { prefetch_line(row_codes); });
  }

  DEVICE void fetch(int k_end) {
    each_row(k_end, [&](int base, int row, const u8* row_codes, const Scale* scale) {
      CodePiece& piece = fetched.codes[base][row];
      if constexpr (kInterleave) {
#pragma unroll
        for (int word = 0; word < 4; word++)
          piece.loaded[word] =
              load_piece<kRowBytes, 1>(row_codes + 16 * word, kRowBytes - k / 4 - 16 * word)[0];
      } else {
        piece.load<(kWarpsK > 1)>(weight, row_codes);
      }
      if constexpr (!kScaleLast) fetched.scales[base][row] = *scale;
    });
#pragma unroll
    for (int base = 0; base < kBases; base++) codes[base] += kWarpsK * kTileK / 4;
    k += kWarpsK * kTileK;
  }

 private:
  template <class Visit>
  DEVICE void each_row(int k_end, Visit visit) const {
    const int features = k < k_end ? features_left : 0;
    const u32 group = kGroups == 1  ? 0
                      : kInterleave ? lesser((k + threadIdx.x % 4 * 48) / kGroup, kGroups - 1)
                                    : k / kGroup;
#pragma unroll
    for (int base = 0; base < kBases; base++)
#pragma unroll
      for (int row = 0; row < kRows; row++)
        if (8 * row < features)
          visit(base, row, codes[base] + 8 * row * kRowBytes,
                scales[base] + group + (kMatrixScale ? 0 : 8 * row * kGroups));
  }
};

struct WarpProduct {
  using Fragments = Fragment[kTerms][kTokenTiles];
  using Total = Choose<kSumInPlace, Sum, float>::Type;
  Total totals[kTiles][kTokenTiles][4] = {};
  Words codes[kBases][kRows];
  u32 scales[kBases][kRows];  // a 16-bit pair with kFold, else a float

  // The pins free the K tile's registers for the next fetch, which otherwise costs two copies of each.
  DEVICE void take(const KTileWeights& k_tile) {
#pragma unroll
    for (int i = 0; i < kBases * kRows; i++) {
      const int base = i / kRows, row = i % kRows;
#pragma unroll
      for (int word = 0; word < 4; word++) {
        codes[base][row][word] = recode(k_tile.codes[base][row].words()[word]);
        pin(codes[base][row][word]);
      }
      const float scale = to_float(k_tile.scales[base][row]);
      scales[base][row] = kFold ? round_pair<Operand>(scale, scale) : __float_as_uint(scale);
      if constexpr (!kScaleLast) pin(scales[base][row]);
    }
  }

  // `inputs` points to this lane's first input of its quad's first token.
  DEVICE void multiply(const u8* inputs, int pitch) {
#pragma unroll
    for (int word = 0; word < 4; word++) {
      Fragments tokens;
#pragma unroll
      for (int term = 0; term < kTerms; term++)
#pragma unroll
        for (int i = 0; i < kTokenTiles; i++)
          tokens[term][i] = at<Fragment>(inputs + (term * kTokens + 8 * i) * pitch +
                                         staged_offset(first_input(0, word)));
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
    auto trits = [&](int of_base) { return pick_halves(codes[of_base][row][word], index); };
    if constexpr (!kFold) return trits(base);
    u32 sum = 0;
#pragma unroll
    for (int each = 0; each < kBases; each++)
      sum = fma_pair<Operand>(trits(each), scales[each][row], sum);
    return sum;
  }

  template <class T>
  DEVICE void accumulate(T (&sums)[kTokenTiles][4], int tile, int base, int word,
                         const Fragments& tokens) const {
#pragma unroll
    for (int term = kTerms - 1; term >= 0; term--)
#pragma unroll
      for (int j = 0; j < kFragmentWords; j += 2) {
        Words a;
#pragma unroll
        for (int i = 0; i < 4; i++) a[i] = operand(base, 2 * tile + i % 2, word, j + i / 2);
#pragma unroll
        for (int i = 0; i < kTokenTiles; i++)
          mma<Operand>(sums[i], a, tokens[term][i][j], tokens[term][i][j + 1]);
      }
  }

  DEVICE void add_scaled(int tile, int base, int word, const Fragments& tokens) {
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
