// Attention for one new token of each sequence in one launch, with its RoPE and its KV cache write.
//
// A cluster serves kBlockHeads heads that share their keys, and its warps take the context's tiles
// in turn. Each block then merges a slice of the columns from what all warps sent it. A long
// context is split over up to kSplits clusters, and the last one to finish merges their results.
// Every sum has a fixed order.
#pragma once
#include "attention/step_warp.cuh"
#include "decoder/exchange.cuh"

// Four columns of a softmax-weighted sum over some positions, whose weights are exp2(score - top).
struct PartialFour {
  Floats sums;
  float top, weight;

  // Merges part(0) to part(count - 1), which kLanes neighbouring lanes share out.
  template <int kMost, int kLanes, class Part>
  static DEVICE PartialFour merge(int count, Part part) {
    PartialFour parts[ceil_div(kMost, kLanes)], merged = {{}, kNoScore, 0};
#pragma unroll
    for (int i = 0; i < ceil_div(kMost, kLanes); i++) {
      const int index = i * kLanes + threadIdx.x % kLanes;
      parts[i] = {{}, kNoScore, 0};
      if (index < count) parts[i] = part(index);
      merged.top = fmaxf(merged.top, parts[i].top);
    }
    merged.top = lane_max<kLanes>(merged.top);
#pragma unroll
    for (const PartialFour& each : parts) {
      const float share = fast_exp2(each.top - merged.top);
      merged.weight += share * each.weight;
#pragma unroll
      for (int i = 0; i < 4; i++) merged.sums[i] += share * each.sums[i];
    }
    merged.weight = lane_sum<kLanes>(merged.weight);
#pragma unroll
    for (int i = 0; i < 4; i++) merged.sums[i] = lane_sum<kLanes>(merged.sums[i]);
    return merged;
  }
};

template <class C>
struct AttentionStep {
  using Operands = AttentionOperands<C>;
  using Value = typename C::Value;
  using Prologue = HeadPrologue<C>;
  using Warp = StepWarp<C>;
  static constexpr int kSize = C::kHeadSize, kHeads = C::kBlockHeads, kRanks = C::kClusterSize;
  static constexpr int kWarps = C::kThreads / 32, kParts = kRanks * kWarps;
  static constexpr int kSharing = C::kHeads / C::kKvHeads, kHeadGroups = C::kHeads / kHeads;
  static constexpr int kNewTurns = ceil_div(kHeads + 2, Prologue::kAtOnce);
  // Whether a tile's keys and values fit the registers together, and so can be loaded ahead.
  static constexpr bool kAhead = sizeof(Value) * Warp::kPadded <= 512;

  // The ranks own the octets of columns in turn. A cell is four columns, merged by a team of lanes.
  static constexpr int kHeadCells = Warp::kPadded / 4 / kRanks, kCells = kHeads * kHeadCells;
  static constexpr int kRoom = C::kThreads / kCells;
  static constexpr int kTeam = lesser(kRoom >= 8 ? 8 : kRoom >= 4 ? 4 : kRoom >= 2 ? 2 : 1, kParts);
  static constexpr int kCellTurns = ceil_div(kCells * kTeam, C::kThreads);
  static_assert(kHeads <= 8 && kSharing % kHeads == 0 && 8 % kRanks == 0);

  struct Shared {
    Floats sums[kParts][kCells + 1];     // padded against bank conflicts
    Floats softmax[kParts][kHeads | 1];  // the top and the weight
    alignas(16) Value heads[kHeads + 2][kSize + 64 / sizeof(Value)];  // queries, key, value
    ClusterExchange<kRanks> exchange;
    bool is_last;
  };
  // In global memory, for each head group and rank.
  struct Splits {
    PartialFour cells[C::kSplits][kCells];
    u32 finished;  // is 0 between launches
  };

  const Operands& operands;
  Shared& shared;
  int rank, group, split, sequence, first_head, position, splits, start;
  Value *keys, *values;
  Prologue prologues[kNewTurns];
  const Value* sources[kNewTurns];
  Warp warp;

