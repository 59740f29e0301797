// One small function for each PTX instruction. All inline assembly lives here, so that the tests
// can swap this file for an emulation and run every kernel without a GPU.
#pragma once
#include "common/types.cuh"

DEVICE u8* shared_memory() {
  // 1024 bytes is the period of the swizzle that TMA and wgmma share.
  extern __shared__ __align__(1024) u8 shared_bytes[];
  return shared_bytes;
}

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Stops the compiler from moving the work on a value past this point, in either direction.
DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
DEVICE void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }
DEVICE void pin(int& value) { asm volatile("" : "+r"(value)::"memory"); }
template <class T> DEVICE void pin(const T*& global) {
  asm volatile("" : "+l"(global)::"memory");
  __builtin_assume(__isGlobal(global));
}

// ---- Conversions and arithmetic ----

DEVICE float to_float(float value) { return value; }
DEVICE float to_float(BFloat16 value) { return __uint_as_float(u32(value.bits) << 16); }
DEVICE float to_float(Half value) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
  return result;
}

template <class T> DEVICE u32 round_pair(float low, float high) {
  u32 pair;
  if constexpr (kSame<T, Half>) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

template <class T> DEVICE u32 fma_pair(u32 a, u32 b, u32 c) {
  u32 pair;
  if constexpr (kSame<T, Half>) asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  else asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  return pair;
}

// One instruction, since results below 2^-126 become 0.
DEVICE float fast_exp2(float value) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
  return result;
}

// The bits of `ones` where the mask has a 1, else those of `zeros`. The compiler would take two
// instructions for it.
DEVICE u32 select_bits(u32 mask, u32 ones, u32 zeros) {
  u32 result;
  asm("lop3.b32 %0, %1, %2, %3, 0xE4;" : "=r"(result) : "r"(ones), "r"(zeros), "r"(mask));
  return result;
}

// Unlike fmaxf, this lets a NaN through.
DEVICE float max_or_nan(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

// ---- Programmatic dependent launch (PDL): overlap with the stream's neighbours, from Hopper on ----

DEVICE void pdl_trigger() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Address and size are multiples of 16.
DEVICE void prefetch_to_l2(const void* global, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes));
#endif
}

DEVICE void prefetch_line(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

// A barrier of kThreads threads, in whole warps. Number 0 is that of __syncthreads.
template <int kThreads> DEVICE void sync_threads(int number) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "n"(kThreads) : "memory");
}

// ---- Loads ----

#define LOAD(hint)                                                                 \
  asm volatile("ld.global.L1::no_allocate" hint ".v4.u32 {%0, %1, %2, %3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "l"(global))

// For data that is read once. kWholeLine says that the rest of its 128 bytes is wanted soon.
template <bool kWholeLine> DEVICE Words load_streaming(const void* global) {
  Words words;
  if constexpr (kWholeLine) LOAD(".L2::128B");
  else LOAD("");
  return words;
}

DEVICE Vector<u32, 2> load_pair_streaming(const void* global) {
  Vector<u32, 2> words;
  asm volatile("ld.global.L1::no_allocate.L2::128B.v2.u32 {%0, %1}, [%2];"
               : "=r"(words[0]), "=r"(words[1]) : "l"(global));
  return words;
}

// Loads a float or a 16-bit value, and brings the rest of its 256 bytes to the L2 cache.
template <class T> DEVICE T load_with_neighbours(const void* global) {
  if constexpr (kSame<T, float>) {
    float value;
    asm volatile("ld.global.L2::256B.f32 %0, [%1];" : "=f"(value) : "l"(global));
    return value;
  } else {
    u16 bits;
    asm volatile("ld.global.L2::256B.u16 %0, [%1];" : "=h"(bits) : "l"(global));
    return T{bits};
  }
}

// Copies `valid` bytes and fills the rest of the kBytes with zeros.
template <int kBytes> DEVICE void copy_async(void* shared, const void* global, int valid) {
  if constexpr (kBytes == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 ::"r"(shared_address(shared)), "l"(global), "r"(valid) : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;"
                 ::"r"(shared_address(shared)), "l"(global), "r"(valid), "n"(kBytes) : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending> DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Lanes 8m to 8m + 7 name the 16-byte rows of matrix m. Lane 4g + t gets word t of each row g.
DEVICE Words load_four_matrices(const void* row) {
  Words words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(shared_address(row)) : "memory");
  return words;
}

// The same with each matrix transposed.
DEVICE Words load_four_transposed(const void* row) {
  Words words;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(shared_address(row)) : "memory");
  return words;
}

// Returns how many of `count` blocks came before, whose stores are then visible. The last one leaves
// the counter at 0.
DEVICE u32 count_arrival(u32* counter, u32 count) {
  u32 before;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(before) : "l"(counter), "r"(count - 1) : "memory");
  return before;
}

// ---- Tensor cores, one warp at a time: sums[16 x 8] += a[16 x k] * b[k x 8] ----

