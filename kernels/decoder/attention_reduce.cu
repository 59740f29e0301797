// Adds up what the blocks of attention.cu left for one head of one sequence, in a fixed order.
#include "decoder/heads.cuh"

constexpr int kFours = kHeadSize / 4;
constexpr int kTeams = lesser(kThreads / kFours, 8);
constexpr int kAtOnce = 8;
static_assert(kTeams * sizeof(PartialHead) <= kSharedBytes);

extern "C" __global__ void __launch_bounds__(kThreads)
    bitlinear_attention_reduce(const AttentionOperands operands) {
  PartialHead* teams = reinterpret_cast<PartialHead*>(shared_memory());
  const int team = threadIdx.x / kFours, first = threadIdx.x % kFours * 4;
  const int splits =
      lesser(operands.splits, int(operands.positions[blockIdx.x / kHeads]) / kTile + 1);
  const PartialHead* partials = operands.partials + blockIdx.x * operands.splits;
  pdl_wait();
  pdl_trigger();

  MergedFour merged;
  if (splits <= kAtOnce) {
    if (team == 0) merged.add_all<kAtOnce>(partials, 1, splits, first);
  } else {
    if (team < kTeams) {
      for (int split = team; split < splits; split += kTeams * kAtOnce)
        merged.add_all<kAtOnce>(partials + split, kTeams, splits - split, first);
      merged.store(teams[team], first);
    }
    __syncthreads();
    merged = {};
    if (team == 0) merged.add_all<kTeams>(teams, 1, kTeams, first);
  }
  if (team > 0) return;
#pragma unroll
  for (int i = 0; i < 4; i++) merged.sums[i] = __fdividef(merged.sums[i], merged.weight);
  store_floats(operands.out + blockIdx.x * kHeadSize + first, merged.sums);
}
