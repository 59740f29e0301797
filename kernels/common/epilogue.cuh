// The end of a product: apply the last factors and the bias, round, store.
#pragma once
#include "common/memory.cuh"

// out = sum * activation scale * factor + bias
struct alignas(8) FeatureTerms {
  float factor, bias;
};

// Loaded early and converted late, so that nothing waits for the load.
template <class C>
struct StoredTerms {
  typename C::Scale scale;
  typename C::Bias bias;

  DEVICE void load(const Weight<C>& weight, int feature) {
    if constexpr (C::kScaleLast) scale = *weight.row_scales(0, feature);
    if constexpr (C::kHasBias) bias = weight.bias[weight.clamp(feature)];
  }

  DEVICE FeatureTerms times(float unit) const {
    return {C::kScaleLast ? to_float(scale) * unit : unit, C::kHasBias ? to_float(bias) : 0.f};
  }
};

template <class Value>
DEVICE void store_output(Value* out, float value) {
  if constexpr (kSame<Value, float>) at<float>(out) = value;
  else at<u16>(out) = u16(round_pair<Value>(value, value));
}

// Stores neighbouring 16-bit outputs of one token, of which `left` exist. kWhole promises that
// the number of features is a multiple of kCount.
template <bool kWhole, class Value, int kCount>
DEVICE void store_outputs(Value* out, int left, const float (&values)[kCount]) {
  if constexpr (kWhole) {
    Vector<u32, kCount / 2> pairs;
#pragma unroll
    for (int i = 0; i < kCount / 2; i++)
      pairs[i] = round_pair<Value>(values[2 * i], values[2 * i + 1]);
    if (left > 0) at<Vector<u32, kCount / 2>>(out) = pairs;
  } else {
#pragma unroll
    for (int i = 0; i < kCount; i++)
      if (i < left) store_output(out + i, values[i]);
  }
}