#define MMA(shape_and_types, constraint)                                                    \
  asm("mma.sync.aligned." shape_and_types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, " \
      "{%0, %1, %2, %3};"                                                                   \
      : constraint(sums[0]), constraint(sums[1]), constraint(sums[2]), constraint(sums[3])  \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

template <class T, class Sum> DEVICE void mma(Sum* sums, const Words& a, u32 b0, u32 b1) {
  if constexpr (kSame<T, Int8>) MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
  else if constexpr (kSame<T, Half>) MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
  else MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
}

// The same for single bits: sums += the number of places where both a and b have a 1.
DEVICE void count_common_bits(int* sums, const Words& a, u32 b0, u32 b1) {
  MMA("m16n8k256.row.col.s32.b1.b1.s32.and.popc", "+r");
}

// ---- Barriers in shared memory that also count bytes, and clusters (Hopper and later) ----

DEVICE void init_barrier(u64* barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;"
               ::"r"(shared_address(barrier)), "r"(arrivals) : "memory");
}

// Makes new barriers visible to TMA and to the other blocks of the cluster.
DEVICE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;" ::: "memory");
}

DEVICE void arrive(u64* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}

DEVICE void arrive_expecting(u64* barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               ::"r"(shared_address(barrier)), "r"(bytes) : "memory");
}

DEVICE void wait_for_phase(u64* barrier, int parity) {
  asm volatile(
      "{ .reg .pred done;\n"
      "retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra retry; }" ::"r"(shared_address(barrier)), "r"(parity) : "memory");
}

DEVICE void arrive_in_cluster() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
DEVICE void wait_for_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// Stores at the same place in another block of the cluster, and counts the bytes on its barrier.
DEVICE void send_to_rank(int rank, Floats* shared, const Floats& values, u64* barrier) {
  asm volatile(
      "{ .reg .u32 to, barrier;\n"
      "mapa.shared::cluster.u32 to, %1, %0;\n"
      "mapa.shared::cluster.u32 barrier, %2, %0;\n"
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [to], {%3, %4, %5, %6}, [barrier]; }"
      ::"r"(rank), "r"(shared_address(shared)), "r"(shared_address(barrier)),
        "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]) : "memory");
}

DEVICE void arrive_at_rank(int rank, u64* barrier) {
  asm volatile(
      "{ .reg .u32 barrier;\n"
      "mapa.shared::cluster.u32 barrier, %1, %0;\n"
      "mbarrier.arrive.shared::cluster.b64 _, [barrier]; }"
      ::"r"(rank), "r"(shared_address(barrier)) : "memory");
}

// ---- Hopper's TMA and warpgroup tensor cores ----

template <int kCount> DEVICE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount> DEVICE void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

DEVICE void prefetch_tensor_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// Copies one box of the tensor, with zeros past its edges, and counts the bytes on the barrier.
DEVICE void tma_load(void* shared, const TensorMap& map, int column, int row, u64* barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3}], [%4];"
      ::"r"(shared_address(shared)), "l"(&map), "r"(column), "r"(row), "r"(shared_address(barrier))
      : "memory");
}

// Makes this thread's stores to shared memory visible to TMA and to wgmma.
DEVICE void publish_stores() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Copies to the same place in another block of the cluster, and counts the bytes on its barrier.
DEVICE void copy_to_rank(int rank, void* shared, int bytes, u64* barrier) {
  asm volatile(
      "{ .reg .u32 to, barrier;\n"
      "mapa.shared::cluster.u32 to, %1, %0;\n"
      "mapa.shared::cluster.u32 barrier, %2, %0;\n"
      "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes"
      " [to], [%1], %3, [barrier]; }"
      ::"r"(rank), "r"(shared_address(shared)), "r"(shared_address(barrier)), "r"(bytes)
      : "memory");
}

// True for one lane. Unlike a test of the lane's number, it spares the copy instructions a loop.
DEVICE bool is_elected() {
  u32 elected;
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.u32 %0, 1, 0, one; }"
               : "=r"(elected));
  return elected;
}

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending> DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// wgmma names shared memory in units of 16 bytes.
DEVICE u32 wgmma_address(const void* shared) { return (shared_address(shared) & 0x3FFFF) / 16; }

// `address` lies in row 0 of a tile of swizzled 128-byte rows.
DEVICE u64 wgmma_tile(u32 address, u64 eight_rows_apart) {
  constexpr u64 kSwizzle128 = 1ull << 62;
  return kSwizzle128 | eight_rows_apart / 16 << 32 | address;
}

// sums[64 x tokens] += a[64 x k] * b[k x tokens], or = without `add`. The operand list depends on
// the token count, so Python writes Mma, for whichever of these two forms the kernel uses.
template <class Mma, class Sum, int kCount>
DEVICE void wgmma(Sum (&sums)[kCount], const Words& a, u64 b, bool add = true) {
  if (add) Mma::template run<1>(sums, a, b);
  else Mma::template run<0>(sums, a, b);
}

template <class Mma, int kEightRowsApart, class Sum, int kCount>
DEVICE void wgmma_from_shared(Sum (&sums)[kCount], u32 a, u32 b) {
  Mma::template run<1>(sums, wgmma_tile(a, kEightRowsApart), wgmma_tile(b, 1024));
}
