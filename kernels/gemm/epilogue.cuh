// Turns one warp's sums for a tile into outputs.
#pragma once
#include "common/codes.cuh"
#include "common/epilogue.cuh"
#include "gemm/tiles.cuh"

constexpr int kEights = kTokens / 8;
using ActivationScales = float[kInt8 ? kTokens : 4];
using LaneOutputs = float[kLaneFeatures];

// A lane's sums for eight tokens, of which it holds two.
struct Cell {
  Floats tiles[kTiles];

  Cell() = default;
  DEVICE Cell(const Accumulators& sums, int eight) {
#pragma unroll
    for (int tile = 0; tile < kTiles; tile++) {
      const Sum* four = &sums[tile][4 * eight];
      tiles[tile] = {float(four[0]), float(four[1]), float(four[2]), float(four[3])};
    }
  }
};

struct Epilogue {
  const Operands& operands;
  float* activation_scales;
  const int first_feature, first_token, member = threadIdx.x % 4;
  StoredTerms stored = {};
  FeatureTerms terms[kLaneFeatures];

  // The accumulators fill the registers, so each lane of a quad holds the terms of one feature.
  DEVICE void start_loading() {
    stored.load(operands.weight, first_feature + member % kLaneFeatures);
    if constexpr (kInt8) {
      for (int token = threadIdx.x % 32 * 4; token < kTokens; token += 128)
        copy_async<16>(activation_scales + token, operands.activation_scales + first_token + token,
                       4 * greater(0, lesser(4, operands.tokens - first_token - token)));
      commit_copies();
    }
  }

  DEVICE void finish_loading(const float (&magnitudes)[kLaneFeatures]) {
    if constexpr (kInt8) wait_for_copies<0>();
    __syncwarp();
    const FeatureTerms mine = stored.times(kCodeUnit<Operand>);
#pragma unroll
    for (int row = 0; row < kLaneFeatures; row++) {
      const int holder = threadIdx.x % 32 - member + row;
      terms[row] = {__shfl_sync(~0u, mine.factor, holder) * magnitudes[row],
                    __shfl_sync(~0u, mine.bias, holder)};
    }
  }

  // `which` is 0 or 1, for the lane's two tokens.
  DEVICE void finish(int eight, int which, const Cell& cell, LaneOutputs& values) const {
    const float activation_scale = kInt8 ? activation_scales[8 * eight + 2 * member + which] : 1.f;
#pragma unroll
    for (int row = 0; row < kLaneFeatures; row++)
      values[row] = cell.tiles[row / 2][row % 2 * 2 + which] * activation_scale * terms[row].factor +
                    terms[row].bias;
  }

  // kInside promises that the tile does not hang over the last token or feature.
  template <bool kInside>
  DEVICE void store(int eight, const Cell& cell) const {
    const int features = operands.weight.features;
    Value* out = operands.out + u64(first_token + 2 * member) * features;
#pragma unroll
    for (int which = 0; which < 2; which++) {
      const int token = first_token + 8 * eight + 2 * member + which;
      const int left = kInside                   ? kLaneFeatures
                       : token < operands.tokens ? features - first_feature
                                                 : 0;
      LaneOutputs values;
      finish(eight, which, cell, values);
      store_outputs<kWholeStores>(out + u64(u32(8 * eight + which)) * u32(features) + first_feature,
                                  left, values);
    }
  }
};
