// The product for a few tokens, where latency and the dequantizing of weights set the pace. It also
// takes float32 at any token count, kTokens at a time.
//
// A block owns kFeatures features. The inputs are split among the kSplitK blocks of a
// cluster, and there dealt out in K tiles to kWarpsK warps. Tokens pass through in stages, two at a time:
//
//                  | rank 0                        | rank 1
//                  | stage 0       | stage 1       |
//     kTiles x 16  | w0  w1  w2  w3| w0  w1  w2  w3| ...
//     kTiles x 16  | w4  w5  w6  w7| w4  w5  w6  w7|
//
// With kQuantizeHere each block rounds the tokens to int8 itself, which saves a launch.
#include "gemm/small_warp.cuh"
#include "common/epilogue.cuh"
#include "common/split_k.cuh"
#include "common/prefetch.cuh"
#include "common/quantize.cuh"

constexpr int kThreads = 32 * kFeatures / (16 * kTiles) * kWarpsK;
constexpr int kCells = kFeatures / 16 * kTokenTiles;
constexpr int kRankK = round_up(ceil_div(kIn, kSplitK), kTileK);
constexpr int kStageK = kTileK * kWarpsK;
constexpr int kSteps = ceil_div(kRankK, kStageK);
constexpr int kSlots = kQuantizeHere ? 1 : lesser(2, kSteps);
constexpr int kPitch = staged_pitch(kQuantizeHere ? kRankK : kStageK);
constexpr int kStageBytes = kTerms * kTokens * kPitch;

using Tokens = TokenStream<kStageK, kThreads, kIn % (kSplitK * kStageK) == 0>;
constexpr bool kMoreTokens = !kQuantizeHere && kSteps > 1;

using Partials = PartialSums<kSplitK, kWarpsK, kCells>;
// Another block's sums may arrive while the ring is in use, so only a lone block can share the two.
constexpr bool kReuseRing = kSplitK == 1 && sizeof(Partials) > 8192;
constexpr int kRingBytes = kSlots * kStageBytes;
constexpr int kWorkingBytes =
    kReuseRing ? greater(kRingBytes, sizeof(Partials)) : kRingBytes + sizeof(Partials);

struct Shared {
  alignas(16) u8 bytes[kWorkingBytes];
  FeatureTerms terms[kFeatures];
  float activation_scales[32], maxima[32];

  DEVICE u8* stage(u32 step) { return bytes + step % kSlots * kStageBytes; }
  DEVICE Partials& partials() { return at<Partials>(bytes + (kReuseRing ? 0 : kRingBytes)); }
};
static_assert(sizeof(Shared) <= kSharedBytes && kFeatures <= kThreads && kTokens <= 32);
static_assert(!kQuantizeHere || kSplitK == 1);

// The part of the product that falls to this block.
struct Share {
  int first_feature, first_token, tokens, k_begin, k_end;

  DEVICE explicit Share(const Operands& operands) {
    const u32 tile = (blockIdx.x - operands.first_block) / kSplitK;
    const u32 feature_tiles = ceil_div(operands.weight.features, kFeatures);
    first_feature = tile % feature_tiles * kFeatures;
    first_token = tile / feature_tiles * kTokens;
    tokens = lesser(kTokens, operands.tokens - first_token);
    k_begin = blockIdx.x % kSplitK * kRankK;
    k_end = lesser(k_begin + kRankK, kIn);
  }
};

DEVICE void write_outputs(Shared& shared, const Operands& operands, const Share& share) {
  const int lane = threadIdx.x % 32, features = operands.weight.features;
  share_out<Partials::kOwnedCells * 32, kThreads>([&](u32 index) {
    const u32 cell = index / 32 * kSplitK + blockIdx.x % kSplitK;
    if (cell >= kCells) return;
    const Floats sums = shared.partials().total(cell, 0);
    const int first_token = cell % kTokenTiles * 8 + lane % 4 * 2,
              first_feature = cell / kTokenTiles * 16 + lane / 4;
    Value* out = operands.out + u64(share.first_token + first_token) * features +
                 share.first_feature + first_feature;
    float values[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const FeatureTerms terms = shared.terms[first_feature + i / 2 * 8];
      values[i] =
          sums[i] * (kInt8 ? shared.activation_scales[first_token + i % 2] : 1.f) * terms.factor +
          terms.bias;
      pin(values[i]);
    }
#pragma unroll
    for (int i = 0; i < 4; i++)
      if (first_token + i % 2 < share.tokens &&
          share.first_feature + first_feature + i / 2 * 8 < features)
        store_output(out + i % 2 * features + i / 2 * 8, values[i]);
  });
}

