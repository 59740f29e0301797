// Adds the outputs of a token's experts, each times its share, to the residual stream.
#pragma once
#include "decoder/math.cuh"

template <class C>
struct CombineExperts {
  static constexpr int kPiece = gcd(C::kWidth, 4);
  static constexpr int kSegments = ceil_div(C::kWidth, kPiece* C::kThreads);

  struct Operands {
    const typename C::Value* outputs;
    const float* shares;
    float* residual;
  };
  struct Shared {};

  const Operands& operands;
  const u64 token;
  const int column;

  DEVICE CombineExperts(const Operands& operands, Shared&, u32 block)
      : operands(operands),
        token(block / kSegments),
        column((block % kSegments * C::kThreads + threadIdx.x) * kPiece) {}
  DEVICE bool idle() const { return false; }

  DEVICE void run() const {
    if (column >= C::kWidth) return;
    float* residual = operands.residual + token * C::kWidth + column;
    Vector<float, kPiece> sums = load_floats<kPiece>(residual);
#pragma unroll
    for (int place = 0; place < C::kActive; place++) {
      const u64 row = token * C::kActive + place;
      const auto output = load_floats<kPiece>(operands.outputs + row * C::kWidth + column);
#pragma unroll
      for (int i = 0; i < kPiece; i++) sums[i] += output[i] * operands.shares[row];
    }
    store_floats(residual, sums);
  }
};
