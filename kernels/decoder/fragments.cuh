// Tensor-core products of activations with activations, for any of the three dtypes. A float32
// value is split into three bfloat16 parts, which keep all of its 24 bits.
//
// Lane 4g + t of a warp holds, of a 16 x 16 block, the columns 2t, 2t + 1, 2t + 8 and 2t + 9 of the
// rows g and g + 8.
#pragma once
#include "decoder/math.cuh"

constexpr float kLog2E = 1.44269504f;

DEVICE int lane_row() { return threadIdx.x % 32 / 4; }
DEVICE int lane_column() { return threadIdx.x % 4 * 2; }

// Two values that are neighbours along the sum: one register of an operand.
template <class T>
struct Pair {
  static constexpr int kParts = kSame<T, float> ? 3 : 1;
  using Part = Choose<kSame<T, float>, BFloat16, T>;
  u32 parts[kParts];

  static DEVICE Pair of(float low, float high) {
    Pair pair;
#pragma unroll
    for (int i = 0; i < kParts; i++) {
      pair.parts[i] = round_pair<Part>(low, high);
      low -= __uint_as_float(pair.parts[i] << 16);
      high -= __uint_as_float(pair.parts[i] & 0xFFFF0000);
    }
    return pair;
  }
};

// The quarters of a 16 x 16 operand: upper left, lower left, upper right, lower right.
template <class T>
using Fragment = Vector<Pair<T>, 4>;

// sums[16 x 8] += a * b[16 x 8]
template <class T>
DEVICE void multiply_add(float* sums, const Fragment<T>& a, Pair<T> upper, Pair<T> lower) {
  // Tensor cores truncate their sums, a bias that float32 would show over a long context.
  constexpr bool kApart = kSame<T, float>;
  float product[4] = {};
#pragma unroll
  for (int order = Pair<T>::kParts - 1; order >= 0; order--)
#pragma unroll
    for (int i = 0; i <= order; i++)
      mma<typename Pair<T>::Part>(kApart ? product : sums,
                                  {a[0].parts[i], a[1].parts[i], a[2].parts[i], a[3].parts[i]},
                                  upper.parts[order - i], lower.parts[order - i]);
#pragma unroll
  for (int i = 0; i < 4 * kApart; i++) sums[i] += product[i];
}

// The accumulators of a 16 x 16 block.
struct Square {
  float items[8] = {};

  static DEVICE int row(int index) { return lane_row() + index / 2 % 2 * 8; }
  static DEVICE int column(int index) { return lane_column() + index % 2 + index / 4 * 8; }
  DEVICE float& operator[](int index) { return items[index]; }

  template <class T>
  DEVICE Fragment<T> fragment() const {
    Fragment<T> result;
#pragma unroll
    for (int i = 0; i < 4; i++) result[i] = Pair<T>::of(items[2 * i], items[2 * i + 1]);
    return result;
  }

  // += a * transpose(b)
  template <class T>
  DEVICE void add_dots(const Fragment<T>& a, const Fragment<T>& b) {
    multiply_add(items, a, b[0], b[2]);
    multiply_add(items + 4, a, b[1], b[3]);
  }
};

// A matrix in shared memory, padded so that eight rows lie in different banks.
template <class T, int kRows, int kColumns>
struct alignas(16) PaddedTile {
  static constexpr int kPiece = 16 / sizeof(T);
  T rows[kRows][kColumns + kPiece];

  // The 16 x 16 block that starts here.
  DEVICE Fragment<T> fragment(int row, int column) const {
    if constexpr (kSame<T, float>) {
      Square square;
#pragma unroll
      for (int i = 0; i < 8; i++) square[i] = rows[row + square.row(i)][column + square.column(i)];
      return square.fragment<T>();
    } else {
      const int lane = threadIdx.x % 32;
      const Words words = load_four_matrices(&rows[row + lane % 16][column + lane / 16 * 8]);
      return {{{words[0]}, {words[1]}, {words[2]}, {words[3]}}};
    }
  }

  // And its transpose.
  DEVICE Fragment<T> transposed(int row, int column) const {
    if constexpr (kSame<T, float>) {
      Square square;
#pragma unroll
      for (int i = 0; i < 8; i++) square[i] = rows[row + square.column(i)][column + square.row(i)];
      return square.fragment<T>();
    } else {
      const int lane = threadIdx.x % 32;
      const Words words = load_four_transposed(&rows[row + lane % 16][column + lane / 16 * 8]);
      return {{{words[0]}, {words[2]}, {words[1]}, {words[3]}}};
    }
  }

  // Starts copying `count` rows that lie `pitch` values apart. The other rows become zeros.
  template <int kThreads>
  DEVICE void load_async(const T* from, int pitch, int count) {
    constexpr int kAcross = kColumns / kPiece;
#pragma unroll
    for (int first = 0; first < kRows * kAcross; first += kThreads) {
      const u32 index = first + threadIdx.x;
      const int row = index / kAcross, column = index % kAcross * kPiece;
      if (first + kThreads <= kRows * kAcross || row < kRows)
        copy_async<16>(&rows[row][column], from + (row < count ? row * pitch + column : 0),
                       row < count ? 16 : 0);
    }
  }
};

template <int kLanes, int kFirst = 1>
DEVICE float lane_max(float value) {
#pragma unroll
  for (int distance = kFirst; distance < kLanes; distance *= 2)
    value = fmaxf(value, __shfl_xor_sync(~0u, value, distance));
  return value;
}

DEVICE float sigmoid(float value) { return __fdividef(1.f, 1.f + fast_exp2(-kLog2E * value)); }
