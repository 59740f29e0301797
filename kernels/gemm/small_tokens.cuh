// How tokens reach the small GEMM's tensor cores. The block loads a stage of them into
// registers, and arranges them in shared memory once for all its warps:
//
//     int8       as they come, since quantize.cuh has put them in the order of pick_bytes
//     16 bits    input i beside input i + 8, which is the order of pick_halves
//     float32    likewise, as three bfloat16 terms whose sum is exact, each with rows of its own
#pragma once
#include "common/memory.cuh"

using Incoming = Choose<kInt8, Int8, Value>::Type;
constexpr int kTerms = kSame<Incoming, float> ? 3 : 1;
using Operand = Choose<kTerms == 3, BFloat16, Incoming>::Type;

// Sixteen inputs of one term of one token, as B operands.
constexpr int kFragmentWords = 4 * sizeof(Operand);
using Fragment = Vector<u32, kFragmentWords>;

// Sixteen bytes after every 64 inputs, and the pitch, keep the lanes in different banks.
DEVICE constexpr int staged_offset(int input) { return input * sizeof(Operand) + input / 64 * 16; }
DEVICE constexpr int staged_pitch(int inputs) {
  return round_up(staged_offset(inputs) - 64, 128) + 64;
}

// A thread takes the same sixteen inputs of each stage, from every kDown-th token. kFull promises
// that no stage hangs over the block's last input.
template <int kStageK, int kThreads, bool kFull>
struct TokenStream {
  static constexpr int kAcross = kStageK / 16, kDown = kThreads / kAcross;
  static constexpr int kPieces = ceil_div(kTokens, kDown), kVectors = sizeof(Incoming);
  static constexpr int kTokenBytes = (kInt8 ? round_up(kIn, 16) : kIn) * sizeof(Incoming);
  static constexpr int kPitch = staged_pitch(kStageK);
  // Whether a thread can hold the next stage through a product. In a small block it is too much.
  static constexpr bool kAhead = kPieces * kVectors <= 8;
  static constexpr bool kNeedsZeros = !kFull || !kAhead;

  const u8* global;
  int shared_offset, tokens_left, bytes_left;
  // Without zeros, the old values stay where a token is missing. Their results are dropped.
  Words fetched[kPieces][kVectors] = {};

  DEVICE TokenStream(const u8* x, int first_token, int tokens, int k_begin, int k_end) {
    const int token = threadIdx.x / kAcross, input = threadIdx.x % kAcross * 16;
    global = x + u64(first_token + token) * kTokenBytes + (k_begin + input) * sizeof(Incoming);
    shared_offset = token * kPitch + staged_offset(input);
    tokens_left = tokens - token;
    bytes_left = (k_end - k_begin - input) * int(sizeof(Incoming));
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
    global += kStageK * sizeof(Incoming);
    bytes_left -= kStageK * sizeof(Incoming);
  }

  DEVICE void arrange(u8* stage) const {
#pragma unroll
    for (int piece = 0; piece < kPieces; piece++) {
      const int token = piece * kDown;
      if (token + kDown > kTokens && token + threadIdx.x / kAcross >= kTokens) break;
      write(stage + shared_offset + token * kPitch, fetched[piece]);
    }
  }

 private:
  DEVICE static void write(u8* to, const Words (&vectors)[kVectors]) {
    if constexpr (kInt8) {
      at<Words>(to) = vectors[0];
    } else if constexpr (kTerms == 1) {
      Fragment pairs;
#pragma unroll
      for (int i = 0; i < kFragmentWords; i++)
        pairs[i] = __byte_perm(vectors[0][i / 2], vectors[1][i / 2], i % 2 ? 0x7632 : 0x5410);
      at<Fragment>(to) = pairs;
    } else {
      float rest[16];
#pragma unroll
      for (int i = 0; i < 16; i++) rest[i] = __uint_as_float(vectors[i / 4][i % 4]);
#pragma unroll
      for (int term = 0; term < kTerms; term++) {
        Fragment pairs;
#pragma unroll
        for (int i = 0; i < kFragmentWords; i++)
          pairs[i] = __byte_perm(__float_as_uint(rest[i]), __float_as_uint(rest[i + 8]), 0x7632);
        at<Fragment>(to + term * kTokens * kPitch) = pairs;
#pragma unroll
        for (int i = 0; i < 16; i++)
          rest[i] -= __uint_as_float(__float_as_uint(rest[i]) & 0xFFFF0000);
      }
    }
  }
};
