// The GEMM for many tokens of 16-bit input, where the tensor cores set the pace.
//
// A block owns kFeatures features and kTokens tokens. Weights are dequantized into registers,
// with their bases scaled and summed first, so the tensor cores do the work of one dense product.
// Where tiles are too few to fill the GPU, the kSplitK blocks of a cluster split the inputs.
#pragma once
#include "common/prefetch.cuh"
#include "common/split_k.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/mainloop_mma.cuh"
#include "gemm/mainloop_wgmma.cuh"

template <class C>
struct Gemm {
  using Mainloop = Choose<C::kWgmma, WgmmaMainloop<C>, MmaMainloop<C>>;
  using Partials = PartialSums<C::kSplitK, 1, C::kWarps * C::kEights, C::kTiles>;
  static constexpr int kNumKTiles = ceil_div(C::kRankSteps, C::kKTileSteps);
  // A warp stalls on a burst of loads, so those of several bases are spread over half steps.
  static constexpr int kFetchParts = C::kBases > 1 ? 4 : 0;
  static_assert(C::kLaneFeatures <= 4 && C::kKTileSteps % C::kStageSteps == 0);

  struct Shared {
    alignas(16) u8 ring[C::kStages * C::kStageBytes];
    WeightStaging<C> staging[C::kWarps];
    TokenTerms<C> token_terms[C::kWarps];
    alignas(16) u8 partials[C::kSplitK > 1 ? sizeof(Partials) : 16];
    typename Mainloop::Barriers barriers;
  };

  // Each thread calls await_inputs(is_consumer) before its first read of global memory.
  template <class Await>
  DEVICE static void run(const Operands<C>& operands, const TensorMap& map, const TensorMap&,
                         Shared& shared, Schedule<C> schedule, Await await_inputs) {
    Partials& partials = at<Partials>(shared.partials);
    const Weight<C>& weight = operands.weight;
    const int k_begin = cluster_rank<C::kSplitK>() * C::kRankK, warp = threadIdx.x / 32;
    Tile tile = schedule.tile();

    if (tile.first_token == 0)
      prefetch_weights(weight, tile.first_feature, k_begin, lesser(k_begin + C::kRankK, C::kIn));
    Mainloop mainloop(shared.ring, shared.barriers, map);
    partials.open();
    if (mainloop.is_producer()) {
      mainloop.become_producer();
      await_inputs(false);
      if (threadIdx.x == 32 * C::kWarps) {
        do mainloop.produce(schedule.tile().first_token, k_begin, C::kRankK);
        while (schedule.advance());
      }
      partials.await_opening();
    } else {
      mainloop.become_consumer();
      WeightLoader<C> loader(weight, shared.staging[warp]);
      loader.aim(tile, k_begin);
      await_inputs(true);
      loader.fetch_k_tile();
      for (bool more = true; more;) {
        typename C::Accumulators sums = {};
        typename C::Fragments fragments[2];
        Epilogue<C> epilogue(operands, shared.token_terms[warp], tile, warp);
        epilogue.start_loading(schedule.out_rows);
        mainloop.begin(sums, operands, tile.first_token, k_begin);
        loader.measure_scales();
        loader.share_k_tile();
        if (!kFetchParts && kNumKTiles > 1) loader.fetch_k_tile();
        loader.read(0);
#pragma unroll 1
        for (int k_tile = 0; k_tile < C::kRankSteps / C::kKTileSteps; k_tile++)
          multiply_k_tile<C::kKTileSteps>(sums, fragments, loader, mainloop,
                                          kNumKTiles - 1 - k_tile);
        multiply_k_tile<C::kRankSteps % C::kKTileSteps>(sums, fragments, loader, mainloop, 0);

        if ((more = schedule.advance())) {
          tile = schedule.tile();
          loader.aim(tile, k_begin);
          loader.fetch_k_tile();
        }
        epilogue.finish_loading();
#pragma unroll
        for (int row = 0; row < C::kLaneFeatures; row++)
          epilogue.terms[row].factor *= loader.magnitudes[row];
        mainloop.end(sums);
        epilogue.write(sums, partials, 0);
      }
    }
  }

 private:
  // Unrolled whole: a warp has few others to hide behind, so each branch and address in here shows.
  template <int kSteps>
  DEVICE static void multiply_k_tile(typename C::Accumulators& sums,
                                     typename C::Fragments (&fragments)[2], WeightLoader<C>& loader,
                                     Mainloop& mainloop, int k_tiles_after) {
#pragma unroll
    for (int half_step = 0; half_step < 2 * kSteps; half_step++) {
      const int in_stage = half_step % (2 * C::kStageSteps);
      loader.dequantize(fragments[half_step % 2]);
      if (in_stage == 0) mainloop.await_stage();
      loader.read((half_step + 1) % (2 * C::kKTileSteps));
      mainloop.multiply(sums, fragments[half_step % 2], in_stage);
      // The last words of this K tile are in registers now, so the staging buffer is free.
      if (half_step == 2 * C::kKTileSteps - 2 && k_tiles_after > 0) {
        loader.share_k_tile();
        if (!kFetchParts && k_tiles_after > 1) loader.fetch_k_tile();
      }
      if (half_step < kFetchParts && k_tiles_after > 0) loader.fetch_k_tile(half_step, kFetchParts);
      mainloop.retire(in_stage == 0,
                      in_stage == 2 * C::kStageSteps - 1 || half_step == 2 * kSteps - 1);
    }
  }
};
