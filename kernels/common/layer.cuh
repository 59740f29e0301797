// The layer that a kernel is compiled for. Device code is templated on a config, always called C.
// Python writes one as `struct Config`, and a family's traits may derive from that. It has:
//   Value, Scale, Bias   the types of the input and output, of the scales, and of the bias
//   kIn, kBases          the width of the input and the number of ternary bases
//   kGroup               inputs that share a scale; kIn for a scale per row or per matrix
//   kRowBytes, kGroups   the bytes of codes and the scales in one row of one base
//   kScaleLast           whether one scale covers a feature's whole sum, and can wait for the end
//   kMatrixScale         whether all rows share their scales
//   kHasBias, kInt8      whether there is a bias, and whether activations are quantized to int8
//
// and the fields of the kernel's Variant in bitlinear/backends/cuda.
//
// Names: a "feature" is an output, so a row of the weight. A "token" is a row of the input. Tensor
// cores compute the transposed product, features x tokens, because their large operand then holds
// the weights and the small one a handful of tokens. In a warp, lane = 4 * quad + member.
#pragma once
#include "common/ptx.cuh"

constexpr int kTileK = 256;  // inputs of which each lane of a quad loads 16 bytes of codes

// This block's place in its cluster, which is a run of kSize neighbouring blocks.
template <int kSize>
DEVICE u32 cluster_rank() {
  return blockIdx.x % kSize;
}

template <class C>
struct Weight {
  const u8* codes;
  const typename C::Scale* scales;
  const typename C::Bias* bias;
  int features;

  // Tiles may hang over the last feature. They repeat it, and their results are dropped.
  DEVICE int clamp(int feature) const { return lesser(feature, features - 1); }
  DEVICE u64 row(int base, int feature) const { return u64(base) * features + clamp(feature); }
  DEVICE const u8* row_codes(int base, int feature) const {
    return codes + row(base, feature) * C::kRowBytes;
  }
  DEVICE const typename C::Scale* row_scales(int base, int feature) const {
    return scales + (C::kMatrixScale ? base : row(base, feature) * C::kGroups);
  }
};

template <class C>
struct Operands {
  const u8* x;
  typename C::Value* out;
  float* activation_scales;  // what undoes the quantization of each token, when x holds int8 values
  int tokens;
  u32 first_block;
  Weight<C> weight;
};

// Layers of one format that read the same input can share a launch, each with a run of its blocks.
template <class C>
struct Layers {
  Operands<C> items[C::kLayers];

  DEVICE int index_of(u32 block) const {
    int index = 0;
#pragma unroll
    for (int i = 1; i < C::kLayers; i++) index += block >= items[i].first_block;
    return index;
  }

  DEVICE Operands<C> of_block(u32 block) const {
    Operands<C> operands = items[0];
    operands.first_block = 0;
#pragma unroll
    for (int i = 1; i < C::kLayers; i++)
      if (block >= items[i].first_block) operands = items[i];
    return operands;
  }
};
