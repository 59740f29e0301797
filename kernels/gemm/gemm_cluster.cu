// The product for hundreds of tokens and several bases, on Hopper.
//
// gemm.cu decodes the weights again for each tile of tokens. Here the two blocks of a cluster
// take the same features and different tokens, and each decodes half of the weights for both. Two
// warpgroups of a block multiply. The third decodes, and asks for the tokens.
#include "gemm/cluster_weights.cuh"
#include "gemm/epilogue.cuh"

constexpr int kThreads = 32 * (kWarps + kDecoderWarps);
constexpr int kSlabs = ceil_div(kRounds, 2);
static_assert(kTiles == 1 && kRanks == 1 && kLayers == 1 && kStageSteps == 1 && !kScaleLast);
static_assert(kSame<Value, BFloat16> || kSame<Scale, Half>, "scales must fit in the operands");
static_assert(kStages % 2 == 0 && kStages / 2 <= kSlots);

struct Shared {
  WeightRing::Round weights[kSlots];
  u8 tokens[kStages * kStageBytes];
  alignas(16) TokenFactors token_factors[kWarps];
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

// Asks for the tokens of one round after another. Two of the decoding warps take a step each.
struct TokenFeed {
  TokenRing& ring;
  Schedule schedule;
  const int warp;
  int first_token = schedule.tile().first_token, round = 0;

  DEVICE void feed_round() {
    if (round == kRounds) return;
#pragma unroll
    for (int step = 0; step < 2; step++, ring.next.advance())
      if (warp == step && is_elected()) ring.feed_stage(first_token, (2 * round + step) * kStepK);
    if (++round == kRounds && schedule.advance()) {
      first_token = schedule.tile().first_token;
      round = 0;
    }
  }
};

DEVICE void decode_tiles(const Weight& weight, Schedule schedule, WeightRing& weights,
                         TokenRing& token_ring) {
  const int warp = warp_index() - kWarps;
  WeightDecoder decoder{weight, int(16 * (blockIdx.x % kPeers * kDecoderWarps + warp))};
  TokenFeed tokens{token_ring, schedule, warp};
  int next_feature = schedule.tile().first_feature;
  wait_for_previous_kernel();
  decoder.fetch(next_feature, 0);
#pragma unroll 1
  for (int round = 0; round < kStages / 2; round++) tokens.feed_round();

  // A round's tokens and weights are let go together, so from the first slot that is used again
  // each wait for a slot also makes room for tokens.
  int fresh_slots = kSlots;
  for (bool more = true; more;) {
    const int feature = next_feature;
    if ((more = schedule.advance())) next_feature = schedule.tile().first_feature;
#pragma unroll 1
    for (int slab = 0; slab < kSlabs; slab++) {
      const bool last = slab == kSlabs - 1;
      decoder.take_fetched();
      // Behind a branch this would follow the decoding, and the fence in `share` waits for it.
      decoder.fetch(last ? next_feature : feature, last ? 0 : slab + 1);
#pragma unroll
      for (int round = 0; round < 2; round++) {
        if (round == 1 && kRounds % 2 && last) break;
        decoder.decode(round);
        if (fresh_slots > 0) fresh_slots--;
        else tokens.feed_round();
        decoder.write(round, weights.await_free_slot());
        weights.share(decoder.first_row);
      }
    }
  }
  for (int round = kStages / 2; round < kSlots; round++) tokens.feed_round();
  weights.await_last_readers();
}

DEVICE void multiply_tile(Sums& sums, WeightRing& weights, TokenRing& tokens) {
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
DEVICE void write_outputs(const Epilogue& epilogue, const Sums& sums) {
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
  if (warp_index() >= kWarps) return decode_tiles(operands.weight, schedule, weights, tokens);

  wait_for_previous_kernel();
  let_next_kernel_start();
  do {
    const Tile tile = schedule.tile();
    Epilogue epilogue{operands, shared.token_factors[threadIdx.x / 32],
                      int(tile.first_feature + threadIdx.x / 4 * kLaneFeatures), tile.first_token};
    __syncwarp();
    epilogue.start_loading();
    Sums sums = {};
    multiply_tile(sums, weights, tokens);
    epilogue.finish_loading({1.f, 1.f});
    if (kWholeStores && tile.lies_inside(operands)) write_outputs<true>(epilogue, sums);
    else write_outputs<false>(epilogue, sums);
  } while (schedule.advance());
}
