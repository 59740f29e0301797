// The product for many tokens of 16-bit input, where the tensor cores set the pace.
//
// A block owns kFeatures features and kTokens tokens. Weights are decoded into registers,
// with their bases scaled and summed first, so the tensor cores do the work of one dense product.
// Where tiles are too few to fill the GPU, the kRanks blocks of a cluster split the inputs.
#ifdef WGMMA_INSTRUCTION
#include "gemm/mainloop_wgmma.cuh"
#else
#include "gemm/mainloop_mma.cuh"
#endif
#include "common/split_k.cuh"
#include "common/prefetch.cuh"
#include "gemm/epilogue.cuh"

constexpr int kSlabs = ceil_div(kRankSteps, kSlabSteps);
// A warp stalls on a burst of loads, so those of several bases are spread over half steps.
constexpr int kFetchParts = kBases > 1 ? 4 : 0;

using Partials = PartialSums<kRanks, 1, kWarps * kEights, kTiles>;

struct Shared {
  alignas(16) u8 ring[kStages * kStageSteps * kTileBytes];
  WeightPatch patches[kWarps];
  alignas(16) TokenFactors token_factors[kWarps];
  alignas(16) u8 partials[kRanks > 1 ? sizeof(Partials) : 16];
  Engine::Barriers barriers;
};
static_assert(sizeof(Shared) <= kSharedBytes && kLaneFeatures <= 4 &&
              kSlabSteps % kStageSteps == 0);

DEVICE Tile tile_at(u32 index, int features) {
  const u32 across = ceil_div(features, kFeatures);
  return {int(index % across * kFeatures), int(index / across * kTokens),
          int(blockIdx.x % kRanks * kRankK)};
}

// Unrolled whole: a warp has few others to hide behind, so each branch and address in here shows.
template <int kSteps>
DEVICE void multiply_slab(Sums& sums, Fragments (&fragments)[2], WeightFeed& feed, Engine& engine,
                          int slabs_after) {
#pragma unroll
  for (int half_step = 0; half_step < 2 * kSteps; half_step++) {
    const int in_stage = half_step % (2 * kStageSteps);
    feed.decode(fragments[half_step % 2]);
    if (in_stage == 0) engine.await_stage();
    feed.read((half_step + 1) % (2 * kSlabSteps));
    engine.multiply(sums, fragments[half_step % 2], in_stage);
    // The last words of this slab are in registers now, so the patch is free.
    if (half_step == 2 * kSlabSteps - 2 && slabs_after > 0) {
      feed.share_slab();
      if (!kFetchParts && slabs_after > 1) feed.fetch_slab();
    }
    if (half_step < kFetchParts && slabs_after > 0) feed.fetch_slab(half_step, kFetchParts);
    engine.retire(in_stage == 0, in_stage == 2 * kStageSteps - 1 || half_step == 2 * kSteps - 1);
  }
}

template <bool kInside>
DEVICE void write_outputs(const Epilogue& epilogue, const Sums& sums, Partials& partials) {
  const u32 first_cell = threadIdx.x / 32 * kEights;
  partials.await_opening();
#pragma unroll
  for (int eight = 0; eight < kEights; eight++) {
    const Cell cell(sums, eight);
    if constexpr (kRanks == 1) {
      epilogue.store<kInside>(eight, cell);
    } else {
#pragma unroll
      for (int tile = 0; tile < kTiles; tile++)
        partials.put(0, first_cell + eight, tile, cell.tiles[tile]);
    }
  }
  if constexpr (kRanks > 1) {
    partials.await_other_ranks();
    const u32 first_owned = (blockIdx.x % kRanks + kRanks - first_cell % kRanks) % kRanks;
#pragma unroll
    for (int skipped = 0; skipped < kEights; skipped += kRanks) {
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
  u32 index = (blockIdx.x - operands.first_block) / kRanks;
  Tile tile = tile_at(index, weight.features);

  if (tile.first_token == 0)
    prefetch_weights<kFeatures, kThreads>(weight, tile.first_feature, tile.k_begin,
                                          lesser(tile.k_begin + kRankK, kIn));
  Engine engine(shared.ring, shared.barriers, map);
  partials.open();
  if (engine.is_feeder()) {
    engine.become_feeder();
    wait_for_previous_kernel();
    if (threadIdx.x == 32 * kWarps) {
      do engine.feed(tile_at(index, weight.features));
      while (kPersistent && (index += gridDim.x) < tiles);
    }
    partials.await_opening();
  } else {
    engine.become_worker();
    WeightFeed feed(weight, shared.patches[threadIdx.x / 32]);
    feed.aim(tile);
    wait_for_previous_kernel();
    let_next_kernel_start();
    feed.fetch_slab();
    for (bool more = true; more;) {
      Sums sums = {};
      Fragments fragments[2];
      Epilogue epilogue{operands, shared.token_factors[threadIdx.x / 32], feed.first_feature,
                        tile.first_token};
      __syncwarp();
      epilogue.start_loading();
      engine.begin(sums, operands, tile);
      feed.measure_scales();
      feed.share_slab();
      if (!kFetchParts && kSlabs > 1) feed.fetch_slab();
      feed.read(0);
#pragma unroll 1
      for (int slab = 0; slab < kRankSteps / kSlabSteps; slab++)
        multiply_slab<kSlabSteps>(sums, fragments, feed, engine, kSlabs - 1 - slab);
      multiply_slab<kRankSteps % kSlabSteps>(sums, fragments, feed, engine, 0);

      const bool inside = tile.lies_inside(operands);
      index += gridDim.x;
      more = kPersistent && index < tiles;
      if (more) {
        tile = tile_at(index, weight.features);
        feed.aim(tile);
        feed.fetch_slab();
      }
      epilogue.finish_loading(feed.magnitudes);
      engine.end(sums);
      if (kRanks == 1 && kWholeStores && inside) write_outputs<true>(epilogue, sums, partials);
      else write_outputs<false>(epilogue, sums, partials);
    }
  }
}
