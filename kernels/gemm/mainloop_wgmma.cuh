// Hopper's mainloop for the GEMM. One extra warpgroup has TMA fill a ring of activation
// tiles, and wgmma reads them from there while the other warps dequantize their next weights.
#pragma once
#include "gemm/weight_loader.cuh"
#include "gemm/token_ring.cuh"

template <class C>
struct WgmmaMainloop : TokenRing<C>, RegisterSplit<C, C::kWarps, 4> {
  using TokenRing<C>::TokenRing;

  DEVICE bool is_producer() const { return warp_index() >= C::kWarps; }

  DEVICE void begin(typename C::Accumulators& sums, const Operands<C>&, int, int) { pin_all(sums); }

  // `half_step` counts from the start of the stage.
  DEVICE void multiply(typename C::Accumulators& sums, const typename C::Fragments& fragments,
                       int half_step) {
    // As a 64-bit sum, each descriptor takes one instruction and not three.
    const u64 tile = wgmma_tile(this->stage_address(), 1024) +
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
