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

// All threads start with equal registers. Then a whole producer warpgroup gives its own away.
template <class C, int kConsumerWarps, int kProducerWarps>
struct RegisterSplit {
  static constexpr int kLaunch = 65536 / (C::kThreads * C::kResidentBlocks) / 8 * 8, kProducer = 24;
  static constexpr int kConsumer =
      lesser((kLaunch * (kConsumerWarps + 4) - kProducer * 4) / kConsumerWarps / 8 * 8, 240);
  static constexpr bool kMoves = kProducerWarps == 4 && kConsumer > kLaunch;

  DEVICE static void become_producer() {
    if constexpr (kMoves) give_up_registers<kProducer>();
  }
  DEVICE static void become_consumer() {
    if constexpr (kMoves) claim_registers<kConsumer>();
  }
};

// Without this the zeroing sinks in among the wgmmas, and ptxas then runs them one at a time.
template <class Sum, int kTiles, int kCount>
DEVICE void pin_all(Sum (&sums)[kTiles][kCount]) {
#pragma unroll
  for (int i = 0; i < kTiles * kCount; i++) pin(sums[i % kTiles][i / kTiles]);
}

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

  // Also publishes the barriers that the thread which `opens` these has made before.
  DEVICE TokenRing(u8* ring, Barriers& barriers, const TensorMap& map,
                   bool opens = threadIdx.x == 0)
      : ring(ring), barriers(barriers), map(map) {
    if (opens) {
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

  // Loads the stages of `inputs` inputs, each as soon as its slot is free.
  DEVICE void produce(int first_token, int k_begin, int inputs) {
#pragma unroll 1
    for (int k = 0; k < inputs; k += C::kStageSteps * C::kStepK, next.advance())
      load_stage(first_token, k_begin + k);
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

  // Returns once all wgmmas are done.
  DEVICE void drain(bool last_of_stage) {
    wgmma_wait<0>();
    if (!last_of_stage) return;
    release(next.slot);
    next.advance();
  }

  template <class Sums>
  DEVICE void end(Sums& sums) {
    wgmma_wait<0>();
    pin_all(sums);
    release_previous();
    previous_slot = -1;
  }

 private:
  DEVICE void release(int slot) {
    if (threadIdx.x % 32 == 0) arrive(&barriers.drained[slot]);
  }
  DEVICE void release_previous() {
    if (previous_slot >= 0) release(previous_slot);
  }
};
