// Hopper's engine for the prefill kernel: TMA fills a ring of activation tiles, and wgmma reads
// them from there while the warps decode the next weights.
//
// Thread 0 feeds the ring between its own instructions. A producer warp would be a third warp on
// one scheduler, and so take a third of the registers that the accumulators need.
#pragma once
#include "prefill_weights.cuh"

static_assert(kWarps % 4 == 0 && kStages >= 3);

struct Engine {
  struct Barriers { u64 filled[kStages], drained[kStages]; };

  u8* ring;
  Barriers& barriers;
  const TensorMap& map;
  const int first_token, k_begin, steps;

  DEVICE Engine(u8* ring, Barriers& barriers, const TensorMap& map, const Operands&, int first_token,
                int k_begin, int steps)
      : ring(ring), barriers(barriers), map(map), first_token(first_token), k_begin(k_begin), steps(steps) {
    if (threadIdx.x == 0) {
      prefetch_tensor_map(map);
      for (int slot = 0; slot < kStages; slot++) {
        init_barrier(&barriers.filled[slot], 1);
        init_barrier(&barriers.drained[slot], kWarps);
      }
      publish_barriers();
    }
    __syncthreads();
  }

  DEVICE void start() {
    if (threadIdx.x == 0)
      for (int step = 0; step < lesser(kStages, steps); step++) fetch(step);
    __syncwarp();
  }

  // Without this the zeroing may sink in among the wgmmas, and ptxas then runs them one at a time.
  DEVICE void adopt(Sum (&sums)[kTiles][kTokens / 2]) {
#pragma unroll
    for (int i = 0; i < kTiles * kTokens / 2; i++) pin(sums[i % kTiles][i / kTiles]);
  }

  DEVICE void await(u32 step) { wait_for_phase(&barriers.filled[step % kStages], step / kStages % 2); }

  // Returns once the previous half step is done, so that its fragments may be overwritten.
  DEVICE void multiply(Sum (&sums)[kTiles][kTokens / 2], const Fragments& fragments, u32 step, int half) {
    const u8* tile = ring + step % kStages * kTileBytes + half * kStepBytes / 2;
    wgmma_fence();
#pragma unroll
    for (int slice = 0; slice < 2; slice++)
#pragma unroll
      for (int i = 0; i < kTiles; i++) wgmma<Operand>(sums[i], fragments[slice][i], tile + 32 * slice);
    wgmma_commit();
    // Refilling two steps behind leaves the other warps time to drain the slot.
    if (half == 1 && threadIdx.x == 0 && step >= kLag && step - kLag + kStages < steps) {
      wait_for_phase(&barriers.drained[(step - kLag) % kStages], (step - kLag) / kStages % 2);
      fetch(step - kLag + kStages);
    }
    __syncwarp();
    wgmma_wait<1>();
    if (half == 0 && step > 0 && threadIdx.x % 32 == 0) arrive(&barriers.drained[(step - 1) % kStages]);
  }

  DEVICE void finish(Sum (&sums)[kTiles][kTokens / 2]) {
    wgmma_wait<0>();
    adopt(sums);
  }

 private:
  static constexpr int kLag = kWarps == 4 ? 1 : 2;

  DEVICE void fetch(u32 step) {
    copy_box(ring + step % kStages * kTileBytes, map, k_begin * sizeof(Operand) + step * kStepBytes,
             first_token, kTileBytes, &barriers.filled[step % kStages]);
  }
};
