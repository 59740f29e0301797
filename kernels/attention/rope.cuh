// For a prompt, one token to a block: applies norm and RoPE to its queries in place, and appends
// its keys and values to the KV cache.
#pragma once
#include "attention/heads.cuh"

template <class C>
struct Rope {
  using Operands = AttentionOperands<C>;
  using Prologue = HeadPrologue<C>;
  struct Shared {};

  const Operands& operands;
  const u32 row;

  DEVICE Rope(const Operands& operands, Shared&, u32 block) : operands(operands), row(block) {}
  DEVICE bool idle() const { return false; }

  DEVICE void run() {
    const int sequence = row / operands.width, token = row % operands.width;
    if (token >= operands.lengths[sequence]) return;
    const int position = operands.starts[sequence] + token;
    const KvCache<C> cache = *operands.cache;

    Prologue prologue;
    prologue.prepare(operands, cache.rope, position, kQuery);
    apply_to_all<C::kHeads>(
        prologue, [&](int head) { return operands.query(row, head); },
        [&](int head) { return operands.query(row, head); });

    // A slot's heads are all keys or all values.
    const bool is_value = Prologue::slot() % 2;
    prologue.prepare(operands, cache.rope, position, is_value ? kValue : kKey);
    apply_to_all<2 * C::kKvHeads>(
        prologue, [&](int index) { return operands.new_kv(is_value, row, index / 2); },
        [&](int index) {
          auto* rows =
              is_value ? cache.values(sequence, index / 2) : cache.keys(sequence, index / 2);
          return rows + u64(position) * C::kHeadSize;
        });
  }

  template <int kCount, class From, class To>
  DEVICE void apply_to_all(const Prologue& prologue, From from, To to) const {
    constexpr int kTurns = ceil_div(kCount, Prologue::kAtOnce);
    auto index = [](int turn) { return turn * Prologue::kAtOnce + Prologue::slot(); };
    Vector<float, 8> heads[kTurns];
#pragma unroll
    for (int turn = 0; turn < kTurns; turn++)
      heads[turn] = prologue.apply(from(lesser(index(turn), kCount - 1)), operands.eps);
    __syncwarp();  // each lane has read its partner's values
#pragma unroll
    for (int turn = 0; turn < kTurns; turn++)
      if (Prologue::used() && index(turn) < kCount)
        store_floats(to(index(turn)) + Prologue::first(), heads[turn]);
  }
};