  DEVICE AttentionStep(const Operands& operands, Shared& shared, u32 block)
      : operands(operands), shared(shared) {
    // Splits count slowest, so the clusters that a short context leaves idle come last.
    const u32 groups = operands.batch * kHeadGroups;
    rank = block % kRanks, group = block / kRanks % groups, split = block / kRanks / groups;
    sequence = group / kHeadGroups, first_head = group % kHeadGroups * kHeads;
    const KvCache<C> cache = *operands.cache;
    position = operands.starts[sequence];
    // A second tile for each warp takes less time than merging splits does.
    const int rounds = position / (kParts * kTilePositions) + 1;
    splits = rounds <= C::kUnsplitRounds ? 1 : lesser(rounds, C::kSplits);
    if (idle()) return;

    keys = cache.keys(sequence, first_head / kSharing);
    values = cache.values(sequence, first_head / kSharing);
    start = (split * kParts + threadIdx.x / 32 * kRanks + rank) * kTilePositions;
    if constexpr (kAhead) load_keys(start), load_values(start);
    prefetch_tile(start + stride());
#pragma unroll
    for (int turn = 0; turn < kNewTurns; turn++) {
      prologues[turn].prepare(operands, cache.rope, position, role(turn));
      sources[turn] = role(turn) == kQuery
                          ? operands.query(sequence, first_head + new_head(turn))
                          : operands.new_kv(role(turn) == kValue, sequence, first_head / kSharing);
      pin(sources[turn]);
    }
    prefetch_next(operands.cache);
    shared.exchange.open(kParts * (kCells + kHeads));
  }

  DEVICE bool idle() const { return split >= splits; }

  DEVICE void run() {
    Floats gates[kCellTurns];
#pragma unroll
    for (int turn = 0; turn < kCellTurns; turn++)
      if (C::kGated && writes(turn))
        gates[turn] = load_floats<4>(operands.query(sequence, head(turn)) + kSize + column(turn));
    take_new_token();
    __syncthreads();
    walk_context();
    send_to_owners();

    PartialFour merged[kCellTurns];
#pragma unroll
    for (int turn = 0; turn < kCellTurns; turn++)
      merged[turn] = PartialFour::merge<kParts, kTeam>(kParts, [&](int part) {
        const Floats softmax = shared.softmax[part][cell(turn) / kHeadCells];
        return PartialFour{shared.sums[part][cell(turn)], softmax[0], softmax[1]};
      });
    if (C::kSplits > 1 && splits > 1 && !merge_splits(merged)) return;
#pragma unroll
    for (int turn = 0; turn < kCellTurns; turn++) {
      if (!writes(turn)) continue;
      Floats& sums = merged[turn].sums;
#pragma unroll
      for (int i = 0; i < 4; i++)
        sums[i] =
            __fdividef(sums[i], merged[turn].weight) * (C::kGated ? sigmoid(gates[turn][i]) : 1);
      store_floats(operands.out + (sequence * C::kHeads + head(turn)) * kSize + column(turn), sums);
    }
  }

  DEVICE int stride() const { return splits * kParts * kTilePositions; }
  DEVICE void load_keys(int from) { warp.load_keys(keys + u64(from) * kSize, position - from); }
  DEVICE void load_values(int from) {
    warp.load_values(values + u64(from) * kSize, position - from);
  }

  DEVICE void prefetch_tile(int from) const {
    if (threadIdx.x % 32 < 2 && from < position)
      prefetch_to_l2((threadIdx.x % 2 ? values : keys) + u64(from) * kSize,
                     lesser(position - from, kTilePositions) * kSize * sizeof(Value));
  }

  static DEVICE int new_head(int turn) { return turn * Prologue::kAtOnce + Prologue::slot(); }
  static DEVICE HeadRole role(int turn) {
    return new_head(turn) < kHeads ? kQuery : new_head(turn) == kHeads ? kKey : kValue;
  }

