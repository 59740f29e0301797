// CUDA's threads, warps, blocks and clusters as coroutines on one CPU thread, and its built-ins.
// A thread runs until it must wait, so it gets as far ahead of the others as the barriers permit.
#pragma once
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define __device__
#define __global__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define __cluster_dims__(...)

template <class To, class From>
To bit_cast(const From& from) {
  return __builtin_bit_cast(To, from);
}

inline void yield();
static bool stalled;  // cleared whenever a thread gets on

struct Barrier {
  int size, waiting, generation;
  void arrive() {
    stalled = false;
    if (++waiting == size) waiting = 0, generation++;
  }
  void wait(int arrived_in) {
    while (generation == arrived_in) yield();
  }
  void pass() {
    const int mine = generation;
    arrive();
    wait(mine);
  }
};

// Work that is committed in groups and done only when it is waited for.
class Deferred {
  struct Task {
    Task* next = nullptr;
    int group;
    virtual void run() = 0;
    virtual ~Task() {}
  };
  template <class Work>
  struct TaskOf : Task {
    Work work;
    TaskOf(Work work) : work(work) {}
    void run() override { work(); }
  };
  Task *first, *last;
  int committed;

 public:
  template <class Work>
  void add(Work work) {
    Task* task = new TaskOf<Work>(work);
    task->group = committed;
    (first ? last->next : first) = task;
    last = task;
  }
  void commit() { committed++; }
  void wait(int pending) {
    while (first && first->group < committed - pending) {
      Task* task = first;
      first = task->next;
      task->run();
      delete task;
    }
  }
};

struct Index {
  unsigned x, y;
};

struct Warp {
  Barrier barrier;
  alignas(16) char slots[2][32 * 16];
};

struct Block {
  unsigned char* shared;
  int shared_bytes;
  Index index;
  Barrier barrier;
  Warp warps[32];
  Barrier named_barriers[16];
  bool holds(const void* address, int bytes) const {
    return address >= shared &&
           static_cast<const unsigned char*>(address) + bytes <= shared + shared_bytes;
  }
};

struct Thread {
  ucontext_t context;
  Block* block;
  Index index;
  Deferred copies, wgmmas;
  int exchanges;
  bool done;
};

static Block blocks[16];
static Index gridDim;
static Barrier cluster_barrier;
static Thread* self;
static ucontext_t scheduler;
static const char* failure;

#define threadIdx (self->index)
#define blockIdx (self->block->index)

inline void yield() { swapcontext(&self->context, &scheduler); }
inline int lane() { return threadIdx.x % 32; }
inline void require(bool condition, const char* what) {
  if (!condition) failure = what, yield();
}

inline void __syncthreads() { self->block->barrier.pass(); }
inline void __syncwarp() { self->block->warps[threadIdx.x / 32].barrier.pass(); }

// Every lane's value. It stays valid until the exchange after the next.
template <class T>
const T* exchange(const T& value) {
  T* slots =
      reinterpret_cast<T*>(self->block->warps[threadIdx.x / 32].slots[self->exchanges++ % 2]);
  slots[lane()] = value;
  __syncwarp();
  return slots;
}

template <class T>
T __shfl_xor_sync(unsigned, T value, int mask) {
  return exchange(value)[lane() ^ mask];
}
template <class T>
T __shfl_sync(unsigned, T value, int source) {
  return exchange(value)[source];
}
inline unsigned __reduce_max_sync(unsigned, unsigned value) {
  const unsigned* all = exchange(value);
  for (int i = 0; i < 32; i++) value = all[i] > value ? all[i] : value;
  return value;
}
inline unsigned __reduce_add_sync(unsigned, unsigned value) {
  const unsigned* all = exchange(value);
  unsigned sum = 0;
  for (int i = 0; i < 32; i++) sum += all[i];
  return sum;
}
inline unsigned __ballot_sync(unsigned, bool vote) {
  const bool* all = exchange(vote);
  unsigned votes = 0;
  for (int i = 0; i < 32; i++) votes |= unsigned(all[i]) << i;
  return votes;
}
template <class T>
T atomicAdd(T* sum, T value) {
  return (*sum += value) - value;
}
#define __ffs __builtin_ffs
inline int __float2int_rn(float value) { return lrintf(value); }
inline float __uint_as_float(unsigned bits) { return bit_cast<float>(bits); }
inline unsigned __float_as_uint(float value) { return bit_cast<unsigned>(value); }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __frcp_rn(float value) { return 1 / value; }
inline float __fdividef(float a, float b) { return a / b; }
#define __expf expf
#define __popc __builtin_popcount
inline float rsqrtf(float value) { return 1 / sqrtf(value); }
inline unsigned __funnelshift_r(unsigned low, unsigned high, int shift) {
  return (1ull * high << 32 | low) >> shift;
}
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  unsigned result = 0;
  for (int i = 0; i < 4; i++)
    result |= (__funnelshift_r(low, high, 8 * (selector >> 4 * i & 7)) & 255) << 8 * i;
  return result;
}

// Runs the grid one cluster at a time. Returns what went wrong, or null.
inline const char* run_grid(void (*entry)(), int grid, int cluster_size, int block_threads,
                            int shared_bytes) {
  constexpr int kStackBytes = 1 << 16, kGuardBytes = 1024;
  const int count = cluster_size * block_threads,
            stride = (shared_bytes + kGuardBytes + 1023) / 1024 * 1024;
  auto* threads = static_cast<Thread*>(malloc(count * sizeof(Thread)));
  auto* stacks = static_cast<char*>(malloc(1l * count * kStackBytes));
  auto* shared = static_cast<unsigned char*>(aligned_alloc(1024, cluster_size * stride));
  static void (*kernel)();
  gridDim = {unsigned(grid)}, kernel = entry, failure = nullptr;
  for (int first = 0; first < grid && !failure; first += cluster_size) {
    memset(shared, 0xFF, cluster_size * stride);  // NaN in every float type
    cluster_barrier = {count};
    for (int rank = 0; rank < cluster_size; rank++) {
      blocks[rank] = {
          shared + rank * stride, shared_bytes, {unsigned(first + rank)}, {block_threads}};
      for (Warp& warp : blocks[rank].warps) warp.barrier = {32};
    }
    for (int i = 0; i < count; i++) {
      Thread& thread = threads[i] = {{}, &blocks[i / block_threads], {unsigned(i % block_threads)}};
      getcontext(&thread.context);
      thread.context.uc_stack = {stacks + 1l * i * kStackBytes, 0, kStackBytes};
      thread.context.uc_link = &scheduler;
      makecontext(&thread.context, +[] { kernel(), self->done = true, stalled = false; }, 0);
    }
    // A warp keeps the CPU for as long as it gets on.
    for (int warp = 0, idle_warps = 0, running = count; running && !failure;
         warp = (warp + 1) % (count / 32)) {
      if (++idle_warps > 2 * count) failure = "deadlock";
      for (bool moving = true; moving && !failure;) {
        stalled = true;
        for (self = threads + 32 * warp; self < threads + 32 * warp + 32 && !failure; self++) {
          if (self->done) continue;
          swapcontext(&scheduler, &self->context);
          running -= self->done;
        }
        if ((moving = !stalled)) idle_warps = 0;
      }
    }
    for (int i = 0; i < cluster_size * stride; i++)
      if (i % stride >= shared_bytes && shared[i] != 0xFF)
        failure = "write past the end of shared memory";
  }
  free(threads), free(stacks), free(shared);
  return failure;
}
