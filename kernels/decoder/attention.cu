// Attention for one new token of each sequence, with its rotation and its write to the cache.
//
// The context is dealt out in tiles of kTile positions to `splits` blocks, so the time grows only
// once every SM has one. A block serves kBlockHeads heads that share their keys, and
// leaves a PartialHead for each, which attention_reduce.cu adds up.
#include "decoder/heads.cuh"

constexpr int kEach = kTile / kSlots;  // positions that a slot loads at once
constexpr int kHeadBlocks = kHeads / kBlockHeads, kSharing = kHeads / kKeyHeads;
static_assert(kTile % kSlots == 0 && kSharing % kBlockHeads == 0);

using StoredEight = Vector<Value, 8>;

struct Shared {
  PartialHead partials[kBlockHeads][kSlots];
  alignas(16) float queries[kBlockHeads][kHeadSize];
  alignas(16) Value key[kHeadSize], value[kHeadSize];
};
static_assert(sizeof(Shared) <= kSharedBytes);

// One slot's running softmax for one head.
struct RunningHead {
  Eight query, sums = {};
  float top = kNoScore, weight = 0;

  // Position i counts if i * kSlots < left.
  DEVICE void add(const Eight (&keys)[kEach], const Eight (&values)[kEach], int left) {
    float scores[kEach], higher = top;
#pragma unroll
    for (int i = 0; i < kEach; i++) {
      float dot = 0;
#pragma unroll
      for (int j = 0; j < 8; j++) dot += query[j] * keys[i][j];
      dot = lane_sum<kSlotLanes>(dot);
      scores[i] = i * kSlots < left ? dot : 2 * kNoScore;
      higher = fmaxf(higher, scores[i]);
    }
    const float kept = exp2f(top - higher);
    top = higher, weight *= kept;
#pragma unroll
    for (int j = 0; j < 8; j++) sums[j] *= kept;
#pragma unroll
    for (int i = 0; i < kEach; i++) {
      const float share = exp2f(scores[i] - top);
      weight += share;
#pragma unroll
      for (int j = 0; j < 8; j++) sums[j] += share * values[i][j];
    }
  }
};

extern "C" __global__ void __launch_bounds__(kThreads)
    bitlinear_attention(const AttentionOperands operands) {
  Shared& shared = at<Shared>(shared_memory());
  const Lane lane;
  // Splits count slowest, so the blocks that a short context leaves idle come last.
  const int groups = gridDim.x / operands.splits, split = blockIdx.x / groups;
  const int sequence = blockIdx.x % groups / kHeadBlocks,
            first_head = blockIdx.x % kHeadBlocks * kBlockHeads;
  const int key_head = first_head / kSharing;

  // The position and the older keys were written before this step began, so they need not wait.
  const int position = operands.positions[sequence];
  if (split * kTile > position) return;
  const u64 first_row = operands.cache_row(sequence, key_head, 0) + lane.first;
  StoredEight keys[kEach], values[kEach];
  auto fetch = [&](int tile_start) {
#pragma unroll
    for (int i = 0; i < kEach; i++) {
      const int old = tile_start + i * kSlots + lane.slot;
      keys[i] = values[i] = {};
      if (old >= position) continue;
      keys[i] = at<StoredEight>(operands.keys + first_row + old * kHeadSize);
      values[i] = at<StoredEight>(operands.values + first_row + old * kHeadSize);
    }
  };
  fetch(split * kTile);
  const Rotation rotation(lane, operands, position);
  pdl_wait();
  pdl_trigger();

#pragma unroll
  for (int first = 0; first < kBlockHeads + 2; first += kSlots) {
    const int index = first + lane.slot;
    const bool is_query = index < kBlockHeads, is_key = index == kBlockHeads;
    const Value* from =
        is_query ? operands.queries + (sequence * kHeads + first_head + index) * kHeadSize
                 : (is_key ? operands.new_keys : operands.new_values) +
                       (sequence * kKeyHeads + key_head) * kHeadSize;
    const Eight head = rotation.apply(from, is_query ? operands.query_norm : operands.key_norm,
                                      operands.eps, index > kBlockHeads);
    if (!lane.used || index >= kBlockHeads + 2) continue;
    if (is_query) store_floats(shared.queries[index] + lane.first, head);
    else store_floats((is_key ? shared.key : shared.value) + lane.first, head);
  }
  __syncthreads();

  RunningHead heads[kBlockHeads];
  const float factor = lane.used ? operands.scaling * 1.44269504f : 0.f;  // for exp2
#pragma unroll
  for (int head = 0; head < kBlockHeads; head++) {
    heads[head].query = load_floats<8>(shared.queries[head] + lane.first);
#pragma unroll
    for (int j = 0; j < 8; j++) heads[head].query[j] *= factor;
  }
#pragma unroll 1
  for (int start = split * kTile; start <= position;) {
    const int left = position + 1 - start - lane.slot;
    Eight tile_keys[kEach], tile_values[kEach];
#pragma unroll
    for (int i = 0; i < kEach; i++) {
      if (i * kSlots == left - 1) {
        keys[i] = at<StoredEight>(shared.key + lane.first),
        values[i] = at<StoredEight>(shared.value + lane.first);
        if (lane.used && first_head % kSharing == 0) {
          at<StoredEight>(operands.keys + first_row + position * kHeadSize) = keys[i];
          at<StoredEight>(operands.values + first_row + position * kHeadSize) = values[i];
        }
      }
      tile_keys[i] = to_floats(keys[i]), tile_values[i] = to_floats(values[i]);
    }
    start += operands.splits * kTile;
    fetch(start);
#pragma unroll
    for (RunningHead& head : heads) head.add(tile_keys, tile_values, left);
  }

#pragma unroll
  for (int head = 0; head < kBlockHeads; head++) {
    PartialHead& partial = shared.partials[head][lane.slot];
    if (lane.used) store_floats(partial.sums + lane.first, heads[head].sums);
    if (threadIdx.x % kSlotLanes == 0)
      partial.top = heads[head].top, partial.weight = heads[head].weight;
  }
  __syncthreads();
  for (int index = threadIdx.x; index < kBlockHeads * kHeadSize / 4; index += kThreads) {
    const int head = index / (kHeadSize / 4), first = index % (kHeadSize / 4) * 4;
    MergedFour merged;
    merged.add_all<kSlots>(shared.partials[head], 1, kSlots, first);
    merged.store(
        operands.partials[(sequence * kHeads + first_head + head) * operands.splits + split],
        first);
  }
}
