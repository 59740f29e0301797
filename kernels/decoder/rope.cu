// For a prompt, one token to a block: rotates its queries in place, and writes its keys and values
// to the cache. Each sequence has `length` tokens, from position 0.
#include "decoder/heads.cuh"

extern "C" __global__ void __launch_bounds__(kThreads)
    bitlinear_rope(const AttentionOperands operands) {
  pdl_wait();
  const Lane lane;
  const u64 token = blockIdx.x;
  const int sequence = blockIdx.x / operands.length, position = blockIdx.x % operands.length;
  const Rotation rotation(lane, operands, position);
  constexpr int kAll = kHeads + 2 * kKeyHeads;
  for (int first = 0; first < kAll; first += kSlots) {
    const int index = lesser(first + lane.slot, kAll - 1), key_head = index % kKeyHeads;
    const bool is_query = index < kHeads, is_value = index >= kHeads + kKeyHeads;
    Value* query = operands.queries + (token * kHeads + index) * kHeadSize;
    const Value* key_or_value = (is_value ? operands.new_values : operands.new_keys) +
                                (token * kKeyHeads + key_head) * kHeadSize;
    const Eight head =
        rotation.apply(is_query ? query : key_or_value,
                       is_query ? operands.query_norm : operands.key_norm, operands.eps, is_value);
    Value* cached = (is_value ? operands.values : operands.keys) +
                    operands.cache_row(sequence, key_head, position);
    __syncwarp();  // each lane has read its partner's values
    if (lane.used && first + lane.slot < kAll)
      store_floats((is_query ? query : cached) + lane.first, head);
  }
}
