// The product for hundreds of tokens and several bases, on Hopper.
//
// gemm.cu dequantizes the weights again for each tile of tokens. Here the two blocks of a cluster
// take the same features and different tokens, and each dequantizes half of the weights for both. Two
// warpgroups of a block multiply. The third dequantizes, and asks for the tokens.
#include "gemm/cluster_weights.cuh"
#include "gemm/epilogue.cuh"

constexpr int kThreads = 32 * (kWarps + kProducerWarps);
constexpr int kNumKTiles = ceil_div(kRounds, 2);
static_assert(kTiles == 1 && kSplitK == 1 && kLayers == 1 && kStageSteps == 1 && !kScaleLast);
static_assert(kSame<Value, BFloat16> || kSame<Scale, Half>, "scales must fit in the operands");
static_assert(kStages % 2 == 0 && kStages / 2 <= kSlots);

struct Shared {
  WeightRing::Round weights[kSlots];
  u8 tokens[kStages * kStageBytes];
  alignas(16) ActivationScales activation_scales[kWarps];
  WeightRing::Barriers weight_barriers;
  TokenRing::Barriers token_barriers;
};
static_assert(sizeof(Shared) <= kSharedBytes);

// The tiles of this block. Clusters that run together share a band of tokens and a few features,
// so that both come from the L2 cache.
struct Schedule {
  static constexpr u32 kBand = 4;
  const u32 across, down;
  u32 index = blockIdx.x / kPeers;

  DEVICE Schedule(const Operands& operands)
      : across(ceil_div(operands.weight.features, kFeatures)),
        down(ceil_div(operands.tokens, kPeers * kTokens)) {}

  DEVICE bool advance() { return (index += gridDim.x / kPeers) < across * down; }

  DEVICE Tile tile() const {
    const u32 top = index / (kBand * across) * kBand, within = index - top * across;
    const u32 height = lesser(kBand, down - top), row = top + within % height;
    return {int(within / height * kFeatures), int((row * kPeers + blockIdx.x % kPeers) * kTokens)};
  }
};

// Asks for the tokens of one round after another. Two of the dequantizing warps take a step each.
struct TokenLoader {
  TokenRing& ring;
  Schedule schedule;
  const int warp;
  int first_token = schedule.tile().first_token, round = 0;

  DEVICE void load_round() {
    if (round == kRounds) return;
#pragma unroll
    for (int step = 0; step < 2; step++, ring.next.advance())
      if (warp == step && is_elected()) ring.load_stage(first_token, (2 * round + step) * kStepK);
    if (++round == kRounds && schedule.advance()) {
      first_token = schedule.tile().first_token;
      round = 0;
    }
  }
};

DEVICE void produce_tiles(const Weight& weight, Schedule schedule, WeightRing& weights,
                         TokenRing& token_ring) {
  const int warp = warp_index() - kWarps;
  WeightDequantizer dequantizer{weight, int(16 * (blockIdx.x % kPeers * kProducerWarps + warp))};
  TokenLoader tokens{token_ring, schedule, warp};
  int next_feature = schedule.tile().first_feature;
  pdl_wait();
  dequantizer.fetch(next_feature, 0);
#pragma unroll 1
  for (int round = 0; round < kStages / 2; round++) tokens.load_round();

  // A round's tokens and weights are let go together, so from the first slot that is used again
  // each wait for a slot also makes room for tokens.
  int fresh_slots = kSlots;
  for (bool more = true; more;) {
    const int feature = next_feature;
    if ((more = schedule.advance())) next_feature = schedule.tile().first_feature;
#pragma unroll 1
    for (int k_tile = 0; k_tile < kNumKTiles; k_tile++) {
      const bool last = k_tile == kNumKTiles - 1;
      dequantizer.take_fetched();
      // Behind a branch this would follow the dequantizing, and the fence in `share` waits for it.
      dequantizer.fetch(last ? next_feature : feature, last ? 0 : k_tile + 1);
#pragma unroll
      for (int round = 0; round < 2; round++) {
        if (round == 1 && kRounds % 2 && last) break;
        dequantizer.dequantize(round);
        if (fresh_slots > 0) fresh_slots--;
        else tokens.load_round();
        dequantizer.write(round, weights.await_free_slot());
        weights.share(dequantizer.first_row);
      }
    }
  }
  for (int round = kStages / 2; round < kSlots; round++) tokens.load_round();
  weights.await_last_readers();
}

DEVICE void multiply_tile(Accumulators& sums, WeightRing& weights, TokenRing& tokens) {
  tokens.pin_all(sums);
#pragma unroll 1
  for (int round = 0; round < kRounds; round++) {
    weights.await_round();
#pragma unroll
    for (int step = 0; step < 2; step++) {
      const u32 a = weights.address(step), b = tokens.stage_address();
      tokens.await_stage();
      wgmma_fence();
#pragma unroll
      for (int slice = 0; slice < 4; slice++)
        wgmma_from_shared<Operand, WeightRing::kEightRowsApart>(sums[0], a + 2 * slice,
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

template <bool kInside>
DEVICE void write_outputs(const Epilogue& epilogue, const Accumulators& sums) {
#pragma unroll
  for (int eight = 0; eight < kEights; eight++) epilogue.store<kInside>(eight, Cell(sums, eight));
}

extern "C" __global__ void __cluster_dims__(kPeers) __launch_bounds__(kThreads, 1)
    bitlinear_gemm_cluster(const Operands operands, const __grid_constant__ TensorMap map) {
  Shared& shared = at<Shared>(shared_memory());
  Schedule schedule(operands);
  shared.weight_barriers.open();
  TokenRing tokens(shared.tokens, shared.token_barriers, map);
  WeightRing weights{shared.weights, shared.weight_barriers};
  arrive_in_cluster();
  wait_for_cluster();
  if (warp_index() >= kWarps) return produce_tiles(operands.weight, schedule, weights, tokens);

  pdl_wait();
  pdl_trigger();
  do {
    const Tile tile = schedule.tile();
    Epilogue epilogue{operands, shared.activation_scales[threadIdx.x / 32],
                      int(tile.first_feature + threadIdx.x / 4 * kLaneFeatures), tile.first_token};
    __syncwarp();
    epilogue.start_loading();
    Accumulators sums = {};
    multiply_tile(sums, weights, tokens);
    epilogue.finish_loading({1.f, 1.f});
    if (kWholeStores && tile.lies_inside(operands)) write_outputs<true>(epilogue, sums);
    else write_outputs<false>(epilogue, sums);
  } while (schedule.advance());
}
