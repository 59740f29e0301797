// One warp's ring of codes in shared memory. The warp has TMA fill it, well ahead and at no cost in
// registers, and turns the codes into A operands.
#pragma once
#include "common/codes.cuh"
#include "gemm/tiles.cuh"

constexpr int kSlotK = 512;  // inputs in a slot: a swizzled row of 128 bytes

// A lane's share of the weights that one batch of wgmmas multiplies. The input pass has put each 64
// inputs in the order in which codes dequantize, so a lane has one word of them to itself.
template <class C>
struct CodeBatch {
  using Operand = typename C::Operand;
  static constexpr int kPieces = C::kBatchK / 64, kRegisters = 4 * sizeof(Operand);
  using Fragments = Words[kPieces * kRegisters / 2];  // the A operand of each wgmma

  u32 words[kPieces][2];
  u32 scales[2];  // a 16-bit pair with kFold, else a float

  DEVICE void dequantize(Fragments& fragments) const {
#pragma unroll
    for (int row = 0; row < 2; row++)
#pragma unroll
      for (int piece = 0; piece < kPieces; piece++) {
        const u32 recoded = recode(words[piece][row]);
#pragma unroll
        for (int i = 0; i < kRegisters; i++) {
          u32& operand = fragments[(piece * kRegisters + i) / 2][i % 2 * 2 + row];
          operand = kSame<Operand, Int8> ? pick_bytes(recoded, i) : pick_halves(recoded, i);
          if constexpr (C::kFold) operand = fma_pair<Operand>(operand, scales[row], 0);
        }
      }
  }
};

// The lanes of a quad share the loading of their features' scales, a slot ahead.
template <class C>
struct ScaleStream {
  static constexpr int kRunK = C::kGroup % 128 ? 64 : 128;  // inputs that surely share a scale
  static constexpr int kRuns = kSlotK / kRunK / 4;          // for each lane
  const typename C::Scale* rows[2];
  u32 k;
  typename C::Scale fetched[kRuns][2];
  u32 taken[kRuns][2];

  DEVICE void aim(const Weight<C>& weight, int feature, int k_begin) {
#pragma unroll
    for (int row = 0; row < 2; row++) rows[row] = weight.row_scales(0, feature + row);
    k = k_begin + threadIdx.x % 4 * kRunK;
  }

  // Past the last input this repeats the last scale, which then meets zeros.
  DEVICE void fetch() {
#pragma unroll
    for (int run = 0; run < kRuns; run++, k += 4 * kRunK)
#pragma unroll
      for (int row = 0; row < 2; row++)
        fetched[run][row] = rows[row][u32(lesser(k / C::kGroup, C::kGroups - 1))];
  }

  DEVICE void advance() {
#pragma unroll
    for (int run = 0; run < kRuns; run++)
#pragma unroll
      for (int row = 0; row < 2; row++) {
        const float scale = to_float(fetched[run][row]);
        if constexpr (C::kFold) taken[run][row] = round_pair<typename C::Operand>(scale, scale);
        else taken[run][row] = __float_as_uint(scale);
        pin(taken[run][row]);
      }
    fetch();
  }

  // `input` counts from the start of the slot.
  DEVICE void read(u32 (&scales)[2], int input) const {
    if (input % kRunK) return;
    const int run = input / kRunK;
#pragma unroll
    for (int row = 0; row < 2; row++)
      scales[row] = __shfl_sync(~0u, taken[run / 4][row], threadIdx.x % 32 / 4 * 4 + run % 4);
  }
};

template <class C>
struct CodeRing {
  static constexpr int kSlotBytes = 16 * kSlotK / 4;
  static constexpr int kLoads = ceil_div(C::kPartK, kSlotK);  // for one tile
  static constexpr int kPieces = CodeBatch<C>::kPieces;
  static_assert(C::kBases == 1 && C::kTiles == 1 && kPieces <= 2 && C::kIn % 64 == 0);
  using Slots = u8[C::kSlots * kSlotBytes];
  using Barriers = u64[C::kSlots];

  const Weight<C>& weight;
  const TensorMap& map;
  Slots& slots;
  Barriers& barriers;
  const int lane = threadIdx.x % 32;
  ScaleStream<C> scales;
  int first_feature, next_byte, slot, slots_left;
  u32 parities = 0;  // a bit for each slot

  // Before the first use, and a barrier of the block.
  DEVICE static void open(Barriers& barriers, const TensorMap& map) {
    if (threadIdx.x % 32) return;
    prefetch_tensor_map(map);
    for (int i = 0; i < C::kSlots; i++) init_barrier(&barriers[i], 1);
    publish_barriers();
  }

  DEVICE CodeRing(const Weight<C>& weight, const TensorMap& map, Slots& slots, Barriers& barriers)
      : weight(weight), map(map), slots(slots), barriers(barriers) {}

  // `feature` is the warp's first.
  DEVICE void aim(int feature, int k_begin) {
    first_feature = feature, next_byte = k_begin / 4, slot = 0, slots_left = kLoads;
    if constexpr (!C::kScaleLast) scales.aim(weight, feature + lane / 4 * 2, k_begin);
  }

  DEVICE void fill() {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < lesser(C::kSlots, kLoads); i++) fetch(i);
    if constexpr (!C::kScaleLast) scales.fetch();
  }

  // Batches count from the start of the slot; reading one past its last moves on to the next.
  DEVICE void read(CodeBatch<C>& batch, int index) {
    constexpr int kBatches = kSlotK / C::kBatchK;
    if (index == kBatches) advance();
    if (index % kBatches == 0) {
      if (slots_left > 0) wait_for_phase(&barriers[slot], parities >> slot & 1);
      if (slots_left > 0) parities ^= 1 << slot;
      if constexpr (!C::kScaleLast) scales.advance();
    }
    const int first_piece = index % kBatches * kPieces;
    if constexpr (kPieces == 2) {
      const Words four =
          load_four_matrices(&piece(lane % 8 * 2 + lane / 8 % 2, first_piece ^ lane / 16));
#pragma unroll
      for (int i = 0; i < 4; i++) batch.words[i / 2][i % 2] = four[i];
    } else {
#pragma unroll
      for (int row = 0; row < 2; row++)
        batch.words[0][row] = piece(lane / 4 * 2 + row, first_piece)[lane % 4];
    }
    if constexpr (!C::kScaleLast) scales.read(batch.scales, 64 * first_piece);
  }

 private:
  DEVICE const Words& piece(u32 row, u32 index) const {
    return at<Words>(slots + slot * kSlotBytes + (row * 128 + row % 8 * 16 ^ index * 16));
  }

  DEVICE void advance() {
    __syncwarp();
    if (slots_left-- > C::kSlots) fetch(slot);
    slot = slot == C::kSlots - 1 ? 0 : slot + 1;
  }

  DEVICE void fetch(int into) {
    if (is_elected()) {
      arrive_expecting(&barriers[into], kSlotBytes);
      tma_load(slots + into * kSlotBytes, map, next_byte, first_feature, &barriers[into]);
    }
    next_byte += kSlotK / 4;
  }
};
