// The tiles of the kernels for many tokens, and the steps in which they go through the inputs.
//
// Which feature a row of a tile stands for is our choice. A quad takes 2 x kTiles neighbouring
// features, so that a lane's outputs for one token are one vector store.
#pragma once
#include "common/layer.cuh"

constexpr int kStepBytes = 128;  // of each token: four tensor-core instructions deep

template <class Config>
struct GemmTraits : Config {
  // Scaled sums of bases are not int8, so they meet int8 values held as 16-bit floats.
  using Operand = Choose<Config::kInt8 && Config::kScaleLast, Int8, typename Config::Value>;
  using Sum = Choose<kSame<Operand, Int8>, int, float>;
  static_assert(sizeof(Operand) <= 2 && !(kSame<Operand, Int8> && Config::kIn >= 1 << 18));

  static constexpr int kWarps = Config::kFeatures / (16 * Config::kTiles);  // the consumers
  static constexpr int kThreads = 32 * (kWarps + (Config::kWgmma ? 4 : 0));
  static constexpr int kLaneFeatures = 2 * Config::kTiles;
  static constexpr int kEights = Config::kTokens / 8;
  static constexpr int kStepK = kStepBytes / sizeof(Operand);
  static constexpr int kKTileSteps = kTileK / kStepK;
  static constexpr int kTileBytes = Config::kTokens * kStepBytes;
  // Small tiles share a stage and its barriers, whose cost would otherwise show.
  static constexpr int kStageBytes = Config::kStageSteps * kTileBytes;

  // Every rank takes the same number of steps. Past the last input the activations are zeros.
  static constexpr int kRankSteps = ceil_div(ceil_div(Config::kIn, kStepK), Config::kSplitK);
  static constexpr int kRankK = kRankSteps * kStepK;

  using Accumulators = Sum[Config::kTiles][Config::kTokens / 2];
  using Fragments = Words[2][Config::kTiles];  // the A operands of half a step
  using ActivationScales = float[Config::kInt8 ? Config::kTokens : 4];
};

// A block's outputs, and its first input.
struct Tile {
  int first_feature, first_token, k_begin;

  template <class C>
  DEVICE bool lies_inside(const Operands<C>& operands) const {
    return first_feature + C::kFeatures <= operands.weight.features &&
           first_token + C::kTokens <= operands.tokens;
  }
};
