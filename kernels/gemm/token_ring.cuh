// A ring of token tiles in shared memory. One thread has TMA fill it, and wgmma reads from it.
#pragma once
#include "gemm/tiles.cuh"

template <int kSlots>
struct RingPosition {
  int slot = 0, parity = 0;

  DEVICE void advance() {
    parity ^= slot == kSlots - 1;
    slot = slot == kSlots - 1 ? 0 : slot + 1;
  }
};

// The shuffle tells the compiler that the answer is the same across a warp.
DEVICE int warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

template <class C>
struct TokenRing {
  static_assert(C::kWarps % 4 == 0 && C::kStages >= 2);
  struct Barriers {
    u64 filled[C::kStages], drained[C::kStages];
  };

  u8* ring;
  Barriers& barriers;
  const TensorMap& map;
  RingPosition<C::kStages> next;
  int previous_slot = -1;

  // Also publishes the barriers that thread 0 has made before.
  DEVICE TokenRing(u8* ring, Barriers& barriers, const TensorMap& map)
      : ring(ring), barriers(barriers), map(map) {
    if (threadIdx.x == 0) {
      prefetch_tensor_map(map);
      for (int i = 0; i < C::kStages; i++) {
        init_barrier(&barriers.filled[i], 1);
        init_barrier(&barriers.drained[i], C::kWarps);
      }
      publish_barriers();
    }
    __syncthreads();
  }

  DEVICE void load_stage(int first_token, int k) {
    wait_for_phase(&barriers.drained[next.slot], next.parity ^ 1);
    arrive_expecting(&barriers.filled[next.slot], C::kStageBytes);
#pragma unroll
    for (int i = 0; i < C::kStageSteps; i++)
      tma_load(ring + next.slot * C::kStageBytes + i * C::kTileBytes, map,
               k * sizeof(typename C::Operand) + i * kStepBytes, first_token,
               &barriers.filled[next.slot]);
  }

  DEVICE void await_stage() { wait_for_phase(&barriers.filled[next.slot], next.parity); }

  DEVICE u32 stage_address() const {
    return wgmma_address(ring) + next.slot * (C::kStageBytes / 16);
  }

  // Returns once the group of wgmmas before this one is done, and has let go of its operands.
  DEVICE void retire(bool first_of_stage, bool last_of_stage) {
    wgmma_wait<1>();
    if (first_of_stage) release_previous();
    if (last_of_stage) {
      previous_slot = next.slot;
      next.advance();
    }
  }

  DEVICE void end(typename C::Accumulators& sums) {
    wgmma_wait<0>();
    pin_all(sums);
    release_previous();
    previous_slot = -1;
  }

  // Without this the zeroing sinks in among the wgmmas, and ptxas then runs them one at a time.
  DEVICE static void pin_all(typename C::Accumulators& sums) {
#pragma unroll
    for (int i = 0; i < C::kTiles * C::kTokens / 2; i++) pin(sums[i % C::kTiles][i / C::kTiles]);
  }

 private:
  DEVICE void release_previous() {
    if (previous_slot >= 0 && threadIdx.x % 32 == 0) arrive(&barriers.drained[previous_slot]);
  }
};
