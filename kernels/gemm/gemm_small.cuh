// The GEMM for a few tokens, where latency and the dequantizing of weights set the pace. It also
// takes float32 at any token count, kTokens at a time.
//
// A block owns kFeatures features. The inputs are split among the kSplitK blocks of a cluster, and
// there dealt out in K tiles to kWarpsK warps. Tokens pass through in stages, two at a time:
//
//                  | rank 0                        | rank 1
//                  | stage 0       | stage 1       |
//     kTiles x 16  | w0  w1  w2  w3| w0  w1  w2  w3| ...
//     kTiles x 16  | w4  w5  w6  w7| w4  w5  w6  w7|
//
// With kQuantizeHere each block quantizes the tokens to int8 itself, which saves a launch.
#pragma once
#include "common/epilogue.cuh"
#include "common/split_k.cuh"
#include "common/prefetch.cuh"
#include "common/quantize.cuh"
#include "gemm/small_warp.cuh"

template <class Config>
struct GemmSmallTraits : Config {
  using Incoming = Choose<Config::kInt8, Int8, typename Config::Value>;
  static constexpr int kTerms = kSame<Incoming, float> ? 3 : 1;
  using Operand = Choose<kTerms == 3, BFloat16, Incoming>;
  using Sum = Choose<Config::kInt8, int, float>;
  // Sixteen inputs of one term of one token, as B operands.
  static constexpr int kFragmentWords = 4 * sizeof(Operand);
  using Fragment = Vector<u32, kFragmentWords>;

  // A single scale waits for the end (kScaleLast). With kFold, scales go into 16-bit weights, which
  // sums the bases before the tensor cores see them. Otherwise they multiply sums.
  static constexpr bool kScaleSums = !Config::kScaleLast && !Config::kFold;
  // Tensor cores truncate as they add, which float32 results would show; int32 sums can overflow.
  static constexpr bool kSumInPlace =
      !kScaleSums && kTerms == 1 && !(Config::kInt8 && Config::kIn >= 1 << 18);
  // One instruction mixes a word from each lane of a quad, and scaled sums must stay in one group.
  // So a lane takes its four words of a K tile in runs of kRun, and kSumWords are summed at a time.
  static constexpr int kSumWords = kTerms == 1 && Config::kBases == 1 ? Config::kRun : 1;

  static constexpr int kThreads = 32 * Config::kFeatures / (16 * Config::kTiles) * Config::kWarpsK;
  static constexpr int kTokenTiles = ceil_div(Config::kTokens, 8);
  static constexpr int kRows = 2 * Config::kTiles;  // of a lane
  static constexpr int kRankK = round_up(ceil_div(Config::kIn, Config::kSplitK), kTileK);
  static constexpr int kStageK = kTileK * Config::kWarpsK;
  static constexpr int kPitch = staged_pitch<Operand>(Config::kQuantizeHere ? kRankK : kStageK);
  static_assert(Config::kFeatures <= kThreads && Config::kTokens <= 32);
  static_assert(!Config::kQuantizeHere || Config::kSplitK == 1);
};

// The part of the product that falls to this block.
template <class C>
struct Share {
  int first_feature, first_token, tokens, k_begin, k_end;

  DEVICE explicit Share(const Operands<C>& operands, u32 tile) {
    const u32 feature_tiles = ceil_div(operands.weight.features, C::kFeatures);
    first_feature = tile % feature_tiles * C::kFeatures;
    first_token = tile / feature_tiles * C::kTokens;
    tokens = lesser(C::kTokens, operands.tokens - first_token);
    k_begin = cluster_rank<C::kSplitK>() * C::kRankK;
    k_end = lesser(k_begin + C::kRankK, C::kIn);
  }
};

template <class C>
struct GemmSmall {
  static constexpr int kCells = C::kFeatures / 16 * C::kTokenTiles;
  static constexpr int kSteps = ceil_div(C::kRankK, C::kStageK);
  static constexpr int kSlots = C::kQuantizeHere ? 1 : lesser(2, kSteps);
  static constexpr int kStageBytes = C::kTerms * C::kTokens * C::kPitch,
                       kRingBytes = kSlots * kStageBytes;
  static constexpr bool kMoreTokens = !C::kQuantizeHere && kSteps > 1;
  using Tokens = TokenStream<C>;
  using Partials = PartialSums<C::kSplitK, C::kWarpsK, kCells>;
  // Another block's sums may arrive while the ring is in use, so only a lone block shares the two.
  static constexpr bool kReuseRing = C::kSplitK == 1 && sizeof(Partials) > 8192;
  static constexpr int kWorkingBytes =
      kReuseRing ? greater(kRingBytes, sizeof(Partials)) : kRingBytes + sizeof(Partials);

  struct Shared {
    alignas(16) u8 bytes[kWorkingBytes];
    FeatureTerms terms[C::kFeatures];
    float activation_scales[32], maxima[32];

    DEVICE u8* stage(u32 step) { return bytes + step % kSlots * kStageBytes; }
    DEVICE Partials& partials() { return at<Partials>(bytes + (kReuseRing ? 0 : kRingBytes)); }
  };

