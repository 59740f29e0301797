// The product for few tokens, where memory and latency set the pace. It also takes float32 at any
// token count, kTokens at a time.
//
// A block owns kWarpsN x kTiles x 16 features, and its share of the inputs streams through a ring
// of kStages stages. The inputs are split among the kRanks blocks of a cluster, and within a stage
// among kWarpsK warps, each of which takes a run of kRun x 64:
//
//                  | rank 0                        | rank 1
//                  | stage 0       | stage 1       |
//     kTiles x 16  | w0  w1  w2  w3| w0  w1  w2  w3| ...
//     kTiles x 16  | w4  w5  w6  w7| w4  w5  w6  w7|
//
// With kQuantizeHere each block rounds its own inputs to int8, which saves a launch.
#include "decode_warp.cuh"
#include "output.cuh"
#include "partial_sums.cuh"

constexpr int kSteps = ceil_div(kRankK, kStageK);
constexpr int kSlots = lesser(kStages, kSteps);
constexpr int kAhead = kSteps <= kStages ? kSteps : kStages - 1;

using Partials = PartialSums<kRanks, kWarpsK, kFeatures / 16 * kTokenTiles>;
// Another block's sums may arrive while the ring is in use, so only a lone block can share the two.
constexpr bool kReuseRing = kRanks == 1 && sizeof(Partials) > 8192;
constexpr int kRingBytes = kSlots * Stage::kBytes;
constexpr int kInputBytes = kRingBytes + (kQuantizeHere ? kTokens * token_pitch(kRankK) : 0);

struct Shared {
  alignas(16) u8 bytes[kReuseRing ? greater(kInputBytes, sizeof(Partials)) : kInputBytes + sizeof(Partials)];
  FeatureTerms terms[kFeatures];
  float token_factors[32], maxima[32];

  DEVICE u8* rounded() { return bytes + kRingBytes; }
  DEVICE Partials& partials() { return at<Partials>(bytes + (kReuseRing ? 0 : kInputBytes)); }
};
static_assert(sizeof(Shared) <= kSharedBytes && kFeatures <= kThreads && kTokens <= 32 && kAhead > 0);
static_assert(!kQuantizeHere || kRanks == 1);

DEVICE void write_outputs(Shared& shared, const Operands& operands, const Share& share) {
  const int lane = threadIdx.x % 32, features = operands.weight.features;
  share_out<Partials::kOwnedCells * 32, kThreads>([&](u32 index) {
    const u32 cell = index / 32 * kRanks + blockIdx.x % kRanks;
    if (cell >= kFeatures / 16 * kTokenTiles) return;
    const Floats sums = shared.partials().total(cell, 0);
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const int token = cell % kTokenTiles * 8 + lane % 4 * 2 + i % 2;
      const int feature = cell / kTokenTiles * 16 + lane / 4 + i / 2 * 8;
      const FeatureTerms terms = shared.terms[feature];
      if (token < share.tokens && share.first_feature + feature < features)
        store_output(operands.out + u64(share.first_token + token) * features + share.first_feature + feature,
                     sums[i] * (kInt8 ? shared.token_factors[token] : 1.f) * terms.factor + terms.bias);
    }
  });
}

extern "C" __global__ void CLUSTER __launch_bounds__(kThreads, kResidentBlocks)
bitlinear_decode(const Operands operands) {
  Shared& shared = at<Shared>(shared_memory());
  const Weight& weight = operands.weight;
  const u32 tile = blockIdx.x / kRanks, feature_tiles = ceil_div(weight.features, kFeatures);
  Share share;
  share.first_feature = tile % feature_tiles * kFeatures;
  share.first_token = tile / feature_tiles * kTokens;
  share.tokens = lesser(kTokens, operands.tokens - share.first_token);
  share.k_begin = blockIdx.x % kRanks * kRankK;
  share.k_end = lesser(share.k_begin + kRankK, kIn);
  const StageLoader loader(weight, operands.x, share);
  auto stage_at = [&](int step) {
    return Stage{shared.bytes + step % kSlots * Stage::kBytes, share.k_begin + step * kStageK};
  };
  auto fetch = [&](int step) {
    const Stage stage = stage_at(step);
    if (step < kSteps && stage.k < share.k_end) {
      if constexpr (!kQuantizeHere) loader.fetch_tokens(stage, step);
      loader.fetch_weights(stage, step);
    }
    commit_copies();
  };

  if (kPrefetchK && share.first_token == 0)
    prefetch_weights<kFeatures, kThreads>(weight, share.first_feature, share.k_begin,
                                          lesser(share.k_begin + kPrefetchK, share.k_end));
  shared.partials().open();
  wait_for_previous_kernel();
  let_next_kernel_start();

#pragma unroll
  for (int step = 0; step < kAhead; step++) fetch(step);
  StoredTerms terms = {};
  float token_factor = 0;
  if (threadIdx.x < kFeatures) terms.load(weight, share.first_feature + threadIdx.x);
  if constexpr (kQuantizeHere) {
    Quantizer<Int8, kTokens, kRankK, kThreads>().run(
        operands.x + u64(share.first_token) * kIn * sizeof(Value), share.tokens,
        shared.rounded(), token_pitch(kRankK), shared.token_factors, shared.maxima);
  } else if (kInt8 && threadIdx.x < share.tokens) {
    token_factor = operands.token_factors[share.first_token + threadIdx.x];
  }

  WarpProduct product;
#pragma unroll(kSteps <= kStages ? kSteps : 1)
  for (int step = 0; step < kSteps; step++) {
    wait_for_copies<kAhead - 1>();
    __syncthreads();
    fetch(step + kAhead);
    const Stage stage = stage_at(step);
    if constexpr (kQuantizeHere)
      product.add_stage(stage, shared.rounded() + step * kStageK, token_pitch(kRankK), weight, share);
    else
      product.add_stage(stage, stage.token(0), token_pitch(kStageK), weight, share);
  }

  if (kReuseRing) __syncthreads();
  product.hand_in(shared.partials());
  if (threadIdx.x < kFeatures) shared.terms[threadIdx.x] = terms.times(kCodeUnit<Operand>);
  if (kInt8 && !kQuantizeHere && threadIdx.x < kTokens) shared.token_factors[threadIdx.x] = token_factor;
  __syncthreads();
  shared.partials().await_other_ranks();
  write_outputs(shared, operands, share);
}
