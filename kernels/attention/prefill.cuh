// Flash attention for a chunk of a prompt, over the KV cache that rope.cuh has just extended.
//
// A block takes the queries of one head at kTileRows positions, a warp 16 * kWarpSquares of them,
// and walks the cache kTileKeys positions at a time. Values load during the product with the keys,
// and the next keys during the product with the values.
#pragma once
#include "attention/heads.cuh"

template <class C>
struct AttentionPrefill {
  using Operands = AttentionOperands<C>;
  using Value = typename C::Value;
  static constexpr int kSize = C::kHeadSize, kDown = C::kWarpSquares;
  static constexpr int kTileRows = C::kThreads / 32 * 16 * kDown;
  static constexpr int kKeySquares = C::kTileKeys / 16, kHeadSquares = kSize / 16;

  struct Shared {
    PaddedTile<Value, kTileRows, kSize> queries;
    PaddedTile<Value, C::kTileKeys, kSize> keys, values;
  };
  using Scores = Square[kDown][kKeySquares];

  const Operands& operands;
  Shared& shared;
  const int head, sequence, first_token;
  const int warp_row = threadIdx.x / 32 * 16 * kDown;
  Square sums[kDown][kHeadSquares];
  float tops[kDown][2], weights[kDown][2] = {};  // of the lane's rows; weights of its columns only

  // The last queries have the most keys, so they come first.
  DEVICE AttentionPrefill(const Operands& operands, Shared& shared, u32 block)
      : operands(operands),
        shared(shared),
        head(block % C::kHeads),
        sequence(block / C::kHeads % operands.batch),
        first_token((ceil_div(operands.width, kTileRows) - 1 - block / C::kHeads / operands.batch) *
                    kTileRows) {}
  DEVICE bool idle() const { return false; }

  DEVICE void run() {
    const int tokens = lesser(int(operands.lengths[sequence]) - first_token, kTileRows);
    if (tokens > 0) attend(operands.starts[sequence] + first_token, tokens);
    store();
  }

  DEVICE u64 row(int tile_row) const {
    return u64(sequence) * operands.width + first_token + tile_row;
  }

  DEVICE void attend(int first_position, int tokens) {
    const KvCache<C> cache = *operands.cache;
    const int kv_head = head / (C::kHeads / C::kKvHeads), end = first_position + tokens;
    const Value *keys = cache.keys(sequence, kv_head), *values = cache.values(sequence, kv_head);
    auto load = [&](auto& tile, const Value* rows, int start) {
      tile.template load_async<C::kThreads>(rows + u64(start) * kSize, kSize, end - start);
      commit_copies();
    };
    shared.queries.template load_async<C::kThreads>(operands.query(row(0), head),
                                                    C::kHeads * Operands::kQueryPitch, tokens);
    load(shared.keys, keys, 0);
#pragma unroll
    for (int down = 0; down < kDown; down++) tops[down][0] = tops[down][1] = kNoScore;

#pragma unroll 1
    for (int start = 0; start < end; start += C::kTileKeys) {
      wait_for_copies<0>();
      __syncthreads();
      load(shared.values, values, start);
      Scores scores;
      score(scores);
      wait_for_copies<0>();
      __syncthreads();
      if (start + C::kTileKeys < end) load(shared.keys, keys, start + C::kTileKeys);
      const int diagonal = first_position + warp_row - start;
      if (diagonal < C::kTileKeys - 1) hide_later_keys(scores, diagonal);
      exponentiate(scores);
      add_values(scores);
    }
  }

  DEVICE void score(Scores& scores) const {
#pragma unroll
    for (int column = 0; column < kSize; column += 16) {
      Fragment<Value> queries[kDown];
#pragma unroll
      for (int down = 0; down < kDown; down++)
        queries[down] = shared.queries.fragment(warp_row + 16 * down, column);
#pragma unroll
      for (int across = 0; across < kKeySquares; across++) {
        const Fragment<Value> keys = shared.keys.fragment(16 * across, column);
#pragma unroll
        for (int down = 0; down < kDown; down++) scores[down][across].add_dots(queries[down], keys);
      }
    }
  }

