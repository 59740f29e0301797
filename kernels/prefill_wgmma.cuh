// Hopper's engine for the prefill kernel. One extra warpgroup has TMA fill a ring of activation
// tiles, and wgmma reads them from there while the other warps decode their next weights.
#pragma once
#include "prefill_weights.cuh"

static_assert(kWarps % 4 == 0 && kStages >= 2);
// Small tiles share a stage and its barriers, whose cost would otherwise show.
constexpr int kStageBytes = kStageSteps * kTileBytes;
constexpr int kThreads = 32 * (kWarps + 4);
// A block goes on to further tiles, so that their first loads overlap with its stores.
constexpr bool kPersistent = kRanks == 1 && kLayers == 1;

// Registers a thread: all start equal, then the feeding warpgroup gives its own to the others.
constexpr int kLaunchRegisters = 65536 / (kThreads * kResidentBlocks) / 8 * 8,
              kFeederRegisters = 24;
constexpr int kWorkerRegisters =
    lesser((kLaunchRegisters * (kWarps + 4) - kFeederRegisters * 4) / kWarps / 8 * 8, 240);
constexpr bool kMoveRegisters = kWorkerRegisters > kLaunchRegisters;

struct Engine {
  struct Barriers {
    u64 filled[kStages], drained[kStages];
  };

  u8* ring;
  Barriers& barriers;
  const TensorMap& map;
  int slot = 0, parity = 0, previous_slot = -1;

  DEVICE Engine(u8* ring, Barriers& barriers, const TensorMap& map)
      : ring(ring), barriers(barriers), map(map) {
    if (threadIdx.x == 0) {
      prefetch_tensor_map(map);
      for (int i = 0; i < kStages; i++) {
        init_barrier(&barriers.filled[i], 1);
        init_barrier(&barriers.drained[i], kWarps);
      }
      publish_barriers();
    }
    __syncthreads();
  }

  // The shuffle tells the compiler that the answer is the same across a warp.
  DEVICE bool is_feeder() const { return __shfl_sync(~0u, threadIdx.x / 32, 0) >= kWarps; }

  DEVICE void feed(u32 first, u32 tiles, int features) {
    if constexpr (kMoveRegisters) give_up_registers<kFeederRegisters>();
    wait_for_previous_kernel();
    if (threadIdx.x != 32 * kWarps) return;
    for (u32 index = first; index < (kPersistent ? tiles : first + 1); index += gridDim.x) {
      const Tile tile(index, features);
#pragma unroll 1
      for (int step = 0; step < kRankSteps; step += kStageSteps, advance()) {
        wait_for_phase(&barriers.drained[slot], parity ^ 1);
        arrive_expecting(&barriers.filled[slot], kStageBytes);
#pragma unroll
        for (int i = 0; i < kStageSteps; i++)
          copy_box(ring + slot * kStageBytes + i * kTileBytes, map,
                   tile.k_begin * sizeof(Operand) + (step + i) * kStepBytes, tile.first_token,
                   &barriers.filled[slot]);
      }
    }
  }

  DEVICE void become_worker() {
    if constexpr (kMoveRegisters) claim_registers<kWorkerRegisters>();
  }

  // Without the pins the zeroing sinks in among the wgmmas, and ptxas then runs them one at a time.
  DEVICE void begin(Sums& sums, const Operands&, const Tile&) { pin_all(sums); }

  DEVICE void await_stage() { wait_for_phase(&barriers.filled[slot], parity); }

  // `half_step` counts from the start of the stage.
  DEVICE void multiply(Sums& sums, const Fragments& fragments, int half_step) {
    const u32 tile = wgmma_address(ring) + slot * (kStageBytes / 16) +
                     (half_step / 2 * kTileBytes + half_step % 2 * kStepBytes / 2) / 16;
    wgmma_fence();
#pragma unroll
    for (int slice = 0; slice < 2; slice++)
#pragma unroll
      for (int i = 0; i < kTiles; i++)
        wgmma<Operand>(sums[i], fragments[slice][i], tile + 2 * slice);
    wgmma_commit();
  }

  // Returns once the half step before this one is done, so that its fragments may be overwritten.
  DEVICE void retire(bool first_of_stage, bool last_of_stage) {
    wgmma_wait<1>();
    if (first_of_stage) release_previous();
    if (last_of_stage) {
      previous_slot = slot;
      advance();
    }
  }

  DEVICE void end(Sums& sums) {
    wgmma_wait<0>();
    pin_all(sums);
    release_previous();
    previous_slot = -1;
  }

 private:
  DEVICE void advance() {
    parity ^= slot == kStages - 1;
    slot = slot == kStages - 1 ? 0 : slot + 1;
  }

  DEVICE void release_previous() {
    if (previous_slot >= 0 && threadIdx.x % 32 == 0) arrive(&barriers.drained[previous_slot]);
  }

  DEVICE static void pin_all(Sums& sums) {
#pragma unroll
    for (int i = 0; i < kTiles * kTokens / 2; i++) pin(sums[i % kTiles][i / kTiles]);
  }
};
