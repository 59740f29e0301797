// How tokens reach the small GEMM's tensor cores. The block loads a stage of them into
// registers, and arranges them in shared memory once for all its warps:
//
//     int8       as they come, since quantize.cuh has put them in the order of pick_bytes
//     16 bits    input i beside input i + 8, which is the order of pick_halves
//     float32    likewise, as three bfloat16 terms whose sum is exact, each with rows of its own
#pragma once
#include "common/memory.cuh"

// Sixteen bytes after every 64 inputs, and the pitch, keep the lanes in different banks.
template <class Operand>
DEVICE constexpr int staged_offset(int input) {
  return input * sizeof(Operand) + input / 64 * 16;
}
template <class Operand>
DEVICE constexpr int staged_pitch(int inputs) {
  return round_up(staged_offset<Operand>(inputs) - 64, 128) + 64;
}

// A thread takes the same sixteen inputs of each stage, from every kDown-th token. With kFull,
// no stage hangs over the block's last input.
template <class C>
struct TokenStream {
  static constexpr bool kFull = C::kIn % (C::kSplitK * C::kStageK) == 0;
  static constexpr int kAcross = C::kStageK / 16, kDown = C::kThreads / kAcross;
  static constexpr int kPieces = ceil_div(C::kTokens, kDown),
                       kVectors = sizeof(typename C::Incoming);
  static constexpr int kTokenBytes =
      (C::kInt8 ? round_up(C::kIn, 16) : C::kIn) * sizeof(typename C::Incoming);
  // Whether a thread can hold the next stage through a product. In a small block it is too much.
  static constexpr bool kAhead = kPieces * kVectors <= 8;
  static constexpr bool kNeedsZeros = !kFull || !kAhead;

  const u8* global;
  int shared_offset, tokens_left, bytes_left;
  // Without zeros, the old values stay where a token is missing. Their results are dropped.
  Words fetched[kPieces][kVectors] = {};

  DEVICE TokenStream(const u8* x, int first_token, int tokens, int k_begin, int k_end) {
    const int token = threadIdx.x / kAcross, input = threadIdx.x % kAcross * 16;
    global = x + u64(first_token + token) * kTokenBytes +
             (k_begin + input) * sizeof(typename C::Incoming);
    shared_offset = token * C::kPitch + staged_offset<typename C::Operand>(input);
    tokens_left = tokens - token;
    bytes_left = (k_end - k_begin - input) * int(sizeof(typename C::Incoming));
    pin(global), pin(shared_offset), pin(tokens_left), pin(bytes_left);
  }

  DEVICE void fetch() {
#pragma unroll
    for (int piece = 0; piece < kPieces; piece++) {
      if (!kNeedsZeros && (piece * kDown >= tokens_left || bytes_left <= 0)) continue;
#pragma unroll
      for (int i = 0; i < kVectors; i++) {
        const int left = !kNeedsZeros ? 16 : piece * kDown < tokens_left ? bytes_left - 16 * i : 0;
        fetched[piece][i] =
            load_piece<kTokenBytes>(global + u64(piece * kDown) * kTokenBytes + 16 * i, left);
      }
    }
    global += C::kStageK * sizeof(typename C::Incoming);
    bytes_left -= C::kStageK * sizeof(typename C::Incoming);
  }

  DEVICE void arrange(u8* stage) const {
#pragma unroll
    for (int piece = 0; piece < kPieces; piece++) {
      const int token = piece * kDown;
      if (token + kDown > C::kTokens && token + threadIdx.x / kAcross >= C::kTokens) break;
      write(stage + shared_offset + token * C::kPitch, fetched[piece]);
    }
  }

 private:
  DEVICE static void write(u8* to, const Words (&vectors)[kVectors]) {
    if constexpr (C::kInt8) {
      at<Words>(to) = vectors[0];
    } else if constexpr (C::kTerms == 1) {
      typename C::Fragment pairs;
#pragma unroll
      for (int i = 0; i < C::kFragmentWords; i++)
        pairs[i] = __byte_perm(vectors[0][i / 2], vectors[1][i / 2], i % 2 ? 0x7632 : 0x5410);
      at<typename C::Fragment>(to) = pairs;
    } else {
      float rest[16];
#pragma unroll
      for (int i = 0; i < 16; i++) rest[i] = __uint_as_float(vectors[i / 4][i % 4]);
#pragma unroll
      for (int term = 0; term < C::kTerms; term++) {
        typename C::Fragment pairs;
#pragma unroll
        for (int i = 0; i < C::kFragmentWords; i++)
          pairs[i] = __byte_perm(__float_as_uint(rest[i]), __float_as_uint(rest[i + 8]), 0x7632);
        at<typename C::Fragment>(to + term * C::kTokens * C::kPitch) = pairs;
#pragma unroll
        for (int i = 0; i < 16; i++)
          rest[i] -= __uint_as_float(__float_as_uint(rest[i]) & 0xFFFF0000);
      }
    }
  }
};
