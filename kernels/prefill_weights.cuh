// How the prefill kernel turns codes into A operands, for wgmma and mma.sync alike.
//
// Activations reach the tensor cores in their stored order, so each lane of a quad needs a few bits
// of every word. The lanes share the loading: each fetches 64 of the next 256 inputs for the quad's
// features, recodes them, and passes them on through the warp's own patch of shared memory.
//
// Which feature a row of a tile stands for is our choice. A quad takes 2 x kTiles neighbouring
// features, so that a lane's outputs for one token are one vector store.
#pragma once
#include "codes.cuh"
#include "memory.cuh"

// Scaled sums of bases are not int8, so they meet int8 values held as 16-bit floats.
using Operand = Choose<kInt8 && kScaleLast, Int8, Value>::Type;
using Sum = Choose<kSame<Operand, Int8>, int, float>::Type;
static_assert(sizeof(Operand) <= 2 && !(kSame<Operand, Int8> && kIn >= 1 << 18));

constexpr int kThreads = 32 * kWarps;
constexpr int kFeatures = 16 * kTiles * kWarps;
constexpr int kLaneFeatures = 2 * kTiles;
constexpr int kStepBytes = 128;  // of each token: four tensor-core instructions deep
constexpr int kStepK = kStepBytes / sizeof(Operand);
constexpr int kChunkK = 256;
constexpr int kTileBytes = kTokens * kStepBytes;

// The operands of half a step.
using Fragments = Words[2][kTiles];

struct WeightPatch {
  static constexpr int kHalves = 64 / (kStepK / 2);  // half steps in one lane's 64 inputs
  Words codes[kBases][kLaneFeatures][4][kHalves * 8 + 2];  // the 2 spreads a quad over the banks
  Vector<u32, kLaneFeatures> scales[kScaleLast ? 1 : kBases][kScaleLast ? 1 : 32];
};

struct WeightFeed {
  // float16 lacks the range for other scale types, so each feature's scales are brought near one.
  static constexpr bool kNormalize = !kScaleLast && kSame<Value, Half> && !kSame<Scale, Half>;

  const Weight& weight;
  WeightPatch& patch;
  const int first_feature;  // this lane's
  const int quad = threadIdx.x % 32 / 4, member = threadIdx.x % 4;

  Words next_codes[kBases][kLaneFeatures];
  Scale next_scales[kBases][kLaneFeatures];
  float magnitudes[kLaneFeatures];  // powers of two

  DEVICE WeightFeed(const Weight& weight, WeightPatch& patch, int first_feature)
      : weight(weight), patch(patch), first_feature(first_feature) {}

  DEVICE void measure_scales() {
#pragma unroll
    for (int row = 0; row < kLaneFeatures; row++) {
      magnitudes[row] = 1.f;
      if constexpr (kNormalize) {
        float largest = 1e-30f;
#pragma unroll
        for (int base = 0; base < kBases; base++)
          for (int group = member; group < kGroups; group += 4)
            largest = fmaxf(largest, fabsf(to_float(weight.row_scales(base, first_feature + row)[group])));
        largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, 1));
        largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, 2));
        // The largest scale lands between 1024 and 2048, which leaves room for four bases.
        magnitudes[row] = __uint_as_float(__float_as_uint(largest) & 0x7F800000) / 1024;
      }
    }
  }

  DEVICE void fetch_chunk(int chunk_k) {
    const int k = chunk_k + 64 * member;
#pragma unroll
    for (int base = 0; base < kBases; base++)
#pragma unroll
      for (int row = 0; row < kLaneFeatures; row++) {
        const int feature = first_feature + row;
        next_codes[base][row] = load_piece<kRowBytes>(weight.row_codes(base, feature) + k / 4, kRowBytes - k / 4);
        if constexpr (!kScaleLast)
          next_scales[base][row] = weight.row_scales(base, feature)[lesser(k / kGroup, kGroups - 1)];
      }
  }

  DEVICE void share_chunk() {
    __syncwarp();
#pragma unroll
    for (int base = 0; base < kBases; base++) {
      Vector<u32, kLaneFeatures> scales;
#pragma unroll
      for (int row = 0; row < kLaneFeatures; row++) {
        const Words& stored = next_codes[base][row];
#pragma unroll
        for (int half = 0; half < WeightPatch::kHalves; half++) {
          Words words;
#pragma unroll
          for (int i = 0; i < 4; i++)
            words[i] = kSame<Operand, Int8> ? recode(stored[i]) : spread(recode(stored[2 * half + i / 2]), i % 2);
          patch.codes[base][row][member][8 * half + quad] = words;
        }
        if constexpr (!kScaleLast) {
          const float scale = to_float(next_scales[base][row]) * (kNormalize ? 1.f / magnitudes[row] : 1.f);
          scales[row] = round_pair<Value>(scale, scale);
        }
      }
      if constexpr (!kScaleLast) patch.scales[base][8 * member + quad] = scales;
    }
    __syncwarp();
  }

  // `half_step` counts from the start of the chunk.
  DEVICE void decode(Fragments& fragments, int half_step) const {
    const int loader = half_step / WeightPatch::kHalves, half = half_step % WeightPatch::kHalves;
#pragma unroll
    for (int base = 0; base < kBases; base++) {
      Vector<u32, kLaneFeatures> scales = {};
      if constexpr (!kScaleLast) scales = patch.scales[base][8 * loader + quad];
#pragma unroll
      for (int row = 0; row < kLaneFeatures; row++) {
        const Words words = patch.codes[base][row][loader][8 * half + quad];
#pragma unroll
        for (int i = 0; i < 4; i++) {
          u32& operand = fragments[i / 2][row / 2][i % 2 * 2 + row % 2];
          const u32 trits = kSame<Operand, Int8> ? pick_bytes(words[i], member) : pick_pair(words[i], member);
          if constexpr (kScaleLast) operand = trits;
          else operand = fma_pair<Value>(trits, scales[row], base ? operand : 0);
        }
      }
    }
  }
};
