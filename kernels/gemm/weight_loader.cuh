// How the GEMM turns codes into A operands, for wgmma and mma.sync alike.
//
// Activations reach the tensor cores in their stored order, so each lane of a quad needs a few bits
// of every word. The lanes share the loading: each fetches 64 of the next 256 inputs for the quad's
// features, recodes them, and passes them on through the warp's own staging buffer of shared memory.
#pragma once
#include "common/codes.cuh"
#include "common/memory.cuh"
#include "gemm/tiles.cuh"

// The operands of half a step.
using Fragments = Words[2][kTiles];

struct WeightStaging {
  static constexpr int kHalves = 64 / (kStepK / 2);        // half steps in one lane's 64 inputs
  Words codes[kBases][kLaneFeatures][4][kHalves * 8 + 2];  // the 2 spreads a quad over the banks
  Vector<u32, kLaneFeatures> scales[kScaleLast ? 1 : kBases][kScaleLast ? 1 : 32];
};

struct WeightLoader {
  // float16 lacks the range for other scale types, so each feature's scales are brought near one.
  static constexpr bool kNormalize = !kScaleLast && kSame<Value, Half> && !kSame<Scale, Half>;

  const Weight& weight;
  WeightStaging& staging;
  const int quad = threadIdx.x % 32 / 4, member = threadIdx.x % 4;

  int first_feature, next_k;  // this lane's
  const u8* next_codes;
  // Where nothing is loaded the old values stay. They meet zeros, or their results are dropped.
  CodePiece fetched_codes[kBases][kLaneFeatures] = {};
  Scale fetched_scales[kBases][kLaneFeatures] = {};
  float magnitudes[kLaneFeatures];  // powers of two
  // Read from the staging buffer half a step before they are dequantized, which hides the latency.
  Words words[kBases][kLaneFeatures];
  Vector<u32, kLaneFeatures> scales[kBases];

  DEVICE WeightLoader(const Weight& weight, WeightStaging& staging) : weight(weight), staging(staging) {}

  DEVICE void aim(const Tile& tile) {
    first_feature = tile.first_feature + threadIdx.x / 4 * kLaneFeatures;
    next_k = tile.k_begin + 64 * member;
    next_codes = weight.codes + u64(first_feature) * kRowBytes + next_k / 4;
  }

  DEVICE void measure_scales() {
#pragma unroll
    for (int row = 0; row < kLaneFeatures; row++) {
      magnitudes[row] = 1.f;
      if constexpr (kNormalize) {
        float largest = 1e-30f;
#pragma unroll
        for (int base = 0; base < kBases; base++)
          for (int group = member; group < kGroups; group += 4)
            largest = fmaxf(largest,
                            fabsf(to_float(weight.row_scales(base, first_feature + row)[group])));
        largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, 1));
        largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, 2));
        // The largest scale lands between 1024 and 2048, which leaves room for four bases.
        magnitudes[row] = __uint_as_float(__float_as_uint(largest) & 0x7F800000) / 1024;
      }
    }
  }

  // Fetches one of `parts` parts of the K tile. After the last it moves on to the next K tile.
  DEVICE void fetch_k_tile(int part = 0, int parts = 1) {
    const int rows = next_k < kIn ? weight.features - first_feature : 0;
#pragma unroll
    for (int base = 0; base < kBases; base++) {
      const u64 plane = u64(base) * weight.features;
      const u8* codes = next_codes + plane * kRowBytes;
      const Scale* scales =
          weight.scales +
          (kMatrixScale ? base : (plane + first_feature) * kGroups + u32(next_k) / kGroup);
#pragma unroll
      for (int row = 0; row < kLaneFeatures; row++) {
        const int its_part = (base * kLaneFeatures + row) * parts / (kBases * kLaneFeatures);
        if (its_part != part || row >= rows) continue;
        fetched_codes[base][row].load(weight, codes + row * kRowBytes);
        if constexpr (!kScaleLast)
          fetched_scales[base][row] = scales[kMatrixScale ? 0 : row * kGroups];
      }
    }
    if (part < parts - 1) return;
    next_k += kTileK;
    next_codes += kTileK / 4;
  }

  DEVICE void share_k_tile() {
    __syncwarp();
#pragma unroll
    for (int base = 0; base < kBases; base++) {
      Vector<u32, kLaneFeatures> pairs;
#pragma unroll
      for (int row = 0; row < kLaneFeatures; row++) {
        const Words stored = fetched_codes[base][row].words();
#pragma unroll
        for (int half = 0; half < WeightStaging::kHalves; half++) {
          Words piece;
#pragma unroll
          for (int i = 0; i < 4; i++)
            piece[i] = kSame<Operand, Int8> ? recode(stored[i])
                                            : spread(recode(stored[2 * half + i / 2]), i % 2);
          staging.codes[base][row][member][8 * half + quad] = piece;
        }
        if constexpr (!kScaleLast) {
          float scale = to_float(fetched_scales[base][row]);
          // An old scale belongs to another feature, and could overflow at this one's magnitude.
          if constexpr (kNormalize)
            scale = next_k - kTileK < kIn ? scale * (1.f / magnitudes[row]) : 0.f;
          pairs[row] = round_pair<Value>(scale, scale);
        }
      }
      if constexpr (!kScaleLast) staging.scales[base][4 * quad + member] = pairs;
    }
    __syncwarp();
  }

  // `half_step` counts from the start of the K tile.
  DEVICE void read(int half_step) {
    const int loader = half_step / WeightStaging::kHalves, half = half_step % WeightStaging::kHalves;
#pragma unroll
    for (int base = 0; base < kBases; base++) {
#pragma unroll
      for (int row = 0; row < kLaneFeatures; row++)
        words[base][row] = staging.codes[base][row][loader][8 * half + quad];
      if (!kScaleLast && half == 0) scales[base] = staging.scales[base][4 * quad + loader];
    }
  }

  DEVICE void dequantize(Fragments& fragments) const {
#pragma unroll
    for (int base = 0; base < kBases; base++)
#pragma unroll
      for (int row = 0; row < kLaneFeatures; row++)
#pragma unroll
        for (int i = 0; i < 4; i++) {
          u32& operand = fragments[i / 2][row / 2][i % 2 * 2 + row % 2];
          const u32 word = words[base][row][i];
          const u32 trits =
              kSame<Operand, Int8> ? pick_bytes(word, member) : pick_pair(word, member);
          if constexpr (kScaleLast) operand = trits;
          else operand = fma_pair<Value>(trits, scales[base][row], base ? operand : 0);
        }
  }
};
