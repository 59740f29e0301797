// A ring of dense weights in shared memory, which the blocks of a cluster fill together. Each
// dequantizes half of the N tile and sends it to the other block by TMA.
#pragma once
#include "common/codes.cuh"
#include "common/memory.cuh"
#include "gemm/token_ring.cuh"

constexpr int kPeers = 2, kProducerWarps = 4;

template <class Config>
struct GemmClusterTraits : GemmTraits<Config> {
  static constexpr int kRoundK = 2 * GemmTraits<Config>::kStepK;  // the inputs in one slot
  static constexpr int kRounds = ceil_div(Config::kIn, kRoundK);
  static_assert(Config::kFeatures == 16 * kProducerWarps * kPeers && kTileK == 2 * kRoundK);
};

template <class C>
struct WeightRing {
  // Eight features over one step, swizzled as wgmma reads them.
  using Block = Words[8][8];
  using Round = Block[C::kFeatures / 8][2];
  static constexpr int kEightRowsApart = 2 * sizeof(Block), kWarpBytes = 2 * kEightRowsApart;

  struct Barriers {
    u64 filled[C::kSlots], drained[C::kSlots];

    DEVICE void open() {
      if (threadIdx.x != 0) return;
      for (int i = 0; i < C::kSlots; i++) {
        init_barrier(&filled[i], kProducerWarps);
        init_barrier(&drained[i], C::kWarps * kPeers);
      }
    }
  };

  Round* rounds;
  Barriers& barriers;
  RingPosition<C::kSlots> next;
  int previous_slot = -1;
  const u32 first_address = wgmma_address(rounds[0][warp_index() / 4 * 8]);  // this warpgroup's

  // ---- For the warps that multiply ----

  DEVICE void await_round() { wait_for_phase(&barriers.filled[next.slot], next.parity); }

  DEVICE u32 address(int step) const {
    return first_address + next.slot * (sizeof(Round) / 16) + step * (sizeof(Block) / 16);
  }

  DEVICE void finish_round() {
    previous_slot = next.slot;
    next.advance();
  }

  DEVICE void release_previous() {
    const int rank = threadIdx.x % 32;
    if (previous_slot >= 0 && rank < kPeers) arrive_at_rank(rank, &barriers.drained[previous_slot]);
    previous_slot = -1;
  }

  // ---- For the warps that dequantize ----

  DEVICE Round& await_free_slot() {
    wait_for_phase(&barriers.drained[next.slot], next.parity ^ 1);
    return rounds[next.slot];
  }

  // This warp has written the 16 rows from `first_row` on. As many are due from the peer.
  DEVICE void share(int first_row) {
    publish_stores();
    __syncwarp();
    if (is_elected()) {
      u64* filled = &barriers.filled[next.slot];
      copy_to_rank((cluster_rank<kPeers>() + 1) % kPeers, rounds[next.slot][first_row / 8],
                   kWarpBytes, filled);
      arrive_expecting(filled, kWarpBytes);
    }
    next.advance();
  }

  // A block must outlive the copies from it and the arrivals at it.
  DEVICE void await_last_readers() {
    for (int i = 0; i < C::kSlots; i++, next.advance()) await_free_slot();
  }
};

// Each cache line that a load touches takes time from wgmma, so a quad loads a whole K tile of a
// row at once, and has two rows. In the second, lanes 0 and 1 trade steps with lanes 2 and 3: each
// lane then holds one step of either round.
template <class C>
struct WeightDequantizer {
  const Weight<C>& weight;
  const int first_row, quad = threadIdx.x % 32 / 4, member = threadIdx.x % 4;
  const int step = member % 2, upper = member / 2;

  CodePiece<C> fetched_codes[2][C::kBases] = {};  // by row
  typename C::Scale fetched_scales[2][C::kBases];
  Words codes[2][C::kBases];  // by round
  u32 scale_pairs[2][C::kBases];
  Words dense[8];

  // Past the last input this repeats the last step, which then meets zeros.
  DEVICE void fetch(int first_feature, u32 k_tile) {
#pragma unroll
    for (int which = 0; which < 2; which++) {
      const int row = 2 * quad + which;
      const int feature = first_feature + first_row + row % 8 * 2 + row / 8;
      u32 k = k_tile * kTileK + (member ^ 2 * which) * C::kStepK;
      if constexpr (C::kIn % kTileK) k = lesser(k, (C::kIn - 1) / C::kStepK * C::kStepK);
#pragma unroll
      for (int base = 0; base < C::kBases; base++) {
        fetched_codes[which][base].load(weight, weight.row_codes(base, feature) + k / 4);
        fetched_scales[which][base] = weight.row_scales(base, feature)[k / C::kGroup];
      }
    }
  }

  // The second step's lanes start halfway, so that their stores meet the first's in no bank.
  DEVICE void take_fetched() {
#pragma unroll
    for (int base = 0; base < C::kBases; base++)
#pragma unroll
      for (int round = 0; round < 2; round++) {
        const Words own = fetched_codes[round][base].words(),
                    traded = fetched_codes[1 - round][base].words();
        Words words;
#pragma unroll
        for (int i = 0; i < 4; i++) words[i] = upper ? traded[i] : own[i];
#pragma unroll
        for (int i = 0; i < 4; i++) pin(codes[round][base][i] = step ? words[i ^ 2] : words[i]);
        const float own_scale = to_float(fetched_scales[round][base]),
                    traded_scale = to_float(fetched_scales[1 - round][base]);
        const float scale = upper ? traded_scale : own_scale;
        pin(scale_pairs[round][base] = round_pair<typename C::Value>(scale, scale));
      }
  }

  // `round` counts from the start of the K tile.
  DEVICE void dequantize(int round) {
#pragma unroll
    for (int base = 0; base < C::kBases; base++)
#pragma unroll
      for (int piece = 0; piece < 8; piece++) {
        const u32 trits = spread(recode(codes[round][base][piece / 2]), piece % 2);
#pragma unroll
        for (int i = 0; i < 4; i++) {
          u32& pair = dense[piece][i];
          pair = fma_pair<typename C::Value>(pick_pair(trits, i), scale_pairs[round][base],
                                             base ? pair : 0);
        }
      }
#pragma unroll
    for (int i = 0; i < 32; i++) pin(dense[i / 4][i % 4]);
  }

  DEVICE void write(int round, typename WeightRing<C>::Round& slot) const {
    const u32 row = first_row + 2 * quad + (upper ^ round);
    Words* mine = slot[row / 8][step][row % 8];
#pragma unroll
    for (int piece = 0; piece < 8; piece++) mine[piece ^ 4 * step ^ row % 8] = dense[piece];
  }
};
