// The GEMM for hundreds of tokens and several bases, on Hopper.
//
// gemm.cuh dequantizes the weights again for each tile of tokens. Here the two blocks of a cluster
// take the same features and different tokens, and each dequantizes half of the weights for both.
// Two warpgroups of a block multiply. The third dequantizes, and asks for the tokens.
#pragma once
#include "gemm/cluster_weights.cuh"
#include "gemm/epilogue.cuh"

// The tiles of this block. Clusters that run together share a band of tokens and a few features,
// so that both come from the L2 cache.
template <class C>
struct BandSchedule {
  static constexpr u32 kBand = 4;
  const u32 across, down, stride;
  u32 index;

  DEVICE BandSchedule(const Operands<C>& operands, u32 cluster, u32 clusters)
      : across(ceil_div(operands.weight.features, C::kFeatures)),
        down(ceil_div(operands.tokens, kPeers * C::kTokens)),
        stride(clusters),
        index(cluster) {}

  DEVICE bool advance() { return (index += stride) < across * down; }

  DEVICE Tile tile() const {
    const u32 top = index / (kBand * across) * kBand, within = index - top * across;
    const u32 height = lesser(kBand, down - top), row = top + within % height;
    const int feature = within / height * C::kFeatures;
    return {feature, feature, int((row * kPeers + cluster_rank<kPeers>()) * C::kTokens)};
  }
};

// Asks for the tokens of one round after another. Two of the dequantizing warps take a step each.
template <class C>
struct TokenLoader {
  TokenRing<C>& ring;
  BandSchedule<C> schedule;
  const int warp;
  int first_token = schedule.tile().first_token, round = 0;

  DEVICE void load_round() {
    if (round == C::kRounds) return;
#pragma unroll
    for (int step = 0; step < 2; step++, ring.next.advance())
      if (warp == step && is_elected())
        ring.load_stage(first_token, (2 * round + step) * C::kStepK);
    if (++round == C::kRounds && schedule.advance()) {
      first_token = schedule.tile().first_token;
      round = 0;
    }
  }
};

template <class C>
struct GemmCluster {
  static constexpr int kNumKTiles = ceil_div(C::kRounds, 2);
  static_assert(C::kTiles == 1 && C::kSplitK == 1 && C::kLayers == 1 && C::kStageSteps == 1 &&
                !C::kScaleLast);
  static_assert(kSame<typename C::Value, BFloat16> || kSame<typename C::Scale, Half>,
                "scales must fit in the operands");
  static_assert(C::kStages % 2 == 0 && C::kStages / 2 <= C::kSlots);

  struct Shared {
    typename WeightRing<C>::Round weights[C::kSlots];
    u8 tokens[C::kStages * C::kStageBytes];
    TokenTerms<C> token_terms[C::kWarps];
    typename WeightRing<C>::Barriers weight_barriers;
    typename TokenRing<C>::Barriers token_barriers;
  };

  // Each thread calls await_inputs(is_consumer) before its first read of global memory.
  template <class Await>
  DEVICE static void run(const Operands<C>& operands, const TensorMap& map, Shared& shared,
                         BandSchedule<C> schedule, Await await_inputs) {
    shared.weight_barriers.open();
    TokenRing<C> tokens(shared.tokens, shared.token_barriers, map);
    WeightRing<C> weights{shared.weights, shared.weight_barriers};
    arrive_in_cluster();
    wait_for_cluster();
    if (warp_index() >= C::kWarps)
      return produce_tiles(operands.weight, schedule, weights, tokens, await_inputs);

    await_inputs(true);
    do {
      const int warp = threadIdx.x / 32;
      Epilogue<C> epilogue(operands, shared.token_terms[warp], schedule.tile(), warp);
      epilogue.start_loading(nullptr);
      typename C::Accumulators sums = {};
      multiply_tile(sums, weights, tokens);
      epilogue.finish_loading();
      epilogue.write(sums);
    } while (schedule.advance());
  }

 private:
  template <class Await>
  DEVICE static void produce_tiles(const Weight<C>& weight, BandSchedule<C> schedule,
                                   WeightRing<C>& weights, TokenRing<C>& token_ring,
                                   Await await_inputs) {
    const int warp = warp_index() - C::kWarps;
    WeightDequantizer<C> dequantizer{weight,
                                     int(16 * (cluster_rank<kPeers>() * kProducerWarps + warp))};
    TokenLoader<C> tokens{token_ring, schedule, warp};
    int next_feature = schedule.tile().first_feature;
    await_inputs(false);
    dequantizer.fetch(next_feature, 0);
#pragma unroll 1
    for (int round = 0; round < C::kStages / 2; round++) tokens.load_round();

    // A round's tokens and weights are let go together, so from the first slot that is used again
    // each wait for a slot also makes room for tokens.
    int fresh_slots = C::kSlots;
    for (bool more = true; more;) {
      const int feature = next_feature;
      if ((more = schedule.advance())) next_feature = schedule.tile().first_feature;
#pragma unroll 1
      for (int k_tile = 0; k_tile < kNumKTiles; k_tile++) {
        const bool last = k_tile == kNumKTiles - 1;
        dequantizer.take_fetched();
        // Behind a branch this would follow the dequantizing, and `share`'s fence waits for it.
        dequantizer.fetch(last ? next_feature : feature, last ? 0 : k_tile + 1);
#pragma unroll
        for (int round = 0; round < 2; round++) {
          if (round == 1 && C::kRounds % 2 && last) break;
          dequantizer.dequantize(round);
          if (fresh_slots > 0) fresh_slots--;
          else tokens.load_round();
          dequantizer.write(round, weights.await_free_slot());
          weights.share(dequantizer.first_row);
        }
      }
    }
    for (int round = C::kStages / 2; round < C::kSlots; round++) tokens.load_round();
    weights.await_last_readers();
  }

  DEVICE static void multiply_tile(typename C::Accumulators& sums, WeightRing<C>& weights,
                                   TokenRing<C>& tokens) {
    pin_all(sums);
#pragma unroll 1
    for (int round = 0; round < C::kRounds; round++) {
      weights.await_round();
#pragma unroll
      for (int step = 0; step < 2; step++) {
        const u32 a = weights.address(step), b = tokens.stage_address();
        tokens.await_stage();
        wgmma_fence();
#pragma unroll
        for (int slice = 0; slice < 4; slice++)
          wgmma_from_shared<typename C::Mma, WeightRing<C>::kEightRowsApart>(sums[0], a + 2 * slice,
                                                                             b + 2 * slice);
        wgmma_commit();
        tokens.retire(true, true);
        if (step == 0) weights.release_previous();
      }
      weights.finish_round();
    }
    tokens.end(sums);
    weights.release_previous();
  }
};
