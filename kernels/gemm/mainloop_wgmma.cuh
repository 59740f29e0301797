// Hopper's mainloop for the GEMM. One extra warpgroup has TMA fill a ring of activation
// tiles, and wgmma reads them from there while the other warps dequantize their next weights.
#pragma once
#include "gemm/weight_loader.cuh"
#include "gemm/token_ring.cuh"

template <class C>
struct WgmmaMainloop : TokenRing<C> {
  using TokenRing<C>::TokenRing;
  // A block goes on to further tiles, so that their first loads overlap with its stores.
  static constexpr bool kPersistent = C::kSplitK == 1 && C::kLayers == 1;

  // Registers a thread: all start equal, then the producer warpgroup gives its own to the others.
  static constexpr int kLaunchRegisters = 65536 / (C::kThreads * C::kResidentBlocks) / 8 * 8;
  static constexpr int kProducerRegisters = 24;
  static constexpr int kConsumerRegisters = lesser(
      (kLaunchRegisters * (C::kWarps + 4) - kProducerRegisters * 4) / C::kWarps / 8 * 8, 240);
  static constexpr bool kMoveRegisters = kConsumerRegisters > kLaunchRegisters;

  DEVICE bool is_producer() const { return warp_index() >= C::kWarps; }

  DEVICE void become_producer() {
    if constexpr (kMoveRegisters) give_up_registers<kProducerRegisters>();
  }

  DEVICE void produce(const Tile& tile) {
#pragma unroll 1
    for (int step = 0; step < C::kRankSteps; step += C::kStageSteps, this->next.advance())
      this->load_stage(tile.first_token, tile.k_begin + step * C::kStepK);
  }

  DEVICE void become_consumer() {
    if constexpr (kMoveRegisters) claim_registers<kConsumerRegisters>();
  }

  DEVICE void begin(typename C::Accumulators& sums, const Operands<C>&, const Tile&) {
    this->pin_all(sums);
  }

  // `half_step` counts from the start of the stage.
  DEVICE void multiply(typename C::Accumulators& sums, const typename C::Fragments& fragments,
                       int half_step) {
    const u32 tile = this->stage_address() +
                     (half_step / 2 * C::kTileBytes + half_step % 2 * kStepBytes / 2) / 16;
    wgmma_fence();
#pragma unroll
    for (int slice = 0; slice < 2; slice++)
#pragma unroll
      for (int i = 0; i < C::kTiles; i++)
        wgmma<typename C::Mma>(sums[i], fragments[slice][i], tile + 2 * slice);
    wgmma_commit();
  }
};
