// Hopper's mainloop for the GEMM. One extra warpgroup has TMA fill a ring of activation
// tiles, and wgmma reads them from there while the other warps dequantize their next weights.
#pragma once
#include "gemm/weight_loader.cuh"
#include "gemm/token_ring.cuh"

constexpr int kThreads = 32 * (kWarps + 4);
// A block goes on to further tiles, so that their first loads overlap with its stores.
constexpr bool kPersistent = kSplitK == 1 && kLayers == 1;

// Registers a thread: all start equal, then the producer warpgroup gives its own to the others.
constexpr int kLaunchRegisters = 65536 / (kThreads * kResidentBlocks) / 8 * 8,
              kProducerRegisters = 24;
constexpr int kConsumerRegisters =
    lesser((kLaunchRegisters * (kWarps + 4) - kProducerRegisters * 4) / kWarps / 8 * 8, 240);
constexpr bool kMoveRegisters = kConsumerRegisters > kLaunchRegisters;

struct Mainloop : TokenRing {
  using TokenRing::TokenRing;

  DEVICE bool is_producer() const { return warp_index() >= kWarps; }

  DEVICE void become_producer() {
    if constexpr (kMoveRegisters) give_up_registers<kProducerRegisters>();
  }

  DEVICE void produce(const Tile& tile) {
#pragma unroll 1
    for (int step = 0; step < kRankSteps; step += kStageSteps, next.advance())
      load_stage(tile.first_token, tile.k_begin + step * kStepK);
  }

  DEVICE void become_consumer() {
    if constexpr (kMoveRegisters) claim_registers<kConsumerRegisters>();
  }

  DEVICE void begin(Accumulators& sums, const Operands&, const Tile&) { pin_all(sums); }

  // `half_step` counts from the start of the stage.
  DEVICE void multiply(Accumulators& sums, const Fragments& fragments, int half_step) {
    const u32 tile =
        stage_address() + (half_step / 2 * kTileBytes + half_step % 2 * kStepBytes / 2) / 16;
    wgmma_fence();
#pragma unroll
    for (int slice = 0; slice < 2; slice++)
#pragma unroll
      for (int i = 0; i < kTiles; i++)
        wgmma<Operand>(sums[i], fragments[slice][i], tile + 2 * slice);
    wgmma_commit();
  }
};
