// BitNet's quantization of each token to int8, bit for bit as PyTorch does it in float32:
//   a = (1 / max(max|x|, 1e-5)) * 127,   q = round(x * a), ties to even.
#pragma once
#include "common/memory.cuh"

constexpr int kPieceValues = 16;

// Sixteen neighbouring values of one token.
template <class C>
struct ValuePiece {
  static constexpr int kVectors = kPieceValues * sizeof(typename C::Value) / 16;
  Words vectors[kVectors];

  DEVICE void load(const u8* token, int k, int k_end) {
#pragma unroll
    for (int i = 0; i < kVectors; i++) {
      const int offset = k * int(sizeof(typename C::Value)) + 16 * i;
      vectors[i] = load_piece<C::kIn * sizeof(typename C::Value)>(
          token + offset, k_end * int(sizeof(typename C::Value)) - offset);
    }
  }

  DEVICE float operator[](int index) const {
    using T = typename C::Value;
    if constexpr (kSame<T, float>) return __uint_as_float(vectors[index / 4][index % 4]);
    else return to_float(T{u16(vectors[index / 8][index / 2 % 4] >> index % 2 * 16)});
  }

  DEVICE void assign(const Vector<float, kPieceValues>& values) {
    using T = typename C::Value;
#pragma unroll
    for (int i = 0; i < 4 * kVectors; i++) {
      if constexpr (kSame<T, float>) vectors[i / 4][i % 4] = __float_as_uint(values[i]);
      else vectors[i / 4][i % 4] = round_pair<T>(values[2 * i], values[2 * i + 1]);
    }
  }
};

struct Quantization {
  static constexpr float kFloor = 1e-5f;
  // Adding 1.5 * 2^23 rounds to an integer, and leaves that integer in the low bits.
  static constexpr float kRounder = 12582912.f;
  float a, inverse;

  // The subtraction makes the inverse NaN for an infinite input too, as it is in PyTorch.
  DEVICE explicit Quantization(float largest)
      : a(__fmul_rn(__frcp_rn(largest), 127.f)),
        inverse(largest * (1.f / 127) + (largest - largest)) {}

  DEVICE float as_float(float x) const { return shifted(x) - kRounder; }
  DEVICE u32 as_bytes(float x0, float x1, float x2, float x3) const {
    return __byte_perm(two_bytes(x0, x1), two_bytes(x2, x3), 0x5410);
  }

 private:
  DEVICE float shifted(float x) const { return __fadd_rn(__fmul_rn(x, a), kRounder); }
  DEVICE u32 two_bytes(float low, float high) const {
    return __byte_perm(__float_as_uint(shifted(low)), __float_as_uint(shifted(high)), 0x40);
  }
};

// Word i of member m becomes word m of member i.
DEVICE Words transposed_in_quad(Words words) {
#pragma unroll
  for (int distance = 1; distance < 4; distance *= 2) {
    const bool upper = threadIdx.x & distance;
#pragma unroll
    for (int low = 0; low < 4; low++) {
      if (low & distance) continue;
      const int high = low + distance;
      const u32 traded = __shfl_xor_sync(~0u, upper ? words[low] : words[high], distance);
      words[low] = upper ? traded : words[low];
      words[high] = upper ? words[high] : traded;
    }
  }
  return words;
}

// Writes a piece of 16-bit floats, interleaved with its quad's for gemm/code_ring.cuh.
DEVICE void store_ordered(u8* to, const Words (&vectors)[2], bool inside) {
#pragma unroll
  for (int half = 0; half < 2; half++) {
    Words pairs;
#pragma unroll
    for (int i = 0; i < 4; i++)
      pairs[i] = __byte_perm(vectors[0][2 * half + i / 2], vectors[1][2 * half + i / 2],
                             i % 2 ? 0x7632 : 0x5410);
    pairs = transposed_in_quad(pairs);
    if (inside) at<Words>(to + 64 * half - 16 * int(threadIdx.x % 4)) = pairs;
  }
}

