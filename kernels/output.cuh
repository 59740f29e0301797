// The end of a product: add up partial sums, apply the last factors and the bias, round, store.
#pragma once
#include "memory.cuh"

// out = sum * token factor * factor + bias
struct alignas(8) FeatureTerms { float factor, bias; };

// Loaded early and converted late, so that nothing waits for the load.
struct StoredTerms {
  Scale scale;
  Bias bias;

  DEVICE void load(const Weight& weight, int feature) {
    if constexpr (kScaleLast) scale = *weight.row_scales(0, feature);
    if constexpr (kHasBias) bias = weight.bias[weight.clamp(feature)];
  }

  DEVICE FeatureTerms times(float unit) const {
    return {kScaleLast ? to_float(scale) * unit : unit, kHasBias ? to_float(bias) : 0.f};
  }
};

// Stores kCount neighbouring outputs of one token. `feature` is a multiple of kCount.
template <int kCount>
DEVICE void store_outputs(Value* token_out, int feature, int features, const float (&values)[kCount]) {
  constexpr int kWords = kCount * sizeof(Value) / 4;
  Vector<u32, kWords> words;
#pragma unroll
  for (int i = 0; i < kWords; i++) {
    if constexpr (kSame<Value, float>) words[i] = __float_as_uint(values[i]);
    else words[i] = round_pair<Value>(values[2 * i], values[2 * i + 1]);
  }
  if (features % kCount == 0) {
    if (feature < features) at<Vector<u32, kWords>>(token_out + feature) = words;
    return;
  }
#pragma unroll
  for (int i = 0; i < kCount; i++) {
    if (feature + i >= features) break;
    if constexpr (kSame<Value, float>) at<u32>(token_out + feature + i) = words[i];
    else at<u16>(token_out + feature + i) = u16(words[i / 2] >> i % 2 * 16);
  }
}

// Partial sums in shared memory: kParts in each of the kRanks blocks of a cluster. They are added
// in a fixed order and never touch global memory, so split-K is deterministic, and safe when
// several streams run at once.
template <int kParts, int kTokens, int kFeatures>
struct PartialSums {
  static constexpr int kPitch = kFeatures + 4;  // spreads a quad's tokens over the banks
  alignas(16) float sums[kParts][kTokens][kPitch];

  // `out` points to the block's first token. Every thread of the cluster must call this.
  template <int kRanks, int kThreads>
  DEVICE void finish(const FeatureTerms* terms, const float* token_factors, Value* out, int tokens,
                     int first_feature, int features) const {
    constexpr int kShare = ceil_div(kTokens * kFeatures / 4, kRanks);
    sync_cluster<kRanks>();
    share_out<kShare, kThreads>([&](u32 in_share) {
      const u32 index = blockIdx.x % kRanks * kShare + in_share;
      const int token = index / (kFeatures / 4), feature = index % (kFeatures / 4) * 4;
      if (token >= tokens) return;
      float totals[4] = {};
#pragma unroll
      for (int part = 0; part < kRanks * kParts; part++) {
        const float* source = in_rank<kRanks>(&sums[part % kParts][token][feature], part / kParts);
        const Floats four = at<Floats>(source);
#pragma unroll
        for (int i = 0; i < 4; i++) totals[i] += four[i];
      }
#pragma unroll
      for (int i = 0; i < 4; i++) {
        if constexpr (kInt8) totals[i] *= token_factors[token];
        totals[i] = totals[i] * terms[feature + i].factor + terms[feature + i].bias;
      }
      store_outputs(out + u64(token) * features, first_feature + feature, features, totals);
    });
    leave_cluster<kRanks>();
  }
};
