// Attention heads and their cache. Python defines Value, kHeads, kKeyHeads, kHeadSize, kHeadNorm
// (whether queries and keys pass an RMS norm), kThreads, and kBlockHeads and kTile for attention.cu.
#pragma once
#include "decoder/math.cuh"

using Value = Config::Value;
constexpr int kHeads = Config::kHeads, kKeyHeads = Config::kKeyHeads, kHeadSize = Config::kHeadSize;
constexpr int kThreads = Config::kThreads, kBlockHeads = Config::kBlockHeads, kTile = Config::kTile;
constexpr int kSharedBytes = Config::kSharedBytes;
constexpr bool kHeadNorm = Config::kHeadNorm;

// A head is spread over a "slot" of neighbouring lanes, eight values to a lane.
constexpr int kSlotLanes = kHeadSize <= 64 ? 8 : kHeadSize <= 128 ? 16 : 32;
constexpr int kSlots = kThreads / kSlotLanes;
static_assert(kHeadSize % 16 == 0 && kHeadSize <= 256);
using Eight = Vector<float, 8>;

// Some positions' share of a softmax-weighted sum: exp2(score - top) are the weights.
struct alignas(16) PartialHead {
  float sums[kHeadSize];
  float top, weight;
};

struct AttentionOperands {
  Value* queries;                      // [tokens][kHeads][kHeadSize]
  const Value *new_keys, *new_values;  // [tokens][kKeyHeads][kHeadSize]
  Value *keys, *values;                // the cache: [sequences][kKeyHeads][capacity][kHeadSize]
  const Value *query_norm, *key_norm;
  const float* rotations;      // [capacity][cos, sin][kHeadSize / 2]
  const long long* positions;  // of each sequence's new token
  PartialHead* partials;       // [sequences][kHeads][splits]
  Value* out;                  // like the queries
  float eps, scaling;
  int capacity, splits, length;

  DEVICE u64 cache_row(int sequence, int key_head, int position) const {
    return ((u64(sequence) * kKeyHeads + key_head) * capacity + position) * kHeadSize;
  }
};

struct Lane {
  const int slot = threadIdx.x / kSlotLanes;
  // Lanes past the end of a head repeat its start, and count for nothing.
  const bool used = threadIdx.x % kSlotLanes * 8 < kHeadSize;
  const int first = used ? threadIdx.x % kSlotLanes * 8 : 0;
};

// The rotary embedding at one position. It pairs each value with the one half a head away.
struct Rotation {
  const Lane& lane;
  const bool upper = lane.first >= kHeadSize / 2;
  Eight cosines, sines;

  DEVICE Rotation(const Lane& lane, const AttentionOperands& operands, int position) : lane(lane) {
    const float* angles =
        operands.rotations + u64(position) * kHeadSize + lane.first % (kHeadSize / 2);
    cosines = load_floats<8>(angles), sines = load_floats<8>(angles + kHeadSize / 2);
  }

  // A head after its norm and rotation, or as it is if `plain`. The whole warp must call this.
  DEVICE Eight apply(const Value* head, const Value* norm, float eps, bool plain) const {
    const int across = upper ? lane.first - kHeadSize / 2 : lane.first + kHeadSize / 2;
    const Eight raw = load_floats<8>(head + lane.first);
    Eight own = raw, partner = load_floats<8>(head + across);
    if constexpr (kHeadNorm) {
      const Eight own_weights = load_floats<8>(norm + lane.first),
                  partner_weights = load_floats<8>(norm + across);
      float squares = 0;
#pragma unroll
      for (int i = 0; i < 8; i++) squares += own[i] * own[i];
      const float gain =
          rsqrtf(lane_sum<kSlotLanes>(lane.used ? squares : 0.f) * (1.f / kHeadSize) + eps);
#pragma unroll
      for (int i = 0; i < 8; i++)
        own[i] *= gain * own_weights[i], partner[i] *= gain * partner_weights[i];
    }
#pragma unroll
    for (int i = 0; i < 8; i++)
      own[i] = plain ? raw[i] : own[i] * cosines[i] + (upper ? partner[i] : -partner[i]) * sines[i];
    return own;
  }
};

constexpr float kNoScore = -1e30f;  // finite, so that differences of it are not NaN

// Four neighbouring values of the sum of some PartialHeads.
struct MergedFour {
  Floats sums = {};
  float top = kNoScore, weight = 0;

  // Adds every `stride`th of the first `count` others, kMost at most, with their loads in flight
  // together.
  template <int kMost>
  DEVICE void add_all(const PartialHead* others, int stride, int count, int first) {
    MergedFour loaded[kMost];
    float higher = top;
#pragma unroll
    for (int i = 0; i < kMost; i++) {
      const PartialHead& other = others[i * stride < count ? i * stride : 0];
      loaded[i] = {at<Floats>(other.sums + first), other.top, other.weight};
      higher = fmaxf(higher, loaded[i].top);
    }
    const float kept = exp2f(top - higher);
    top = higher, weight *= kept;
#pragma unroll
    for (int j = 0; j < 4; j++) sums[j] *= kept;
#pragma unroll
    for (int i = 0; i < kMost; i++) {
      const float share = i * stride < count ? exp2f(loaded[i].top - top) : 0.f;
      weight += share * loaded[i].weight;
#pragma unroll
      for (int j = 0; j < 4; j++) sums[j] += share * loaded[i].sums[j];
    }
  }

  DEVICE void store(PartialHead& to, int first) const {
    at<Floats>(to.sums + first) = sums;
    if (first == 0) to.top = top, to.weight = weight;
  }
};
