// One warp of the small GEMM: kTiles x 16 features times kTokens tokens, a K tile of 256 inputs at
// a time. Codes go straight from global memory to registers; tokens come from shared memory.
#pragma once
#include "common/codes.cuh"
#include "gemm/small_tokens.cuh"

// The first input of the K tile that faces a word of a lane's codes.
template <class C>
DEVICE int first_input(int member, int word) {
  return (word / C::kRun * 4 + member) * 16 * C::kRun + word % C::kRun * 16;
}

// A lane's weights of one K tile. Row r is feature 8r + quad of the warp's.
template <class C>
struct LaneWeights {
  CodePiece<C> codes[C::kBases][C::kRows];
  typename C::Scale scales[C::kBases][C::kRows];  // of the 64 inputs from 64 * member on
};

// Fetches one K tile ahead. Where nothing is loaded the old values stay: they meet zeros, or their
// results are dropped.
template <class C>
struct WeightStream {
  const Weight<C>& weight;
  int features_left;
  u32 k;  // this lane's first input
  const u8* codes[C::kBases];
  const typename C::Scale* scales[C::kBases];
  LaneWeights<C> fetched = {};

  DEVICE WeightStream(const Weight<C>& weight, int first_feature, int first_k) : weight(weight) {
    const int feature = first_feature + threadIdx.x % 32 / 4;
    features_left = weight.features - feature;
    k = first_k + first_input<C>(threadIdx.x % 4, 0);
#pragma unroll
    for (int base = 0; base < C::kBases; base++) {
      const u64 row = u64(base) * weight.features + feature;
      codes[base] = weight.codes + row * C::kRowBytes + k / 4;
      scales[base] = weight.scales + (C::kMatrixScale ? base : row * C::kGroups);
      pin(codes[base]);
      if constexpr (!C::kScaleLast) pin(scales[base]);
    }
  }

  // Sends the codes that the next fetch will load to the L2 cache.
  DEVICE void prefetch(int k_end) const {
    each_row(k_end, [](int, int, const u8* row_codes, const typename C::Scale*) {
      prefetch_line(row_codes);
    });
  }

  DEVICE void fetch(int k_end) {
    each_row(k_end, [&](int base, int row, const u8* row_codes, const typename C::Scale* scale) {
      CodePiece<C>& piece = fetched.codes[base][row];
      if constexpr (C::kRun == 2) {
#pragma unroll
        for (int run = 0; run < 2; run++)
          if (run == 0 || C::kIn % kTileK == 0 || k + 128 < C::kIn)
            at<Vector<u32, 2>>(&piece.loaded[2 * run]) = load_pair_streaming(row_codes + 32 * run);
      } else if constexpr (C::kRun == 1) {
#pragma unroll
        for (int word = 0; word < 4; word++)
          piece.loaded[word] = load_piece<C::kRowBytes, 1>(row_codes + 16 * word,
                                                           C::kRowBytes - k / 4 - 16 * word)[0];
      } else {
        piece.template load<(C::kWarpsK > 1)>(weight, row_codes);
      }
      if constexpr (!C::kScaleLast) fetched.scales[base][row] = *scale;
    });
#pragma unroll
    for (int base = 0; base < C::kBases; base++) codes[base] += C::kWarpsK * kTileK / 4;
    k += C::kWarpsK * kTileK;
  }

 private:
  template <class Visit>
  DEVICE void each_row(int k_end, Visit visit) const {
    const int features = k < k_end ? features_left : 0;
    const u32 group =
        C::kGroups == 1 ? 0
        : C::kRun < 4
            ? lesser((k + threadIdx.x % 4 * (64 - 16 * C::kRun)) / C::kGroup, C::kGroups - 1)
            : k / C::kGroup;
#pragma unroll
    for (int base = 0; base < C::kBases; base++)
#pragma unroll
      for (int row = 0; row < C::kRows; row++)
        if (8 * row < features)
          visit(base, row, codes[base] + 8 * row * C::kRowBytes,
                scales[base] + group + (C::kMatrixScale ? 0 : 8 * row * C::kGroups));
  }
};

template <class C>
struct WarpProduct {
  using Fragments = typename C::Fragment[C::kTerms][C::kTokenTiles];
  using Total = Choose<C::kSumInPlace, typename C::Sum, float>;
  Total totals[C::kTiles][C::kTokenTiles][4] = {};
  Words codes[C::kBases][C::kRows];
  u32 scales[C::kBases][C::kRows];  // a 16-bit pair with kFold, else a float

