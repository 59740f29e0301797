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

constexpr int kSteps = ceil_div(kRankK, kStageK);
constexpr int kSlots = lesser(kStages, kSteps);
constexpr int kAhead = kSteps <= kStages ? kSteps : kStages - 1;

using Partials = PartialSums<kWarpsK, kTokens, kFeatures>;
// Large partial sums reuse the ring, at the price of a barrier.
constexpr bool kReuseRing = sizeof(Partials) > 8192;
constexpr int kRingBytes = kSlots * Stage::kBytes;
constexpr int kRoundedBytes = kQuantizeHere ? kTokens * token_pitch(kRankK) : 0;

struct Shared {
  alignas(16) u8 bytes[kReuseRing ? greater(kRingBytes + kRoundedBytes, sizeof(Partials))
                                  : kRingBytes + kRoundedBytes + sizeof(Partials)];
  FeatureTerms terms[kFeatures];
  float token_factors[32], maxima[32];

  DEVICE u8* rounded() { return bytes + kRingBytes; }
  DEVICE Partials& partials() { return at<Partials>(bytes + (kReuseRing ? 0 : kRingBytes + kRoundedBytes)); }
};
static_assert(sizeof(Shared) <= kSharedBytes && kFeatures <= kThreads && kTokens <= 32 && kAhead > 0);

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
  auto fetch = [&](int step, bool weights) {
    const Stage stage = stage_at(step);
    if (step < kSteps && stage.k < share.k_end) {
      if constexpr (!kQuantizeHere) loader.fetch_tokens(stage, step);
      if (weights) loader.fetch_weights(stage, step);
    }
    commit_copies();
  };

  if (!kLateStart) let_next_kernel_start();
  if (kEarly)
    for (int step = 0; step < kAhead; step++) if (stage_at(step).k < share.k_end) loader.fetch_weights(stage_at(step), step);
  if (kPrefetchK && share.first_token == 0)
    prefetch_weights<kFeatures, kThreads>(weight, share.first_feature, share.k_begin,
                                          lesser(share.k_begin + kPrefetchK, share.k_end));
  wait_for_previous_kernel();
  if (kLateStart) let_next_kernel_start();

#pragma unroll
  for (int step = 0; step < kAhead; step++) fetch(step, !kEarly);
  StoredTerms terms = {};
  float token_factor = 0;
  if (threadIdx.x < kFeatures) terms.load(weight, share.first_feature + threadIdx.x);
  if constexpr (kQuantizeHere) {
    Quantizer<Int8, kTokens, kRankK, kThreads, kRanks>().run(
        operands.x + u64(share.first_token) * kIn * sizeof(Value), share.tokens, share.k_begin,
        shared.rounded(), token_pitch(kRankK), shared.token_factors, shared.maxima);
  } else if (kInt8 && threadIdx.x < share.tokens) {
    token_factor = operands.token_factors[share.first_token + threadIdx.x];
  }

  WarpProduct product;
#pragma unroll(kSteps <= kStages ? kSteps : 1)
  for (int step = 0; step < kSteps; step++) {
    wait_for_copies<kAhead - 1>();
    __syncthreads();
    fetch(step + kAhead, true);
    const Stage stage = stage_at(step);
    if constexpr (kQuantizeHere)
      product.add_stage(stage, shared.rounded() + step * kStageK, token_pitch(kRankK), weight, share);
    else
      product.add_stage(stage, stage.token(0), token_pitch(kStageK), weight, share);
  }

  if (kReuseRing) __syncthreads();
  product.store(shared.partials().sums);
  if (threadIdx.x < kFeatures) shared.terms[threadIdx.x] = terms.times(kCodeUnit<Operand>);
  if (kInt8 && !kQuantizeHere && threadIdx.x < kTokens) shared.token_factors[threadIdx.x] = token_factor;
  shared.partials().finish<kRanks, kThreads>(
      shared.terms, shared.token_factors, operands.out + u64(share.first_token) * weight.features,
      share.tokens, share.first_feature, weight.features);
}
