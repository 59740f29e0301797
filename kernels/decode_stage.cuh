// One stage of the decode kernel's pipeline: the codes, scales and activations of kStageK inputs,
// and how they get into shared memory.
#pragma once
#include "quantize.cuh"

constexpr int kThreads = 32 * kWarpsN * kWarpsK;
constexpr int kFeatures = 16 * kTiles * kWarpsN;
constexpr int kRunK = 64 * kRun;
constexpr int kStageK = kRunK * kWarpsK;
constexpr int kRankK = ceil_div(ceil_div(kIn, kRunK), kRanks) * kRunK;

// Activations as shared memory holds them.
using Staged = Choose<kInt8, Int8, Value>::Type;

// Paddings that keep the rows which are read together in different banks.
DEVICE constexpr int token_pitch(int inputs) {
  return round_up(inputs * sizeof(Staged), 128) + (kInt8 ? 64 : 16);
}
constexpr int kCodePitch = (kStageK / 64 | 1) * 16;

// Scales are copied as whole words, so a row's may start half a word early.
constexpr int kStageGroups =
    kGroups == 1 || kGroup % kStageK == 0 && kRankK % kStageK == 0 ? 1
    : kRunK % kGroup == 0 || kStageK % kGroup == 0 && kRankK % kGroup == 0 ? kStageK / kGroup
    : ceil_div(kStageK, kGroup) + 1;
constexpr int kScaleWords = sizeof(Scale) == 4 ? kStageGroups : kStageGroups / 2 + 1;
constexpr int kScalePitch = (kScaleWords | 1) * 4;

// The part of the product that falls to this block.
struct Share {
  int first_feature, first_token, tokens, k_begin, k_end;
};

struct Stage {
  static constexpr int kRows = kBases * kFeatures;
  static constexpr int kScalesOffset = kRows * kCodePitch;
  static constexpr int kTokensOffset = kScalesOffset + (kScaleLast ? 0 : kRows * kScalePitch);
  static constexpr int kBytes = kTokensOffset + (kQuantizeHere ? 0 : kTokens * token_pitch(kStageK));

  u8* bytes;
  int k;  // its first input

  DEVICE u8* codes(int base, int feature) const { return bytes + (base * kFeatures + feature) * kCodePitch; }
  DEVICE u8* token(int index) const { return bytes + kTokensOffset + index * token_pitch(kStageK); }
  DEVICE u8* scales(int base, int feature) const {
    return bytes + kScalesOffset + (base * kFeatures + feature) * kScalePitch;
  }

  // The index of a feature's first scale in this stage, among all the weight's scales.
  DEVICE u64 first_scale(const Weight& weight, int base, int feature) const {
    return kMatrixScale ? base : (u64(base) * weight.features + feature) * kGroups + u32(k) / kGroup;
  }

  DEVICE float scale(const Weight& weight, const Share& share, int base, int feature, u32 offset) const {
    const int skew = u32(first_scale(weight, base, share.first_feature + feature)) * sizeof(Scale) % 4;
    const int group = lesser((k + offset) / kGroup, kGroups - 1) - u32(k) / kGroup;
    return to_float(at<Scale>(scales(base, feature) + skew + group * sizeof(Scale)));
  }
};

// Made before the wait for the previous kernel, so that little address arithmetic follows it.
struct StageLoader {
  static constexpr int kTokenBytes = kInt8 ? round_up(kIn, kPieceValues) : kIn * sizeof(Value);

  const Weight& weight;
  const Share& share;
  const BoxCopier<kFeatures, kStageK / 4, kRowBytes, kCodePitch, kThreads> codes;
  const BoxCopier<kTokens, kStageK * sizeof(Staged), kTokenBytes, token_pitch(kStageK), kThreads> tokens;

  DEVICE StageLoader(const Weight& weight, const u8* x, const Share& share)
      : weight(weight), share(share),
        codes(weight.row_codes(0, share.first_feature) + share.k_begin / 4,
              weight.features - share.first_feature, ceil_div(share.k_end, 4) - share.k_begin / 4),
        tokens(x + u64(share.first_token) * kTokenBytes + share.k_begin * sizeof(Staged), share.tokens,
               (share.k_end - share.k_begin) * int(sizeof(Staged))) {}

  DEVICE void fetch_tokens(const Stage& stage, int step) const {
    tokens.copy(stage.token(0), step * kStageK * sizeof(Staged));
  }

  DEVICE void fetch_weights(const Stage& stage, int step) const {
#pragma unroll
    for (int base = 0; base < kBases; base++) {
      codes.copy(stage.codes(base, 0), step * (kStageK / 4), u64(base) * weight.features * kRowBytes);
      if constexpr (!kScaleLast) fetch_scales(stage, base);
    }
  }

 private:
  DEVICE void fetch_scales(const Stage& stage, int base) const {
    const int wanted = lesser(kStageGroups, kGroups - u32(stage.k) / kGroup) * int(sizeof(Scale));
    share_out<kFeatures * kScaleWords, kThreads>([&](u32 index) {
      const int feature = index / kScaleWords, offset = index % kScaleWords * 4;
      const u64 first = stage.first_scale(weight, base, share.first_feature + feature) * sizeof(Scale);
      const int skew = first % 4, left = skew + wanted - offset;
      if (left > 0 && share.first_feature + feature < weight.features)
        copy_async<4>(stage.scales(base, feature) + offset,
                      reinterpret_cast<const u8*>(weight.scales) + (first - skew + offset), lesser(left, 4));
    });
  }
};
