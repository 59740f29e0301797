// The tiles of the kernels for many tokens, and the steps in which they go through the inputs.
//
// Which feature a row of a tile stands for is our choice. A quad takes 2 x kTiles neighbouring
// features, so that a lane's outputs for one token are one vector store.
#pragma once
#include "common/layer.cuh"

constexpr int kStepBytes = 128;  // of each token: four tensor-core instructions deep

template <class Config>
struct GemmTraits : Config {
  using Operand = typename Config::Operand;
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
};

// A block's outputs. Its first feature and its first column of the output differ only for experts.
struct Tile {
  int first_feature, first_column, first_token;
};

// What routes.cu finds: the number of tiles of tokens, the expert of each, and the output row of
// each of their tokens, or -1.
struct Routes {
  int *tiles, *experts, *out_rows;
};

// The tiles of one block: number `index`, and if it is persistent every `stride`-th after that.
template <class C>
struct Schedule {
  const u32 across, tiles, stride;
  u32 index;
  const int *experts = nullptr, *out_rows = nullptr;

  DEVICE Schedule(const Operands<C>& operands, u32 index, u32 stride)
      : across(ceil_div(operands.weight.features, C::kFeatures)),
        tiles(across * ceil_div(operands.tokens, C::kTokens)),
        stride(stride),
        index(index) {}

  DEVICE Schedule(const Routes& routes, u32 index, u32 stride)
      : across(ceil_div(C::kExpertFeatures, C::kFeatures)),
        tiles(across * *routes.tiles),
        stride(stride),
        index(index),
        experts(routes.experts),
        out_rows(routes.out_rows) {}

  DEVICE bool is_done() const { return index >= tiles; }
  DEVICE bool advance() { return C::kPersistent && (index += stride) < tiles; }

  DEVICE Tile tile() const {
    const int column = index % across * C::kFeatures, down = index / across;
    const int expert = C::kExpertFeatures ? experts[down] : 0;
    return {expert * C::kExpertFeatures + column, column, down * C::kTokens};
  }
};

// The tokens, then with kAsync the codes of each layer.
template <class C>
struct TensorMaps {
  TensorMap items[1 + (C::kAsync ? C::kLayers : 0)];

  DEVICE const TensorMap& tokens() const { return items[0]; }
  DEVICE const TensorMap& codes(int layer) const { return items[C::kAsync ? 1 + layer : 0]; }
};
