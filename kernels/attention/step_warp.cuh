// One warp's share of attention for a new token: up to eight heads over tiles of 16 positions.
//
// Keys and values go from the KV cache straight into tensor-core operands. A sum may take its terms
// in any order, so each lane loads 16 bytes in a row and the other operand is arranged to match.
#pragma once
#include "attention/heads.cuh"

constexpr int kTilePositions = 16;

// Eight neighbouring values of a head, as they are stored.
template <class T>
struct Octet {
  Vector<u32, 2 * sizeof(T)> words;

  DEVICE Pair<T> pair(int index) const {
    if constexpr (!kSame<T, float>) return {words[index]};
    else
      return Pair<T>::of(__uint_as_float(words[2 * index]), __uint_as_float(words[2 * index + 1]));
  }

  DEVICE Pair<T> pair_with(const Octet& next, int index) const {
    if constexpr (kSame<T, float>)
      return Pair<T>::of(__uint_as_float(words[index]), __uint_as_float(next.words[index]));
    else return {__byte_perm(words[index / 2], next.words[index / 2], index % 2 ? 0x7632 : 0x5410)};
  }
};

template <class C>
struct StepWarp {
  using Value = typename C::Value;
  static constexpr int kSize = C::kHeadSize, kPadded = round_up(kSize, 64);

  // Lane 4g + t holds the keys at g and g + 8, from column 8t of every 32, and the values at 2t,
  // 2t + 1, 2t + 8 and 2t + 9, from column 8g of every 64.
  Octet<Value> keys[2][kPadded / 32], values[4][kPadded / 64];
  // The transposed output: sums[c][w] has the columns 64c + 8g + 2w and + 1 of heads 2t and 2t + 1.
  float sums[kPadded / 64][4][4] = {};
  float top = kNoScore, weight = 0;  // of head g; the weight of this lane's positions only
  float shares[4];

  static DEVICE int position_of(int index) { return lane_column() + index % 2 + index / 2 * 8; }

  template <int kCount>
  static DEVICE void load_row(Octet<Value> (&to)[kCount], const Value* row, int column) {
#pragma unroll
    for (int i = 0; i < kCount; i++, column += kPadded / kCount)
      if (kSize == kPadded || column < kSize) to[i] = at<Octet<Value>>(row + column);
  }

  // `count` rows of the tile are in the cache, and the rest become zeros.
  DEVICE void load_keys(const Value* tile, int count) {
#pragma unroll
    for (int i = 0; i < 2; i++) {
#pragma unroll
      for (Octet<Value>& octet : keys[i]) octet = {};
      const int row = lane_row() + 8 * i;
      if (row < count) load_row(keys[i], tile + row * kSize, 4 * lane_column());
    }
  }

  DEVICE void load_values(const Value* tile, int count) {
#pragma unroll
    for (int i = 0; i < 4; i++) {
#pragma unroll
      for (Octet<Value>& octet : values[i]) octet = {};
      if (position_of(i) < count)
        load_row(values[i], tile + position_of(i) * kSize, 8 * lane_row());
    }
  }

  DEVICE void insert_key(const Value* key, int row) {
#pragma unroll
    for (int i = 0; i < 2; i++)
      if (lane_row() + 8 * i == row) load_row(keys[i], key, 4 * lane_column());
  }

  DEVICE void insert_value(const Value* value, int row) {
#pragma unroll
    for (int i = 0; i < 4; i++)
      if (position_of(i) == row) load_row(values[i], value, 8 * lane_row());
  }

  // The order in which `score` wants eight values of a query: that of a fragment whose upper rows
  // have the first four, and whose lower rows, which no head needs, have the others.
  static DEVICE Vector<float, 8> as_query(const Vector<float, 8>& q) {
    return {q[0], q[1], q[4], q[5], q[2], q[3], q[6], q[7]};
  }

  // One step of the online softmax, over the tile's rows up to `last`. `query` is that of head g.
  template <bool kFirst>
  DEVICE void score(const Value* query, float factor, int last) {
    float upper[2][4] = {}, lower[2][4] = {};
#pragma unroll
    for (int piece = 0; piece < kPadded / 32; piece++) {
      Octet<Value> own = {};
      const int column = 32 * piece + 4 * lane_column();
      if (kSize == kPadded || column < kSize) own = at<Octet<Value>>(query + column);
      const Fragment<Value> both = {own.pair(0), own.pair(1), own.pair(2), own.pair(3)};
#pragma unroll
      for (int i = 0; i < 2; i++) {
        multiply_add(upper[i], both, keys[i][piece].pair(0), keys[i][piece].pair(1));
        multiply_add(lower[i], both, keys[i][piece].pair(2), keys[i][piece].pair(3));
      }
    }
    float higher = top;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const float dot = upper[i / 2][i % 2] + lower[i / 2][2 + i % 2];
      shares[i] = position_of(i) <= last ? dot * factor : 2 * kNoScore;
      higher = fmaxf(higher, shares[i]);
    }
    higher = lane_max<4>(higher);
    const float kept = fast_exp2(top - higher);
    top = higher, weight = kFirst ? 0.f : weight * kept;
#pragma unroll
    for (float& share : shares) weight += share = fast_exp2(share - top);
    if constexpr (kFirst) return;
    const float kept_of[2] = {__shfl_sync(~0u, kept, 4 * lane_column()),
                              __shfl_sync(~0u, kept, 4 * lane_column() + 4)};
#pragma unroll
    for (int i = 0; i < kPadded / 4; i++) sums[i / 16][i / 4 % 4][i % 4] *= kept_of[i % 2];
  }

  DEVICE void add_values() {
    const auto upper = Pair<Value>::of(shares[0], shares[1]);
    const auto lower = Pair<Value>::of(shares[2], shares[3]);
#pragma unroll
    for (int piece = 0; piece < kPadded / 64; piece++)
#pragma unroll
      for (int word = 0; word < 4; word++) {
        Fragment<Value> transposed;
#pragma unroll
        for (int i = 0; i < 4; i++)
          transposed[i] =
              values[i / 2 * 2][piece].pair_with(values[i / 2 * 2 + 1][piece], 2 * word + i % 2);
        multiply_add(sums[piece][word], transposed, upper, lower);
      }
  }

  // Of head 2t + odd_head, the four columns from 64 * piece + 8g + 4 * half.
  DEVICE Floats four_sums(int odd_head, int piece, int half) const {
    const float *first = sums[piece][2 * half] + odd_head,
                *second = sums[piece][2 * half + 1] + odd_head;
    return {first[0], first[2], second[0], second[2]};
  }
};