  // The warp's first query may see the tile's keys up to `diagonal`.
  DEVICE void hide_later_keys(Scores& scores, int diagonal) const {
#pragma unroll
    for (int down = 0; down < kDown; down++)
#pragma unroll
      for (int across = 0; across < kKeySquares; across++)
#pragma unroll
        for (int i = 0; i < 8; i++)
          if (16 * across + Square::column(i) > diagonal + 16 * down + Square::row(i))
            scores[down][across][i] = 2 * kNoScore;
  }

  // One step of the online softmax.
  DEVICE void exponentiate(Scores& scores) {
    const float factor = operands.scaling * kLog2E;
#pragma unroll
    for (int down = 0; down < kDown; down++) {
      float higher[2] = {tops[down][0], tops[down][1]}, kept[2];
#pragma unroll
      for (Square& square : scores[down])
#pragma unroll
        for (int i = 0; i < 8; i++) higher[i / 2 % 2] = fmaxf(higher[i / 2 % 2], square[i]);
#pragma unroll
      for (int half = 0; half < 2; half++) {
        higher[half] = lane_max<4>(higher[half]);
        kept[half] = fast_exp2((tops[down][half] - higher[half]) * factor);
        tops[down][half] = higher[half], weights[down][half] *= kept[half];
        higher[half] *= factor;
      }
#pragma unroll
      for (Square& square : scores[down])
#pragma unroll
        for (int i = 0; i < 8; i++) {
          square[i] = fast_exp2(square[i] * factor - higher[i / 2 % 2]);
          weights[down][i / 2 % 2] += square[i];
        }
#pragma unroll
      for (Square& square : sums[down])
#pragma unroll
        for (int i = 0; i < 8; i++) square[i] *= kept[i / 2 % 2];
    }
  }

  DEVICE void add_values(const Scores& scores) {
#pragma unroll
    for (int across = 0; across < kKeySquares; across++) {
      Fragment<Value> shares[kDown];
#pragma unroll
      for (int down = 0; down < kDown; down++)
        shares[down] = scores[down][across].template fragment<Value>();
#pragma unroll
      for (int square = 0; square < kHeadSquares; square++) {
        const Fragment<Value> values = shared.values.transposed(16 * across, 16 * square);
#pragma unroll
        for (int down = 0; down < kDown; down++) sums[down][square].add_dots(shares[down], values);
      }
    }
  }

  DEVICE void store() {
#pragma unroll
    for (int down = 0; down < kDown; down++)
#pragma unroll
      for (int half = 0; half < 2; half++) {
        const float weight = lane_sum<4>(weights[down][half]);
        const float gain = weight == 0 ? 0.f : 1.f / weight;  // a tile of padding has no weight
        const int tile_row = warp_row + 16 * down + Square::row(2 * half);
        if (first_token + tile_row >= operands.width) continue;
        const Value* gates = operands.query(row(tile_row), head) + kSize + lane_column();
        Value* out = operands.out + (row(tile_row) * C::kHeads + head) * kSize + lane_column();
        Vector<float, 2> pairs[kSize / 8];
#pragma unroll
        for (int pair = 0; pair < kSize / 8; pair++)
#pragma unroll
          for (int i = 0; i < 2; i++) {
            pairs[pair][i] = sums[down][pair / 2][pair % 2 * 4 + 2 * half + i] * gain;
            if constexpr (C::kGated) pairs[pair][i] *= sigmoid(load_floats<2>(gates + 8 * pair)[i]);
          }
#pragma unroll
        for (int pair = 0; pair < kSize / 8; pair++) store_floats(out + 8 * pair, pairs[pair]);
      }
  }
};
