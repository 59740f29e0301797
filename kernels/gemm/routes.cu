// Sorts the rows of an expert product by their choice, in one block, so that the host need not know
// how many each expert has. Each expert's rows are padded to whole tiles of kTokens. Their order
// among themselves may vary, which changes no result.
//
// The config has Value, kExperts, kTokens, kOut (the outputs in a row) and kThreads.
#include "gemm/tiles.cuh"

using C = Config;

struct RoutesOperands {
  const long long* choices;
  C::Value* out;  // gets zeros in the rows that chose no expert
  int* places;    // of each row among the sorted ones, or -1
  Routes routes;
  int rows;
};

struct Shared {
  int counts[C::kExperts], first_tiles[C::kExperts + 1];
};
static_assert(sizeof(Shared) <= C::kSharedBytes);

// By one warp: a running sum of the tiles of the experts.
DEVICE void count_tiles(Shared& shared) {
  int before = 0;
  for (int first = 0; first <= C::kExperts; first += 32) {
    const int expert = first + threadIdx.x;
    const int own = expert < C::kExperts ? ceil_div(shared.counts[expert], C::kTokens) : 0;
    int sum = own;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const int lower = __shfl_sync(~0u, sum, (threadIdx.x - distance) % 32);
      if (threadIdx.x >= distance) sum += lower;
    }
    if (expert <= C::kExperts) shared.first_tiles[expert] = before + sum - own;
    before += __shfl_sync(~0u, sum, 31);
  }
}

// Calls visit(row, choice) for this thread's rows, with several loads in flight.
template <class Visit>
DEVICE void each_row(const RoutesOperands& operands, Visit visit) {
  constexpr int kAtOnce = 8;
  for (int first = threadIdx.x; first < operands.rows; first += kAtOnce * C::kThreads) {
    u64 choices[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; i++)
      choices[i] = operands.choices[lesser(first + i * C::kThreads, operands.rows - 1)];
#pragma unroll
    for (int i = 0; i < kAtOnce; i++)
      if (first + i * C::kThreads < operands.rows) visit(first + i * C::kThreads, choices[i]);
  }
}

extern "C" __global__ void __launch_bounds__(C::kThreads)
    bitlinear_routes(const RoutesOperands operands) {
  Shared& shared = at<Shared>(shared_memory());
  const Routes& routes = operands.routes;
  for (int expert = threadIdx.x; expert < C::kExperts; expert += C::kThreads)
    shared.counts[expert] = 0;
  __syncthreads();
  pdl_trigger();
  pdl_wait();

  each_row(operands, [&](int, u64 choice) {
    if (choice < C::kExperts) atomicAdd(&shared.counts[choice], 1);
  });
  __syncthreads();
  if (threadIdx.x < 32) count_tiles(shared);
  __syncthreads();

  if (threadIdx.x == 0) *routes.tiles = shared.first_tiles[C::kExperts];
  for (int expert = threadIdx.x / 32; expert < C::kExperts; expert += C::kThreads / 32) {
    const int first = shared.first_tiles[expert], end = shared.first_tiles[expert + 1];
    const int lane = threadIdx.x % 32, first_hole = first * C::kTokens + shared.counts[expert];
    for (int tile = first + lane; tile < end; tile += 32) routes.experts[tile] = expert;
    for (int hole = first_hole + lane; hole < end * C::kTokens; hole += 32)
      routes.out_rows[hole] = -1;
  }
  __syncthreads();

  each_row(operands, [&](int row, u64 choice) {
    int place = -1;
    if (choice < C::kExperts) {
      place = shared.first_tiles[choice] * C::kTokens + atomicAdd(&shared.counts[choice], -1) - 1;
      routes.out_rows[place] = row;
    } else {
      for (int i = 0; i < C::kOut; i++) operands.out[u64(row) * C::kOut + i] = {};
    }
    operands.places[row] = place;
  });
}
