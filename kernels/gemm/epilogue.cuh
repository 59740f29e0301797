// Turns one warp's sums for a tile into outputs.
#pragma once
#include "common/codes.cuh"
#include "common/epilogue.cuh"
#include "common/split_k.cuh"
#include "gemm/tiles.cuh"

// A lane's sums for eight tokens, of which it holds two.
template <class C>
struct Cell {
  Floats tiles[C::kTiles];

  Cell() = default;
  DEVICE Cell(const typename C::Accumulators& sums, int eight) {
#pragma unroll
    for (int tile = 0; tile < C::kTiles; tile++) {
      const typename C::Sum* four = &sums[tile][4 * eight];
      tiles[tile] = {float(four[0]), float(four[1]), float(four[2]), float(four[3])};
    }
  }
};

// What one warp needs to know about the tokens of a tile.
template <class C>
struct alignas(16) TokenTerms {
  float activation_scales[C::kInt8 ? C::kTokens : 4];
  int out_rows[C::kExpertFeatures ? C::kTokens : 4];
};

template <class C>
struct Epilogue {
  const Operands<C>& operands;
  TokenTerms<C>& token_terms;
  const Tile tile;
  const int warp;  // among those that share the tile's features
  const int member = threadIdx.x % 4;
  const int lane_feature = (8 * warp + threadIdx.x % 32 / 4) * C::kLaneFeatures;
  StoredTerms<C> stored = {};
  FeatureTerms terms[C::kLaneFeatures];

  DEVICE Epilogue(const Operands<C>& operands, TokenTerms<C>& token_terms, Tile tile, int warp)
      : operands(operands), token_terms(token_terms), tile(tile), warp(warp) {}

  // The accumulators fill the registers, so each lane of a quad holds the terms of one feature.
  DEVICE void start_loading(const int* out_rows) {
    __syncwarp();
    stored.load(operands.weight, tile.first_feature + lane_feature + member % C::kLaneFeatures);
    if constexpr (C::kInt8)
      copy_for_tokens(token_terms.activation_scales, operands.activation_scales);
    if constexpr (C::kExpertFeatures > 0) copy_for_tokens(token_terms.out_rows, out_rows);
    if constexpr (kCopies) commit_copies();
  }

  DEVICE void finish_loading() {
    if constexpr (kCopies) wait_for_copies<0>();
    __syncwarp();
    const FeatureTerms mine = stored.times(kCodeUnit<typename C::Operand>);
#pragma unroll
    for (int row = 0; row < C::kLaneFeatures; row++) {
      const int holder = threadIdx.x % 32 - member + row;
      terms[row] = {__shfl_sync(~0u, mine.factor, holder), __shfl_sync(~0u, mine.bias, holder)};
    }
  }

  DEVICE void write(const typename C::Accumulators& sums) const {
    const bool inside = !C::kExpertFeatures && tile.first_column + C::kFeatures <= width() &&
                        tile.first_token + C::kTokens <= operands.tokens;
    if (C::kWholeStores && inside) store_all<true>(sums);
    else store_all<false>(sums);
  }

  // The sums are this block's part number `part`, of kParts in each of the kSplitK blocks.
  template <int kParts, int kCells>
  DEVICE void write(const typename C::Accumulators& sums,
                    PartialSums<C::kSplitK, kParts, kCells, C::kTiles>& partials, int part) const {
    if constexpr (C::kSplitK * kParts == 1) return write(sums);
    const u32 first_cell = warp * C::kEights;
    partials.await_opening();
#pragma unroll
    for (int eight = 0; eight < C::kEights; eight++) {
      const Cell<C> cell(sums, eight);
#pragma unroll
      for (int i = 0; i < C::kTiles; i++) partials.put(part, first_cell + eight, i, cell.tiles[i]);
    }
    if constexpr (C::kSplitK == 1) sync_threads<32 * C::kWarps * kParts>(1);
    partials.await_other_ranks();
    const u32 first_owned =
        (cluster_rank<C::kSplitK>() + C::kSplitK - first_cell % C::kSplitK) % C::kSplitK;
#pragma unroll
    for (int skipped = 0; skipped < C::kEights; skipped += C::kSplitK * kParts) {
      const int eight = first_owned + part * C::kSplitK + skipped;
      if (eight >= C::kEights) break;
      Cell<C> cell;
#pragma unroll
      for (int i = 0; i < C::kTiles; i++) cell.tiles[i] = partials.total(first_cell + eight, i);
      store<false>(eight, cell);
    }
  }

 private:
  static constexpr bool kCopies = C::kInt8 || C::kExpertFeatures > 0;

  DEVICE int width() const {
    return C::kExpertFeatures ? C::kExpertFeatures : operands.weight.features;
  }

  template <class T>
  DEVICE void copy_for_tokens(T* shared, const T* global) const {
    for (int token = threadIdx.x % 32 * 4; token < C::kTokens; token += 128)
      copy_async<16>(shared + token, global + tile.first_token + token,
                     4 * greater(0, lesser(4, operands.tokens - tile.first_token - token)));
  }

  template <bool kInside>
  DEVICE void store_all(const typename C::Accumulators& sums) const {
#pragma unroll
    for (int eight = 0; eight < C::kEights; eight++) store<kInside>(eight, Cell<C>(sums, eight));
  }

  // kInside promises that the tile does not hang over the last token or feature.
  template <bool kInside>
  DEVICE void store(int eight, const Cell<C>& cell) const {
    const int column = tile.first_column + lane_feature;
    typename C::Value* first_out = operands.out + u64(tile.first_token + 2 * member) * width();
#pragma unroll
    for (int which = 0; which < 2; which++) {
      const int token = 8 * eight + 2 * member + which;
      typename C::Value* out = first_out + u64(u32(8 * eight + which)) * u32(width());
      bool exists = tile.first_token + token < operands.tokens;
      if constexpr (C::kExpertFeatures > 0) {
        exists = token_terms.out_rows[token] >= 0;
        out = operands.out + u64(u32(token_terms.out_rows[token])) * width();
      }
      const float activation_scale = C::kInt8 ? token_terms.activation_scales[token] : 1.f;
      float values[C::kLaneFeatures];
#pragma unroll
      for (int row = 0; row < C::kLaneFeatures; row++)
        values[row] =
            cell.tiles[row / 2][row % 2 * 2 + which] * activation_scale * terms[row].factor +
            terms[row].bias;
      const int left = kInside ? C::kLaneFeatures : exists ? width() - column : 0;
      store_outputs<C::kWholeStores>(out + column, left, values);
    }
  }
};
