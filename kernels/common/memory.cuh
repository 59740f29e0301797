// Moving 16-byte pieces of rows whose length is not a multiple of 16 bytes. Nothing here reads past
// the end of a tensor, and activations past the end of a row arrive as zeros. Tensors start on
// 16-byte boundaries.
#pragma once
#include "common/layer.cuh"

// `left` counts the bytes from `global` to the end of the row, and may be negative.
template <int kWords>
DEVICE Vector<u32, kWords> load_bytes(const u8* global, int left) {
  Vector<u32, kWords> piece = {};
#pragma unroll 1
  for (int byte = lesser(left, 4 * kWords) - 1; byte >= 0; byte--) {
#pragma unroll
    for (int i = kWords - 1; i > 0; i--) piece[i] = __funnelshift_r(piece[i - 1], piece[i], 24);
    piece[0] = piece[0] << 8 | global[byte];
  }
  return piece;
}

template <int kPitch, int kWords = 4>
DEVICE Vector<u32, kWords> load_piece(const u8* global, int left) {
  Vector<u32, kWords> piece = {};
  if constexpr (kPitch % (4 * kWords) == 0) {
    if (left > 0) piece = at<Vector<u32, kWords>>(global);
  } else if constexpr (kPitch % 4 == 0) {
#pragma unroll
    for (int i = 0; i < kWords; i++)
      if (left > 4 * i) piece[i] = at<u32>(global + 4 * i);
  } else if (left >= 4 * kWords + 4) {
    const int skew = u64(global) & 3;
    const u32* aligned = reinterpret_cast<const u32*>(global - skew);
#pragma unroll
    for (int i = 0; i < kWords; i++)
      piece[i] = __funnelshift_r(aligned[i], aligned[i + 1], 8 * skew);
  } else {
    piece = load_bytes<kWords>(global, left);
  }
  return piece;
}

// The codes of 64 inputs, of which the first lies inside its row. What follows the row's end may be
// any codes, since they meet zeros. Nothing waits for the load until the words are asked for.
template <class C>
struct CodePiece {
  static constexpr bool kAligned = C::kRowBytes % 16 == 0;
  Words loaded;
  u32 overhang, skew;  // a fifth word, and the bytes by which the first starts early

  template <bool kWholeLine = true>
  DEVICE void load(const Weight<C>& weight, const u8* global) {
    if constexpr (kAligned) {
      loaded = load_streaming<kWholeLine>(global);
    } else {
      const u8* end = weight.codes + u64(C::kBases) * weight.features * C::kRowBytes;
      if (global + 20 <= end) {
        skew = C::kRowBytes % 4 ? u64(global) % 4 : 0;
        const u32* aligned = reinterpret_cast<const u32*>(global - skew);
#pragma unroll
        for (int i = 0; i < 4; i++) loaded[i] = aligned[i];
        if (C::kRowBytes % 4) overhang = aligned[4];
      } else {
        skew = 0;
        loaded = load_bytes<4>(global, end - global);
      }
    }
  }

  DEVICE Words words() const {
    if constexpr (C::kRowBytes % 4 == 0) return loaded;
    Words result;
#pragma unroll
    for (int i = 0; i < 4; i++)
      result[i] = __funnelshift_r(loaded[i], i < 3 ? loaded[(i + 1) % 4] : overhang, 8 * skew);
    return result;
  }
};

template <int kPitch>
DEVICE void copy_piece(u8* shared, const u8* global, int left) {
  constexpr int kAlignment = gcd(kPitch, 16);
  if constexpr (kAlignment >= 4) {
#pragma unroll
    for (int part = 0; part < 16; part += kAlignment)
      copy_async<kAlignment>(shared + part, global + part, left > part ? kAlignment : 0);
  } else {
    at<Words>(shared) = load_piece<kPitch>(global, left);
  }
}

// Calls visit(index) for each index below kCount, dealt out to the block's threads.
template <int kCount, int kThreads, class Visit>
DEVICE void share_out(Visit visit) {
#pragma unroll
  for (int first = 0; first < kCount; first += kThreads)
    if (first + kThreads <= kCount || first + threadIdx.x < kCount) visit(first + threadIdx.x);
}
