// How the GEMM turns codes into A operands, for wgmma and mma.sync alike.
//
// Activations reach the tensor cores in their stored order, so each lane of a quad needs a few bits
// of every word. The lanes share the loading: each fetches 64 of the next 256 inputs for the quad's
// features, recodes them, and passes them on through the warp's own buffer in shared memory.
#pragma once
#include "common/codes.cuh"
#include "common/memory.cuh"
#include "gemm/tiles.cuh"

template <class C>
struct WeightStaging {
  static constexpr int kHalves = 64 / (C::kStepK / 2);  // half steps in one lane's 64 inputs
  Words codes[C::kBases][C::kLaneFeatures][4]
             [kHalves * 8 + 2];  // the 2 spreads a quad over the banks
  Vector<u32, C::kLaneFeatures> scales[C::kScaleLast ? 1 : C::kBases][C::kScaleLast ? 1 : 32];
};

template <class C>
struct WeightLoader {
  // float16 lacks the range for other scale types, so each feature's scales are brought near one.
  static constexpr bool kNormalize =
      !C::kScaleLast && kSame<typename C::Value, Half> && !kSame<typename C::Scale, Half>;

  const Weight<C>& weight;
  WeightStaging<C>& staging;
  const int quad = threadIdx.x % 32 / 4, member = threadIdx.x % 4;

  int first_feature, next_k;  // this lane's
  const u8* next_codes;
  // Where nothing is loaded the old values stay. They meet zeros, or their results are dropped.
  CodePiece<C> fetched_codes[C::kBases][C::kLaneFeatures] = {};
  typename C::Scale fetched_scales[C::kBases][C::kLaneFeatures] = {};
  float magnitudes[C::kLaneFeatures];  // powers of two
  // Read from the staging buffer half a step before they are dequantized, which hides the latency.
  Words words[C::kBases][C::kLaneFeatures];
  Vector<u32, C::kLaneFeatures> scales[C::kBases];

  DEVICE WeightLoader(const Weight<C>& weight, WeightStaging<C>& staging)
      : weight(weight), staging(staging) {}

  DEVICE void aim(const Tile& tile, int k_begin) {
    first_feature = tile.first_feature + threadIdx.x / 4 * C::kLaneFeatures;
    next_k = k_begin + 64 * member;
    next_codes = weight.codes + u64(first_feature) * C::kRowBytes + next_k / 4;
  }

  DEVICE void measure_scales() {
#pragma unroll
    for (int row = 0; row < C::kLaneFeatures; row++) {
      magnitudes[row] = 1.f;
      if constexpr (kNormalize) {
        float largest = 1e-30f;
#pragma unroll
        for (int base = 0; base < C::kBases; base++)
          for (int group = member; group < C::kGroups; group += 4)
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
    const int rows = next_k < C::kIn ? weight.features - first_feature : 0;
#pragma unroll
    for (int base = 0; base < C::kBases; base++) {
      const u64 plane = u64(base) * weight.features;
      const u8* codes = next_codes + plane * C::kRowBytes;
      const typename C::Scale* scales =
          weight.scales +
          (C::kMatrixScale ? base : (plane + first_feature) * C::kGroups + u32(next_k) / C::kGroup);
#pragma unroll
      for (int row = 0; row < C::kLaneFeatures; row++) {
        const int its_part =
            (base * C::kLaneFeatures + row) * parts / (C::kBases * C::kLaneFeatures);
        if (its_part != part || row >= rows) continue;
        fetched_codes[base][row].load(weight, codes + row * C::kRowBytes);
        if constexpr (!C::kScaleLast)
          fetched_scales[base][row] = scales[C::kMatrixScale ? 0 : row * C::kGroups];
      }
    }
    if (part < parts - 1) return;
    next_k += kTileK;
    next_codes += kTileK / 4;
  }

  DEVICE void share_k_tile() {
    __syncwarp();
#pragma unroll
    for (int base = 0; base < C::kBases; base++) {
      Vector<u32, C::kLaneFeatures> pairs;
#pragma unroll
      for (int row = 0; row < C::kLaneFeatures; row++) {
        const Words stored = fetched_codes[base][row].words();
#pragma unroll
        for (int half = 0; half < WeightStaging<C>::kHalves; half++) {
          Words piece;
#pragma unroll
          for (int i = 0; i < 4; i++)
            piece[i] = kSame<typename C::Operand, Int8>
                           ? recode(stored[i])
                           : spread(recode(stored[2 * half + i / 2]), i % 2);
          staging.codes[base][row][member][8 * half + quad] = piece;
        }
        if constexpr (!C::kScaleLast) {
          float scale = to_float(fetched_scales[base][row]);
          // An old scale belongs to another feature, and could overflow at this one's magnitude.
          if constexpr (kNormalize)
            scale = next_k - kTileK < C::kIn ? scale * (1.f / magnitudes[row]) : 0.f;
          pairs[row] = round_pair<typename C::Value>(scale, scale);
        }
      }
      if constexpr (!C::kScaleLast) staging.scales[base][4 * quad + member] = pairs;
    }
    __syncwarp();
  }

  // `half_step` counts from the start of the K tile.
  DEVICE void read(int half_step) {
    const int loader = half_step / WeightStaging<C>::kHalves,
              half = half_step % WeightStaging<C>::kHalves;
#pragma unroll
    for (int base = 0; base < C::kBases; base++) {
#pragma unroll
      for (int row = 0; row < C::kLaneFeatures; row++)
        words[base][row] = staging.codes[base][row][loader][8 * half + quad];
      if (!C::kScaleLast && half == 0) scales[base] = staging.scales[base][4 * quad + loader];
    }
  }

  DEVICE void dequantize(typename C::Fragments& fragments) const {
#pragma unroll
    for (int base = 0; base < C::kBases; base++)
#pragma unroll
      for (int row = 0; row < C::kLaneFeatures; row++)
#pragma unroll
        for (int i = 0; i < 4; i++) {
          u32& operand = fragments[i / 2][row / 2][i % 2 * 2 + row % 2];
          const u32 word = words[base][row][i];
          const u32 trits =
              kSame<typename C::Operand, Int8> ? pick_bytes(word, member) : pick_pair(word, member);
          if constexpr (C::kScaleLast) operand = trits;
          else operand = fma_pair<typename C::Value>(trits, scales[base][row], base ? operand : 0);
        }
  }
};
