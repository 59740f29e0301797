// Turns one warp's sums for a tile into outputs.
#pragma once
#include "common/codes.cuh"
#include "common/epilogue.cuh"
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

template <class C>
struct Epilogue {
  using LaneOutputs = float[C::kLaneFeatures];

  const Operands<C>& operands;
  float* activation_scales;
  const int first_feature, first_token, member = threadIdx.x % 4;
  StoredTerms<C> stored = {};
  FeatureTerms terms[C::kLaneFeatures];

  // The accumulators fill the registers, so each lane of a quad holds the terms of one feature.
  DEVICE void start_loading() {
    stored.load(operands.weight, first_feature + member % C::kLaneFeatures);
    if constexpr (C::kInt8) {
      for (int token = threadIdx.x % 32 * 4; token < C::kTokens; token += 128)
        copy_async<16>(activation_scales + token, operands.activation_scales + first_token + token,
                       4 * greater(0, lesser(4, operands.tokens - first_token - token)));
      commit_copies();
    }
  }

  DEVICE void finish_loading(const float (&magnitudes)[C::kLaneFeatures]) {
    if constexpr (C::kInt8) wait_for_copies<0>();
    __syncwarp();
    const FeatureTerms mine = stored.times(kCodeUnit<typename C::Operand>);
#pragma unroll
    for (int row = 0; row < C::kLaneFeatures; row++) {
      const int holder = threadIdx.x % 32 - member + row;
      terms[row] = {__shfl_sync(~0u, mine.factor, holder) * magnitudes[row],
                    __shfl_sync(~0u, mine.bias, holder)};
    }
  }

  // `which` is 0 or 1, for the lane's two tokens.
  DEVICE void finish(int eight, int which, const Cell<C>& cell, LaneOutputs& values) const {
    const float activation_scale =
        C::kInt8 ? activation_scales[8 * eight + 2 * member + which] : 1.f;
#pragma unroll
    for (int row = 0; row < C::kLaneFeatures; row++)
      values[row] =
          cell.tiles[row / 2][row % 2 * 2 + which] * activation_scale * terms[row].factor +
          terms[row].bias;
  }

  // kInside promises that the tile does not hang over the last token or feature.
  template <bool kInside>
  DEVICE void store(int eight, const Cell<C>& cell) const {
    const int features = operands.weight.features;
    typename C::Value* out = operands.out + u64(first_token + 2 * member) * features;
#pragma unroll
    for (int which = 0; which < 2; which++) {
      const int token = first_token + 8 * eight + 2 * member + which;
      const int left = kInside                   ? C::kLaneFeatures
                       : token < operands.tokens ? features - first_feature
                                                 : 0;
      LaneOutputs values;
      finish(eight, which, cell, values);
      store_outputs<C::kWholeStores>(
          out + u64(u32(8 * eight + which)) * u32(features) + first_feature, left, values);
    }
  }
};
