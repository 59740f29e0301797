// The prefill kernel's engine for GPUs without wgmma: cp.async fills the ring of activation tiles,
// and each warp reads them with ldmatrix into mma.sync.
#pragma once
#include "prefill_weights.cuh"

static_assert(kStages >= 2);

struct Engine {
  struct Barriers {};
  // Rows of x are padded to whole pieces; int8 values to 16 values, whatever type holds them.
  static constexpr int kPitch = round_up(kIn, kInt8 ? 16 : 8) * sizeof(Operand);

  u8* ring;
  const u8* x;
  const int tokens, k_begin, steps;

  DEVICE Engine(u8* ring, Barriers&, const TensorMap&, const Operands& operands, int first_token,
                int k_begin, int steps)
      : ring(ring), x(operands.x + u64(first_token) * kPitch), tokens(operands.tokens - first_token),
        k_begin(k_begin), steps(steps) {}

  DEVICE void start() {
#pragma unroll
    for (int step = 0; step < kStages - 1; step++) fetch(step);
  }

  DEVICE void await(u32 step) {
    wait_for_copies<kStages - 2>();
    __syncthreads();
    fetch(step + kStages - 1);
  }

  DEVICE void multiply(Sum (&sums)[kTiles][kTokens / 2], const Fragments& fragments, u32 step, int half) {
    const int lane = threadIdx.x % 32;
    const u8* first = piece(step, lane % 8, 4 * half + lane / 8);
#pragma unroll
    for (int eight = 0; eight < kTokens / 8; eight++) {
      const Words b = load_four_matrices(first + 8 * eight * kStepBytes);
#pragma unroll
      for (int slice = 0; slice < 2; slice++)
#pragma unroll
        for (int i = 0; i < kTiles; i++)
          mma<Operand>(&sums[i][4 * eight], fragments[slice][i], b[2 * slice], b[2 * slice + 1]);
    }
  }

  DEVICE void adopt(Sum (&)[kTiles][kTokens / 2]) {}
  DEVICE void finish(Sum (&)[kTiles][kTokens / 2]) {}

 private:
  // The swizzle puts the same piece of eight neighbouring tokens in different banks.
  DEVICE u8* piece(u32 step, int token, int index) const {
    return ring + step % kStages * kTileBytes + token * kStepBytes + (index ^ token % 8) * 16;
  }

  DEVICE void fetch(u32 step) {
    if (step < steps)
      share_out<kTokens * 8, kThreads>([&](u32 index) {
        const int token = index / 8, offset = k_begin * sizeof(Operand) + step * kStepBytes + index % 8 * 16;
        copy_piece<kPitch>(piece(step, token, index % 8), x + u64(lesser(token, tokens - 1)) * kPitch + offset,
                           kPitch - offset);
      });
    commit_copies();
  }
};
