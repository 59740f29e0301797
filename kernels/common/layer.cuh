// The layer that a kernel is compiled for. Python defines, ahead of this file:
//   Value, Scale, Bias   the types of the input and output, of the scales, and of the bias
//   kIn, kBases          the width of the input and the number of ternary bases
//   kGroup               inputs that share a scale; kIn for a scale per row or per matrix
//   kMatrixScale         whether all rows share their scales
//   kHasBias, kInt8      whether there is a bias, and whether activations are rounded to int8
//
// and the fields of the kernel's class in bitlinear/backends/cuda/variants.py.
//
// Names: a "feature" is an output, so a row of the weight. A "token" is a row of the input. Tensor
// cores compute the transposed product, features x tokens, because their large operand then holds
// the weights and the small one a handful of tokens. In a warp, lane = 4 * quad + member.
#pragma once
#include "common/ptx.cuh"

constexpr int kRowBytes = ceil_div(kIn, 4);
constexpr int kTileK = 256;  // inputs of which each lane of a quad loads 16 bytes of codes
constexpr int kGroups = ceil_div(kIn, kGroup);
// One scale covers the whole sum of a feature, so it can wait until the end.
constexpr bool kScaleLast = kBases == 1 && kGroups == 1;

struct Weight {
  const u8* codes;
  const Scale* scales;
  const Bias* bias;
  int features;

  // Tiles may hang over the last feature. They repeat it, and their results are dropped.
  DEVICE int clamp(int feature) const { return lesser(feature, features - 1); }
  DEVICE u64 row(int base, int feature) const { return u64(base) * features + clamp(feature); }
  DEVICE const u8* row_codes(int base, int feature) const {
    return codes + row(base, feature) * kRowBytes;
  }
  DEVICE const Scale* row_scales(int base, int feature) const {
    return scales + (kMatrixScale ? base : row(base, feature) * kGroups);
  }
};

struct Operands {
  const u8* x;
  Value* out;
  float* activation_scales;  // what undoes the rounding of each token, when x holds int8 values
  int tokens;
  u32 first_block;
  Weight weight;
};

// Layers of one format that read the same input can share a launch, each with a run of its blocks.
template <int kLayers>
struct Layers {
  Operands items[kLayers];

  DEVICE Operands mine() const {
    Operands operands = items[0];
    operands.first_block = 0;
#pragma unroll
    for (int i = 1; i < kLayers; i++)
      if (blockIdx.x >= items[i].first_block) operands = items[i];
    return operands;
  }
};
