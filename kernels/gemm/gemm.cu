// The product for many tokens of 16-bit input, where the tensor cores set the pace.
//
// A block owns kFeatures features and kTokens tokens. Weights are dequantized into registers,
// with their bases scaled and summed first, so the tensor cores do the work of one dense product.
// Where tiles are too few to fill the GPU, the kSplitK blocks of a cluster split the inputs.
#ifdef WGMMA_INSTRUCTION
#include "gemm/mainloop_wgmma.cuh"
#else
#include "gemm/mainloop_mma.cuh"
#endif
#include "common/split_k.cuh"
#include "common/prefetch.cuh"
#include "gemm/epilogue.cuh"

constexpr int kNumKTiles = ceil_div(kRankSteps, kKTileSteps);
// A warp stalls on a burst of loads, so those of several bases are spread over half steps.
constexpr int kFetchParts = kBases > 1 ? 4 : 0;

using Partials = PartialSums<kSplitK, 1, kWarps * kEights, kTiles>;

struct Shared {
  alignas(16) u8 ring[kStages * kStageSteps * kTileBytes];
  WeightStaging staging[kWarps];
  alignas(16) ActivationScales activation_scales[kWarps];
  alignas(16) u8 partials[kSplitK > 1 ? sizeof(Partials) : 16];
  Mainloop::Barriers barriers;
};
static_assert(sizeof(Shared) <= kSharedBytes && kLaneFeatures <= 4 &&
              kKTileSteps % kStageSteps == 0);

DEVICE Tile tile_at(u32 index, int features) {
  const u32 across = ceil_div(features, kFeatures);
  return {int(index % across * kFeatures), int(index / across * kTokens),
          int(blockIdx.x % kSplitK * kRankK)};
}

// Unrolled whole: a warp has few others to hide behind, so each branch and address in here shows.
template <int kSteps>
DEVICE void multiply_k_tile(Accumulators& sums, Fragments (&fragments)[2], WeightLoader& loader, Mainloop& mainloop,
                          int k_tiles_after) {
#pragma unroll
  for (int half_step = 0; half_step < 2 * kSteps; half_step++) {
    const int in_stage = half_step % (2 * kStageSteps);
    loader.dequantize(fragments[half_step % 2]);
    if (in_stage == 0) mainloop.await_stage();
    loader.read((half_step + 1) % (2 * kKTileSteps));
    mainloop.multiply(sums, fragments[half_step % 2], in_stage);
    // The last words of this K tile are in registers now, so the staging buffer is free.
    if (half_step == 2 * kKTileSteps - 2 && k_tiles_after > 0) {
      loader.share_k_tile();
      if (!kFetchParts && k_tiles_after > 1) loader.fetch_k_tile();
    }
    if (half_step < kFetchParts && k_tiles_after > 0) loader.fetch_k_tile(half_step, kFetchParts);
    mainloop.retire(in_stage == 0, in_stage == 2 * kStageSteps - 1 || half_step == 2 * kSteps - 1);
  }
}

template <bool kInside>
DEVICE void write_outputs(const Epilogue& epilogue, const Accumulators& sums, Partials& partials) {
  const u32 first_cell = threadIdx.x / 32 * kEights;
  partials.await_opening();
#pragma unroll
  for (int eight = 0; eight < kEights; eight++) {
    const Cell cell(sums, eight);
    if constexpr (kSplitK == 1) {
      epilogue.store<kInside>(eight, cell);
    } else {
#pragma unroll
      for (int tile = 0; tile < kTiles; tile++)
        partials.put(0, first_cell + eight, tile, cell.tiles[tile]);
    }
  }
  if constexpr (kSplitK > 1) {
    partials.await_other_ranks();
    const u32 first_owned = (blockIdx.x % kSplitK + kSplitK - first_cell % kSplitK) % kSplitK;
#pragma unroll
    for (int skipped = 0; skipped < kEights; skipped += kSplitK) {
      const int eight = first_owned + skipped;
      if (eight >= kEights) break;
      Cell cell;
#pragma unroll
      for (int tile = 0; tile < kTiles; tile++)
        cell.tiles[tile] = partials.total(first_cell + eight, tile);
      epilogue.store<kInside>(eight, cell);
    }
  }
}

extern "C" __global__ void CLUSTER __launch_bounds__(kThreads, kResidentBlocks)
    bitlinear_gemm(const Layers<kLayers> layers, const __grid_constant__ TensorMap map) {
  const Operands operands = layers.mine();
  Shared& shared = at<Shared>(shared_memory());
  Partials& partials = at<Partials>(shared.partials);
  const Weight& weight = operands.weight;
  const u32 tiles = ceil_div(weight.features, kFeatures) * ceil_div(operands.tokens, kTokens);
  u32 index = (blockIdx.x - operands.first_block) / kSplitK;
  Tile tile = tile_at(index, weight.features);

  if (tile.first_token == 0)
    prefetch_weights<kFeatures, kThreads>(weight, tile.first_feature, tile.k_begin,
                                          lesser(tile.k_begin + kRankK, kIn));
  Mainloop mainloop(shared.ring, shared.barriers, map);
  partials.open();
  if (mainloop.is_producer()) {
    mainloop.become_producer();
    pdl_wait();
    if (threadIdx.x == 32 * kWarps) {
      do mainloop.produce(tile_at(index, weight.features));
      while (kPersistent && (index += gridDim.x) < tiles);
    }
    partials.await_opening();
  } else {
    mainloop.become_consumer();
    WeightLoader loader(weight, shared.staging[threadIdx.x / 32]);
    loader.aim(tile);
    pdl_wait();
    pdl_trigger();
    loader.fetch_k_tile();
    for (bool more = true; more;) {
      Accumulators sums = {};
      Fragments fragments[2];
      Epilogue epilogue{operands, shared.activation_scales[threadIdx.x / 32], loader.first_feature,
                        tile.first_token};
      __syncwarp();
      epilogue.start_loading();
      mainloop.begin(sums, operands, tile);
      loader.measure_scales();
      loader.share_k_tile();
      if (!kFetchParts && kNumKTiles > 1) loader.fetch_k_tile();
      loader.read(0);
#pragma unroll 1
      for (int k_tile = 0; k_tile < kRankSteps / kKTileSteps; k_tile++)
        multiply_k_tile<kKTileSteps>(sums, fragments, loader, mainloop, kNumKTiles - 1 - k_tile);
      multiply_k_tile<kRankSteps % kKTileSteps>(sums, fragments, loader, mainloop, 0);

      const bool inside = tile.lies_inside(operands);
      index += gridDim.x;
      more = kPersistent && index < tiles;
      if (more) {
        tile = tile_at(index, weight.features);
        loader.aim(tile);
        loader.fetch_k_tile();
      }
      epilogue.finish_loading(loader.magnitudes);
      mainloop.end(sums);
      if (kSplitK == 1 && kWholeStores && inside) write_outputs<true>(epilogue, sums, partials);
      else write_outputs<false>(epilogue, sums, partials);
    }
  }
}