  // The pins free the K tile's registers for the next fetch, which saves two copies of each.
  DEVICE void take(const LaneWeights<C>& k_tile) {
#pragma unroll
    for (int i = 0; i < C::kBases * C::kRows; i++) {
      const int base = i / C::kRows, row = i % C::kRows;
#pragma unroll
      for (int word = 0; word < 4; word++) {
        codes[base][row][word] = recode(k_tile.codes[base][row].words()[word]);
        pin(codes[base][row][word]);
      }
      const float scale = to_float(k_tile.scales[base][row]);
      scales[base][row] =
          C::kFold ? round_pair<typename C::Operand>(scale, scale) : __float_as_uint(scale);
      if constexpr (!C::kScaleLast) pin(scales[base][row]);
    }
  }

  // `inputs` points to this lane's first input of its quad's first token.
  DEVICE void multiply(const u8* inputs, int pitch) {
    typename C::Sum sums[C::kTiles][C::kTokenTiles][4];
#pragma unroll
    for (int word = 0; word < 4; word++) {
      Fragments tokens;
#pragma unroll
      for (int term = 0; term < C::kTerms; term++)
#pragma unroll
        for (int i = 0; i < C::kTokenTiles; i++)
          tokens[term][i] =
              at<typename C::Fragment>(inputs + (term * C::kTokens + 8 * i) * pitch +
                                       staged_offset<typename C::Operand>(first_input<C>(0, word)));
#pragma unroll
      for (int tile = 0; tile < C::kTiles; tile++) {
        if constexpr (C::kSumInPlace) {
          accumulate(totals[tile], tile, 0, word, tokens);
        } else {
#pragma unroll
          for (int base = 0; base < C::kBases; base++)
            add_scaled(sums[tile], tile, base, word, tokens);
        }
      }
    }
  }

 private:
  DEVICE u32 operand(int base, int row, int word, int index) const {
    if constexpr (C::kInt8) return pick_bytes(codes[base][row][word], index);
    auto trits = [&](int of_base) { return pick_halves(codes[of_base][row][word], index); };
    if constexpr (!C::kFold) return trits(base);
    u32 sum = 0;
#pragma unroll
    for (int each = 0; each < C::kBases; each++)
      sum = fma_pair<typename C::Operand>(trits(each), scales[each][row], sum);
    return sum;
  }

  template <class T>
  DEVICE void accumulate(T (&sums)[C::kTokenTiles][4], int tile, int base, int word,
                         const Fragments& tokens) const {
#pragma unroll
    for (int term = C::kTerms - 1; term >= 0; term--)
#pragma unroll
      for (int j = 0; j < C::kFragmentWords; j += 2) {
        Words a;
#pragma unroll
        for (int i = 0; i < 4; i++) a[i] = operand(base, 2 * tile + i % 2, word, j + i / 2);
#pragma unroll
        for (int i = 0; i < C::kTokenTiles; i++)
          mma<typename C::Operand>(sums[i], a, tokens[term][i][j], tokens[term][i][j + 1]);
      }
  }

  DEVICE void add_scaled(typename C::Sum (&sums)[C::kTokenTiles][4], int tile, int base, int word,
                         const Fragments& tokens) {
#pragma unroll
    for (int i = 0; i < 4 * C::kTokenTiles; i++)
      if (word % C::kSumWords == 0) sums[i / 4][i % 4] = 0;
    accumulate(sums, tile, base, word, tokens);
    if ((word + 1) % C::kSumWords) return;
#pragma unroll
    for (int half = 0; half < 2; half++) {
      float scale = C::kScaleLast ? 1.f : __uint_as_float(scales[base][2 * tile + half]);
      // The lane that loaded first is sure to have loaded at all.
      if constexpr (!C::kScaleLast)
        scale = __shfl_sync(~0u, scale, threadIdx.x % 32 / 4 * 4 + word / C::kRun * C::kRun);
#pragma unroll
      for (int i = 0; i < 2 * C::kTokenTiles; i++)
        totals[tile][i / 2][2 * half + i % 2] += scale * float(sums[i / 2][2 * half + i % 2]);
    }
  }
};
