// One warp's ring of codes and scales in shared memory, a K tile to a slot. The warp fills it by
// cp.async, several K tiles ahead at no cost in registers, and turns it into A operands.
#pragma once
#include "common/codes.cuh"
#include "gemm/tiles.cuh"

// A lane's share of the weights that one batch of wgmmas multiplies: kPieces x 64 inputs.
//
// With kOrdered the input pass has put each 64 inputs in the order in which codes dequantize, so a
// lane has one word of them to itself. Otherwise it needs two nibbles of each of the four words.
template <class C>
struct CodeBatch {
  using Operand = typename C::Operand;
  static constexpr int kPieces = C::kBatchK / 64, kRegisters = 4 * sizeof(Operand);
  // The A operand of each wgmma.
  using Fragments = Words[kPieces * kRegisters / 2][C::kTiles];

  Vector<u32, C::kOrdered ? 1 : 4> words[kPieces][C::kLaneFeatures];
  typename C::Scale scales[C::kLaneFeatures];

  DEVICE void dequantize(Fragments& fragments) const {
#pragma unroll
    for (int row = 0; row < C::kLaneFeatures; row++) {
      u32 scale = 0;
      if constexpr (C::kFold)
        scale = round_pair<Operand>(to_float(scales[row]), to_float(scales[row]));
#pragma unroll
      for (int piece = 0; piece < kPieces; piece++) {
        const u32 recoded = recode(own_codes(words[piece][row]));
#pragma unroll
        for (int i = 0; i < kRegisters; i++) {
          u32& operand = fragments[(piece * kRegisters + i) / 2][row / 2][i % 2 * 2 + row % 2];
          operand = pick(recoded, i);
          if constexpr (C::kFold) operand = fma_pair<Operand>(operand, scale, 0);
        }
      }
    }
  }

 private:
  DEVICE static u32 own_codes(const Vector<u32, 1>& word) { return word[0]; }

  // Byte i gets the nibbles of registers i and i + 4: in an even lane, i is the lower one.
  DEVICE static u32 own_codes(const Words& words) {
    const bool odd = threadIdx.x % 2;
    const u32 bytes = threadIdx.x % 4 / 2 ? 0x7531 : 0x6420, own = odd ? 0xF0F0F0F0 : 0x0F0F0F0F;
    const u32 first = __byte_perm(words[0], words[1], bytes);
    const u32 second = __byte_perm(words[2], words[3], bytes);
    return first & own | __funnelshift_r(second, second, odd ? 4 : 28) & ~own;
  }

  DEVICE static u32 pick(u32 recoded, int index) {
    if constexpr (kSame<Operand, Int8>) return pick_bytes(recoded, index);
    else if constexpr (C::kOrdered) return pick_halves(recoded, index);
    else
      return pick_pair(spread(recoded, index / 2 % 2),
                       index % 2 * 2 + (threadIdx.x % 2 ^ index / 4));
  }
};

template <class C>
struct CodeRing {
  static constexpr int kRows = C::kLaneFeatures, kFeatures = 8 * kRows;
  static constexpr int kScaleBytes = sizeof(typename C::Scale);
  // cp.async moves whole words. Where a row's scales may start inside one, it takes one more.
  static constexpr bool kSkewed = (C::kGroups | C::kPartK / C::kGroup) * kScaleBytes % 4;
  static constexpr int kTileScaleBytes = C::kScaleLast ? 0 : kTileK / C::kGroup * kScaleBytes;
  static constexpr int kScaleWords = C::kScaleLast ? 0 : kTileScaleBytes / 4 + kSkewed;
  static_assert(C::kBases == 1 && C::kIn % 64 == 0 && C::kSlots >= 2);
  static_assert(C::kScaleLast || C::kGroup == 64 || C::kGroup == 128);

  struct Slot {
    Words codes[kRows][4][8 + 2];  // by piece, then by quad; the 2 spreads a quad over the banks
    u32 scales[C::kScaleLast ? 4 : kFeatures * kScaleWords];
  };
  using Slots = Slot[C::kSlots];

  const Weight<C>& weight;
  Slots& slots;
  const int lane = threadIdx.x % 32, quad = lane / 4, member = lane % 4;

  u32 offset;  // of the slot that is being read
  const u8 *next_codes, *next_scales;
  int rows, inputs_left, scale_bytes_left, first_scale;

  DEVICE CodeRing(const Weight<C>& weight, Slots& slots) : weight(weight), slots(slots) {}

