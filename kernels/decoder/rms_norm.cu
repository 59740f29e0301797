// What lies between two products of a decoder when there are several tokens, one to a block:
//
//   with kAdd, x += other;   out = norm(gate(x, other)).
//
// Python defines Value, Input (the type of x), kWidth, kThreads, kAdd, kGate and kNorm.
#include "decoder/math.cuh"

using Value = Config::Value;
using Input = Config::Input;
constexpr int kWidth = Config::kWidth, kThreads = Config::kThreads, kGate = Config::kGate;
constexpr int kSharedBytes = Config::kSharedBytes;
constexpr bool kAdd = Config::kAdd, kNorm = Config::kNorm;

constexpr int kPiece = gcd(kWidth, 8);
constexpr int kTurns = ceil_div(kWidth, kThreads* kPiece);
static_assert(kPiece >= 2 && sizeof(BlockNorm<kThreads / 32>) <= kSharedBytes);

struct NormalizeOperands {
  Input* x;
  const Value* other;
  const Value* norm_weight;
  Value* out;
  float eps;
};

extern "C" __global__ void __launch_bounds__(kThreads)
    bitlinear_rms_norm(const NormalizeOperands operands) {
  auto column = [](int turn) { return int(turn * kThreads + threadIdx.x) * kPiece; };
  const u64 row = u64(blockIdx.x) * kWidth;
  pdl_wait();
  pdl_trigger();

  Vector<float, kPiece> values[kTurns];
  Vector<Value, kPiece> weights[kTurns];
  float squares = 0;
#pragma unroll
  for (int turn = 0; turn < kTurns; turn++) {
    if (column(turn) >= kWidth) break;
    if constexpr (kNorm)
      weights[turn] = at<Vector<Value, kPiece>>(operands.norm_weight + column(turn));
    values[turn] = load_floats<kPiece>(operands.x + row + column(turn));
    if constexpr (kAdd || kGate != kNoGate) {
      const Vector<float, kPiece> other = load_floats<kPiece>(operands.other + row + column(turn));
#pragma unroll
      for (int i = 0; i < kPiece; i++)
        values[turn][i] =
            kAdd ? values[turn][i] + other[i] : gated<kGate>(values[turn][i], other[i]);
    }
    if constexpr (kAdd) store_floats(operands.x + row + column(turn), values[turn]);
#pragma unroll
    for (int i = 0; i < kPiece; i++) squares += values[turn][i] * values[turn][i];
  }

  float gain = 1.f;
  if constexpr (kNorm) {
    auto& norm = at<BlockNorm<kThreads / 32>>(shared_memory());
    norm.share(squares);
    __syncthreads();
    gain = norm.gain(kWidth, operands.eps);
  }
#pragma unroll
  for (int turn = 0; turn < kTurns; turn++) {
    if (column(turn) >= kWidth) break;
#pragma unroll
    for (int i = 0; i < kPiece; i++)
      if constexpr (kNorm) values[turn][i] *= gain * to_float(weights[turn][i]);
    store_floats(operands.out + row + column(turn), values[turn]);
  }
}
