// How a mixer's blocks reach each other, and the next mixer.
#pragma once
#include "common/ptx.cuh"

// One round of stores into the shared memory of a cluster's blocks. It lies in shared memory.
template <int kRanks>
struct ClusterExchange {
  u64 barrier;

  // Each block will be sent `count` times. This is also a barrier for the whole cluster.
  DEVICE void open(int count) {
    if (kRanks > 1 && threadIdx.x == 0) {
      init_barrier(&barrier, 1);
      arrive_expecting(&barrier, count * sizeof(Floats));
      publish_barriers();
    }
    __syncthreads();
    if constexpr (kRanks > 1) arrive_in_cluster(), wait_for_cluster();
  }

  DEVICE void send(int rank, Floats& place, const Floats& values) {
    if constexpr (kRanks > 1) send_to_rank(rank, &place, values, &barrier);
    else place = values;
  }

  DEVICE void wait() {
    if constexpr (kRanks > 1) wait_for_phase(&barrier, 0);
    else __syncthreads();
  }
};

// The records through which a model's mixers find their state lie side by side. Each mixer fetches
// the next one's, which then need not wait for memory twice.
constexpr int kRecordBytes = 32;
DEVICE void prefetch_next(const void* record) {
  if (threadIdx.x == 0) prefetch_line(static_cast<const u8*>(record) + kRecordBytes);
}
