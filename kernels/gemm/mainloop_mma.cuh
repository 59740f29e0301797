// The GEMM's mainloop for GPUs without wgmma: cp.async fills the ring of activation
// tiles, and each warp reads them with ldmatrix into mma.sync.
#pragma once
#include "gemm/weight_loader.cuh"

template <class C>
struct MmaMainloop {
  static_assert(C::kStages >= 2 && C::kStageSteps == 1);
  struct Barriers {};
  // Rows of x are padded to whole pieces; int8 values to 16 values, whatever type holds them.
  static constexpr int kPitch = round_up(C::kIn, C::kInt8 ? 16 : 8) * sizeof(typename C::Operand);

  u8* ring;
  const u8* x;
  int tokens, first_byte;
  u32 step = 0;

  DEVICE MmaMainloop(u8* ring, Barriers&, const TensorMap&) : ring(ring) {}

  DEVICE bool is_producer() const { return false; }
  DEVICE void become_producer() {}
  DEVICE void produce(int, int, int) {}
  DEVICE void become_consumer() {}

  DEVICE void begin(typename C::Accumulators&, const Operands<C>& operands, int first_token,
                    int k_begin) {
    x = operands.x + u64(first_token) * kPitch;
    tokens = operands.tokens - first_token;
    first_byte = k_begin * sizeof(typename C::Operand);
#pragma unroll
    for (int ahead = 0; ahead < C::kStages - 1; ahead++) fetch(ahead);
  }

  DEVICE void await_stage() {
    wait_for_copies<C::kStages - 2>();
    __syncthreads();
    fetch(step + C::kStages - 1);
  }

  DEVICE void multiply(typename C::Accumulators& sums, const typename C::Fragments& fragments,
                       int half) {
    const int lane = threadIdx.x % 32;
    const u8* first = piece(step, lane % 8, 4 * half + lane / 8);
#pragma unroll
    for (int eight = 0; eight < C::kTokens / 8; eight++) {
      const Words b = load_four_matrices(first + 8 * eight * kStepBytes);
#pragma unroll
      for (int slice = 0; slice < 2; slice++)
#pragma unroll
        for (int i = 0; i < C::kTiles; i++)
          mma<typename C::Operand>(&sums[i][4 * eight], fragments[slice][i], b[2 * slice],
                                   b[2 * slice + 1]);
    }
  }

  DEVICE void retire(bool, bool last_of_stage) { step += last_of_stage; }
  DEVICE void end(typename C::Accumulators&) {}

 private:
  // The swizzle puts the same piece of eight neighbouring tokens in different banks.
  DEVICE u8* piece(u32 of_step, int token, int index) const {
    return ring + of_step % C::kStages * C::kTileBytes + token * kStepBytes +
           (index ^ token % 8) * 16;
  }

  DEVICE void fetch(u32 of_step) {
    if (of_step < C::kRankSteps) {
      const int token = threadIdx.x / 8,
                offset = first_byte + of_step * kStepBytes + threadIdx.x % 8 * 16;
      u8* to = piece(of_step, token, threadIdx.x % 8);
      const u8* from = x + u64(token) * kPitch + offset;
#pragma unroll
      for (int down = 0; down < C::kTokens; down += C::kThreads / 8)
        if (down + C::kThreads / 8 <= C::kTokens || token + down < C::kTokens)
          copy_piece<kPitch>(to + down * kStepBytes, from + u64(down) * kPitch,
                             token + down < tokens ? kPitch - offset : 0);
    }
    commit_copies();
  }
};
