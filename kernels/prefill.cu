// The product for many tokens of 16-bit input, where the tensor cores set the pace.
//
// A block owns kWarps x kTiles x 16 features and kTokens tokens. Weights are decoded into registers,
// with their bases scaled and summed first, so the tensor cores do the work of one dense product.
// Where tiles are too few to fill the GPU, the kRanks blocks of a cluster split the inputs.
#ifdef WGMMA_INSTRUCTION
#include "prefill_wgmma.cuh"
#else
#include "prefill_mma.cuh"
#endif
#include "output.cuh"

constexpr int kSteps = ceil_div(kIn, kStepK);
constexpr int kRankSteps = ceil_div(kSteps, kRanks);
constexpr int kChunkSteps = kChunkK / kStepK;

using Partials = PartialSums<1, kTokens, kFeatures>;

struct Shared {
  alignas(16) u8 ring[greater(kStages * kTileBytes, kRanks > 1 ? sizeof(Partials) : 0)];
  WeightPatch patches[kWarps];
  FeatureTerms terms[kFeatures];
  alignas(8) float token_factors[kTokens];
  Engine::Barriers barriers;
};
static_assert(sizeof(Shared) <= kSharedBytes);

extern "C" __global__ void CLUSTER __launch_bounds__(kThreads, kResidentBlocks)
bitlinear_prefill(const Operands operands, const __grid_constant__ TensorMap map) {
  Shared& shared = at<Shared>(shared_memory());
  const Weight& weight = operands.weight;
  const u32 tile = blockIdx.x / kRanks, feature_tiles = ceil_div(weight.features, kFeatures);
  const int first_feature = tile % feature_tiles * kFeatures, first_token = tile / feature_tiles * kTokens;
  const int tokens = lesser(kTokens, operands.tokens - first_token);
  const int first_step = blockIdx.x % kRanks * kRankSteps, k_begin = first_step * kStepK;
  const int steps = lesser(kRankSteps, kSteps - first_step);
  const int lane_feature = threadIdx.x / 4 * kLaneFeatures, member = threadIdx.x % 4;

  let_next_kernel_start();
  if (kPrefetchK && first_token == 0)
    prefetch_weights<kFeatures, kThreads>(weight, first_feature, k_begin,
                                          lesser(k_begin + lesser(kPrefetchK, kRankSteps * kStepK), kIn));
  Engine engine(shared.ring, shared.barriers, map, operands, first_token, k_begin, steps);
  WeightFeed feed(weight, shared.patches[threadIdx.x / 32], first_feature + lane_feature);
  wait_for_previous_kernel();

  feed.fetch_chunk(k_begin);
  engine.start();
  feed.measure_scales();
  // The terms of the output wait in shared memory, since the accumulators fill the registers.
#pragma unroll
  for (int row = 0; row < kLaneFeatures; row++) {
    StoredTerms terms = {};
    if (member != row % 4) continue;
    terms.load(weight, first_feature + lane_feature + row);
    shared.terms[lane_feature + row] = terms.times(kCodeUnit<Operand> * feed.magnitudes[row]);
  }
  if constexpr (kInt8)
    share_out<kTokens, kThreads>([&](u32 token) {
      if (token < tokens) shared.token_factors[token] = operands.token_factors[first_token + token];
    });
  __syncthreads();

  Sum sums[kTiles][kTokens / 2] = {};
  engine.adopt(sums);
  Fragments fragments[2];
#pragma unroll 1
  for (int step = 0; step < steps; step++) {
    if (step % kChunkSteps == 0) {
      feed.share_chunk();
      if (step + kChunkSteps < steps) feed.fetch_chunk(k_begin + (step + kChunkSteps) * kStepK);
    }
#pragma unroll
    for (int half = 0; half < 2; half++) {
      feed.decode(fragments[half], u32(step) % kChunkSteps * 2 + half);
      if (half == 0) engine.await(step);
      engine.multiply(sums, fragments[half], step, half);
    }
  }
  engine.finish(sums);

  Value* out = operands.out + u64(first_token) * weight.features;
  Partials& partials = at<Partials>(shared.ring);
  FeatureTerms terms[kLaneFeatures];
#pragma unroll
  for (int row = 0; row < kLaneFeatures; row++) terms[row] = shared.terms[lane_feature + row];
  if constexpr (kRanks > 1) __syncthreads();
#pragma unroll
  for (int i = 0; i < kTokens / 4; i++) {
    const int token = i / 2 * 8 + 2 * member + i % 2;
    Vector<float, kLaneFeatures> values;
#pragma unroll
    for (int row = 0; row < kLaneFeatures; row++) values[row] = float(sums[row / 2][i / 2 * 4 + row % 2 * 2 + i % 2]);
    if constexpr (kRanks > 1) {
      at<Vector<float, kLaneFeatures>>(&partials.sums[0][token][lane_feature]) = values;
    } else if (token < tokens) {
      const float token_factor = kInt8 ? shared.token_factors[token] : 1.f;
#pragma unroll
      for (int row = 0; row < kLaneFeatures; row++)
        values[row] = values[row] * token_factor * terms[row].factor + terms[row].bias;
      store_outputs(out + u64(token) * weight.features, first_feature + lane_feature, weight.features, values.items);
    }
  }
  if constexpr (kRanks > 1)
    partials.finish<kRanks, kThreads>(shared.terms, shared.token_factors, out, tokens, first_feature, weight.features);
}
