// What the attention kernels share: their operands, the KV cache, and a head's norm and RoPE.
//
// A config has Value, kHeads, kKvHeads, kHeadSize, kRopeSize, kThreads, kHeadNorm (whether queries
// and keys pass an RMSNorm) and kGated (whether a gate follows each query).
#pragma once
#include "decoder/fragments.cuh"

constexpr float kNoScore = -1e30f;  // finite, so that differences of it are not NaN

// Lies in device memory, so that the cache can move and grow under a captured graph.
template <class C>
struct KvCache {
  typename C::Value* data;  // [sequences][kKvHeads][keys, values][capacity][kHeadSize]
  const float* rope;        // [capacity][cosines, sines][kRopeSize / 2]
  long long capacity;

  DEVICE auto* keys(int sequence, int kv_head) const {
    return data + (sequence * C::kKvHeads + kv_head) * capacity * (2 * C::kHeadSize);
  }
  DEVICE auto* values(int sequence, int kv_head) const {
    return keys(sequence, kv_head) + capacity * C::kHeadSize;
  }
};

template <class C>
struct AttentionOperands {
  using Value = typename C::Value;
  static constexpr int kQueryPitch = C::kHeadSize * (1 + C::kGated);

  Value* queries;              // [rows][kHeads][kQueryPitch]
  const Value *keys, *values;  // [rows][kKvHeads][kHeadSize]
  Value* out;                  // [rows][kHeads][kHeadSize]
  const KvCache<C>* cache;
  const long long *starts, *lengths;  // each sequence's first new position, and how many there are
  void* scratch;
  const Value *query_norm, *key_norm;
  float eps, norm_offset, scaling;
  int batch, width;  // rows = batch * width

  DEVICE Value* query(u64 row, int head) const {
    return queries + (row * C::kHeads + head) * kQueryPitch;
  }
  DEVICE const Value* new_kv(bool is_value, u64 row, int kv_head) const {
    return (is_value ? values : keys) + (row * C::kKvHeads + kv_head) * C::kHeadSize;
  }
};

enum HeadRole { kQuery, kKey, kValue };

// Makes a head ready for attention: queries and keys get their norm and RoPE, values stay as they
// are. The head is spread over kLanes neighbouring lanes, eight values to a lane.
template <class C>
struct HeadPrologue {
  using Value = typename C::Value;
  using Eight = Vector<float, 8>;
  static constexpr int kLanes = C::kHeadSize <= 64 ? 8 : C::kHeadSize <= 128 ? 16 : 32;
  static constexpr int kAtOnce = C::kThreads / kLanes;  // heads
  static constexpr int kHalf = C::kRopeSize / 2, kPiece = gcd(kHalf, 8);
  using Piece = Vector<float, kPiece>;
  static_assert(C::kHeadSize % 16 == 0 && C::kHeadSize <= 256);

  HeadRole role;
  Eight own_factors, partner_factors;

  static DEVICE int slot() { return threadIdx.x / kLanes; }
  // Lanes past the end of a head repeat its start, and count for nothing.
  static DEVICE bool used() { return threadIdx.x % kLanes * 8 < C::kHeadSize; }
  static DEVICE int first() { return used() ? threadIdx.x % kLanes * 8 : 0; }
  static DEVICE int partner(int index) {
    return index < kHalf ? index + kHalf : index < C::kRopeSize ? index - kHalf : index;
  }

  // Reads only weights and the RoPE table.
  DEVICE void prepare(const AttentionOperands<C>& operands, const float* rope, int position,
                      HeadRole of) {
    role = of;
    const Value* norm = role == kQuery ? operands.query_norm : operands.key_norm;
#pragma unroll
    for (int piece = 0; piece < 8; piece += kPiece) {
      const int index = first() + piece;
      const float* angles = rope + u64(position) * C::kRopeSize + index % kHalf;
      const Piece cosines = load_floats<kPiece>(angles),
                  sines = load_floats<kPiece>(angles + kHalf);
      Piece own_gains, partner_gains;
      if constexpr (C::kHeadNorm) {
        own_gains = load_floats<kPiece>(norm + index);
        partner_gains = load_floats<kPiece>(norm + partner(index));
      }
      const bool turns = index < C::kRopeSize;
#pragma unroll
      for (int i = 0; i < kPiece; i++) {
        float own = turns ? cosines[i] : 1.f;
        float other = !turns ? 0.f : index < kHalf ? -sines[i] : sines[i];
        if constexpr (C::kHeadNorm) {
          own *= operands.norm_offset + own_gains[i];
          other *= operands.norm_offset + partner_gains[i];
        }
        own_factors[piece + i] = role == kValue ? 1.f : own;
        partner_factors[piece + i] = role == kValue ? 0.f : other;
      }
    }
  }

  // The whole warp must call this.
  DEVICE Eight apply(const Value* head, float eps) const {
    const Eight own = load_floats<8>(head + first());
    Eight result;
    float squares = 0;
#pragma unroll
    for (int piece = 0; piece < 8; piece += kPiece) {
      const Piece others = load_floats<kPiece>(head + partner(first() + piece));
#pragma unroll
      for (int i = piece; i < piece + kPiece; i++) {
        result[i] = own[i] * own_factors[i] + others[i - piece] * partner_factors[i];
        squares += own[i] * own[i];
      }
    }
    if constexpr (C::kHeadNorm) {
      const float sum = lane_sum<kLanes>(used() ? squares : 0.f);
      const float gain = role == kValue ? 1.f : rsqrtf(sum * (1.f / C::kHeadSize) + eps);
#pragma unroll
      for (int i = 0; i < 8; i++) result[i] *= gain;
    }
    return result;
  }
};
