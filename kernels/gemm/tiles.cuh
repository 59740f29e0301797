// The tiles of the kernels for many tokens, and the steps in which they go through the inputs.
//
// Which feature a row of a tile stands for is our choice. A quad takes 2 x kTiles neighbouring
// features, so that a lane's outputs for one token are one vector store.
#pragma once
#include "common/layer.cuh"

// Scaled sums of bases are not int8, so they meet int8 values held as 16-bit floats.
using Operand = Choose<kInt8 && kScaleLast, Int8, Value>::Type;
using Sum = Choose<kSame<Operand, Int8>, int, float>::Type;
static_assert(sizeof(Operand) <= 2 && !(kSame<Operand, Int8> && kIn >= 1 << 18));

constexpr int kWarps = kFeatures / (16 * kTiles);
constexpr int kLaneFeatures = 2 * kTiles;
constexpr int kStepBytes = 128;  // of each token: four tensor-core instructions deep
constexpr int kStepK = kStepBytes / sizeof(Operand);
constexpr int kKTileSteps = kTileK / kStepK;
constexpr int kTileBytes = kTokens * kStepBytes;

// Every rank takes the same number of steps. Past the last input the activations are zeros.
constexpr int kRankSteps = ceil_div(ceil_div(kIn, kStepK), kSplitK);
constexpr int kRankK = kRankSteps * kStepK;

using Accumulators = Sum[kTiles][kTokens / 2];

// A block's outputs, and its first input.
struct Tile {
  int first_feature, first_token, k_begin;

  DEVICE bool lies_inside(const Operands& operands) const {
    return first_feature + kFeatures <= operands.weight.features &&
           first_token + kTokens <= operands.tokens;
  }
};