  DEVICE void take_new_token() {
    Vector<float, 8> heads[kNewTurns];
#pragma unroll
    for (int turn = 0; turn < kNewTurns; turn++)
      heads[turn] = prologues[turn].apply(sources[turn], operands.eps);
    const bool appends = split == 0 && rank == 0 && first_head % kSharing == 0;
#pragma unroll
    for (int turn = 0; turn < kNewTurns; turn++) {
      if (!Prologue::used() || new_head(turn) >= kHeads + 2) continue;
      store_floats(shared.heads[new_head(turn)] + Prologue::first(),
                   role(turn) == kQuery ? Warp::as_query(heads[turn]) : heads[turn]);
      Value* cached = (role(turn) == kKey ? keys : values) + u64(position) * kSize;
      if (appends && role(turn) != kQuery) store_floats(cached + Prologue::first(), heads[turn]);
    }
  }

  // The first tile stands apart, since most warps have no other. It may lie past the context.
  DEVICE void walk_context() {
    if constexpr (sizeof(Value) * Warp::kPadded <= 256)
      add_tile<true>();  // wider heads would spill
#pragma unroll 1
    while (start <= position) add_tile<false>();
  }

  template <bool kFirst>
  DEVICE void add_tile() {
    const int last = position - start, next = start + stride();
    const bool has_new_token = u32(last) < kTilePositions;
    if constexpr (!kAhead) load_keys(start);
    if (has_new_token) warp.insert_key(shared.heads[kHeads], last);
    const Value* query = shared.heads[lesser(lane_row(), kHeads - 1)];
    warp.template score<kFirst>(query, operands.scaling * kLog2E, last);
    if (kAhead && next <= position) load_keys(next);
    if constexpr (!kAhead) load_values(start);
    if (has_new_token) warp.insert_value(shared.heads[kHeads + 1], last);
    warp.add_values();
    start = next;
    if (next > position) return;
    if constexpr (kAhead) load_values(next);
    prefetch_tile(next + stride());
  }

  DEVICE void send_to_owners() {
    const int part = rank * kWarps + threadIdx.x / 32;
#pragma unroll
    for (int odd = 0; odd < 2; odd++) {
      const int head = lane_column() + odd;
      if (head >= kHeads) continue;
      Floats* cells = shared.sums[part] + head * kHeadCells + lane_row() / kRanks * 2;
#pragma unroll
      for (int i = 0; i < Warp::kPadded / 32; i++)
        shared.exchange.send(lane_row() % kRanks, cells[i / 2 * (16 / kRanks) + i % 2],
                             warp.four_sums(odd, i / 2, i % 2));
    }
    const Floats softmax = {warp.top, lane_sum<4>(warp.weight)};
#pragma unroll
    for (int first = 0; first < kRanks; first += 4) {
      const int owner = first + threadIdx.x % 4;
      if (lane_row() < kHeads && owner < kRanks)
        shared.exchange.send(owner, shared.softmax[part][lane_row()], softmax);
    }
    shared.exchange.wait();
  }

  // Teams past the last cell repeat it, and write nothing.
  static DEVICE u32 team(int turn) { return (turn * C::kThreads + threadIdx.x) / kTeam; }
  static DEVICE u32 cell(int turn) { return lesser(team(turn), kCells - 1); }
  DEVICE int head(int turn) const { return first_head + cell(turn) / kHeadCells; }
  DEVICE int column(int turn) const {
    return (cell(turn) % kHeadCells / 2 * kRanks + rank) * 8 + cell(turn) % 2 * 4;
  }
  DEVICE bool writes(int turn) const {
    return threadIdx.x % kTeam == 0 && team(turn) < kCells && column(turn) < kSize;
  }

  // False in all blocks but the last to arrive.
  DEVICE bool merge_splits(PartialFour (&merged)[kCellTurns]) {
    Splits& all = static_cast<Splits*>(operands.scratch)[group * kRanks + rank];
#pragma unroll
    for (int turn = 0; turn < kCellTurns; turn++)
      if (threadIdx.x % kTeam == 0 && team(turn) < kCells)
        all.cells[split][cell(turn)] = merged[turn];
    __syncthreads();
    if (threadIdx.x == 0) shared.is_last = count_arrival(&all.finished, splits) == splits - 1;
    __syncthreads();
    if (!shared.is_last) return false;
#pragma unroll
    for (int turn = 0; turn < kCellTurns; turn++)
      merged[turn] = PartialFour::merge<C::kSplits, kTeam>(
          splits, [&](int part) { return all.cells[part][cell(turn)]; });
    return true;
  }
};
