// Stands in for kernels/common/ptx.cuh: each instruction as the PTX manual describes it, in plain C++.
// Asynchronous work happens as late as the kernel allows, so that a missing wait shows.
#pragma once
#include "threads.h"
#include "common/types.cuh"

inline u8* shared_memory() { return self->block->shared; }
template <class T>
void pin(T&) {}

inline float to_float(float value) { return value; }
inline float to_float(BFloat16 value) { return __uint_as_float(u32(value.bits) << 16); }
inline float to_float(Half value) { return bit_cast<_Float16>(value.bits); }
inline float to_float(Int8 value) { return static_cast<signed char>(value.bits); }

template <class T>
u16 round_one(float value) {
  if constexpr (kSame<T, Half>) return bit_cast<u16>(_Float16(value));
  const u32 bits = __float_as_uint(value);
  return value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

template <class T>
u32 round_pair(float low, float high) {
  return round_one<T>(low) | u32(round_one<T>(high)) << 16;
}

template <class T>
float element(u32 word, int index) {
  return to_float(T{decltype(T::bits)(word >> 8 * sizeof(T) * index)});
}

template <class T>
u32 fma_pair(u32 a, u32 b, u32 c) {
  auto one = [&](int i) { return element<T>(a, i) * element<T>(b, i) + element<T>(c, i); };
  return round_pair<T>(one(0), one(1));
}

inline float fast_exp2(float value) { return value < -126 ? 0 : exp2f(value); }
inline u32 select_bits(u32 mask, u32 ones, u32 zeros) { return ones & mask | zeros & ~mask; }
inline float max_or_nan(float a, float b) { return a != a || a > b ? a : b; }

inline void pdl_trigger() {}
inline void pdl_wait() {}
inline void prefetch_to_l2(const void* global, int bytes) {
  require(u64(global) % 16 == 0 && bytes % 16 == 0, "prefetch alignment");
}

inline void prefetch_line(const void*) {}

template <int kThreads>
void sync_threads(int number) {
  require(0 < number && number < 16, "barrier number");
  self->block->named_barriers[number].size = kThreads;
  self->block->named_barriers[number].pass();
}

template <bool kWholeLine>
Words load_streaming(const void* global) {
  require(u64(global) % 16 == 0, "load alignment");
  return at<Words>(global);
}

inline Vector<u32, 2> load_pair_streaming(const void* global) {
  require(u64(global) % 8 == 0, "load alignment");
  return at<Vector<u32, 2>>(global);
}

template <class T>
T load_with_neighbours(const void* global) {
  require(u64(global) % sizeof(T) == 0, "load alignment");
  return at<T>(global);
}

template <int kBytes>
void copy_async(void* shared, const void* global, int valid) {
  require(u64(shared) % kBytes == 0 && (!valid || u64(global) % kBytes == 0), "cp.async alignment");
  require(self->block->holds(shared, kBytes), "cp.async outside shared memory");
  self->copies.add([=] {
    memset(shared, 0, kBytes);
    memcpy(shared, global, valid);
  });
}

inline void commit_copies() { self->copies.commit(); }
template <int kPending>
void wait_for_copies() {
  self->copies.wait(kPending);
}

inline Words load_four_matrices(const void* row) {
  require(u64(row) % 16 == 0 && self->block->holds(row, 16), "ldmatrix address");
  const auto rows = exchange(static_cast<const u32*>(row));
  Words words;
  for (int i = 0; i < 4; i++) words[i] = rows[8 * i + lane() / 4][lane() % 4];
  __syncwarp();
  return words;
}

inline Words load_four_transposed(const void* row) {
  require(u64(row) % 16 == 0 && self->block->holds(row, 16), "ldmatrix address");
  const auto rows = exchange(static_cast<const u16*>(row));
  Words words;
  for (int i = 0; i < 4; i++) {
    const u16* const* pair = rows + 8 * i + lane() % 4 * 2;
    words[i] = pair[0][lane() / 4] | u32(pair[1][lane() / 4]) << 16;
  }
  __syncwarp();
  return words;
}

inline u32 count_arrival(u32* counter, u32 count) {
  const u32 before = *counter;
  *counter = (before + 1) % count;
  return before;
}

// The rows quad and quad + 8 of an A operand, as eight words each.
struct OperandRows {
  u32 words[2][8];

  OperandRows() = default;
  explicit OperandRows(const Words& a) {
    const auto all = exchange(a);
    for (int row = 0; row < 2; row++)
      for (int i = 0; i < 8; i++) words[row][i] = all[lane() / 4 * 4 + i % 4][row + i / 4 * 2];
  }

  template <class T, class Sum>
  void add_product(Sum& sum, int row, const u32 (&column)[8]) const {
    double total = 0;
    for (int i = 0; i < 8; i++)
      for (int j = 0; j < int(4 / sizeof(T)); j++)
        total += double(element<T>(words[row][i], j)) * element<T>(column[i], j);
    sum = Sum(sum + total);
  }
};

template <class T, class Sum>
void mma(Sum* sums, const Words& a, u32 b0, u32 b1) {
  const OperandRows rows(a);
  const auto b = exchange(Vector<u32, 2>{b0, b1});
  for (int i = 0; i < 4; i++) {
    u32 column[8];
    for (int j = 0; j < 8; j++) column[j] = b[4 * (lane() % 4 * 2 + i % 2) + j % 4][j / 4];
    rows.add_product<T>(sums[i], i / 2, column);
  }
}

inline void count_common_bits(int* sums, const Words& a, u32 b0, u32 b1) {
  const OperandRows rows(a);
  const auto b = exchange(Vector<u32, 2>{b0, b1});
  for (int i = 0; i < 4; i++)
    for (int j = 0; j < 8; j++)
      sums[i] += __popc(rows.words[i / 2][j] & b[4 * (lane() % 4 * 2 + i % 2) + j % 4][j / 4]);
}

struct Mbarrier {
  u32 expected : 15, arrived : 15, phase : 1;
  int bytes;
  void advance() {
    if (arrived == expected && bytes == 0) arrived = 0, phase ^= 1;
    stalled = false;
  }
};
inline void init_barrier(u64* barrier, int arrivals) { at<Mbarrier>(barrier) = {u32(arrivals)}; }
inline void publish_barriers() {}
inline void count_bytes(u64* barrier, int bytes) {
  at<Mbarrier>(barrier).bytes -= bytes, at<Mbarrier>(barrier).advance();
}
inline void arrive_expecting(u64* barrier, int bytes) {
  at<Mbarrier>(barrier).arrived++, count_bytes(barrier, -bytes);
}
inline void arrive(u64* barrier) { arrive_expecting(barrier, 0); }
inline void wait_for_phase(u64* barrier, int parity) {
  while (at<Mbarrier>(barrier).phase == parity) yield();
}

inline void arrive_in_cluster() { cluster_barrier.arrive(); }
inline void wait_for_cluster() { cluster_barrier.wait(0); }
inline void send_to_rank(int rank, Floats* shared, const Floats& values, u64* barrier) {
  const long distance = blocks[rank].shared - shared_memory();
  at<Floats>(reinterpret_cast<u8*>(shared) + distance) = values;
  count_bytes(barrier + distance / 8, sizeof values);
}

inline void arrive_at_rank(int rank, u64* barrier) {
  arrive(barrier + (blocks[rank].shared - shared_memory()) / 8);
}

inline void publish_stores() {}
inline void copy_to_rank(int rank, void* shared, int bytes, u64* barrier) {
  require(u64(shared) % 16 == 0 && self->block->holds(shared, bytes), "bulk copy");
  const long distance = blocks[rank].shared - shared_memory();
  memcpy(static_cast<u8*>(shared) + distance, shared, bytes);
  count_bytes(barrier + distance / 8, bytes);
}

template <int kCount>
void give_up_registers() {}
template <int kCount>
void claim_registers() {}

inline u8* swizzled(const u8* address) {
  return reinterpret_cast<u8*>(u64(address) ^ (u64(address) >> 3 & 0x70));
}

inline void prefetch_tensor_map(const TensorMap&) {}
inline void tma_load(void* shared, const TensorMap& map, int column, int row, u64* barrier) {
  const u64 address = map.opaque[0], rows = map.opaque[1], row_bytes = map.opaque[2],
            bytes = map.opaque[3] * 128;
  require(u64(shared) % 1024 == 0 && self->block->holds(shared, bytes), "TMA box");
  require(address % 16 == 0 && row_bytes % 16 == 0, "TMA alignment");
  for (u64 i = 0; i < bytes; i++) {
    const u64 y = row + i / 128, x = column + i % 128;
    *swizzled(static_cast<u8*>(shared) + i) =
        y < rows && x < row_bytes ? reinterpret_cast<u8*>(address)[y * row_bytes + x] : 0;
  }
  count_bytes(barrier, bytes);
}

inline bool is_elected() { return __syncwarp(), lane() == 0; }
inline void wgmma_fence() {}
inline void wgmma_commit() { self->wgmmas.commit(); }
template <int kPending>
void wgmma_wait() {
  self->wgmmas.wait(kPending);
  __syncwarp();
}

inline u32 wgmma_address(const void* shared) {
  return (static_cast<const u8*>(shared) - shared_memory()) / 16;
}

inline u64 wgmma_tile(u32 address, u64 eight_rows_apart) {
  require(eight_rows_apart == 1024, "wgmma tile");
  return address;
}

template <class T, class Sum, int kCount>
void multiply_by_tile(Sum (&sums)[kCount], const OperandRows& rows, u32 address) {
  const u8* b = shared_memory() + 16 * address;
  for (int i = 0; i < kCount; i++) {
    u32 column[8];
    for (int j = 0; j < 8; j++)
      column[j] = at<u32>(swizzled(b + (i / 4 * 8 + lane() % 4 * 2 + i % 2) * 128 + 4 * j));
    rows.add_product<T>(sums[i], i / 2 % 2, column);
  }
}

template <class Mma, class Sum, int kCount>
void wgmma(Sum (&sums)[kCount], const Words& a, u64 b, bool add = true) {
  self->wgmmas.add([&sums, b, add, rows = OperandRows(a)] {
    if (!add) memset(sums, 0, sizeof sums);
    multiply_by_tile<typename Mma::Operand>(sums, rows, b);
  });
}

template <class Mma, int kEightRowsApart, class Sum, int kCount>
void wgmma_from_shared(Sum (&sums)[kCount], u32 a, u32 b) {
  self->wgmmas.add([&sums, a, b] {
    OperandRows rows;
    for (int row = 0; row < 2; row++) {
      const int offset = (threadIdx.x / 32 % 4 * 2 + row) * kEightRowsApart + lane() / 4 * 128;
      for (int i = 0; i < 8; i++)
        rows.words[row][i] = at<u32>(swizzled(shared_memory() + 16 * a + offset + 4 * i));
    }
    multiply_by_tile<typename Mma::Operand>(sums, rows, b);
  });
}