  // `first_feature` is the warp's.
  DEVICE void aim(int first_feature, int k_begin) {
    const int feature = first_feature + quad * kRows, k_end = lesser(k_begin + C::kPartK, C::kIn);
    rows = weight.features - feature;
    inputs_left = k_end - k_begin - 64 * member;
    next_codes = weight.codes + u64(feature) * C::kRowBytes + k_begin / 4 + 16 * member;
    if constexpr (!C::kScaleLast) {
      const int loaded = first_feature + lane % kFeatures, group = k_begin / C::kGroup;
      const u64 start = (u64(loaded) * C::kGroups + group) * kScaleBytes;
      const int lead = lane / kFeatures * 4 - (kSkewed ? start % 4 : 0);
      next_scales = reinterpret_cast<const u8*>(weight.scales) + start + lead;
      scale_bytes_left =
          loaded < weight.features ? (ceil_div(k_end, C::kGroup) - group) * kScaleBytes - lead : 0;
      first_scale = feature * (C::kGroups % 2) + group;
    }
  }

  DEVICE void fill() {
    __syncwarp();
#pragma unroll
    for (int slot = 0; slot < C::kSlots; slot++) fetch(slots[slot]);
    offset = 0;
  }

  // Batches count from the start of the K tile; reading one past its last moves on to the next.
  DEVICE void read(CodeBatch<C>& batch, int index) {
    constexpr int kPieces = CodeBatch<C>::kPieces, kBatches = kTileK / C::kBatchK;
    if (index == 0) await<C::kSlots - 1>();
    if (index == kBatches) advance();
    const int first_piece = index % kBatches * kPieces;
    const Slot& slot = current();
    if constexpr (C::kOrdered && kPieces * kRows % 4 == 0) {
#pragma unroll
      for (int first = 0; first < kPieces * kRows; first += 4) {
        const int piece = first_piece + first / kRows + lane / 8 / kRows;
        const Words four = load_four_matrices(&slot.codes[lane / 8 % kRows][piece][lane % 8]);
#pragma unroll
        for (int i = 0; i < 4; i++) batch.words[(first + i) / kRows][i % kRows][0] = four[i];
      }
    } else {
#pragma unroll
      for (int i = 0; i < kPieces * kRows; i++) {
        const Words& piece = slot.codes[i % kRows][first_piece + i / kRows][quad];
        if constexpr (C::kOrdered) batch.words[i / kRows][i % kRows][0] = piece[member];
        else batch.words[i / kRows][i % kRows] = piece;
      }
    }
    if (!C::kScaleLast && 64 * first_piece % C::kGroup == 0) {
#pragma unroll
      for (int row = 0; row < kRows; row++) {
        const int skew = kSkewed ? (first_scale + row * C::kGroups) & 1 : 0;
        const auto* scales = reinterpret_cast<const typename C::Scale*>(
            &slot.scales[(quad * kRows + row) * kScaleWords]);
        batch.scales[row] = scales[skew + 64 * first_piece / C::kGroup];
      }
    }
  }

 private:
  DEVICE Slot& current() const { return at<Slot>(reinterpret_cast<u8*>(slots) + offset); }

  template <int kPending>
  DEVICE void await() {
    wait_for_copies<kPending>();
    __syncwarp();
  }

  DEVICE void advance() {
    await<C::kSlots - 2>();
    fetch(current());
    offset = offset == sizeof(Slots) - sizeof(Slot) ? 0 : offset + sizeof(Slot);
  }

  // Where no codes are loaded the old ones stay: they meet zeros, or their results are dropped.
  DEVICE void fetch(Slot& slot) {
#pragma unroll
    for (int row = 0; row < kRows; row++)
      if (inputs_left > 0 && row < rows)
        copy_streaming<C::kLine>(&slot.codes[row][member][quad], next_codes + row * C::kRowBytes);
    next_codes += kTileK / 4;
    inputs_left -= kTileK;
    if constexpr (!C::kScaleLast) {
      constexpr int kAtOnce = 32 / kFeatures;
      u32* words = &slot.scales[lane % kFeatures * kScaleWords + lane / kFeatures];
#pragma unroll
      for (int word = 0; word < kScaleWords; word += kAtOnce) {
        const int left = scale_bytes_left - 4 * word;
        if (word + kAtOnce <= kScaleWords || lane < kFeatures)
          copy_async<4>(words + word, next_scales + 4 * word,
                        left <= 0 ? 0
                        : kSkewed ? lesser(left, 4)
                                  : 4);
      }
      next_scales += kTileScaleBytes;
      scale_bytes_left -= kTileScaleBytes;
    }
    commit_copies();
  }
};