extern "C" __global__ void CLUSTER __launch_bounds__(kThreads, kResidentBlocks)
    bitlinear_gemm_small(const Layers<kLayers> layers) {
  const Operands operands = layers.mine();
  Shared& shared = at<Shared>(shared_memory());
  const Weight& weight = operands.weight;
  const Share share(operands);
  const int part = threadIdx.x / 32 % kWarpsK, first_tile = threadIdx.x / 32 / kWarpsK * kTiles;

  // Addresses are worked out while the previous kernel still runs.
  WeightStream weights(weight, share.first_feature + 16 * first_tile,
                       share.k_begin + part * kTileK);
  Tokens tokens(operands.x, share.first_token, share.tokens, share.k_begin, share.k_end);
  int lane_offset = threadIdx.x % 32 / 4 % kTokens * kPitch +
                    staged_offset(part * kTileK + first_input(threadIdx.x % 4, 0));
  pin(lane_offset);
  if (kPrefetchK > 0 && share.first_token == 0) {
    if constexpr (kPrefetchK < kIn) weights.prefetch(share.k_end);
    else prefetch_weights<kFeatures, kThreads>(weight, share.first_feature, share.k_begin, kIn);
  }
  shared.partials().open();
  pdl_wait();
  pdl_trigger();

  if (!kQuantizeHere) tokens.fetch();
  weights.fetch(share.k_end);
  StoredTerms terms = {};
  float activation_scale = 0;
  if (threadIdx.x < kFeatures) terms.load(weight, share.first_feature + threadIdx.x);
  if constexpr (kQuantizeHere) {
    Quantizer<Int8, kTokens, kRankK, kThreads, 16>().run(
        operands.x + u64(share.first_token) * kIn * sizeof(Value), share.tokens, shared.bytes,
        kPitch, shared.activation_scales, shared.maxima);
  } else if (kInt8 && threadIdx.x < share.tokens) {
    activation_scale = operands.activation_scales[share.first_token + threadIdx.x];
  }

  WarpProduct product;
#pragma unroll 1
  for (int step = 0; step < kSteps; step++) {
    if (!kQuantizeHere) tokens.arrange(shared.stage(step));
    product.take(weights.fetched);
    if (kSteps > 1) weights.fetch(share.k_end);
    if (kMoreTokens && Tokens::kAhead) tokens.fetch();
    // This also keeps the loads ahead of the product. ptxas would sink them, at a cost of a fifth.
    __syncthreads();
    // Past the last input the tokens are zeros, and the code is faster without a branch.
    if (kRankK % kStageK == 0 || step * kStageK + part * kTileK < kRankK)
      product.multiply(
          shared.stage(step) + lane_offset + (kQuantizeHere ? step * staged_offset(kStageK) : 0),
          kPitch);
    if (kMoreTokens && !Tokens::kAhead) tokens.fetch();
  }

  if (kReuseRing) __syncthreads();
  shared.partials().await_opening();
#pragma unroll
  for (int i = 0; i < kTiles * kTokenTiles; i++) {
    const auto& sums = product.totals[i / kTokenTiles][i % kTokenTiles];
    shared.partials().put(part, first_tile * kTokenTiles + i, 0,
                          {float(sums[0]), float(sums[1]), float(sums[2]), float(sums[3])});
  }
  if (threadIdx.x < kFeatures) shared.terms[threadIdx.x] = terms.times(kCodeUnit<Operand>);
  if (kInt8 && !kQuantizeHere && threadIdx.x < kTokens)
    shared.activation_scales[threadIdx.x] = activation_scale;
  __syncthreads();
  shared.partials().await_other_ranks();
  write_outputs(shared, operands, share);
}
