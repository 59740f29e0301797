// Split-K. Partial sums meet in shared memory and are added in a fixed order. They never touch
// global memory, so results are deterministic, and safe when several streams run at once.
#pragma once
#include "common/layer.cuh"

// Each of a cluster's kSplitK blocks has kParts partial sums for each of kCells cells. A cell is
// kWidth tensor-core tiles, four floats a lane, and rank cell % kSplitK adds it up. Sums are pushed
// to that rank, since pulling them takes two cluster barriers of almost half a microsecond each.
template <int kSplitK, int kParts, int kCells, int kWidth = 1>
struct PartialSums {
  static constexpr int kOwnedCells = ceil_div(kCells, kSplitK);
  Floats sums[kSplitK * kParts][kOwnedCells][kWidth][32];
  u64 barrier;

  // Every thread of the cluster calls this first.
  DEVICE void open() {
    if constexpr (kSplitK > 1) {
      if (threadIdx.x == 0) {
        init_barrier(&barrier, 1);
        const int owned = ceil_div(kCells - cluster_rank<kSplitK>(), kSplitK);
        arrive_expecting(&barrier, kSplitK * kParts * owned * sizeof(sums[0][0]));
        publish_barriers();
      }
      __syncthreads();
      arrive_in_cluster();
    }
  }

  // And this before its first put: only then have all ranks surely started and opened.
  DEVICE void await_opening() {
    if constexpr (kSplitK > 1) wait_for_cluster();
  }

  DEVICE void put(int part, u32 cell, int tile, const Floats& values) {
    Floats* place =
        &sums[cluster_rank<kSplitK>() * kParts + part][cell / kSplitK][tile][threadIdx.x % 32];
    if constexpr (kSplitK > 1) send_to_rank(cell % kSplitK, place, values, &barrier);
    else *place = values;
  }

  DEVICE void await_other_ranks() {
    if constexpr (kSplitK > 1) wait_for_phase(&barrier, 0);
  }

  DEVICE Floats total(u32 cell, int tile) const {
    Floats total = {};
#pragma unroll
    for (int part = 0; part < kSplitK * kParts; part++) {
      const Floats values = sums[part][cell / kSplitK][tile][threadIdx.x % 32];
#pragma unroll
      for (int i = 0; i < 4; i++) total[i] += values[i];
    }
    return total;
  }
};