// Writes a piece as int8 in the order of pick_bytes, or as 16-bit floats in their own order.
// kOrdered also interleaves the words of each 64 inputs, for gemm/code_ring.cuh.
template <class Quantized, bool kOrdered, class Piece>
DEVICE void store_quantized(u8* to, const Piece& x, const Quantization& quantization, bool inside) {
  if constexpr (kSame<Quantized, Int8>) {
    Words words;
#pragma unroll
    for (int i = 0; i < 4; i++)
      words[i] = quantization.as_bytes(x[i], x[i + 4], x[i + 8], x[i + 12]);
    if constexpr (kOrdered) words = transposed_in_quad(words);
    if (inside) at<Words>(to) = words;
  } else {
    static_assert(!kOrdered);
    Vector<u32, 8> pairs;
#pragma unroll
    for (int i = 0; i < 8; i++)
      pairs[i] = round_pair<Quantized>(quantization.as_float(x[2 * i]),
                                       quantization.as_float(x[2 * i + 1]));
    if (inside) at<Vector<u32, 8>>(to) = pairs;
  }
}

// Quantizes kTokens tokens, padded with zeros to kLength, with a team of threads for each. The
// result has a gap of kGap bytes after every 64 values.
template <class C, class Quantized, int kTokens, int kLength, int kThreads, int kGap = 0,
          bool kOrdered = false>
struct Quantizer {
  static constexpr int kTeam = kThreads / kTokens;
  static constexpr int kTeamWarps = ceil_div(kTeam, 32);
  static constexpr int kTurns = ceil_div(kLength, kTeam* kPieceValues);
  // A second read costs a round trip, so values wait in registers if they fit.
  static constexpr bool kKeep = kTurns * sizeof(ValuePiece<C>) <= 256;

  ValuePiece<C> kept[kKeep ? kTurns : 1];

  // `maxima` is shared memory for kTokens * kTeamWarps floats. All threads call
  // transform(piece, k) together, on each piece as it is loaded.
  template <class Transform>
  DEVICE void run(const u8* x, int tokens, u8* to, int pitch, float* factors, float* maxima,
                  Transform transform) {
    static_assert(kTeam > 0 && (kTeam & (kTeam - 1)) == 0 && kLength % kPieceValues == 0);
    const int token = threadIdx.x / kTeam, teammate = threadIdx.x % kTeam;
    const u8* from = x + u64(token) * C::kIn * sizeof(typename C::Value);
    const int k_end = token < tokens ? C::kIn : 0;
    auto offset_of = [&](int turn) { return (turn * kTeam + teammate) * kPieceValues; };

#pragma unroll
    for (int turn = 0; turn < (kKeep ? kTurns : 0); turn++)
      kept[turn].load(from, offset_of(turn), k_end);
    float largest = Quantization::kFloor;
#pragma unroll(kKeep ? kTurns : 4)
    for (int turn = 0; turn < kTurns; turn++) {
      ValuePiece<C>& piece = kept[kKeep ? turn : 0];
      if (!kKeep) piece.load(from, offset_of(turn), k_end);
      transform(piece, offset_of(turn));
#pragma unroll
      for (int i = 0; i < kPieceValues; i += 2)
        largest = max_or_nan(largest, max_or_nan(fabsf(piece[i]), fabsf(piece[i + 1])));
    }
    largest = team_maximum(largest, maxima + token * kTeamWarps, teammate);

    const Quantization quantization(largest);
    if (teammate == 0) factors[token] = quantization.inverse;
#pragma unroll(kKeep ? kTurns : 4)
    for (int turn = 0; turn < kTurns; turn++) {
      ValuePiece<C>& piece = kept[kKeep ? turn : 0];
      if (!kKeep) piece.load(from, offset_of(turn), k_end), transform(piece, offset_of(turn));
      store_quantized<Quantized, kOrdered>(
          to + token * pitch + offset_of(turn) * sizeof(Quantized) + offset_of(turn) / 64 * kGap,
          piece, quantization, offset_of(turn) < kLength);
    }
  }

  DEVICE float team_maximum(float largest, float* maxima, int teammate) {
#pragma unroll
    for (int distance = 1; distance < lesser(kTeam, 32); distance *= 2)
      largest = max_or_nan(largest, __shfl_xor_sync(~0u, largest, distance));
    if constexpr (kTeamWarps > 1) {
      if (teammate % 32 == 0) maxima[teammate / 32] = largest;
      __syncthreads();
#pragma unroll
      for (int i = 0; i < kTeamWarps; i++) largest = max_or_nan(largest, maxima[i]);
    }
    return largest;
  }
};