  const Operands<C>& operands;
  Shared& shared;
  const Weight<C>& weight = operands.weight;
  const Share<C> share;
  const int part = threadIdx.x / 32 % C::kWarpsK,
            first_tile = threadIdx.x / 32 / C::kWarpsK * C::kTiles;
  WeightStream<C> weights;
  Tokens tokens;
  int lane_offset;

  // Works out the addresses and starts prefetching, while the previous kernel still runs.
  DEVICE GemmSmall(const Operands<C>& operands, Shared& shared, u32 tile)
      : operands(operands),
        shared(shared),
        share(operands, tile),
        weights(weight, share.first_feature + 16 * first_tile, share.k_begin + part * kTileK),
        tokens(operands.x, share.first_token, share.tokens, share.k_begin, share.k_end) {
    lane_offset =
        threadIdx.x % 32 / 4 % C::kTokens * C::kPitch +
        staged_offset<typename C::Operand>(part * kTileK + first_input<C>(threadIdx.x % 4, 0));
    pin(lane_offset);
    if (C::kPrefetchK > 0 && share.first_token == 0) {
      if constexpr (C::kPrefetchK < C::kIn) {
        weights.prefetch(share.k_end);
        if (C::kGroups > 1) prefetch_scales(weight, share.first_feature, share.k_begin);
      } else {
        prefetch_weights(weight, share.first_feature, share.k_begin, C::kIn);
      }
    }
    shared.partials().open();
  }

  DEVICE void run() {
    if (!C::kQuantizeHere) tokens.fetch();
    weights.fetch(share.k_end);
    StoredTerms<C> terms = {};
    float activation_scale = 0;
    if (threadIdx.x < C::kFeatures) terms.load(weight, share.first_feature + threadIdx.x);
    if constexpr (C::kQuantizeHere) {
      Quantizer<C, Int8, C::kTokens, C::kRankK, C::kThreads, 16>().run(
          operands.x + u64(share.first_token) * C::kIn * sizeof(typename C::Value), share.tokens,
          shared.bytes, C::kPitch, shared.activation_scales, shared.maxima,
          [](ValuePiece<C>&, int) {});
    } else if (C::kInt8 && threadIdx.x < share.tokens) {
      activation_scale = operands.activation_scales[share.first_token + threadIdx.x];
    }

    WarpProduct<C> product;
#pragma unroll 1
    for (int step = 0; step < kSteps; step++) {
      if (!C::kQuantizeHere) tokens.arrange(shared.stage(step));
      product.take(weights.fetched);
      if (kSteps > 1) weights.fetch(share.k_end);
      if (kMoreTokens && Tokens::kAhead) tokens.fetch();
      // This also keeps the loads ahead of the product. ptxas would sink them, and lose a fifth.
      __syncthreads();
      // Past the last input the tokens are zeros, and the code is faster without a branch.
      if (C::kRankK % C::kStageK == 0 || step * C::kStageK + part * kTileK < C::kRankK)
        product.multiply(
            shared.stage(step) + lane_offset +
                (C::kQuantizeHere ? step * staged_offset<typename C::Operand>(C::kStageK) : 0),
            C::kPitch);
      if (kMoreTokens && !Tokens::kAhead) tokens.fetch();
    }

    if (kReuseRing) __syncthreads();
    shared.partials().await_opening();
#pragma unroll
    for (int i = 0; i < C::kTiles * C::kTokenTiles; i++) {
      const auto& sums = product.totals[i / C::kTokenTiles][i % C::kTokenTiles];
      shared.partials().put(part, first_tile * C::kTokenTiles + i, 0,
                            {float(sums[0]), float(sums[1]), float(sums[2]), float(sums[3])});
    }
    if (threadIdx.x < C::kFeatures)
      shared.terms[threadIdx.x] = terms.times(kCodeUnit<typename C::Operand>);
    if (C::kInt8 && !C::kQuantizeHere && threadIdx.x < C::kTokens)
      shared.activation_scales[threadIdx.x] = activation_scale;
    __syncthreads();
    shared.partials().await_other_ranks();
    write_outputs();
  }

 private:
  DEVICE void write_outputs() {
    const int lane = threadIdx.x % 32, features = operands.weight.features;
    share_out<Partials::kOwnedCells * 32, C::kThreads>([&](u32 index) {
      const u32 cell = index / 32 * C::kSplitK + cluster_rank<C::kSplitK>();
      if (cell >= kCells) return;
      const Floats sums = shared.partials().total(cell, 0);
      const int first_token = cell % C::kTokenTiles * 8 + lane % 4 * 2,
                first_feature = cell / C::kTokenTiles * 16 + lane / 4;
      typename C::Value* out = operands.out + u64(share.first_token + first_token) * features +
                               share.first_feature + first_feature;
      float values[4];
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const FeatureTerms terms = shared.terms[first_feature + i / 2 * 8];
        values[i] = sums[i] * (C::kInt8 ? shared.activation_scales[first_token + i % 2] : 1.f) *
                        terms.factor +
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
};
